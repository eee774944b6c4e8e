"""What the data says of a long sum's rounding: whole numbers have none, and equal terms more."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adump.kernels.bounds.allowance import Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.model import dtypes
from adump.model.blocks import window
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

SHORT_SUM = 64  # the order of so few terms matters little
_MOST_ALIKE = 1 / 256  # terms further apart than this never count as equal


def adjusted(how: Arithmetic, inputs: Sequence[Tensor], exact: Array) -> Arithmetic:
    """`how`, for these inputs and this exact result."""
    floating = [t for t in inputs if t.has_data and dtypes.is_floating(t.dtype_name)]
    large = [tensor for tensor in floating if tensor.size > SHORT_SUM]
    if how.terms <= SHORT_SUM or not large:
        return how
    with np.errstate(all="ignore"):
        if _adds_exactly(how, floating, exact):
            return replace(how, terms=1)
        # Terms round alike only if they differ by less than the sum's last place.
        gap = min(_MOST_ALIKE, 4 * how.terms * how.accumulator)
        return replace(how, repetitive=all(_repeats(tensor, gap) for tensor in large))


def _adds_exactly(how: Arithmetic, inputs: Sequence[Tensor], exact: Array) -> bool:
    """Whether it adds whole numbers, or their products, and no partial sum can need rounding."""
    if how.narrow or how.kind is Kind.GENERAL or exact.dtype.kind != "f":
        return False
    if how.kind is not Kind.SUM and not all(map(_is_whole, Tensor.of(exact).blocks())):
        return False  # the terms may be a function of the inputs
    largest = how.terms
    for tensor in inputs:
        peak = 1.0
        for block in map(dtypes.widen, tensor.blocks()):
            if not _is_whole(block):
                return False
            peak = max(peak, float(np.abs(block).max(initial=0)))
        largest *= peak
    return max(largest, float(np.abs(exact).max())) * how.accumulator <= 1


def _is_whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _repeats(tensor: Tensor, gap: float) -> bool:
    """Whether, along some axis, most neighbours are within a relative `gap` of each other."""
    side = 8 if len(tensor.shape) > 2 else 32
    box = window(tensor.shape, [n // 2 for n in tensor.shape], [min(n, side) for n in tensor.shape])
    block = dtypes.widen(tensor.read(box))
    for axis in np.flatnonzero(np.array(block.shape) > 1):
        lines = np.moveaxis(block, axis, 0)
        alike = np.abs(lines[1:] - lines[:-1]) < np.abs(lines[1:]) * gap
        if np.count_nonzero(alike) > np.count_nonzero(lines[1:]) / 2:
            return True
    return False
