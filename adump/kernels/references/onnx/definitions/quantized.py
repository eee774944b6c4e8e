"""Operators on 8-bit integers. Each is its floating operator, between a scale and a rounding."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import SINGLE
from adump.kernels.references.onnx.definitions import activations, windows
from adump.kernels.references.onnx.definitions.attention import MASK_VALUE, attention, softmax
from adump.kernels.references.onnx.definitions.normalization import embed_layer_norm
from adump.kernels.references.onnx.definitions.products import fused_gemm
from adump.kernels.references.onnx.definitions.table import (
    ONNX,
    Loose,
    Output,
    defines,
    plus,
    uncovered,
)
from adump.model.dtypes import Array

# A kernel rescales in float32, with a few roundings. They can tip a value that is near a half.
_RESCALING_ERROR = 4 * SINGLE.unit

Zero = Array | None  # a zero point, which is 0 if it is left out


def _centred(x: Array, zero: Zero) -> Array:
    return x.astype(np.float64) - (0 if zero is None else zero.astype(np.float64))


def _real(x: Array, scale: Array, zero: Zero) -> Array:
    return np.asarray(_centred(x, zero) * scale.astype(np.float64))


def _largest(scale: Array) -> Array:
    """The most that a term can be which a kernel forms from an 8-bit input or its zero point."""
    return 256 * np.abs(scale.astype(np.float64))


def _requantized(y: Array, scale: Array, zero: Zero, like: Array, size: Any = 0.0) -> Loose:
    """`y` as integers. `size` is that of the terms which the kernel rounds on its way to `y`."""
    dtype = (like if zero is None else zero).dtype
    if dtype.kind not in "iu":
        raise uncovered(f"an output of {dtype}")
    steps, limits = y / scale, np.iinfo(dtype)
    offset = 0 if zero is None else zero.astype(np.float64)
    slack = _RESCALING_ERROR * (np.abs(steps) + np.abs(offset) + np.abs(size / scale))
    low, values, high = (
        np.clip(np.rint(steps + sign * slack) + offset, limits.min, limits.max).astype(dtype)
        for sign in (-1, 0, 1)
    )
    return Loose(values, low, high)


def _binary(operation: Callable[[Array, Array], Array], *inputs: Any) -> Loose:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, *zero = inputs
    y = operation(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    size = _largest(a_scale) + _largest(b_scale) if operation is np.add else 0.0
    (y_zero,) = zero or [None]
    return _requantized(y, scale, y_zero, a, size)


@defines("QLinearAdd")
def add(*inputs: Array) -> Loose:
    return _binary(np.add, *inputs)


@defines("QLinearMul")
def multiply(*inputs: Array) -> Loose:
    return _binary(np.multiply, *inputs)


@defines("QLinearLeakyRelu")
def leaky_relu(
    x: Array, x_scale: Array, x_zero: Zero, scale: Array, zero: Zero = None, *, alpha: float = 0.01
) -> Loose:
    y = activations.activated(_real(x, x_scale, x_zero), "LeakyRelu", [alpha])
    return _requantized(y, scale, zero, x)


@defines("QLinearSigmoid")
def sigmoid(x: Array, x_scale: Array, x_zero: Zero, scale: Array, zero: Zero = None) -> Loose:
    return _requantized(activations.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x, 1.0)


@defines("QLinearSoftmax")
def quantized_softmax(
    x: Array, x_scale: Array, x_zero: Zero, scale: Array, zero: Zero, *, opset: int, axis: int = -1
) -> Loose:
    real = _real(x, x_scale, x_zero)
    if opset < 13:  # over all axes from `axis` on
        rows = real.reshape(*x.shape[:axis], -1)
        y = softmax(rows).reshape(x.shape)
    else:
        rows = real.swapaxes(axis, -1)
        y = softmax(rows).swapaxes(axis, -1)
    return _requantized(y, scale, zero, x, y * math.sqrt(rows.shape[-1]))


@defines("QLinearWhere")
def where(condition: Array, *inputs: Array) -> Loose:
    return _binary(lambda a, b: np.where(condition, a, b), *inputs)


@defines("QLinearConcat")
def concat(scale: Array, zero: Array, *parts: Array, axis: int) -> Loose:
    reals = [_real(*parts[at : at + 3]) for at in range(0, len(parts), 3)]
    return _requantized(np.concatenate(reals, axis), scale, zero, zero)


def _on_image(operation: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    return np.moveaxis(operation(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else operation(x)


@defines("QLinearAveragePool")
def average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Zero,
    scale: Array,
    zero: Zero = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **placement: Any,
) -> Loose:
    pool = partial(windows.average_pool, count_include_pad=count_include_pad, **placement)
    y = _on_image(pool, _real(x, x_scale, x_zero), channels_last)
    size = _largest(x_scale) * math.prod(placement["kernel_shape"]) ** 0.5 / 4
    return _requantized(y, scale, zero, x, size)


@defines("QLinearGlobalAveragePool")
def global_average_pool(
    x: Array, x_scale: Array, x_zero: Zero, scale: Array, zero: Zero, *, channels_last: int = 0
) -> Loose:
    space = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return _requantized(_real(x, x_scale, x_zero).mean(space, keepdims=True), scale, zero, x)


@defines("QLinearConv")
@defines("QLinearConv", ONNX)
def conv(
    x: Array,
    x_scale: Array,
    x_zero: Zero,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Zero,
    bias: Array | None = None,
    *,
    channels_last: int = 0,
    group: int = 1,
    **placement: Any,
) -> Loose:
    weights = _centred(w, w_zero.reshape(-1, *[1] * (w.ndim - 1)))
    step = (w_scale.astype(np.float64) * x_scale).reshape(-1, *[1] * (w.ndim - 2))
    y = _on_image(
        lambda image: windows.conv(image, weights, bias, group=group, **placement) * step,
        _centred(x, x_zero),
        channels_last,
    )
    return _requantized(y, scale, zero, x)


@defines("QGemm")
def gemm(
    a: Array,
    a_scale: Array,
    a_zero: Zero,
    b: Array,
    b_scale: Array,
    b_zero: Zero = None,
    c: Array | None = None,
    scale: Array | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Output:
    total = fused_gemm(
        _centred(a, a_zero), _centred(b.T if transB else b, b_zero), c, transA=transA
    )
    y: Array = total * alpha * a_scale * b_scale
    return y if scale is None else _requantized(y, scale, zero, a)


@defines("MatMulIntegerToFloat")
def matmul_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Array | None = None,
) -> Array:
    return plus(_centred(a, a_zero) @ _centred(b, b_zero) * a_scale * b_scale, bias)


@defines("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Zero = None, bias: Array | None = None
) -> Loose:
    """`a` is quantized as by DynamicQuantizeLinear, in float32. Any near-tie there may tip."""
    least, most = np.float32(a.min(initial=0)), np.float32(a.max(initial=0))
    scale = np.float64((most - least) / np.float32(255) or 1)

    def steps(error: float) -> Array:
        zero = np.rint(-least / scale * (1 - error))
        quotient = a.astype(np.float64) / scale
        return np.asarray(np.clip(np.rint(quotient + error * np.abs(quotient)), -zero, 255 - zero))

    weights = _centred(b, b_zero)
    low, high = steps(-_RESCALING_ERROR), steps(_RESCALING_ERROR)
    y = plus(steps(0) @ weights * scale * b_scale, bias)
    return Loose.around(y, (high - low) @ np.abs(weights) * scale * np.abs(b_scale))


@defines("QAttention", do_rotary=(0,), past_present_share_buffer=(0,))
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Zero = None,
    w_zero: Zero = None,
    past: Array | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_VALUE,
) -> tuple[Output, Array | None]:
    return attention(
        _real(x, x_scale, x_zero),
        _real(weights, w_scale, w_zero),
        bias,
        mask,
        past,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


@defines("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Array, segment_ids: Array | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Output, ...]:
    """The inputs are five tables, the mask, the tables' scales and their zero points."""
    words, positions, segments, gamma, beta = (
        None if table is None else _real(table, scale, zero)
        for table, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    )
    tables: Any = (words, positions, segments, gamma, beta, inputs[5])
    return embed_layer_norm(ids, segment_ids, *tables, epsilon=epsilon)[:2]
