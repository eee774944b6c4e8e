"""The pattern that `poison=True` puts in outputs, to show what a kernel never wrote."""

from functools import cache

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array

# A kernel may write any one- or two-byte value by chance, so shorter runs are not reported.
_SHORT_RUN = 16


@cache
def pattern(dtype_name: str, *, workspace: bool = False) -> bytes:
    """The bytes of one element, little-endian. For floats, a NaN that arithmetic never gives.

    A kernel may take a workspace of integers for any floating type, so it is a NaN in all of them.
    """
    part = dtypes.part_name(dtype_name)
    size = dtypes.ITEMSIZES[part]
    if workspace and "int" in part:
        return b"\xff" * size
    if not dtypes.is_floating(part):
        return b"\xa5" * size
    value = b"\xff" if size == 1 else b"\xe5" + b"\xff" * (size - 1)
    return value * (dtypes.ITEMSIZES[dtype_name] // size)


def find(block: Array, dtype_name: str) -> Array:
    """Which elements of `block` still hold the pattern, in either part if they are complex."""
    part = dtypes.part_name(dtype_name)
    size = dtypes.ITEMSIZES[part]
    little = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).reshape(-1)
    word = np.dtype(f"<u{min(size, 8)}")
    same = little.view(word) == np.frombuffer(pattern(part), word)[0]
    found: Array = same.reshape(block.size, block.itemsize // word.itemsize).any(axis=1)
    if size == 1 or (size == 2 and not dtypes.is_floating(part)):
        edges = np.flatnonzero(np.diff(found, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges[edges[:, 1] - edges[:, 0] < _SHORT_RUN]:
            found[start:stop] = False
    return found.reshape(block.shape)
