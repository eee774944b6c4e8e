"""`adump.check` at its edges: bands, zeros, extreme integers, gradients and rough rules."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided

import adump
from adump.checking import narrowing
from adump.checking.cases import Signature
from adump.checking.search import Search
from adump.checking.sweep import Space
from adump.kernels.user_code.loading import load_module
from adump.testing import assert_kernel, assert_matches


@pytest.fixture
def outcomes(monkeypatch):
    """The outcomes of a small sweep, without the time that narrowing them down takes."""
    monkeypatch.setattr(Search, "failures", lambda self: [])

    def sweep(kernel, reference, shapes, sizes=None, **options):
        sizes = sizes or {axis: 9 for axis in "mn" if axis in shapes}
        options = {"layouts": "contiguous", "values": "normal", "isolate": False} | options
        with np.errstate(all="ignore"):
            result = adump.check(kernel, reference, shapes, sizes=sizes, **options)
        return {str(trial.outcome) for trial in result.trials}

    return sweep


def one_more(x):
    return as_strided(x, (len(x) + 1,))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_copy_from_one_band_into_another_is_a_stray_write(outcomes, dtype):
    def copy(x, out):
        one_more(out)[:] = one_more(x)

    assert outcomes(copy, np.copy, "n -> n", dtypes=dtype) == {"stray write"}


def test_rounding_a_band_in_place_is_a_stray_write(outcomes):
    def floor(x):
        np.floor(x, out=x)

    assert outcomes(lambda x: floor(one_more(x)), floor, "n") == {"stray write"}


@pytest.mark.parametrize("extreme", [np.nanmin, np.nanmax])
def test_one_element_too_many_wins_either_comparison_at_any_length(outcomes, extreme):
    found = outcomes(lambda x: extreme(one_more(x)), extreme, "n", {"n": [8, 9]})
    assert found == {"stray read"}


def test_a_narrow_output_is_a_note_and_for_aten_a_fault(outcomes):
    def half(x):
        return np.tanh(x).astype("f2")

    with pytest.warns(adump.AdumpWarning, match="narrower than its float32 inputs"):
        assert_kernel(half, np.tanh, "n", trials=2, isolate=False)
    assert outcomes(half, "aten.tanh", "n") == {"wrong"}
    assert outcomes(half, "aten.tanh", "n", precision="float16") == {"passed"}


def test_only_a_kernel_with_results_can_pass():
    def clip(x):
        np.maximum(x, 0, out=x)

    options = {"sizes": {"n": 9}, "layouts": "contiguous", "isolate": False}
    assert "NOT JUDGED" in repr(adump.check(lambda x: None, lambda x: None, "n", **options))
    assert adump.check(clip, clip, "n", values=["positive", "normal"], **options)


def unit_rows(x, least=0):
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), least)


safe_unit_rows = functools.partial(unit_rows, least=1e-12)


@pytest.mark.parametrize(
    ("kernel", "reference", "values", "outcome"),
    [
        (lambda x: np.copysign(np.ones_like(x), x), np.sign, "partly zero", "wrong"),
        (unit_rows, safe_unit_rows, "zero in rows", "wrong"),
        (safe_unit_rows, unit_rows, "zero in rows", "undefined"),
        (lambda x: 8 - x[:, ::-1].argmax(1), lambda x: x.argmax(1), "zero in rows", "undefined"),
        (np.linalg.inv, np.linalg.inv, "zero in rows", "undefined"),
    ],
)
def test_zeros_are_judged_where_one_answer_is_right(outcomes, kernel, reference, values, outcome):
    assert outcomes(kernel, reference, "m n", values=values) == {outcome}


def test_no_mistake_is_guessed_from_zeros(verdicts_only):
    options = {"sizes": {"m": 3, "n": 5}, "values": ["normal", "zero in rows"], "repeats": 1}
    with np.errstate(all="ignore"):
        result = adump.check(unit_rows, safe_unit_rows, "m n", layouts="contiguous", **options)
    assert result.diagnosis.kind == "zeros"


def mean(a, b):
    return (a >> 1) + (b >> 1) + (a & b & 1)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("kernel", "reference", "outcome"),
    [
        (lambda a, b: (a + b) // 2, mean, "wrong"),
        (lambda a, b: (a.astype("f4") + b.astype("f4")).astype(a.dtype), np.add, "wrong"),
        (mean, lambda a, b: (a + b) // 2, "undefined"),
    ],
)
def test_extreme_integers_are_judged_where_the_reference_holds_them(
    outcomes, dtype, kernel, reference, outcome
):
    options = {"dtypes": dtype, "values": "extreme", "repeats": 1}
    assert outcomes(kernel, reference, "n, n", {"n": 64}, **options) == {outcome}


def test_a_halved_overflow_of_32_bits_is_not_called_one_of_16():
    a = np.arange(2**30, 2**30 + 40 * 999, 999, dtype="i4")
    with pytest.raises(AssertionError) as raised:
        assert_matches((a + a) // 2, a)
    assert "16 bits" not in str(raised.value)


def with_backward(backward):
    """The identity, with this backward pass."""

    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Identity.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return lambda x: Identity.apply(x)


def test_output_gradients_come_in_every_layout(outcomes):
    dense = with_backward(lambda g: g.as_strided(g.shape, (g.shape[1], 1)).clone())
    options = {"framework": "torch", "gradients": True}
    assert outcomes(dense, lambda x: x + 0, "m n", **options) == {"passed", "wrong", "stray read"}
    options["layouts"] = {"output_gradients": "contiguous"}
    assert outcomes(dense, lambda x: x + 0, "m n", **options) == {"passed"}


@pytest.mark.parametrize(
    ("function", "dtype", "scale"),
    [
        (lambda x: F.layer_norm(x, x.shape[1:]), "float32", 1.001),
        (lambda x: x.softmax(-1), "bfloat16", 1.05),
    ],
)
def test_a_backward_pass_may_lose_what_the_references_own_does(outcomes, function, dtype, scale):
    options = {"framework": "torch", "gradients": True, "dtypes": dtype, "repeats": 1}
    options["layouts"] = {"output_gradients": "contiguous"}
    assert outcomes(function, function, "m n", {"m": 500, "n": 2}, **options) == {"passed"}
    scaled = with_backward(lambda gradient: gradient * scale)
    assert outcomes(lambda x: function(scaled(x)), function, "m n", **options) == {"wrong"}


@pytest.mark.parametrize(
    ("cause", "rule"),
    [(lambda n: n > 8, "fails mostly when n > 8"), (lambda n: True, "fails in nearly every case")],
)
def test_one_odd_case_makes_no_clause(cause, rule):
    space = Space(Signature.parse("n"), {"n": None}, ["float32"], ["normal"], {})
    random = np.random.default_rng(0)
    plan = [case for case in space.plan(random) if case.sizes["n"] < 2000]
    odd = plan[0].resized(n=16384 if cause(1) else 4)
    seen = [plan[0].resized(n=9), plan[0].resized(n=10), odd]
    seen += [case for case in plan if case.sizes != odd.sizes]

    def fails(case):
        return cause(case.sizes["n"]) != (case == odd)

    assert narrowing.rule(seen, space, fails, random)[0] == rule


KERNELS = """
def scale(x, factor):
    return x * factor

def right(x):
    return x * 2

checked = []
for looped in [lambda x: x * 3, lambda x: x * 2]:
    checked.append(looped)
"""


def test_a_written_test_names_the_very_kernel(verdicts_only):
    def failed(kernel):
        options = {"sizes": {"n": 2}, "values": "normal", "layouts": "contiguous", "repeats": 1}
        return adump.check(kernel, kernels.right, "n", isolate=False, **options)

    Path("some_kernels.py").write_text(KERNELS)
    kernels = load_module("some_kernels.py")
    kernels.looped = kernels.checked[0]  # as during the first turn of the loop
    with pytest.raises(adump.AdumpError, match="outside any loop"):
        failed(kernels.looped).write_test("test_case.py")
    failed(functools.partial(kernels.scale, factor=3)).write_test("test_case.py")
    test = runpy.run_path("test_case.py")["test_scale"]
    Path("some_kernels.py").write_text(KERNELS.replace("x * factor", "x * (factor - 1)"))
    test()
