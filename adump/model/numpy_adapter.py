"""The adapter for NumPy, and for whatever else offers `__array__`."""

from typing import Any

import numpy as np

from adump.model.dtypes import Array, name_of


def to_numpy(tensor: Any) -> Array:
    return np.asarray(tensor)


def describe(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    array = np.asarray(tensor)
    return name_of(array.dtype), array.shape, ""


def overlaps(tensor: Any, other: Any) -> bool:
    return np.may_share_memory(tensor, other)


def held_bytes(tensor: Any) -> int:
    base = getattr(tensor, "base", None)
    return int(getattr(base if isinstance(base, np.ndarray) else tensor, "nbytes", 0))


def fill(tensor: Any, element: bytes) -> None:
    array = np.asarray(tensor, copy=False)
    array[...] = np.frombuffer(element, array.dtype.newbyteorder("<")).reshape(())


def restore(array: Array, device: str) -> Any:
    return None
