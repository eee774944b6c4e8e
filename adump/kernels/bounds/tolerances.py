"""The default tolerance between two tensors, and the magnitude that it follows."""

import math
from functools import lru_cache

import numpy as np

from adump.model.blocks import Box, Shape, sides_within, window
from adump.model.dtypes import Array, Precision
from adump.model.tensor import Tensor

_SAMPLE_RUNS, _SAMPLE_RUN = 32, 256
# Masks and fill values are a few large numbers, well above everything else. Most are past
# MASK_FROM, but some models use -100.
MASK_FROM, _SMALLEST_MASK, _MASK_GAP, _MASK_BINS = 9e3, 50, 4, 12


def dot_error(terms: int, unit: float, complex_: bool = False) -> float:
    """The error of a sum of products, relative to the same sum over absolute values.

    The forward bound holds always; for long sums the smaller statistical one is taken.
    """
    count = terms + 2 if complex_ else terms
    strict = count * unit / (1 - count * unit) if count * unit < 1 else math.inf
    return (math.sqrt(2) if complex_ else 1) * min(strict, 8 * math.sqrt(count) * unit)


def default_tolerance(precision: Precision) -> tuple[float, float]:
    """rtol, and atol as a share of the typical magnitude.

    Wide types accumulate in their own precision, and 512 units let a sum of 4,096 terms change its
    order. Narrow ones accumulate in float32 and round once or twice.
    """
    if precision.bits <= 8:
        return 2 * precision.unit, 0.0
    units = 4 if precision.bits < 32 else 512
    return units * precision.unit, units * precision.unit


def sample(tensor: Tensor) -> Array:
    """All values of a small tensor; of a large one, runs from all over it. Always the same."""
    if tensor.size <= _SAMPLE_RUNS * _SAMPLE_RUN:
        return tensor.numpy().ravel()
    if tensor.size <= 1 << 20:  # one read costs less than many
        tensor = Tensor.of(tensor.numpy())
    return np.concatenate([tensor.read(box).ravel() for box in _sampled_boxes(tensor.shape)])


@lru_cache(256)
def _sampled_boxes(shape: Shape) -> tuple[Box, ...]:
    sides, runs = sides_within(shape, _SAMPLE_RUN), []
    for number in range(_SAMPLE_RUNS):
        # Even strides would keep hitting one column; the golden ratio scatters them.
        flat = int((number + (number * 0.618) % 1) / _SAMPLE_RUNS * math.prod(shape))
        runs.append(window(shape, [int(at) for at in np.unravel_index(flat, shape)], sides))
    return tuple(runs)


def typical_magnitude(tensor: Tensor) -> float:
    """The median finite magnitude, leaving out zeros and masks.

    It is taken of all values and of the distinct ones, and the lower counts. So neither one large
    value that is common nor many large values that are rare can set it.
    """
    with np.errstate(all="ignore"):
        values = sample(tensor)
        wide = np.complex128 if "complex" in tensor.dtype_name else np.float64
        every = np.sort(np.abs(values.astype(wide)))
        sizes = np.unique(every := every[np.isfinite(every)])
        sampled = sizes.size and values.size < tensor.size
        if sampled and sizes[0] >= MASK_FROM and _clustered(sizes):
            return 0.0  # the sample may have met nothing but the mask
        gaps = (sizes[1:] >= _SMALLEST_MASK) & (sizes[1:] / _MASK_GAP > sizes[:-1])
        for cut in np.flatnonzero(gaps & ((sizes[:-1] > 0) | (sizes[1:] >= MASK_FROM))) + 1:
            if _clustered(sizes[cut:]):
                every, sizes = every[every < sizes[cut]], sizes[:cut]
                break
    medians = [
        side[(side.size - 1) // 2] for side in (every[every > 0], sizes[sizes > 0]) if side.size
    ]
    return float(min(medians, default=0))


def _clustered(sizes: Array) -> bool:
    """Whether these are a few values, each perhaps with a little added, and not a spread."""
    return np.unique(np.round(np.log(sizes) * 50)).size <= _MASK_BINS
