"""The operators of onnxruntime's blocked layout, which its highest optimisation level emits on x86.

A tensor of shape [batch, channel, *space] is stored as [batch, channel / block, *space, block]. The
model does not say how large a block is, so each definition is told.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adump.kernels.references.onnx.definitions import windows
from adump.kernels.references.onnx.definitions.table import BLOCKED, defines
from adump.model.dtypes import Array

BLOCK_SIZES = (16, 8)  # with AVX-512, and without


def _plain(x: Array, block: int) -> Array:
    return np.moveaxis(x.reshape(len(x), -1, *x.shape[2:], block), -1, 2).reshape(x.shape)


def _blocked(x: Array, block: int) -> Array:
    return np.moveaxis(x.reshape(len(x), -1, block, *x.shape[2:]), 2, -1).reshape(x.shape)


@defines("ReorderInput", BLOCKED)
def reorder_input(x: Array, *, block: int, channels_last: int = 0) -> Array:
    x = np.moveaxis(x, -1, 1) if channels_last else x
    padding = [(0, 0), (0, -x.shape[1] % block), *[(0, 0)] * (x.ndim - 2)]
    return _blocked(np.pad(x, padding), block)


@defines("ReorderOutput", BLOCKED)
def reorder_output(x: Array, *, block: int, channels: int, channels_last: int = 0) -> Array:
    x = _plain(x, block)[:, :channels]
    return np.moveaxis(x, 1, -1) if channels_last else x


@defines("Conv", BLOCKED)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    block: int,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **placement: Any,
) -> Array:
    filters, channels, *kernel = w.shape
    inner = block if channels >= block else 1  # few input channels are not put into blocks
    stored = w.reshape(filters // block, channels // inner, *kernel, inner, block)
    y = windows.conv(
        _plain(x, block) if x.shape[1] >= block else x,
        np.moveaxis(stored, (-1, -2), (1, 3)).reshape(w.shape),
        bias,
        None if addend is None else _plain(addend, block),
        group=group,
        activation=activation,
        activation_params=activation_params,
        **placement,
    )
    return _blocked(y, block)


@defines("MaxPool", BLOCKED, storage_order=(0,))
def max_pool(x: Array, *, block: int, **placement: Any) -> Array:
    return _blocked(windows.max_pool(_plain(x, block), **placement)[0], block)


@defines("AveragePool", BLOCKED)
def average_pool(x: Array, *, block: int, count_include_pad: int = 0, **placement: Any) -> Array:
    y = windows.average_pool(_plain(x, block), count_include_pad=count_include_pad, **placement)
    return _blocked(y, block)


@defines("GlobalMaxPool", BLOCKED)
def global_max_pool(x: Array, *, block: int) -> Array:
    return np.asarray(_plain(x, block).max(tuple(range(2, x.ndim)), keepdims=True))


@defines("GlobalAveragePool", BLOCKED)
def global_average_pool(x: Array, *, block: int) -> Array:
    return np.asarray(_plain(x, block).mean(tuple(range(2, x.ndim)), keepdims=True))
