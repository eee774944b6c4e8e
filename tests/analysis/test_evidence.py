"""No match without evidence, and a pass says what it covers."""

import dataclasses
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import adump
from tests.support.dumps import ROOT, info, normal, python, verdicts, write

X = normal(0, 16, 16)


def recorded(path, kernel, *arguments, **options):
    with adump.capture(path, overwrite=True, **options):
        adump.record("K", name="k")(kernel)(*arguments)
    return path


def under_torch(path, run, mode=True):
    with adump.capture(path, torch=mode, overwrite=True):
        run()
    return path


def headline(cli, *arguments):
    return " ".join(cli("diff", *arguments).out.partition("\n\n")[0].split())


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_passing_two_different_references_is_no_match(noise):
    for path, op_type, function, x in (
        ("a.h5", "Sin", np.sin, X * (1 + noise)),
        ("e.h5", "Same", np.copy, X),
    ):
        x = (x / 10).astype("f4")
        write(path, info("first", [X], [x]), info(op_type, [x], [function(x * 1)], op_type))
    assert (
        adump.diff("a.h5", "e.h5", references={"Sin": np.sin, "Same": np.copy}).ops[1].verdict
        == "fault"
    )


def test_an_input_that_only_one_call_has():
    def add(x, bias):
        return x if bias is None else x + bias

    recorded("a.h5", add, X, None), recorded("e.h5", add, X, X[0])
    assert "bias is None" in adump.diff("a.h5", "e.h5", references={"K": add}).first_fault.reason


@pytest.mark.parametrize("order", [1, -1])
def test_an_overflow_on_one_side(order):
    x = np.abs(X) * 300
    with np.errstate(over="ignore"):
        sides = recorded("half.h5", np.square, x.astype("f2")), recorded("full.h5", np.square, x)
    result = adump.diff(*sides[::order], references={"K": lambda x: x * x})
    assert (result.first_fault.rule, "overflow" in result.first_fault.reason) == ("overflows", True)


def test_digests_and_checksums_that_differ():
    (
        recorded("a.h5", np.negative, X, tensors="inputs"),
        recorded("e.h5", np.positive, X, tensors="inputs"),
    )
    assert (
        "the digests differ" in adump.diff("a.h5", "e.h5").first_fault.results[0].comparison.reason
    )
    golden = ROOT / "tests/readers/fixtures/msprobe/md5"
    checksum = (
        adump.open(golden).op("Functional.relu.0.forward").outputs[0].digest.removeprefix("crc32:")
    )
    (listing,) = Path(shutil.copytree(golden, "md5")).rglob("dump.json")
    listing.write_text(listing.read_text().replace(checksum, "00000000"))
    assert not adump.diff("md5", golden).passed


@dataclasses.dataclass
class Inner:
    value: object


@pytest.mark.parametrize(
    ("actual", "expected", "verdict"),
    [
        ({"a": X, "b": -X}, {"b": -X, "a": X}, "match"),
        ({"a": X, "b": -X}, {"b": X, "a": -X}, "fault"),
        ({"a": X, "b": -X}, {"b": X, "c": -X}, "fault"),
        ({"in": {"a": X, "b": -X}}, {"in": {"b": X, "a": -X}}, "fault"),
        ((X, [Inner(Inner(X))]), (X, [Inner(Inner(-X))]), "fault"),
        ((X, object()), (X, object()), "unchecked"),
        ((X, object()), (-X, object()), "fault"),
    ],
)
def test_every_part_of_a_result_counts(actual, expected, verdict):
    recorded("a.h5", lambda x: actual, X), recorded("e.h5", lambda x: expected, X)
    assert verdicts(adump.diff("a.h5", "e.h5")) == [verdict]
    if verdict != "fault" or len(actual) == 1:
        assert verdicts(adump.diff("a.h5", references={"K": lambda x: expected})) == [verdict]


@pytest.mark.parametrize(("count", "verdict"), [(7, "match"), (6, "fault"), (0, "fault")])
def test_a_number_beside_out(count, verdict):
    def kernel(number):
        def fill(x, out):
            out[:] = x
            return number

        return fill

    recorded("a.h5", kernel(count), X, X * 0), recorded("e.h5", kernel(7), X, X * 0)
    assert verdicts(adump.diff("a.h5", "e.h5")) == [verdict]
    assert verdicts(adump.diff("a.h5", references={"K": kernel(7)})) == [verdict]
    silent = adump.diff("a.h5", references={"K": lambda x: x})
    assert (silent.passed, bool(silent.notes)) == (True, count > 0)


def test_a_module_that_returns_a_dataclass():
    class Head(torch.nn.Module):
        def forward(self, x):
            return Inner(x * self.scale)

    head, x = Head(), torch.ones(4)
    for head.scale in (1, 2):
        under_torch(f"{head.scale}.h5", lambda: head(x), "modules")
    assert verdicts(adump.diff("2.h5", "1.h5")) == ["fault"]


@pytest.mark.parametrize("opening", ["with adump.capture('a.h5'):", "if adump.capture('a.h5'):"])
def test_a_run_that_ends_in_an_exception_is_incomplete(opening):
    python(f"import adump\n{opening}\n    adump.record('K')(abs)(-1.0)\n    raise MemoryError")
    result = adump.diff("a.h5", "a.h5")
    assert (result.passed, "ended in MemoryError" in result.problems[0]) == (False, True)


def test_files_that_were_not_read_are_named_and_fail_strict(cli):
    for folder in ("a", "e"):
        Path(folder).mkdir()
        np.save(f"{folder}/x.npy", X)
    Path("a/y.pt").write_bytes(b"unknown")
    outcome = cli("diff", "a", "e")
    assert (outcome.code, "a/y.pt" in outcome.out) == (0, True)
    assert cli("diff", "a", "e", "--strict").code == 1


def test_operators_built_by_hand_are_numbered():
    def dump(*outputs):
        ops = [
            adump.Operator(0, "K", f"k{at}", outputs=tuple(map(adump.Tensor.of, pair)), parent=0)
            for at, pair in enumerate(outputs)
        ]
        return adump.Dump("memory", "test", ops)

    assert verdicts(adump.diff(dump((X, X), (-X, X)), dump((X, X), (X, X)))) == ["match", "fault"]


def test_the_headline_says_what_a_pass_covers(cli):
    nan = np.full(4, np.nan, "f4")
    ops = [
        info("a", [X], [-X], "Neg"),
        info("b", [X], [X], "Mine"),
        info("c", [X[:0]], [X[:0]], "Neg"),
    ]
    write("a.h5", *ops, info("d", [nan], [nan], "Neg"))
    said = headline(cli, "a.h5", "--reference", "Neg=numpy:negative")
    assert "Unchecked: 1 computing operator (1 Mine); check them" in said
    assert "1 of the tensors compared were all NaN. 1 of the tensors compared were empty" in said
    said = headline(cli, "a.h5", "a.h5")
    assert "3 matched by equal digests" in said
    assert "The first NaN is an input of op 3" in said


def test_the_first_nan_that_reaches_the_results_is_named(cli):
    x = torch.tensor([0.0, 1.0])

    def run():
        harmless = (x.log() * x).nan_to_num()
        return ((harmless - 1).sqrt().view(2, 1).t() + 1).sum()

    under_torch("a.h5", run)
    assert "The first NaN is made by op 4 (sqrt" in headline(cli, "a.h5")
    assert cli("ls", "a.h5", "--nonfinite", "--json").json["first_nonfinite"]["name"] == "sqrt"


def test_a_nan_from_uninitialised_memory(cli):
    def run():
        buffer = torch.empty(8)
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 8).from_address(buffer.data_ptr()))[
            :
        ] = np.nan
        return buffer + 1

    assert "read from uninitialised memory by op 1" in headline(cli, under_torch("a.h5", run))


def test_operators_on_meta_tensors_compute_nothing():
    x = torch.ones(4)
    result = adump.diff(
        under_torch("a.h5", lambda: (torch.ones(4, device="meta").exp(), x.exp())), strict=True
    )
    assert (result.passed, [op.computes for op in result.ops]) == (True, [False, False, True])


def test_a_pattern_that_fits_nothing_warns():
    Path("rules.toml").write_text('ignore = ["b", "debug/*"]')
    write("a.h5", info("a", [], [X]), info("b"))
    assert adump.diff("a.h5", "a.h5", rules="rules.toml").notes == [
        "ignoring 'debug/*' in rules.toml fits no operator"
    ]


RAMP = np.linspace(1, 2, 4096)


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        (np.float32([2**24]), np.int32([2**24 + 1]), False),
        (np.int64([2**53 + 1]), np.float64([2**53]), False),
        (np.float64([2**53]), np.int64([2**53]), True),
        (np.uint64([2**64 - 1]), np.int64([-1]), False),
        (np.int64([[5, 2**62]]), np.uint64([[5, 2**62]]), True),
        (np.int64([5, 2**62 + 1]), np.uint64([5, 2**62]), False),
        (np.array(5, "i8"), np.array(6, "u8"), False),
        (np.r_[-RAMP[:50], -100 + RAMP], np.r_[-RAMP[:50] * 1.001, -100 + RAMP], False),
    ],
)
def test_exactness_and_masks_between_two_tensors(actual, expected, passed):
    if actual.dtype == expected.dtype:
        actual, expected = actual.astype("f4"), expected.astype("f4")
    assert adump.compare(actual, expected).passed == passed


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]
)
def test_the_narrowest_types_may_be_one_step_apart(name):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(2, 6, dtype="u1") + (120 if "e8m0" in name else 0)
    expected = np.tile(codes, 64)
    one = expected.copy()
    one[5] += 1
    two = expected.copy()
    two[5] += 2
    found = [
        adump.compare(a.view(dtype), expected.view(dtype)).passed for a in (one, two, expected + 1)
    ]
    assert found == [True, False, False]


def test_a_scale_within_the_tolerance_is_still_no_rounding():
    x = normal(0, 4096)
    assert adump.compare(x.astype(ml_dtypes.bfloat16), x).passed
    assert "1% too large" in adump.compare((x * 1.01).astype(ml_dtypes.bfloat16), x).reason


@pytest.mark.parametrize("rtol", [1, 5])
def test_a_tolerance_that_admits_zeros_warns(rtol):
    with pytest.warns(adump.AdumpWarning, match="all-zero"):
        adump.compare(X * 1.5, X, rtol=rtol, atol=0)
