"""Operators whose weights are packed into a few bits, with a scale for each block of them."""

import numpy as np

from adump.kernels.references.onnx.definitions.table import Loose, Output, defines, plus, uncovered
from adump.model.dtypes import Array

# MatMulNBits' accuracy levels that let a kernel narrow its first input. For the floating ones, the
# most that this changes a value by, relative to it.
_NARROWED, _TO_INT8 = {2: 2.0**-11, 3: 2.0**-8}, 4
_DEVIATIONS = 6  # standard deviations of the error that narrowing makes

# The values of bitsandbytes' two 4-bit codes, by quant_type: FP4 and NF4.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635
    -0.18477343022823334 -0.09105003625154495 0 0.07958029955625534 0.16093020141124725
    0.24611230194568634 0.33791524171829224 0.44070982933044434 0.5626170039176941
    0.7229568362236023 1"""
_CODES = {0: np.concatenate([_FP4, -_FP4]), 1: np.array(_NF4.split(), np.float64)}


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in each byte along the last axis, the lowest bits first."""
    if bits not in (2, 4, 8) or packed.dtype != np.uint8:
        raise uncovered(f"{bits}-bit numbers in {packed.dtype}")
    numbers = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1))


@defines("MatMulNBits", weight_prepacked=(0,))
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    blocks: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Output:
    blocks = np.arange(K) // block_size if blocks is None else blocks[:K]
    steps = _unpacked(b.reshape(N, -1), bits)[:, :K].astype(scales.dtype)
    if zeros is None:
        steps -= 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        steps -= (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, blocks]
    weights = (steps * scales.reshape(N, -1)[:, blocks]).T
    y = plus(a @ weights, bias)
    if accuracy_level in (0, 1):
        return y
    if accuracy_level == _TO_INT8:  # each block of `a` in steps of its largest value over 127
        largest = np.maximum.reduceat(np.abs(a), np.arange(0, K, block_size), -1)
        error = largest[..., np.arange(K) // block_size] / 127 / 2 * (a != 0)
    else:
        error = np.abs(a) * _NARROWED[accuracy_level]
    likely = _DEVIATIONS * np.sqrt(error**2 / 3 @ weights**2)  # each is uniform up to `error`
    caveat = f"accuracy_level={accuracy_level} lets it narrow its input, which widens the bound"
    return Loose.around(y, np.minimum(likely, error @ np.abs(weights)), caveat)


@defines("MatMulBnb4", training_mode=(0,), transB=(1,))
def matmul_bnb4(
    a: Array, b: Array, largest: Array, *, K: int, N: int, block_size: int, quant_type: int
) -> Array:
    codes = _unpacked(b.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]  # the highest bits first
    weights = _CODES[quant_type][codes] * largest.ravel()[np.arange(codes.size) // block_size]
    return np.asarray(a @ weights.reshape(N, K).T.astype(a.dtype))


@defines("GatherBlockQuantized")
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    if data.dtype.name not in ("uint8", "int4", "uint4"):
        raise uncovered(f"a table of {data.dtype}")
    if data.dtype == np.uint8:
        data = _unpacked(data, bits)
        zeros = np.full(scales.shape, 2 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits)
    elif zeros is None:
        zeros = np.zeros(scales.shape)
    blocks = np.arange(data.shape[quantize_axis]) // block_size
    if quantize_axis % data.ndim == gather_axis % data.ndim:
        scales, zeros = (np.take(t, blocks[indices], gather_axis) for t in (scales, zeros))
    else:  # gather first, since the whole table is large
        moved = quantize_axis % data.ndim
        moved += indices.ndim - 1 if moved > gather_axis % data.ndim else 0
        scales, zeros = (
            np.take(np.take(t, indices, gather_axis), blocks, moved) for t in (scales, zeros)
        )
    steps = np.take(data, indices, gather_axis).astype(scales.dtype) - zeros.astype(scales.dtype)
    return np.asarray(steps * scales)
