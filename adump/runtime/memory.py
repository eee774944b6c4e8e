"""A recorded call's tensors as they lay in memory: their offsets, strides and shared buffers.

A kernel that ignores a stride, or that overwrites its own input, is only wrong in that memory.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from adump.kernels.expected import Unchecked
from adump.model import numpy_adapter, poison
from adump.model.dtypes import Array, DType
from adump.model.memory import Footprint
from adump.model.records import TensorType
from adump.model.tensor import Tensor

# A dump's strides are a stranger's numbers. A buffer may take this much, and this many times the
# size of its tensors.
_SPARE_BYTES, _MOST_SHARE = 1 << 30, 64
_ALIGNMENT = 1 << 21  # what is kept of an offset that is too large to rebuild


class Unbuildable(Unchecked):
    """The recorded offsets and strides are impossible, or would take too much memory."""


def _footprint_of(tensor: Tensor) -> Footprint | None:
    """Where a tensor lay. None if the dump does not say, or if it has no plain elements."""
    if not tensor.size or tensor.layout or not (tensor.place or tensor.memory_strides):
        return None
    if (found := Footprint.of(tensor)) is None:
        raise Unbuildable(f"{tensor.title} has an impossible offset or strides")
    return found if found.itemsize == tensor.dtype.itemsize else None


def rebuild(tensors: Sequence[Tensor], poisoned: bool) -> tuple[list[Array], set[Tensor]]:
    """An array for each tensor, and the tensors that were poisoned.

    Inputs hold their values. Outputs and workspaces hold zeros, or else poison if they were
    recorded so or `poisoned` asks for it, and if they overlap no input.
    """
    arrays: dict[Tensor, Array] = {}
    groups: dict[object, dict[Tensor, Footprint]] = defaultdict(dict)
    for tensor in tensors:
        if footprint := _footprint_of(tensor):
            groups[tensor.place.buffer if tensor.place else tensor][tensor] = footprint
        elif tensor.type is TensorType.INPUT:
            arrays[tensor] = tensor.numpy().copy("K")
        else:
            arrays[tensor] = np.zeros(tensor.shape, tensor.dtype)
    for group in groups.values():
        arrays |= _in_one_buffer(group)
    inputs = [arrays[tensor] for tensor in tensors if tensor.type is TensorType.INPUT]
    filled = set()
    for tensor in tensors:
        wanted = tensor.type is not TensorType.INPUT and (poisoned or tensor.poisoned)
        if wanted and not any(np.may_share_memory(arrays[tensor], other) for other in inputs):
            scratch = tensor.type is TensorType.WORKSPACE
            numpy_adapter.fill(arrays[tensor], poison.pattern(tensor.dtype_name, workspace=scratch))
            filled.add(tensor)
    return [arrays[tensor] for tensor in tensors], filled


def _in_one_buffer(group: dict[Tensor, Footprint]) -> dict[Tensor, Array]:
    start, stop = _checked_span(group)
    origin = 0 if start <= _SPARE_BYTES else start - start % _ALIGNMENT
    for tensor, footprint in group.items():
        # Leave room for a kernel that takes the tensor to be contiguous, so that it cannot crash.
        stop = max(stop, footprint.offset + min(_logical_bytes(footprint), _SPARE_BYTES))
        if tensor.surroundings and tensor.surroundings.has_data:
            stop = max(stop, footprint.span[0] + tensor.surroundings.numpy().size)
    buffer = np.zeros(stop - origin, np.uint8)  # the system gives out only the pages that are used
    for tensor, footprint in group.items():
        if tensor.surroundings and tensor.surroundings.has_data:
            around = tensor.surroundings.numpy()
            buffer[footprint.span[0] - origin :][: around.size] = around
    arrays = {t: _view(buffer, origin, footprint, t.dtype) for t, footprint in group.items()}
    # Those without a digest are new results of the replay, and replace what was recorded.
    for tensor in sorted(group, key=lambda tensor: not tensor.digest):
        if tensor.type is TensorType.INPUT:
            store(arrays[tensor], tensor.numpy())
    return arrays


def _checked_span(group: dict[Tensor, Footprint]) -> tuple[int, int]:
    start, stop = _span(group.values())
    held = sum(tensor.nbytes for tensor in group if tensor.has_data)
    if stop - start > _SPARE_BYTES + _MOST_SHARE * held:
        names = " and ".join(tensor.title for tensor in list(group)[:2])
        raise Unbuildable(
            f"the strides and offsets of {names} span {stop - start:,} bytes, which is too much "
            "to rebuild"
        )
    for tensor, footprint in group.items():
        crowded = _logical_bytes(footprint) > _SPARE_BYTES + _MOST_SHARE * (stop - start)
        if crowded and tensor.type is not TensorType.INPUT:
            raise Unbuildable(f"the strides of {tensor.title} leave no room for its elements")
    return start, stop


def _logical_bytes(footprint: Footprint) -> int:
    return math.prod(footprint.shape) * footprint.itemsize


def _span(footprints: Collection[Footprint]) -> tuple[int, int]:
    """The first byte of any of them, and the one after the last."""
    starts, stops = zip(*(footprint.span for footprint in footprints), strict=True)
    return min(starts), max(stops)


def _view(buffer: Array, origin: int, footprint: Footprint, dtype: DType) -> Array:
    """A tensor in `buffer`, which holds the bytes from `origin` on."""
    return np.ndarray(footprint.shape, dtype, buffer, footprint.offset - origin, footprint.strides)


def store(target: Array, values: Array) -> None:
    """Assign `values`, writing a broadcast axis only once."""
    once = (*(slice(None) if step else slice(1) for step in target.strides), ...)
    target[once] = values[once]


def overlaid(read: Tensor, writes: Sequence[tuple[Tensor, Array | None]]) -> Array | None:
    """The values of the input `read`, after the results that it saw got other values.

    `writes` are those results, the oldest first, each with its new values or None if it has none.
    Returns None if the new values do not fit the memory of the old.
    """
    group = {t: found for t in (read, *(made for made, _ in writes)) if (found := _footprint_of(t))}
    if len(group) <= len(writes):
        return None
    made, new = writes[-1]
    if new is not None and (group[made], made.dtype) == (group[read], read.dtype):
        return new
    if any(a is not None and (a.shape, a.dtype) != (t.shape, t.dtype) for t, a in writes):
        return None
    origin, stop = _checked_span(group)
    in_c_order = group[made] == Footprint.at(origin, made.shape, None, made.dtype.itemsize)
    if new is not None and in_c_order and stop - origin == new.nbytes:
        # It only views this result. A loop over its rows must not copy it for each.
        flat = np.ascontiguousarray(new).reshape(-1).view(np.uint8)
        return _view(flat, origin, group[read], read.dtype)
    if not read.has_data:
        raise Unchecked(f"the dump has no data for {read.title}")
    recorded, buffer = np.zeros(stop - origin, np.uint8), np.zeros(stop - origin, np.uint8)
    for memory in (recorded, buffer):
        store(_view(memory, origin, group[read], read.dtype), read.numpy())
    for made, new in writes:
        values = _view(recorded, origin, group[made], made.dtype) if new is None else new
        store(_view(buffer, origin, group[made], made.dtype), values)
    return _view(buffer, origin, group[read], read.dtype)
