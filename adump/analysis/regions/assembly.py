"""An input's elements, gathered from the values that were written to its memory."""

import math
from collections.abc import Sequence

import numpy as np

from adump.kernels.expected import Unchecked
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.memory import Footprint
from adump.model.tensor import Tensor

Piece = tuple[Tensor, Array]  # a result as it was recorded, and the values that stand for it

# A dump may claim any place for a tensor, so the memory that is mapped follows the recorded sizes.
_MOST_SPREAD, _SLACK_CELLS = 64, 1 << 24


def assemble(read: Tensor, pieces: Sequence[Piece], whole: bool) -> Array:
    """The values of `read`. `pieces` come oldest first, and fill it if `whole`.

    Raises `Unchecked` if it takes their bytes as another type.
    """
    part = dtypes.part_name(read.dtype_name)
    if any(dtypes.part_name(written.dtype_name) != part for written, _ in pieces):
        raise Unchecked(f"its {read.label} takes the bytes of another type")
    wanted, written, values = _footprint(read), *pieces[-1]
    places = [_footprint(tensor) for tensor, _ in pieces]
    if len(pieces) == 1 and whole and wanted == places[0] and wanted is not None:
        return values
    if wanted is None or None in places or _buffer(read) != _buffer(written):
        return _by_content(read, written, values)
    filled = [(place, array) for place, (_, array) in zip(places, pieces, strict=True) if place]
    if not whole:
        filled.insert(0, (wanted, dtypes.widen(read.numpy())))
    return _by_place(read, wanted, filled, dtypes.ITEMSIZES[part])


def _footprint(tensor: Tensor) -> Footprint | None:
    return Footprint.of(tensor) if tensor.place and tensor.place.version is not None else None


def _buffer(tensor: Tensor) -> int | None:
    return tensor.place.buffer if tensor.place else None


def _by_content(read: Tensor, written: Tensor, values: Array) -> Array:
    """Both have the same stored bytes, perhaps in another shape."""
    if read.shape == written.shape and read.order == written.order:
        return values
    if read.dtype_name != written.dtype_name or read.size != written.size:
        raise Unchecked(f"its {read.label} cannot be traced to the result that it reads")
    stored = values.transpose(written.order).reshape([read.shape[axis] for axis in read.order])
    return stored.transpose(np.argsort(read.order))


def _by_place(
    read: Tensor, wanted: Footprint, filled: list[tuple[Footprint, Array]], unit: int
) -> Array:
    """Lay the values out as the program had them, with a cell for every `unit` bytes."""
    places = [wanted, *(place for place, _ in filled)]
    start, stop = min(p.span[0] for p in places), max(p.span[1] for p in places)
    most = _SLACK_CELLS + _MOST_SPREAD * sum(math.prod(place.shape) for place in places)
    if any(place.unit % unit for place in places) or (stop - start) // unit > most:
        raise Unchecked(f"its {read.label} lies in memory in a way that adump does not follow")
    first, values = filled[0]
    in_order = first == Footprint.at(start, first.shape, None, first.itemsize)
    if len(filled) == 1 and in_order and first.span == (start, stop):
        memory = _parts(np.ascontiguousarray(values)).reshape(-1)
    else:
        memory = np.zeros((stop - start) // unit, values.real.dtype)
        for place, values in filled:
            cells = place.cells(memory, unit, start)
            cells[...] = _parts(values)[tuple(map(slice, cells.shape))]
    cells = wanted.cells(memory, unit, start)
    found = cells[..., 0] + 1j * cells[..., 1] if cells.shape[-1] == 2 else cells[..., 0]
    return found if found.shape == read.shape else np.broadcast_to(found, read.shape)


def _parts(values: Array) -> Array:
    """With a last axis for an element's real parts: two if it is complex, else one."""
    return (
        np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values[..., None]
    )
