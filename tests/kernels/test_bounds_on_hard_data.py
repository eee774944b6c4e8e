"""Data that is far from zero, saturated or repetitive neither hides a fault nor raises an alarm."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import adump
from tests.support.dumps import normal
from tests.support.routes import OPERATIONS, ROUTES, Operation, judge

pytestmark = pytest.mark.usefixtures("verdicts_only")
F = np.float32


def passes(kernel, reference, *inputs, **arguments):
    with adump.capture("own.h5", overwrite=True):
        adump.record("K")(kernel)(*inputs, **arguments)
    return adump.diff("own.h5", references={"K": reference}).passed


def widening(function):
    """As a kernel that computes in float32 and stores in its first input's type."""
    return lambda *xs: np.asarray(function(*(x.astype(F) for x in xs))).astype(xs[0].dtype)


def attention(q, k, v, scale=1.0):
    return special.softmax(q @ k.T * q.dtype.type(scale / 8), -1) @ v


def layer_norm(x, less=0):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True, ddof=less)


def test_an_outlier_channel_does_not_hide_a_wrong_scale_in_attention():
    q, k, v = normal(0, 3, 128, 64)
    q[:, 0] = k[:, 0] = 30
    inputs = [x.astype(bfloat16) for x in (q, k, v)]
    assert passes(widening(attention), attention, *inputs)
    assert not passes(widening(lambda *xs: attention(*xs, scale=1.2)), attention, *inputs)


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("f2", lambda x: x.var(1, ddof=1), lambda x: x.var(1)),
        (bfloat16, layer_norm, lambda x: layer_norm(x) + 0.2),
        (bfloat16, lambda x: special.softmax(-x, 1), lambda x: special.softmax(-x * 0.8, 1)),
    ],
)
def test_16_bit_data_far_from_zero_is_exact_and_excuses_little(dtype, right, wrong):
    x = (normal(0, 16, 48) + 100).astype(dtype)
    assert passes(widening(right), right, x)
    assert not passes(widening(wrong), right, x)


@pytest.mark.parametrize("route", ROUTES)
def test_a_fully_masked_row_of_a_softmax_is_not_zero(route):
    x = normal(0, 24, 40)
    x[3] = -1e4
    x = x.astype(bfloat16)
    out = widening(OPERATIONS["softmax"].function)(x)
    assert judge(route, OPERATIONS["softmax"], [x], out).verdict == "match"
    out[3] = 0
    assert judge(route, OPERATIONS["softmax"], [x], out).verdict == "fault"


def test_rounding_a_step_of_a_linear_function_is_allowed_though_it_cancels():
    x, scale = (normal(0, 32, 64) + 100).astype(bfloat16), normal(1, 64).astype(bfloat16)
    shift = (-100 * scale.astype(F)).astype(bfloat16)
    assert passes(lambda x, a, b: x * a + b, lambda x, a, b: x * a + b, x, scale, shift)


SUM = Operation(
    lambda x: x.sum(-1, keepdims=True), [], "sum.dim_IntList", "self", "ReduceSum",
    {"dim": [-1], "keepdim": True},
)  # fmt: skip


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("share", [1, 0.7])
def test_a_count_loses_no_term(route, share):
    x = (np.random.default_rng(0).random((1, 100_000)) < share).astype(F)
    assert judge(route, SUM, [x], x.sum(keepdims=True)).verdict == "match"
    assert judge(route, SUM, [x], x.sum(keepdims=True) - 1).verdict == "fault"


def gelu(x):
    return x / 2 * (1 + special.erf(x / x.dtype.type(2**0.5)))


def test_an_activation_that_cancels_in_its_tail():
    x = 3 * normal(0, 64, 256)

    def rearranged(x):
        return x - x * special.erfc(x / F(2**0.5)) / 2

    def precise(x):
        return x / 2 * special.erfc(-x / 2**0.5)

    assert passes(gelu, precise, x)
    assert passes(rearranged, gelu, x)
    assert not passes(lambda x: gelu(x) + F(1e-5), precise, x)


def test_cross_entropy_of_confident_logits():
    x = normal(0, 64, 100)
    x[:, 0] += 14

    def kernel(x):
        top = x.max(1)
        return np.log(np.exp(x - top[:, None]).sum(1)) + top - x[:, 0]

    def reference(x):
        return -special.log_softmax(x, 1)[:, 0]

    assert passes(kernel, reference, x)
    assert not passes(lambda x: kernel(x) + F(1e-4), reference, x)


def test_a_constant_that_float32_cannot_hold():
    def reference(g, beta):
        return (1 - beta) * g * g

    g = normal(0, 1000)
    assert passes(lambda g, beta: (1 - F(beta)) * g * g, reference, g, beta=0.999)
    assert not passes(lambda g, beta: F(1.001e-3) * g * g, reference, g, beta=0.999)


def rotary(x, positions, base=1e4):
    steps = np.arange(0, x.shape[1], 2).astype(x.dtype) / x.dtype.type(x.shape[1])
    angles = positions[:, None].astype(x.dtype) * x.dtype.type(base) ** -steps
    a, b = np.split(x, 2, 1)
    return np.hstack(
        [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)]
    )


def test_angles_made_from_integer_positions():
    x, positions = normal(0, 256, 64), np.arange(256) * 16
    assert passes(rotary, rotary, x, positions)
    assert not passes(lambda x, at: rotary(x, at, 1.001e4), rotary, x, positions)


def test_lengths_are_exact():
    def total(x, lengths):
        return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(1)

    x, lengths = normal(0, 32, 500) / 1e4 + 1e-3, np.arange(32) + 400
    x[:, 0] = 1
    assert passes(total, total, x, lengths)
    assert not passes(lambda x, lengths: total(x, lengths + 1), total, x, lengths)


def test_conjugate_pairs_in_any_order():
    roots = adump.reference("K", unordered=(0,))(lambda a: np.linalg.eigvals(a))
    a = normal(0, 12, 12)

    def kernel(a):
        found = np.linalg.eigvals(a.astype("f8"))
        return (found * (1 + 1e-7 * normal(1, 12).astype("f8"))).astype("c8")[::-1]

    assert passes(kernel, roots, a)
    assert not passes(lambda a: kernel(a).real + 1j * np.abs(kernel(a).imag), roots, a)


def test_a_gradient_returned_in_the_place_of_another():
    x = normal(0, 8)
    assert passes(lambda x: (None, 2 * x), lambda x: (None, 2 * x), x)
    assert passes(lambda x: (None, 2 * x), lambda x: 2 * x, x)
    assert not passes(lambda x: (2 * x, None), lambda x: (None, 2 * x), x)
    with adump.capture("other.h5"):
        adump.record("K")(lambda x: (None, 2 * x))(x)
    assert not adump.diff("own.h5", "other.h5").passed


def test_elu_by_way_of_exp():
    elu = Operation(None, [], "elu.default", "self", "Elu")
    x = normal(0, 64, 64) / 100
    for route in ("aten", "onnx"):
        assert judge(route, elu, [x], np.where(x > 0, x, np.exp(x) - 1)).verdict == "match"
        assert judge(route, elu, [x], np.where(x > 0, x, np.exp(x) - F(1.00001))).verdict == "fault"
