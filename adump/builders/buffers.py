"""Following the program's buffers: which tensors share one, and which write each has had last.

A framework's hooks see every write to its tensors. Any other buffer may change between two recorded
kernels, so it is compared with its digest whenever it is used, and a change counts as a write that
nobody recorded. Where that would cost too much, its tensors get no version.
"""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from adump.builders.launch import Launch
from adump.model import adapters, digests
from adump.model.info import TensorInfo
from adump.model.location import Buffer, Location, Spot
from adump.model.memory import name_of
from adump.model.numpy_adapter import own_location
from adump.model.records import Place

# Hashing a large buffer for each small slice that a loop takes of it would take quadratic time.
_SMALL_BUFFER, _SMALLEST_SHARE = 1 << 16, 8
_MOST_PARTS = 256  # views of one buffer whose digests are remembered
_MOST_COMPARED = 8  # tensors of a launch that are tested pair by pair for shared memory
_ARRAY, _may_share_memory = np.ndarray, np.may_share_memory


class Buffers:
    """The live buffers that a capture has met. It keeps none of them alive."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._by_owner: dict[int, Buffer] = {}

    def spot(self, tensor: Any) -> Spot | None:
        """Where a tensor is now. None if it has no elements, or no plain memory."""
        if type(tensor) is _ARRAY and tensor.base is None and tensor.size:  # the usual case
            return None if tensor.dtype.hasobject else self.spot_at(tensor, own_location(tensor))
        found = adapters.locate(tensor)
        return None if found is None else self.spot_at(*found)

    def spot_at(self, owner: Any, location: Location) -> Spot:
        buffer = self._by_owner.get(id(owner)) or self._add(owner)
        name = name_of(buffer.names, location.start, location.stop) if buffer.names else ""
        return Spot(buffer, location, buffer.version, name)

    def of(self, owner: Any) -> Buffer | None:
        return self._by_owner.get(id(owner))

    def _add(self, owner: Any) -> Buffer:
        buffer, key = Buffer(next(self._numbers)), id(owner)
        # The callback is no Python function, in which a KeyboardInterrupt would be lost.
        buffer.reference = weakref.ref(owner, partial(self._by_owner.pop, key))
        return self._by_owner.setdefault(key, buffer)

    def live(self) -> list[Buffer]:
        return list(self._by_owner.values())

    def entered(self, launch: Launch) -> None:
        """Give a kernel's arguments their spots, if it is followed or if they need them."""
        if launch.placed or not (launch.followed or _layout_matters(launch.tensors)):
            return
        launch.followed = True
        tensors = [replace(info, spot=self.spot(info.tensor)) for info in launch.tensors]
        spots = [info.spot for info in tensors if info.spot]
        if any(spot.location.borrowed for spot in spots):
            self._join_borrowed(spots)
        launch.tensors = tuple(tensors)

    def left(self, launch: Launch) -> None:
        """Count a kernel's writes. A result that only views one of its inputs is none."""
        if launch.placed or not launch.followed:
            return
        given = {info.spot.buffer for info in launch.tensors if info.spot and not info.type}
        tensors = []
        for info in launch.tensors:
            declared = info.spot
            # Nobody compares the inputs of an excluded kernel, and no comparison can show that
            # a buffer from `empty` was filled.
            if declared and (launch.token is None or declared.buffer.unfilled):
                declared.buffer.lent = True
            joined = declared is not None and declared.version is None
            if info.type and not joined and (spot := self.spot(info.tensor)):
                if declared or spot.buffer not in given:
                    write(spot, launch.order)
                info = replace(info, spot=spot)
            tensors.append(info)
        launch.tensors = tuple(tensors)

    def _join_borrowed(self, found: list[Spot]) -> None:
        """Put arguments that share memory through two owners into one buffer, for this call."""
        found.sort(key=lambda spot: spot.location.base + spot.location.start)
        groups: list[list[Spot]] = []
        for spot in found:
            if groups and any(spot.location.overlaps(other.location) for other in groups[-1]):
                groups[-1].append(spot)
            else:
                groups.append([spot])
        for group in groups:
            if len({spot.buffer for spot in group}) > 1:
                _join(group, Buffer(next(self._numbers)))


def checked_place(spot: Spot, digest: str) -> Place:
    """The place of a tensor that is recorded with `digest`, after a look for unseen writes."""
    buffer, location = spot.buffer, spot.location
    if spot.version is None:
        return Place(buffer.number, location.offset)
    in_doubt = location.borrowed or not buffer.watched
    if not (location.packed and location.nbytes == location.size):
        if digest and buffer.watched and not buffer.unfilled:
            in_doubt |= not _part_is_as_before(spot, digest)
        digest = ""
    if not digest and in_doubt:
        most = _SMALL_BUFFER + _SMALLEST_SHARE * location.nbytes
        if location.size <= most and location.on_host:
            data = memory(location, 0, location.size)
            small = location.size <= digests.CHUNK_BYTES
            digest = digests.small_digest(data) if small else digests.digest([data], len(data))
        elif not buffer.watched:
            return Place(buffer.number, location.offset)
    if digest and digest != buffer.digest:
        if buffer.digest and not spot.written:
            buffer.version += 1
            spot.changed_unseen = not buffer.lent
        buffer.digest = digest
    return Place(buffer.number, location.offset, buffer.version, spot.written)


def _part_is_as_before(spot: Spot, digest: str) -> bool:
    """Whether this view had the same digest earlier in this version. A change counts as a write."""
    buffer, at = spot.buffer, spot.location
    if buffer.parts is None or len(buffer.parts) > _MOST_PARTS:
        buffer.parts = {}
    key = buffer.version, at.start, at.stop, at.packed or at.strides
    before, buffer.parts[key] = buffer.parts.get(key), digest
    # Two views with gaps may differ in their digests although they have one key.
    if before and before != digest and at.packed and not spot.written:
        buffer.version += 1
        buffer.digest, spot.changed_unseen = "", not buffer.lent
    return before == digest


def write(spot: Spot, order: int) -> None:
    """Count a write by the launch of this `order`. All its writes to a buffer make one version."""
    buffer = spot.buffer
    if buffer.writer != order:
        buffer.digest = ""
        buffer.version += 1
        buffer.writer = order
    if spot.version is not None:
        spot.version, spot.written = buffer.version, True
    if buffer.unfilled is not None:
        buffer.unfilled = buffer.unfilled.after_writing(spot.location)


def update_variable(spot: Spot) -> None:
    """Give a spot the name that its memory has got since it was found."""
    spot.variable = name_of(spot.buffer.names, spot.location.start, spot.location.stop)


def relocate(spot: Spot, tensor: Any) -> None:
    """Bring a spot up to date, as its tensor may have moved and its old memory may be gone."""
    found = adapters.locate(tensor)
    if found and spot.version is not None and found[0] is spot.buffer.reference():
        spot.location = found[1]
    else:
        spot.past = True


def write_in_place(changed: Spot, results: list[Spot], order: int) -> None:
    """Count the change of an input. A result that holds the same bytes stands for the write."""
    at = changed.location
    sharing = [spot for spot in results if spot.buffer is changed.buffer]
    if any(spot.written and spot.location.overlaps(at) for spot in sharing):
        return
    write(next((spot for spot in sharing if spot.location == at), changed), order)


def unchecked_place(spot: Spot) -> Place:
    """The place of a tensor that is recorded long after its operator ran."""
    if spot.buffer.watched:
        return Place(spot.buffer.number, spot.location.offset, spot.version, spot.written)
    return Place(spot.buffer.number, spot.location.offset)


def memory(location: Location, start: int, stop: int) -> memoryview:
    """A range of a buffer on the host. Its owner must be alive."""
    data = (ctypes.c_ubyte * (stop - start)).from_address(location.base + start)
    return memoryview(data).cast("B")


def _layout_matters(tensors: Sequence[TensorInfo]) -> bool:
    """False for the common launch, of a few contiguous NumPy arrays that share no memory."""
    if len(tensors) > _MOST_COMPARED:
        return True
    owners = set()
    for info in tensors:
        array = info.tensor
        if type(array) is not _ARRAY or not array.flags.c_contiguous:
            return True
        if array.base is None:
            owners.add(id(array))
    if len(owners) == len(tensors):  # each owns its memory, which is quicker to see
        return False
    pairs = itertools.combinations([info.tensor for info in tensors], 2)
    return any(itertools.starmap(_may_share_memory, pairs))


def _join(group: list[Spot], buffer: Buffer) -> None:
    base = min(spot.location.base for spot in group)
    size = max(spot.location.base + spot.location.size for spot in group) - base
    for spot in group:
        spot.buffer.lent = True
        at, shift = spot.location, spot.location.base - base
        at.base, at.size = base, size
        at.offset, at.start, at.stop = at.offset + shift, at.start + shift, at.stop + shift
        spot.buffer, spot.version = buffer, None
