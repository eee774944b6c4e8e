import copy
import dataclasses
import enum
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import adump
from tests.support.dumps import info, normal, verdicts, write

X, W = normal(0, 8, 4096), normal(1, 4096, 8)


def test_a_reference_gets_wide_inputs_and_the_arguments():
    seen = []

    @adump.reference("Axpy")
    def axpy(alpha, a, pair, *, bias):
        seen.append((alpha, a.dtype, pair[1].dtype, bias))
        return alpha * a + pair[0][pair[1]] + bias

    @adump.record("Axpy")
    def kernel(scale, x, table, bias=1, unused=None):
        return scale * x + table[0][table[1]] + bias

    with adump.capture("a.h5"):
        kernel(2.5, X[0, :3], [X[1], np.int32([5, 6, 7])], bias=4)
    assert adump.diff("a.h5").passed
    assert seen[0] == (2.5, np.float64, np.int32, 4)


def test_builder_attributes_go_by_name_and_cannot_be_shadowed_by_a_tensor():
    write("a.h5", info("a", [X], [X * 3], "Scale", factor=3, other=1))
    assert adump.diff("a.h5", references={"Scale": lambda x, factor=1: x * factor}).passed
    assert not adump.diff("a.h5", references={"Scale": lambda x: x}).passed


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_no_tolerance_is_needed(scale, request):
    x = X * np.float32(scale)
    outputs = [
        x @ W,
        np.cumsum(x[:, :, None] * W, axis=1, dtype="f4")[:, -1],  # term by term
        x @ W * np.float32(1.0002),
        x.astype(ml_dtypes.bfloat16).astype("f4") @ W,
        x[:, :-1] @ W[:-1],
    ]
    write("a.h5", *(info("mm", [x, W], [y], "MatMul") for y in outputs))
    result = adump.diff("a.h5", references={"MatMul": np.matmul})
    assert verdicts(result) == ["match"] * 2 + ["fault"] * 3
    assert result.ops[3].diagnosis.text.endswith("input 0 is rounded to bfloat16")
    request.getfixturevalue("verdicts_only")
    assert verdicts(adump.diff("a.h5", references={"MatMul": np.matmul}, rtol=1e-3))[2] == "match"
    assert (
        verdicts(adump.diff("a.h5", references={"MatMul": np.matmul}, rtol=0, atol=0))[0] == "fault"
    )


def test_kernels_that_work_in_place():
    @adump.record("Relu")
    def relu(x, skip):
        if not skip:
            np.maximum(x, 0, out=x)

    with adump.capture("a.h5"):
        relu(X[0].copy(), False)
        relu(np.abs(X[0]), True)
        relu(X[0].copy(), True)
    result = adump.diff("a.h5", references={"Relu": lambda x: np.maximum(x, 0)})
    assert verdicts(result) == ["match", "match", "fault"]


def test_integers_are_exact_and_every_output_counts():
    big = np.int64([10**9])
    write("a.h5", *(info("a", [big], outputs, "T") for outputs in ([big], [big + 1], [big, big])))
    for reference in (lambda x: x, lambda x: x * 1.0):
        result = adump.diff("a.h5", references={"T": reference}, rtol=0.1)
        assert verdicts(result) == ["match", "fault", "fault"]
    assert verdicts(adump.diff("a.h5", references={"T": lambda x: (x, x)}))[::2] == [
        "fault",
        "match",
    ]


@pytest.mark.parametrize(
    "spec", ["Neg=refs.py:negate", "Neg=refs:negate", "Neg=numpy:negative", "refs.py"]
)
def test_references_on_the_command_line(cli, spec):
    Path("refs.py").write_text("import adump\n@adump.reference('Neg')\ndef negate(x): return -x")
    write("a.h5", info("a", [X], [-X], "Neg"), info("b", [X], [X], "Neg"), info("c"))
    found = cli("diff", "a.h5", "--reference", spec, "--json").json
    assert [op["verdict"] for op in found["ops"]] == ["match", "fault", "unchecked"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("Neg=none.py:f", "none.py does not exist"),
        ("Neg=nonesuch:f", "No module named 'nonesuch'"),
        ("Neg=refs.py:boon", "Did you mean 'boom'"),
        ("Neg=refs.py", "names no function"),
        ("refs.py:boom", "TYPE=module:function"),
        ("Nge=numpy:negative", "Did you mean 'Neg'"),
        ("Neg=refs.py:boom", "raised ZeroDivisionError"),
        ("Neg=refs.py:two", "it needs 'y'"),
    ],
)
def test_a_bad_reference_is_never_a_pass(cli, spec, words):
    Path("refs.py").write_text("def boom(x): 1 / 0\ndef two(x, y): return x")
    both = np.ones((1, 2, 2), "c8")
    write("a.h5", info("a", [X], [-X], "Neg"), info("b", [both] * 2, [both * 2], "InterpByCoeff"))
    outcome = cli("diff", "a.h5", "--reference", spec)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert words in outcome.err


class Way(enum.Enum):
    UP, DOWN = 1, 2


@dataclasses.dataclass
class Bounds:
    low: np.ndarray
    high: np.ndarray


def step(p, m, rate):
    m *= 0.9
    p -= rate * m


def forgetful_step(p, m, rate):
    m *= 0.9


def centre(x, seen):
    seen += x.mean(0)
    return x - x.mean(0)


def miscounting_centre(x, seen):
    seen += 99
    return x - x.mean(0)


def doubled(x, out):
    out[:] = 2 * x
    return float(np.abs(x).sum())


def turned(x, way):
    return x * 2 if way is Way.UP else x


A, B, SMALL = normal(2, 8, 64), normal(3, 8, 64), (normal(4, 8, 64) * 40).astype("i1")
FAR, MANY = normal(5, 16, 256, dtype="f8") + 1000, normal(6, 200_000)


@pytest.mark.parametrize(
    ("kernel", "arguments", "reference", "verdict"),
    [
        (step, (A, B, 0.1), step, "match"),
        (step, (A, B, 0.0), step, "match"),
        (forgetful_step, (A, B, 0.1), step, "fault"),
        (lambda p, m, rate: None, (A, B, 0.1), step, "fault"),
        (step, (A, B, 0.1), lambda p, m, rate: (p - rate * m * 0.9, m * 0.9), "match"),
        (lambda source, target: None, (A, B), lambda source, target: source, "unchecked"),
        (centre, (A, B[0]), centre, "match"),
        (centre, (A, B[0]), lambda x, seen: (x - x.mean(0), seen + x.mean(0)), "match"),
        (miscounting_centre, (A, B[0]), centre, "fault"),
        (doubled, (A, B), doubled, "match"),
        (lambda x, factor: x.copy(), (A, 3), lambda x, scale=1.0: x * scale, "fault"),
        (lambda x, out=None, dim=0: x.cumsum(dim), (A,), np.cumsum, "match"),
        (np.sum, (np.abs(A),), np.sum, "match"),
        (np.add, (A, B), np.add, "match"),
        (lambda a: a.astype("i4") @ a.T, (SMALL,), lambda a: a @ a.T, "match"),
        (lambda a: (a @ a.T).astype("i4"), (SMALL,), lambda a: a @ a.T, "fault"),
        (lambda a: a + a, (SMALL,), lambda a: a + a, "match"),
        (turned, (A, Way.UP), turned, "match"),
        (lambda x, way: x, (A, Way.UP), turned, "fault"),
        (lambda x: Bounds(x - 1, x + 1), (A,), lambda x: {"high": x + 1, "low": x - 1}, "match"),
        (
            lambda x: x - x[:, ::-1].cumsum(1)[:, -1:] / 256,
            (FAR,),
            lambda x: x - x.mean(1)[:, None],
            "match",
        ),
        (
            lambda x: 0 * x[:, 0],
            (FAR.astype("f4"),),
            lambda x: (x * x).mean(1) - x.mean(1) ** 2,
            "fault",
        ),
        (
            lambda x: np.rint(x / np.float32(0.001)).astype("i2"),
            (MANY,),
            lambda x: np.rint(x / 0.001),
            "match",
        ),
    ],
)
def test_kernels_and_references_as_people_write_them(kernel, arguments, reference, verdict):
    with adump.capture("a.h5"):
        adump.record("K")(kernel)(*copy.deepcopy(arguments))
    result = adump.diff("a.h5", references={"K": reference})
    assert (verdicts(result), result.errors) == ([verdict], [])
