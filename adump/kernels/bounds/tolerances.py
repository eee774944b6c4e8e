"""How much error rounding can explain."""

import math

import numpy as np

from adump.model.blocks import sides_within, window
from adump.model.dtypes import Array, Precision
from adump.model.tensor import Tensor

_SAMPLE_RUNS, _SAMPLE_RUN = 32, 256
# Masks and fill values: a few huge numbers, far above everything else.
_MASK_FROM, _MASK_GAP, _MASK_BINS = 9e3, 32, 8


def dot_error(terms: int, unit: float, complex_: bool = False) -> float:
    """The error of a sum of products, relative to the same sum over absolute values.

    The forward bound holds always; for long sums the smaller statistical one is taken.
    """
    count = terms + 2 if complex_ else terms
    strict = count * unit / (1 - count * unit) if count * unit < 1 else math.inf
    return (math.sqrt(2) if complex_ else 1) * min(strict, 8 * math.sqrt(count) * unit)


def default_tolerance(precision: Precision, terms: int = 4096) -> tuple[float, float]:
    """rtol, and atol as a share of the typical magnitude, for sums of up to `terms`.

    Wide types accumulate in their own precision, so the order of a sum matters. Narrow ones
    accumulate in float32 and round once or twice.
    """
    if precision.bits <= 8:
        return 2 * precision.unit, 0.0
    units = 4 if precision.bits < 32 else min(max(8 * math.sqrt(terms), 32), 512)
    return units * precision.unit, units * precision.unit


def sample(tensor: Tensor) -> Array:
    """All values of a small tensor; of a large one, runs from all over it. Always the same."""
    if tensor.size <= _SAMPLE_RUNS * _SAMPLE_RUN:
        return tensor.numpy().ravel()
    if tensor.size <= 1 << 20:  # one read costs less than many
        tensor = Tensor.of(tensor.numpy())
    sides, runs = sides_within(tensor.shape, _SAMPLE_RUN), []
    for number in range(_SAMPLE_RUNS):
        # Even strides would keep hitting one column; the golden ratio scatters them.
        flat = int((number + (number * 0.618) % 1) / _SAMPLE_RUNS * tensor.size)
        index = [int(at) for at in np.unravel_index(flat, tensor.shape)]
        runs.append(tensor.read(window(tensor.shape, index, sides)).ravel())
    return np.concatenate(runs)


def typical_magnitude(tensor: Tensor) -> float:
    """The lower median of the distinct finite magnitudes, leaving out zero and mask values."""
    with np.errstate(all="ignore"):
        values = sample(tensor)
        wide = np.complex128 if "complex" in tensor.dtype_name else np.float64
        sizes = np.unique(np.abs(values.astype(wide)))
        sizes = sizes[np.isfinite(sizes)]
        sampled = sizes.size and values.size < tensor.size
        if sampled and sizes[0] >= _MASK_FROM and _clustered(sizes):
            return 0.0  # the sample may have met nothing but the mask
        if sizes.size > 1 and sizes[-1] >= _MASK_FROM:
            gaps = (sizes[1:] >= _MASK_FROM) & (sizes[1:] / _MASK_GAP > sizes[:-1])
            for cut in np.flatnonzero(gaps) + 1:
                if _clustered(sizes[cut:]):
                    sizes = sizes[:cut]
                    break
    sizes = sizes[sizes > 0]
    return float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0


def _clustered(sizes: Array) -> bool:
    """Whether these are a few values, each perhaps with a little added, and not a spread."""
    return np.unique(np.round(np.log(sizes) * 50)).size <= _MASK_BINS
