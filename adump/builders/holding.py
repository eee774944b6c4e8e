"""Keeping a live tensor for later: as a copy, or as its description alone."""

from dataclasses import replace

from adump.builders.harmless import pass_on_interrupt
from adump.model import adapters, dtypes
from adump.model.info import Keep, TensorInfo
from adump.model.limits import MAX_RANK
from adump.model.sources import ArraySource
from adump.model.tensor import Tensor

# About what the Python objects around one held tensor take.
_OVERHEAD_BYTES = 600


def described(info: TensorInfo, note: str) -> TensorInfo:
    """`info` with its tensor replaced by a description. `note` says why the data is missing."""
    if isinstance(info.tensor, Tensor):
        return info.but(tensor=replace(info.tensor, source=None, note=note))
    try:
        name, shape, device = adapters.adapter_for(info.tensor).describe(info.tensor)
    except Exception as error:
        pass_on_interrupt(error)
        name, shape, device, note = dtypes.BYTES, (0,), "", f"not stored: {error}"
    if name not in dtypes.ITEMSIZES or len(shape) > MAX_RANK:
        name, shape, note = dtypes.BYTES, (0,), f"{note} ({name} {list(shape)})"
    return info.but(tensor=Tensor(name, shape, device=device, note=note))


def copied(info: TensorInfo) -> TensorInfo:
    """`info` with a copy of its tensor as it is now."""
    try:
        tensor = Tensor.of(info.tensor)
        copy = Tensor.of(tensor.numpy().copy("K"))
    except Exception as error:
        pass_on_interrupt(error)
        return described(info, f"not stored: {error}")
    device = described(info, "").tensor.device
    return info.but(tensor=replace(copy, device=device))


def snapshot(info: TensorInfo) -> TensorInfo:
    """`info` with nothing left that the program could change or free."""
    unread = info.details is not None and info.details.keep is Keep.SHAPE
    return (described(info, "") if unread else copied(info)).but(spot=None)


def held_bytes(info: TensorInfo) -> int:
    """How much memory a reference to `info` keeps alive."""
    tensor = info.tensor
    if isinstance(tensor, Tensor):
        return _OVERHEAD_BYTES + (tensor.nbytes if isinstance(tensor.source, ArraySource) else 0)
    return _OVERHEAD_BYTES + adapters.adapter_for(tensor).held_bytes(tensor)
