"""Right kernels pass and wrong ones fail, by every route. Each kernel here is written in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import adump
from tests.support.dumps import info, normal, write
from tests.support.routes import OPERATIONS, ROUTES, judge, rounded

pytestmark = pytest.mark.usefixtures("verdicts_only")
PRODUCT = OPERATIONS["product"]
SUM = replace(
    OPERATIONS["mean"],
    function=lambda x: x.sum(-1, keepdims=True),
    aten_type="sum.dim_IntList",
    aten_arguments={"dim": [-1], "keepdim": True},
)


def factors(kind, terms, dtype="f4"):
    a, b = normal(0, 16, terms), normal(1, terms, 24)
    if kind == "positive":
        a, b = np.abs(a), np.abs(b)
    if kind == "sorted":
        a, b = np.sort(a), np.abs(b)
    if kind == "equal":
        a, b = np.full_like(a, 0.1), np.full_like(b, 1.7)
    if kind == "uneven":
        a, b = a * np.logspace(-3, 3, 16)[:, None], b * np.logspace(-2, 2, 24)
    return a.astype(dtype), b.astype(dtype)


def in_order(a, b):
    return np.cumsum(a[:, :, None] * b, axis=1, dtype="f4")[:, -1]


def truncating(a, b):
    total = np.zeros((len(a), b.shape[1]), "f4")
    for at in range(0, len(b), 8):
        exact = total + a[:, at : at + 8].astype("f8") @ b[at : at + 8]
        total = exact.astype("f4")
        total = np.where(np.abs(total) > np.abs(exact), np.nextafter(total, np.float32(0)), total)
    return total


def split_k(a, b, splits):
    total = np.zeros((len(a), b.shape[1]), a.dtype)
    for x, y in zip(np.split(a, splits, 1), np.split(b, splits), strict=True):
        total = (total.astype("f4") + (x.astype("f4") @ y.astype("f4")).astype(a.dtype)).astype(
            a.dtype
        )
    return total


def verdicts(operation, inputs, output, routes=ROUTES):
    return {str(judge(route, operation, inputs, output).verdict) for route in routes}


@pytest.mark.parametrize("kernel", [np.matmul, in_order, truncating])
@pytest.mark.parametrize("terms", [256, 16384])
@pytest.mark.parametrize("kind", ["normal", "positive", "sorted", "equal", "uneven"])
def test_a_float32_product_may_sum_in_any_order(kind, terms, kernel):
    a, b = factors(kind, terms)
    assert verdicts(PRODUCT, [a, b], kernel(a, b)) == {"match"}


@pytest.mark.parametrize("terms", [256, 4096, 16384])
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("normal", lambda a, b: a.astype("f2").astype("f4") @ b.astype("f2").astype("f4")),
        ("normal", lambda a, b: a[:, 1:] @ b[1:]),
        ("positive", lambda a, b: a[:, 1:] @ b[1:]),
        ("uneven", lambda a, b: (a @ b) * (np.arange(16) > 0)[:, None]),
        ("uneven", lambda a, b: (a @ b) * (np.arange(24) > 0)),
    ],
    ids=["TF32", "a term", "a positive term", "a small row", "a small column"],
)
def test_a_float32_product_may_lose_nothing(kind, kernel, terms):
    a, b = factors(kind, terms)
    assert verdicts(PRODUCT, [a, b], kernel(a, b)) == {"fault"}


def test_one_product_has_one_bound_by_every_route():
    a, b = factors("normal", 1024)
    wrong = a @ b
    wrong[3, 5] += 0.01
    ratios = [judge(route, PRODUCT, [a, b], wrong).ratio for route in ROUTES]
    assert 1 < min(ratios) <= max(ratios) < 1.3 * min(ratios)


@pytest.mark.parametrize("dtype", [bfloat16, "f2"])
@pytest.mark.parametrize("kind", ["normal", "positive", "uneven"])
def test_a_16_bit_product_may_round_its_partial_sums_but_not_every_few_terms(kind, dtype):
    a, b = factors(kind, 4096, "f4")
    a, b = (a / 32).astype(dtype), (b / 32).astype(dtype)
    right = split_k(a, b, 1)
    for output, verdict in [
        (right, "match"),
        (split_k(a, b, 16), "match"),
        (split_k(a, b, 512), "fault"),
        ((right.astype("f4") * 1.01).astype(dtype), "fault"),
    ]:
        assert verdicts(PRODUCT, [a, b], output) == {verdict}


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"mean"}))
def test_a_scale_of_one_percent_in_bfloat16(name):
    operation = OPERATIONS[name]
    inputs = operation.inputs(bfloat16)
    wrong = (operation.function(*(x.astype("f4") for x in inputs)) * 1.01).astype(bfloat16)
    assert verdicts(operation, inputs, wrong) == {"fault"}


@pytest.mark.parametrize("values", [normal(0, 8, 50_000), np.abs(normal(0, 8, 20_000))])
def test_one_term_missing_from_a_long_sum(values):
    routes = ("aten", "user")
    assert verdicts(SUM, [values], np.cumsum(values, -1)[:, -1:], routes) == {"match"}
    assert verdicts(SUM, [values], values[:, :-1].sum(-1, keepdims=True), routes) == {"fault"}


def test_an_overflow_has_one_verdict_by_every_route():
    a = np.full((8, 8), 300, "f2")
    a[0] = 1
    right = rounded(a.astype("f4") @ a.astype("f4"), "f2")
    assert verdicts(PRODUCT, [a, a], right) == {"match"}
    assert (
        "its result overflows float16"
        in adump.diff("run.h5", references={"Own": np.matmul}).notes[0]
    )
    for wrong in (np.full_like(right, np.inf), -right, np.nan_to_num(right)):
        assert verdicts(PRODUCT, [a, a], wrong) == {"fault"}


def attention(q, k, v):
    scores = q @ k.T / np.sqrt(q.shape[1]) + np.triu(np.full((len(q), len(k)), -np.inf), 1)
    return special.softmax(scores, -1) @ v


def online_attention(q, k, v, keys=None):
    """Blocks of 64 keys, with the weights rounded to the inputs' type before they meet v."""
    dtype, (q, k, v) = q.dtype, (x.astype("f4") for x in (q, k, v))
    top, total, out = np.full((len(q), 1), -1e30, "f4"), 0, 0
    for at in range(0, keys or len(k), 64):
        scores = q @ k[at : at + 64].T / np.float32(np.sqrt(q.shape[1]))
        scores[np.arange(len(q))[:, None] < np.arange(at, at + 64)] = -np.inf
        new = np.maximum(top, scores.max(1, keepdims=True))
        weights, decay, top = np.exp(scores - new), np.exp(top - new), new
        total = total * decay + weights.sum(1, keepdims=True)
        out = out * decay + weights.astype(dtype).astype("f4") @ v[at : at + 64]
    return (out / total).astype(dtype)


def own(inputs, output, reference):
    path = write(
        "own.h5",
        info("k", inputs, [*output] if isinstance(output, tuple) else [output], "K"),
        overwrite=True,
    )
    return adump.diff(path, references={"K": reference})


@pytest.mark.parametrize("dtype", [bfloat16, "f2", "f4"])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_online_softmax_attention_as_an_own_kernel(dtype, sharpness):
    q, k, v = normal(0, 3, 512, 32)
    inputs = [x.astype(dtype) for x in (q * sharpness, k, v)]
    assert own(inputs, online_attention(*inputs), attention).passed
    assert not own(inputs, online_attention(*inputs, keys=448), attention).passed


def test_a_narrow_output_buys_one_rounding_and_a_note():
    a, b = factors("normal", 1024)
    once = own([a, b], (a @ b).astype(bfloat16), np.matmul)
    assert once.passed
    assert "narrower than its float32 inputs" in once.notes[0]
    assert not own([a, b], split_k(a.astype(bfloat16), b.astype(bfloat16), 1), np.matmul).passed


def test_an_unstable_reference_excuses_little():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    x = normal(0, 32, 256) + 300
    assert own([x], x.var(1), variance).passed
    assert not own([x], variance(x), variance).passed


def test_a_jump_in_the_reference_is_no_sensitivity():
    x, mask = normal(0, 16, 64), (normal(1, 16, 64) > 0).astype("f4")

    def masked(x, mask):
        return np.where(mask == 1, x, 3 * x)

    assert own([x, mask], masked(x, mask), masked).passed
    assert not own([x, mask], masked(x, mask) * (1 + 1e-4 * normal(2, 16, 64)), masked).passed


def test_a_mask_does_not_hide_a_fault_beside_it():
    x, mask = (
        normal(0, 64, 64).astype(bfloat16),
        np.triu(np.full((64, 64), -1e30), 1).astype(bfloat16),
    )
    wrong = (x.astype("f4") + mask.astype("f4")).astype(bfloat16)
    assert own([x, mask], wrong, np.add).passed
    wrong[2, 1] += 0.25
    assert not own([x, mask], wrong, np.add).passed


def test_an_output_may_be_declared_unordered():
    x = normal(0, 4, 100)

    @adump.reference("K", unordered=(0, 1))
    def largest(x):
        at = np.argsort(-x)[:, :5]
        return np.take_along_axis(x, at, 1), at

    values, at = largest(x)
    assert own([x], (values[:, ::-1], at[:, ::-1]), largest).passed
    assert not own([x], (values[:, ::-1], at), largest).passed
    assert not own([x], (values[:, [0, 0, 2, 3, 4]], at[:, [0, 0, 2, 3, 4]]), largest).passed


def test_a_reference_may_be_a_predicate():
    a = normal(0, 8, 8)
    q, r = np.linalg.qr(a)

    @adump.reference("K", predicate=True)
    def factorises(a, outputs):
        return np.allclose(outputs[0] @ outputs[1], a, atol=1e-5)

    assert own([a], (-q, -r), factorises).passed
    assert "refuses" in own([a], (q, -r), factorises).first_fault.reason
    silent = adump.reference("K", predicate=True)(lambda a, outputs: None)
    assert own([a], (q, r), silent).exit_code == 2
