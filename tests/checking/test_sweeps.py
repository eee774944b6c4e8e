"""`adump.check`: what a sweep finds, and how it narrows a failure down."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import adump
from adump.testing import assert_kernel

EXAMPLE = Path(__file__).parents[2] / "examples" / "check_c_kernel.py"
QUICK = {"trials": 24, "repeats": 1}


def double(x):
    return x * 2


def tiled_sum(x):
    return x[: max(len(x) // 8 * 8, 8)].sum()


def total(x):
    return x.sum()


def test_a_tail_has_its_smallest_case_and_its_rule():
    result = adump.check(tiled_sum, total, "n", **QUICK)
    assert (result.passed, result.smallest) == (False, {"n": 9})
    assert result.rule == "fails when n > 8 and n % 8 != 0"
    frame = result.to_frame()
    assert ((frame.outcome == "wrong") == ((frame.n > 8) & (frame.n % 8 != 0)))[
        frame["values"] == "normal"
    ].all()

    result.write_dump("case.h5")
    assert adump.diff("case.h5", references={"tiled_sum": total}).first_fault
    with pytest.raises(adump.AdumpError, match="exists"):
        result.write_dump("case.h5")


def test_the_written_test_fails_until_the_kernel_is_mended():
    source = "right = lambda x: x * 2\ndef kernel(x):\n    return x * (2 + (x.size > 2))\n"
    Path("kernels.py").write_text(source)
    adump.check("kernels.py:kernel", "kernels.py:right", "n", **QUICK).write_test("test_case.py")
    test = runpy.run_path("test_case.py")["test_kernel"]
    with pytest.raises(AssertionError, match="wrong"):
        test()
    Path("kernels.py").write_text(source.replace("x.size > 2", "False"))
    test()


def test_a_seed_decides_the_trials():
    def cases(seed):
        return [t.case for t in adump.check(double, double, "a b", trials=8, seed=seed).trials]

    assert cases(1) == cases(1) != cases(2)


def test_values_far_from_zero_break_a_one_pass_variance():
    def variance(x):
        return (x * x).mean() - x.mean() ** 2

    result = adump.check(variance, np.var, "n", sizes={"n": 64}, layouts="contiguous", repeats=1)
    assert "far above zero" in result.rule


def test_a_refusal_is_no_fault_but_is_told():
    def even_only(x):
        if len(x) % 2:
            raise ValueError("the length must be even")
        return x * 2

    with pytest.warns(adump.AdumpWarning, match="refused when n % 2 != 0"):
        assert assert_kernel(even_only, double, "n", **QUICK).refused
    assert not adump.check(even_only, double, "n", strict=True, **QUICK)
    assert not adump.check(even_only, double, "n", sizes={"n": 3})


def test_a_function_makes_the_inputs():
    def inputs(rows, rng, draw):
        return draw(rows, 4), rng.integers(rows, size=5)

    def gather(table, index):
        return table[index.astype(np.int8)]

    result = adump.check(gather, lambda table, index: table[index], inputs=inputs, **QUICK)
    assert result.smallest["rows"] > 128


def changes_its_input(x, out):
    x *= 2
    out[...] = x


def adds_to_its_output(x, out):
    out += x * 2


def races(x, out, calls=[]):  # noqa: B006
    calls.append(0)
    out[...] = x * (2 + (len(calls) % 7 % 2))


def hangs(x, out):
    time.sleep(60)


@pytest.mark.parametrize(
    ("kernel", "kind", "words"),
    [
        (changes_its_input, "changed input", "its input x"),
        (adds_to_its_output, "uninitialised", "reads out before it writes it"),
        (races, "race", "equal inputs gave other results"),
        (hangs, "hang", "did not return"),
    ],
)
def test_guards(kernel, kind, words):
    options = {"sizes": {"n": 5}, "values": "normal", "layouts": "contiguous"}
    timeout = 0.01 if kernel is hangs else 30
    result = adump.check(kernel, double, "n -> n", timeout=timeout, **options)
    assert result.failures[0].kind == kind
    assert words in result.diagnosis.text


def test_a_wrong_backward_pass():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    options = {"framework": "torch", "sizes": {"n": 9}, "trials": 2, "repeats": 1}
    assert adump.check(lambda x: Square.apply(x), torch.square, "n", **options)
    assert adump.check(lambda x: x * x, lambda x: x.square(), "n", gradients=True, **options)
    wrong = adump.check(lambda x: Square.apply(x), lambda x: x * x, "n", gradients=True, **options)
    assert wrong.failures[0].backward


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": "m; k"}, "shapes is"),
        ({"shapes": "rows", "sizes": {"row": 3}}, "Did you mean 'rows'"),
        ({"shapes": "n", "dtypes": "flaot32"}, "a dtype"),
        ({"shapes": "n", "gradients": True}, "framework"),
        ({}, "give the axes"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(adump.AdumpError, match=words):
        adump.check(double, double, **options)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize(
    ("bug", "kind", "rule"),
    [
        ("tail", "unwritten", "subcarrier > 32 and subcarrier % 32 != 0"),
        ("stride", "stray read", "x is padded or transposed"),
        ("out_of_bounds", "stray write", "subcarrier % 4 != 0"),
        ("workspace", "uninitialised", "in every case"),
        ("crash", "crash", "batch > 64"),
    ],
)
def test_each_bug_of_the_c_example_is_found(example, bug, kind, rule):
    failure = example["check"](bug, trials=30).failures[0]
    assert failure.kind == kind
    assert rule in failure.rule
    if bug == "crash":
        with adump.open(failure.saved) as dump:
            assert dump.ops[0].inputs[0].numpy().shape == (65, 2, 1)


def test_the_right_c_kernel_passes():
    done = subprocess.run([sys.executable, EXAMPLE, "none"], capture_output=True, text=True)
    assert "PASS" in done.stdout, done.stderr
