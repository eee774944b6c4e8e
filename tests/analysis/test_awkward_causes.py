"""Data and references on which a likely cause is the wrong one."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import adump
from adump.analysis.diagnose import budget
from tests.support.dumps import normal

F = np.float32


def judged(kernel, reference, *inputs):
    with adump.capture("own.h5", overwrite=True):
        adump.record("K")(kernel)(*inputs)
    return adump.diff("own.h5", references={"K": reference}).ops[0]


def truncated(x):
    return (x.view("u4") >> 16).astype("u2").view(bfloat16)


@pytest.mark.parametrize(
    ("kernel", "reference", "shapes", "cause"),
    [
        (
            lambda x: x[:, :16].sum(1),
            lambda x: x.sum(1),
            [(4, 17)],
            "term 16 of the sum is missing",
        ),
        (lambda a, b: a[:, :8] @ b[:8], np.matmul, [(4, 10), (10, 3)], "terms 8..9 of the sum are"),
    ],
)
def test_a_dropped_tail_on_all_ones(kernel, reference, shapes, cause, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 2)
    found = judged(kernel, reference, *(np.ones(shape, F) for shape in shapes)).diagnosis
    assert found.text.startswith(cause)
    assert "run it on random data" in found.limit


def test_a_block_that_was_never_written_shows_on_all_ones():
    def kernel(x):
        return np.where(np.arange(16)[:, None] < 8, 2 * x, 0)

    found = judged(kernel, lambda x: 2 * x, np.ones((16, 12), F)).diagnosis
    assert (found.kind, found.limit) == ("never written", "")


def test_a_truncating_cast_beside_a_reference_that_rounds():
    found = judged(truncated, lambda x: x.astype(bfloat16), normal(0, 32, 64))
    assert found.diagnosis.kind == "truncated"


def test_a_store_that_truncates_is_a_fault_though_each_element_is_within_a_step():
    a, b = normal(0, 2, 32, 32).astype(bfloat16)
    assert judged(np.multiply, np.multiply, a, b).verdict == "match"
    found = judged(lambda a, b: truncated(a.astype(F) * b.astype(F)), np.multiply, a, b)
    assert found.diagnosis.kind == "truncated"


@pytest.mark.parametrize(
    ("rounds", "words"),
    [
        (lambda y: np.sign(y) * np.floor(np.abs(y) + 0.5), "away from zero"),
        (lambda y: np.floor(y + 0.5), "rounded up"),
    ],
)
def test_another_rule_for_ties(rounds, words):
    x = normal(0, 32, 64).astype(bfloat16).astype(F)
    found = judged(lambda x: rounds(16 * x).astype("i1"), lambda x: np.rint(16 * x).astype("i1"), x)
    assert found.diagnosis.kind == "wrong tie"
    assert words in found.diagnosis.text


@pytest.mark.usefixtures("verdicts_only")
def test_quantising_by_the_reciprocal_may_tip_a_tie():
    def reference(x):
        return np.rint(x / (np.abs(x).max(1, keepdims=True) / 127)).astype("i1")

    def kernel(x, top=127):
        x = x.astype(F)
        return np.rint(x * (F(top) / np.abs(x).max(1, keepdims=True))).astype("i1")

    x = normal(0, 64, 256).astype(bfloat16)
    assert (kernel(x) != reference(x.astype("f8"))).any()
    assert judged(lambda x: kernel(x), reference, x).verdict == "match"
    assert judged(lambda x: kernel(x, 126.98), reference, x).verdict == "fault"


def test_a_norms_weight_buys_none_of_a_matrix_units_bias():
    def norm(eps):
        return lambda x, w: x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * w

    x, w = normal(0, 16, 512), normal(1, 512)
    assert judged(norm(1e-6), norm(1e-6), x, w).verdict == "match"
    assert judged(norm(1e-5), norm(1e-6), x, w).verdict == "fault"


def test_the_other_gelu_beside_a_reference_that_cannot_be_traced():
    def reference(x):
        x = np.asarray(x)
        return x * special.ndtr(x)

    def kernel(x):
        return x * (1 + np.tanh(F(0.7978845608) * (x + F(0.044715) * x**3))) / 2

    assert judged(kernel, reference, normal(0, 8, 16)).diagnosis.kind == "wrong GELU"


def test_only_the_axis_whose_borders_are_wrong_is_named():
    def kernel(x):
        return np.where(np.isin(np.arange(12), (0, 11)), normal(1, 10, 12), x)

    with adump.capture("a.h5"):
        adump.record("K")(kernel)(normal(0, 10, 12))
    with adump.capture("e.h5"):
        adump.record("K")(lambda x: x)(normal(0, 10, 12))
    assert "borders of axis 1," in adump.diff("a.h5", "e.h5").ops[0].diagnosis.where


def test_a_bfloat16_scalar_is_a_result_and_an_object_is_not_a_fault():
    x = np.abs(normal(0, 100)).astype(bfloat16)
    assert judged(lambda x: bfloat16(x.astype(F).sum()), np.sum, x).verdict == "match"
    assert judged(lambda x: object(), np.sum, x).verdict == "unchecked"


def test_integers_that_float64_cannot_tell_apart_get_no_explanation():
    for path, last in (("a.h5", 3), ("e.h5", 1)):
        with adump.capture(path):
            adump.record("Hash")(np.array([2**62 + last]).copy)()
    found = adump.diff("a.h5", "e.h5").first_fault.diagnosis
    assert (found.text, "float64" in found.limit) == ("", True)
