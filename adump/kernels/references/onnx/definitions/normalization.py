"""Layer and RMS normalisation, and their fusions with a sum or an embedding."""

import numpy as np

from adump.kernels.references.onnx.definitions.table import (
    ONNX,
    Loose,
    Output,
    defines,
    plus,
    uncovered,
)
from adump.model.dtypes import Array

_FLOAT_OR_DOUBLE = (1, 11)  # as ONNX numbers its types


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(range(x.ndim)[axis], x.ndim))


@defines("SimplifiedLayerNormalization", ONNX, stash_type=_FLOAT_OR_DOUBLE)
@defines("RMSNormalization", ONNX, stash_type=_FLOAT_OR_DOUBLE)
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array]:
    inverse = 1 / np.sqrt(np.mean(x * x, _axes_from(axis, x), keepdims=True) + epsilon)
    return x * inverse * scale, inverse


@defines("LayerNormalization", ONNX, stash_type=_FLOAT_OR_DOUBLE)
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    mean = np.mean(x, _axes_from(axis, x), keepdims=True)
    scaled, inverse = rms_norm(x - mean, scale, axis=axis, epsilon=epsilon)
    return plus(scaled, bias), mean, inverse


@defines("SkipLayerNormalization")
def skip_layer_norm(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = plus(x, skip, bias)
    return *layer_norm(total, gamma, beta, epsilon=epsilon), total


@defines("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array | None, ...]:
    total = plus(x, skip, bias)
    y, inverse = rms_norm(total, gamma, epsilon=epsilon)
    return y, None, inverse, total


def _rows(table: Array, ids: Array) -> Array:
    if (ids < 0).any():
        raise uncovered("negative ids")
    return np.asarray(table[ids])


@defines("EmbedLayerNormalization", mask_index_type=(0, 1))
def embed_layer_norm(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Output, ...]:
    if position_ids is None:
        position_ids = np.arange(ids.shape[1])
    total = _rows(words, ids) + _rows(positions, position_ids)
    if segments is not None and segment_ids is not None:
        total = total + _rows(segments, segment_ids)
    # The schema gives both the place of the first 0 and the number of 1s, which a gap sets apart.
    kept = np.zeros(ids.shape, bool) if mask is None else mask == 1
    count, leading = (np.asarray(a.sum(1), np.int32) for a in (kept, np.cumprod(kept, 1)))
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], Loose(count, leading, count), total
