"""What `export` writes pairs back with its source."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import adump
from tests.support import cann

pytestmark = pytest.mark.usefixtures("verdicts_only")


def capture(path, error=0, extra=False):
    """Names that repeat, that are too long, and that no file may have, in two steps."""
    x = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    with adump.capture(path) as recorder:
        if extra:
            adump.record("Copy", name="extra")(lambda x: x)(x)
        for step in (0, 1):
            recorder.step = step
            for at, name in enumerate(("net/a.b[0]", "net/a.b[0]", "层" + "long" * 30)):
                by = x.dtype.type(1 + error * (step == at == 1))
                x = adump.record("Shift", name=name)(lambda x, by=by: x + by)(x)
        adump.record("Pair")(lambda x: (x.astype(complex), np.float32(3)))(x)


def verdicts(result):
    return [op["verdict"] for op in result.json["ops"]]


@pytest.mark.parametrize("target", ["g.npz", "g.safetensors", "g.h5", "g", "g --format bin"])
def test_an_export_is_judged_as_its_source_is(cli, target):
    capture("good.h5")
    capture("bad.h5", error=1)
    golden, *options = target.split()
    cli("export", "good.h5", "-o", golden, *options)
    assert cli("diff", "good.h5", golden, "--strict").code == 0
    assert cli("diff", golden, "good.h5", "--strict").code == 0
    expected = ["match"] * 4 + ["fault", "inherited", "inherited"]
    assert verdicts(cli("diff", "bad.h5", golden, "--json")) == expected
    for sides in (("bad.h5", golden), (golden, "bad.h5")):
        assert "adump show bad.h5 4" in cli("diff", *sides).out


def test_another_run_may_number_its_operators_differently(cli):
    capture("good.h5")
    capture("more.h5", extra=True)
    cli("export", "good.h5", "-o", "g")
    assert verdicts(cli("diff", "more.h5", "g", "--json")) == ["unchecked", *["match"] * 7]


def test_a_missing_or_a_stray_array_fails(cli):
    capture("good.h5")
    cli("export", "good.h5", "-o", "g")
    np.save("g/9_other.output0.npy", np.zeros(1))
    assert verdicts(cli("diff", "good.h5", "g", "--json"))[-1] == "unmatched"
    for name in ("9_other.output0.npy", "1_net_a_b_0_.output0.npy"):
        Path("g", name).unlink()
    result = cli("diff", "good.h5", "g", "--json")
    assert (result.code, verdicts(result)[:3]) == (1, ["match", "unchecked", "match"])
    assert "no array for output 0 of op 1" in result.json["problems"][0]


def test_an_exports_values_decide_and_not_the_program_that_it_borrows(cli):
    torch = pytest.importorskip("torch")
    x = torch.arange(-3.0, 3).reshape(2, 3).bfloat16()
    for path, slope in (("good.h5", 0.125), ("bad.h5", 0.5)):
        with adump.capture(path, frameworks=["torch"]):
            torch.nn.functional.leaky_relu(x, slope).t() @ x
    cli("export", "good.h5", "-o", "g.npz")
    assert cli("diff", "good.h5", "g.npz").code == cli("diff", "g.npz", "good.h5").code == 0
    for sides in (("bad.h5", "g.npz"), ("g.npz", "bad.h5")):
        assert verdicts(cli("diff", *sides, "--json")) == ["fault", "unchecked", "inherited"]


@pytest.mark.parametrize("options", [[], ["--op", "3-4"]])
@pytest.mark.parametrize("first", [1, -2])
def test_a_run_with_more_or_fewer_of_a_name_still_pairs(cli, first, options):
    for path, start in (("good.h5", 0), ("run.h5", first)):
        with adump.capture(path):
            for at in range(start, 6):
                adump.record("Shift", name="ab"[at % 2])(lambda x: x + 1)(np.full(2, at))
    cli("export", "good.h5", "-o", "g.npz", *options)
    result = adump.diff("run.h5", "g.npz")
    exported = range(3, 5) if options else range(max(first, 0), 6)
    assert [op.index + first for op in result.ops if op.verdict == "match"] == list(exported)
    assert not result.faults


def test_arrays_that_are_left_over_do_not_displace_a_rank(cli):
    for root, steps in (("good", (0, 1, 2)), ("run", (1, 2))):
        for step in steps:
            cann.write(f"{root}/0/net/1/{step}/{cann.file_name()}", [], [np.float32([step])])
    cli("export", "good", "-o", "g")
    found = verdicts(cli("diff", "run", "g", "--json"))
    assert sorted(found) == ["match", "match", "unmatched"]
