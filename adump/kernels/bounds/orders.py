"""Results whose order along an axis is free, such as those of `topk(sorted=False)`."""

from collections.abc import Sequence

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array


def kernel_order(exact: Sequence[Array], actual: Sequence[Array], axis: int) -> Array | None:
    """The indices along `axis` that put the exact results in the order that the kernel chose.

    The results move together, and the first of them leads the sort. None if the shapes differ.
    """
    shapes = {array.shape for array in (*exact, *actual)}
    if len(shapes) != 1 or not exact[0].ndim:
        return None
    ours, theirs = (
        np.lexsort([_sort_key(array) for array in reversed(side)], axis) for side in (exact, actual)
    )
    return np.take_along_axis(ours, np.argsort(theirs, axis), axis)


def _sort_key(values: Array) -> Array:
    """Complex numbers sort along a slant, since conjugates have equal real parts."""
    wide = dtypes.widen(values)
    return np.asarray((wide * np.exp(1j)).real) if wide.dtype.kind == "c" else wide
