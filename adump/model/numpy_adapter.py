"""The adapter for NumPy, and for whatever else offers `__array__`."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from adump.model.dtypes import Array, name_of
from adump.model.location import Location

_first_byte: Callable[[Any], Any] = ctypes.c_char.from_buffer


def to_numpy(tensor: Any) -> Array:
    return np.asarray(tensor)


def describe(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    array = np.asarray(tensor)
    return name_of(array.dtype), array.shape, ""


def can_change(tensor: Any) -> bool:
    return True


def overlaps(tensor: Any, other: Any) -> bool:
    return np.may_share_memory(tensor, other)


def locate(tensor: Any) -> tuple[Any, Location] | None:
    if not (isinstance(tensor, np.ndarray) and tensor.size) or tensor.dtype.hasobject:
        return None
    owner, base = tensor, tensor.base
    while base is not None:  # `as_strided` puts an object of its own between two arrays
        if isinstance(base, np.ndarray):
            owner = base
        elif not hasattr(base, "__array_interface__"):
            break
        base = getattr(base, "base", None)
    location = whole = own_location(owner)
    if tensor is not owner:
        location = own_location(tensor)
        shift = location.base - whole.base
        location.base, location.size = whole.base, whole.size
        location.offset, location.start = location.offset + shift, shift
        location.stop += shift
    location.borrowed = owner.base is not None
    return (owner, location) if location.start >= 0 and location.stop <= whole.size else None


def own_location(array: Array) -> Location:
    """An array's location in a buffer that has just its own span."""
    flags, nbytes = array.flags, array.nbytes
    if flags.c_contiguous:
        if flags.writeable and array.dtype.kind in "fiub" and array.dtype.isbuiltin == 1:
            address = ctypes.addressof(_first_byte(array))  # three times as fast
        else:
            address = array.ctypes.data
        return Location(address, nbytes, 0, 0, nbytes, nbytes)
    found = Location.strided(array.ctypes.data, 0, 0, array.shape, array.strides, array.itemsize)
    found.base += found.start
    found.size = found.stop = found.stop - found.start
    found.offset, found.start = -found.start, 0
    return found


def held_bytes(tensor: Any) -> int:
    base = getattr(tensor, "base", None)
    return int(getattr(base if isinstance(base, np.ndarray) else tensor, "nbytes", 0))


def fill(tensor: Any, element: bytes) -> None:
    array = np.asarray(tensor, copy=False)
    array[...] = np.frombuffer(element, array.dtype.newbyteorder("<")).reshape(())


def restore(array: Array, device: str) -> Any:
    return None
