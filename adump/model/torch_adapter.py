"""The adapter for PyTorch tensors, on any device."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.location import Location

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_RAW_TYPES = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}  # NumPy reads these names quickest


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide adump's own operators from dispatch modes, subclasses and autocast."""
    hidden = torch._C
    with hidden._DisableTorchDispatch(), hidden.DisableTorchFunction(), hidden._DisableAutocast():
        yield


def is_wrapper(kind: type) -> bool:
    """Whether a tensor subclass defines `__torch_dispatch__`, so its storage cannot be read."""
    return getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH) is not _PLAIN_DISPATCH


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def _backend(device: torch.device) -> Any:
    """The module of an accelerator, such as torch.cuda or torch.npu."""
    return getattr(torch, device.type, None) if is_accelerator(device) else None


def is_capturing_graph(device: torch.device) -> bool:
    """Whether the current stream is building a graph, so that to wait or read is an error."""
    ask = getattr(_backend(device), "is_current_stream_capturing", None)
    return bool(ask and ask())


def synchronize(device: torch.device) -> None:
    """Wait for the current stream only: another may hold a collective that waits for a peer."""
    backend = _backend(device)
    if hasattr(backend, "current_stream") and not is_capturing_graph(device):
        backend.current_stream(device).synchronize()


def inner_tensors(value: Any) -> Iterator[torch.Tensor]:
    """A plain tensor itself, or those inside a subclass that wraps others."""
    if not isinstance(value, torch.Tensor):
        return
    if not is_wrapper(type(value)):
        yield value
    elif hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from inner_tensors(getattr(value, name))


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return tensor if type(tensor) in _PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor of which this rank has only a part, or a term."""
    return local(tensor) is not tensor and not all(
        placement.is_replicate() for placement in getattr(tensor, "placements", ())
    )


def readable(tensor: torch.Tensor) -> Array | None:
    """The values of a tensor, or of this rank's part; None if they cannot be had."""
    try:
        return to_numpy(local(tensor))
    except (ValueError, RuntimeError):
        return None


def scalar(tensor: torch.Tensor) -> float | None:
    values = None if tensor.is_complex() else readable(tensor)
    return None if values is None or values.size != 1 else float(values.item())


def norm(tensor: torch.Tensor) -> float | None:
    """The L2 norm of a tensor, or of this rank's part, summed in float32 or wider."""
    tensor = local(tensor)
    with unobserved(), torch.no_grad():
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if _unreadable(tensor):
            return None
        if tensor.is_floating_point() and tensor.itemsize < torch.float32.itemsize:
            tensor = tensor.float()
        return scalar(torch.linalg.vector_norm(tensor))


def snapshot(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy on the same device, made without the program's knowledge; None if it is unreadable."""
    if _unreadable(tensor) or not torch._C._has_storage(tensor):
        return None
    with unobserved():
        return tensor.detach().clone()


def from_numpy(array: Array) -> torch.Tensor:
    """A CPU tensor with the array's values; it may share memory."""
    name = dtypes.name_of(array.dtype)
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no {name}")
    if not (array.flags.writeable and array.flags.aligned and array.dtype.isnative) or any(
        stride < 0 for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def restore(array: Array, device: str) -> torch.Tensor | None:
    known = device and hasattr(torch, dtypes.name_of(array.dtype))  # NumPy's arrays have no device
    if not known:
        return None
    tensor, buffer = from_numpy(array), array.base
    if isinstance(buffer, np.ndarray) and buffer.ndim == 1 and buffer.dtype == np.uint8:
        # A view of plain bytes keeps its storage offset, which a kernel may wrongly ignore.
        offset, rest = divmod(array.ctypes.data - buffer.ctypes.data, array.itemsize)
        if tensor.data_ptr() == array.ctypes.data and not rest:
            storage = torch.from_numpy(buffer).untyped_storage()
            return tensor.set_(storage, offset, tensor.shape, tensor.stride())
    return tensor


class _Memory:
    """Exposes a CPU tensor's memory to NumPy. `Tensor.numpy` would make it non-resizable."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = storage = tensor.untyped_storage()
        size, address, strides = tensor.itemsize, tensor.data_ptr(), None
        if not address:
            raise ValueError("its storage was freed, or it never had any")
        if tensor.is_contiguous():
            stop = address + tensor.nbytes
        else:
            stop, strides = _span(tensor)[1], tuple([stride * size for stride in tensor.stride()])
        if stop > storage.data_ptr() + storage.nbytes():
            raise ValueError("its storage was freed")
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": _RAW_TYPES[size],
            "shape": tuple(tensor.shape),
            "strides": strides,
        }


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first address of a strided tensor, and the one after its last."""
    strides, address = tensor.stride(), tensor.data_ptr()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return address, address + (last + 1) * tensor.itemsize


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _stored_dtype(dtype: torch.dtype) -> dtypes.DType:
    return dtypes.stored_dtype(_name(dtype))


@cache
def device_name(device: torch.device) -> str:
    return str(device)


def _unreadable(tensor: Any) -> str:
    if type(tensor) not in _PLAIN_TYPES and is_wrapper(type(tensor)):
        return f"it is a {type(tensor).__name__}, which wraps other tensors"
    if tensor.is_meta:
        return "a meta tensor has no values"
    if tensor.is_nested:
        return "it is a nested tensor"
    if not tensor.is_cpu and is_capturing_graph(tensor.device):
        return "a device graph was being captured"
    if tensor.layout is not torch.strided:
        return f"its layout is {tensor.layout}, and not dense"
    dtype = tensor.dtype
    return "" if _name(dtype) in dtypes.ITEMSIZES else f"adump has no type for {dtype}"


def to_numpy(tensor: Any) -> Array:
    with torch._C.DisableTorchFunction():
        if why := _unreadable(tensor):
            raise ValueError(why)
        dtype = _stored_dtype(tensor.dtype)
        if not tensor.numel() or tensor._is_zerotensor():
            return np.zeros(tuple(tensor.shape), dtype)
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            synchronize(tensor.device)
            with unobserved():
                tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        return np.asarray(_Memory(tensor)).view(dtype)


def describe(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    with torch._C.DisableTorchFunction():
        if tensor.is_nested:
            raise ValueError("it is a nested tensor")
        shape = tuple(tensor.shape)
        if torch.SymInt in map(type, shape):
            raise ValueError("its shape is symbolic")
        return _name(tensor.dtype), shape, device_name(tensor.device)


def overlaps(tensor: Any, other: Any) -> bool:
    if _unreadable(tensor) or _unreadable(other):
        return tensor is other
    if tensor.device != other.device or not (tensor.numel() and other.numel()):
        return False
    (start, stop), (other_start, other_stop) = _span(tensor), _span(other)
    return start < other_stop and other_start < stop


def locate(tensor: Any) -> tuple[Any, Location] | None:
    if type(tensor) in _PLAIN_TYPES:
        return _locate(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return None
    with torch._C.DisableTorchFunction():
        return None if is_wrapper(type(tensor)) else _locate(tensor)


def _locate(tensor: torch.Tensor) -> tuple[Any, Location] | None:
    try:
        storage = tensor.untyped_storage()
        base, size, nbytes = storage.data_ptr(), storage.nbytes(), tensor.nbytes
        if not (base and nbytes) or tensor.is_nested:
            return None
        itemsize = tensor.itemsize
        offset = int(tensor.storage_offset()) * itemsize
        if tensor.is_contiguous():
            found = Location(base, size, offset, offset, offset + nbytes, nbytes)
        else:
            strides = tuple([step * itemsize for step in tensor.stride()])
            found = Location.strided(base, size, offset, tensor.shape, strides, itemsize)
    except RuntimeError:  # it is sparse, or has no storage for another reason
        return None
    if tensor.is_conj() or tensor.is_neg():
        found.packed = False
    found.on_host, found.borrowed = tensor.is_cpu, not storage.resizable()
    return (storage, found) if found.stop <= size else None


def held_bytes(tensor: Any) -> int:
    return 0 if _unreadable(tensor) else int(tensor.untyped_storage().nbytes())


def fill(tensor: Any, element: bytes) -> None:
    if why := _unreadable(tensor):
        raise ValueError(why)
    with unobserved():
        value = torch.frombuffer(bytearray(element), dtype=tensor.dtype).reshape(())
        tensor.data.copy_(value)  # through .data, so that autograd sees no new version
