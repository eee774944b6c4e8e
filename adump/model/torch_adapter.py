"""The adapter for PyTorch tensors, on any device."""

from typing import Any

import torch

from adump.model import dtypes
from adump.model.dtypes import Array

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Any) -> Array:
    host = tensor.detach().resolve_conj().resolve_neg().cpu()
    dtype = dtypes.stored_dtype(_name(host))
    if dtype.isbuiltin != 1:  # torch cannot hand NumPy the types of ml_dtypes
        host = host.view(_INTEGERS[dtype.itemsize])
    array: Array = host.numpy().view(dtype)
    return array


def describe(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    return _name(tensor), tuple(tensor.shape), str(tensor.device)


def overlaps(tensor: Any, other: Any) -> bool:
    return bool(tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr())


def held_bytes(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes())


def fill(tensor: Any, element: bytes) -> None:
    tensor.detach().copy_(torch.frombuffer(bytearray(element), dtype=tensor.dtype).reshape(()))
