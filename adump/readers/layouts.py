"""Ascend's device layouts, read as the logical tensors that they hold.

Every blocked layout cuts one axis, the channels, into blocks of C0, and keeps C0 as the fastest
axis. So one routine serves them all: it sees the stored bytes under axes of which one counts the
blocks and the last counts within a block, and copies them out a cache-sized part at a time.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from adump.model.blocks import BLOCK_ELEMENTS, Box, Shape, box_shape, boxes, c_strides, whole
from adump.model.digests import bytes_of
from adump.model.dtypes import Array, DType
from adump.model.records import Layout
from adump.model.sources import ArraySource, Source, StridedSource
from adump.model.tensor import Tensor
from adump.model.threads import in_parallel
from adump.readers.overrides import ANY, AXIS_ORDERS
from adump.readers.payloads import is_possible, strided, with_note

_ROWS = 16  # the height of a fractal
_PART_BYTES = 1 << 20
_HELD_BYTES = 4 << 20
_ORDERS_2D = ("NCHW", "NHWC", "HWCN", "CHWN", "CHW", "HWC", "NC", "CN", "C")
_ORDERS_3D = ("NCDHW", "NDHWC", "DHWCN", "DHWNC")

# Each layout's stored axes, slowest first and without C0; here C counts blocks. Then the orders
# that its logical axes may have, the likeliest first.
_BLOCKED = {
    "NC1HWC0": ("NCHW", _ORDERS_2D),
    "NDC1HWC0": ("NDCHW", _ORDERS_3D),
    "FRACTAL_Z": ("CHWN", _ORDERS_2D),
    "FRACTAL_Z_3D": ("DCHWN", _ORDERS_3D),
    "C1HWNCoC0": ("CHWN", _ORDERS_2D),
}
_FRACTAL_NZ = "FRACTAL_NZ"
_FRACTAL_Z = ("FRACTAL_Z", "FRACTAL_Z_3D")


@dataclass(frozen=True, slots=True)
class _Blocking:
    """The stored elements' axes. `order` names the logical axis of each of `lengths` but the first,
    which counts sets of groups, and the last, which is C0; None stands for a unit axis."""

    lengths: Shape
    order: tuple[int | None, ...]
    blocked: int  # the position in `order` of the axis that is cut into blocks
    c0: int
    fractal: bool = False  # whether the last of `order` is padded to whole fractals
    groups: int = 1
    merged: int = 1  # how many groups share one block-diagonal matrix


def to_logical(
    stored: Tensor, key: str = ANY, axes: Mapping[str, Sequence[str]] | None = None
) -> Tensor:
    """The tensor that `stored.layout` describes, or `stored` with a note on why that is unknown.

    `axes` has the user's axis orders. Those under `key` override the layout's; others are defaults.
    """
    layout, axes = stored.layout, axes or {}
    if layout is None or layout.format == "ND":
        return stored
    kept = "so it is kept as stored"
    if layout.format not in (*_BLOCKED, _FRACTAL_NZ, *AXIS_ORDERS):
        return with_note(stored, f"adump cannot convert the layout {layout.format}, {kept}")
    if not stored.has_data and stored.recorded_statistics:
        return with_note(stored, f"its statistics are of the {layout.format} form, with padding")
    if not layout.shape:
        return with_note(stored, f"the dump gives no logical shape for {layout.format}, {kept}")
    candidates = _BLOCKED[layout.format][1] if layout.format in _BLOCKED else AXIS_ORDERS
    candidates = ("",) if layout.format == _FRACTAL_NZ else candidates
    fitting = [order for order in candidates if _fits(stored.shape, replace(layout, axes=order))]
    if not fitting:
        cause = f"{layout.format} {list(stored.shape)} cannot hold the shape {list(layout.shape)}"
        return with_note(stored, f"{cause}, {kept}")
    firm = [*(axes.get(key, ()) if key else ()), *filter(None, [layout.axes])]
    chosen = next((order for order in (*firm, *axes.get(ANY, ())) if order in fitting), None)
    logical = _convert(stored, replace(layout, axes=chosen or fitting[0]))
    if firm and fitting != [""] and firm[0] not in fitting:
        return with_note(logical, f"{firm[0]} does not fit: read as {chosen or fitting[0]}")
    if chosen is None and len(fitting) > 1:
        others = " and ".join(fitting[1:])
        return with_note(logical, f"assumed {fitting[0]}; {others} would fit too: see --axes")
    return logical


def _fits(stored: Shape, layout: Layout) -> bool:
    if not is_possible(layout.shape) or (layout.axes and len(layout.axes) != len(layout.shape)):
        return False
    if layout.format in AXIS_ORDERS:
        lengths = dict(zip(layout.axes, layout.shape, strict=True))
        return len(stored) == len(lengths) and stored == tuple(map(lengths.get, layout.format))
    return _plan(stored, layout) is not None


def _plan(stored: Shape, layout: Layout) -> _Blocking | None:
    if len(stored) < 4 or not (c0 := stored[-1]):
        return None
    if layout.format == _FRACTAL_NZ:
        *batch, m, k = layout.shape if len(layout.shape) > 1 else (1, *layout.shape)
        blocks, rows, last = _ceil(k, c0), _ceil(m, _ROWS), len(layout.shape) - 1
        if stored != (*batch, blocks, rows, _ROWS, c0):
            return None
        order = (*range(len(batch)), last, last - 1 if last else None)
        return _Blocking((1, *batch, blocks, rows * _ROWS, c0), order, len(batch), c0, fractal=True)
    letters = _BLOCKED[layout.format][0]
    n = dict.fromkeys(letters, 1) | dict(zip(layout.axes, layout.shape, strict=True))
    fractal = layout.format in _FRACTAL_Z
    groups, merged = max(layout.groups, 1) if fractal else 1, 1
    if groups > 1:
        ci, (co, rest) = n["C"], divmod(n["N"], groups)
        if rest or not ci * co or layout.format != "FRACTAL_Z":
            return None
        merged = min(math.lcm(math.lcm(ci, c0) // ci, math.lcm(co, _ROWS) // co), groups)
        n["C"], n["N"] = merged * ci, merged * co
    n["C"], sets = _ceil(n["C"], c0), _ceil(groups, merged)
    n["N"] = _ceil(n["N"], _ROWS) * _ROWS if fractal else n["N"]
    lengths = [n[letter] for letter in letters]
    lanes = (c0, c0) if layout.format == "C1HWNCoC0" else (c0,)
    expected = (sets * math.prod(lengths[:-1]), n["N"] // _ROWS, _ROWS) if fractal else lengths
    if stored != (*expected, *lanes):
        return None
    order = tuple(layout.axes.index(x) if x in layout.axes else None for x in letters)
    seen = (sets, *lengths, math.prod(lanes))
    return _Blocking(
        seen, order, letters.index("C"), c0, fractal=fractal, groups=groups, merged=merged
    )


def _convert(stored: Tensor, layout: Layout) -> Tensor:
    def seen_with(strides: Shape) -> StridedSource:
        return strided(_bytes_of(stored), stored.dtype_name, strides, stored.big_endian)

    source: Source
    if layout.format == layout.axes:
        return stored
    if layout.format in AXIS_ORDERS:
        strides = _strides(layout.shape, [layout.axes.index(x) for x in layout.format])
        source = seen_with(strides)
    else:
        plan = _plan(stored.shape, layout)
        assert plan is not None
        seen = seen_with(c_strides(plan.lengths))
        source = _Unblocked(seen, plan, layout.shape, stored.dtype, _PART_BYTES)
        # These strides only tell callers which boxes are cheap to read. If a box is too small to
        # span a whole block of channels, it is cheaper for it to span all the channels.
        order = [axis for axis in plan.order if axis is not None]
        if math.prod(plan.lengths[plan.blocked + 2 :]) > 4 * BLOCK_ELEMENTS:
            order.sort(key=lambda axis: axis == plan.order[plan.blocked])
        strides = _strides(layout.shape, order)
    return replace(
        stored,
        shape=layout.shape,
        source=source if stored.has_data else None,
        strides=strides,
        axes=stored.axes if len(stored.axes) == len(layout.shape) else tuple(layout.axes),
        layout=layout,
        stored=replace(stored, axes=stored.axes if len(stored.axes) == len(stored.shape) else ()),
    )


def _strides(shape: Shape, order: Sequence[int]) -> Shape:
    steps = c_strides(tuple(shape[axis] or 1 for axis in order))
    return tuple(steps[order.index(axis)] for axis in range(len(shape)))


def _bytes_of(stored: Tensor) -> Callable[[int, int], Any]:
    """Reads the stored tensor's bytes as they would lie in C order."""
    source = stored.source
    if isinstance(source, StridedSource) and source.strides == c_strides(stored.shape):
        return source.read

    @cache
    def everything() -> Array:  # for a device tensor that was recorded as a strided view
        read = source.stored if isinstance(source, StridedSource) else stored.read
        return np.frombuffer(bytes_of(read(whole(stored.shape))), np.uint8)

    return lambda start, stop: everything()[start:stop].copy()


@dataclass(frozen=True, slots=True, eq=False)
class _Unblocked:
    stored: Source  # under the axes of `plan.lengths`
    plan: _Blocking
    shape: Shape
    dtype: DType
    part_bytes: int

    def __call__(self, box: Box, /) -> Array:
        result = np.empty(box_shape(box), self.dtype)
        set_bytes = math.prod(self.plan.lengths[1:]) * self.dtype.itemsize
        if not result.size:
            return result
        if self.plan.merged > 1 and set_bytes <= _HELD_BYTES:
            count, (_, side, per_set) = _HELD_BYTES // set_bytes, self._sets(box)
            end = _ceil(side.stop, per_set)
            sets = (
                slice(at, min(at + count, end)) for at in range(side.start // per_set, end, count)
            )
            work = in_parallel(partial(self._copy_sets, result, box), sets)
        else:
            work = in_parallel(self._copy, self._parts(result, box))
        for _ in work:
            pass
        return result

    def _sets(self, box: Box) -> tuple[int, slice, int]:
        """The axis of output channels, the box's side along it, and how many make one set."""
        axis = self.plan.order[-1] or 0
        return axis, box[axis], self.shape[axis] // self.plan.groups * self.plan.merged

    def _copy_sets(self, result: Array, box: Box, sets: slice) -> None:
        """Copy whole sets of groups, reading once the fractals that small groups share."""
        axis, side, per_set = self._sets(box)
        held, first = self.stored((sets, *whole(self.plan.lengths[1:]))), sets.start * per_set
        low, high = max(first, side.start), min(sets.stop * per_set, side.stop)
        target = result[(*[slice(None)] * axis, slice(low - side.start, high - side.start))]
        shifted = (*box[:axis], slice(low - first, high - first), *box[axis + 1 :])
        inner = replace(self, stored=ArraySource(held), part_bytes=sys.maxsize)
        for part in inner._parts(target, shifted):
            inner._copy(part)

    def _parts(self, result: Array, box: Box) -> Iterator[tuple[Array, Box]]:
        """Views that cover `result`, each with the stored box that fills it."""
        plan, at = self.plan, self.plan.blocked + 1
        order = [axis for axis in plan.order if axis is not None]
        units = tuple(None if axis is None else slice(None) for axis in plan.order)
        starts = [0 if axis is None else box[axis].start for axis in plan.order]
        for target, corner in self._groups(result.transpose(order)[units], starts):
            for piece, block, lane in _cut(target, at, corner[at], plan.c0):
                view = np.moveaxis(piece, at + 1, -1)
                origin = (*corner[:at], block, *corner[at + 1 :], lane)
                padding = plan.lengths[-1] / view.shape[-1]
                padding *= _ROWS / min(view.shape[-2], _ROWS) if plan.fractal else 1
                elements = max(int(self.part_bytes / self.dtype.itemsize / padding), 1)
                for part in boxes(view.shape, elements=elements):
                    sides = zip(part, origin, strict=True)
                    yield view[part], tuple(slice(s.start + o, s.stop + o) for s, o in sides)

    def _groups(self, target: Array, starts: list[int]) -> Iterator[tuple[Array, list[int]]]:
        """Views with a first axis for the sets of groups, and where each starts among the stored.

        A group's channels are shifted by its place in its set, so groups of one place go together.
        """
        plan = self.plan
        if plan.groups == 1:
            yield target[None], [0, *starts]
            return
        c, n = (self.shape[axis or 0] for axis in (plan.order[0], plan.order[-1]))
        last, co = target.ndim - 1, n // plan.groups
        for piece, first, row in _cut(target, last, starts[-1], co):
            by_group = np.moveaxis(piece, last, 0)
            for offset in range(min(plan.merged, len(by_group))):
                number, place = divmod(first + offset, plan.merged)
                corner = [number, place * c + starts[0], *starts[1:-1], place * co + row]
                yield by_group[offset :: plan.merged], corner

    def _copy(self, part: tuple[Array, Box]) -> None:
        """Read with the padding, which keeps the read in one piece, and crop in memory."""
        target, (*outer, rows, lanes) = part
        width, height = self.plan.lengths[-1], _ROWS if self.plan.fractal else 1
        low, high = rows.start // height * height, _ceil(rows.stop, height) * height
        block = self.stored((*outer, slice(low, high), slice(0, width)))
        if width != self.plan.c0:
            block = block[..., :: self.plan.c0 + 1]  # the diagonal of a C0 by C0 square
        block = block[..., rows.start - low : rows.stop - low, lanes]
        # NumPy is quickest with plain integers, and with a contiguous run as one element.
        size = self.dtype.itemsize
        run = target.shape[-1] if target.strides[-1] == block.strides[-1] == size else 1
        plain = f"u{size * run}" if size * run in (1, 2, 4, 8) else f"V{size * run}"
        np.copyto(target.view(plain), block.view(plain))


def _cut(array: Array, axis: int, start: int, size: int) -> Iterator[tuple[Array, int, int]]:
    """Split `axis`, which begins at index `start`, into blocks of `size` and places in a block.

    Yields up to three views, since the ends may be partial, each with its first block and place.
    """
    done, length = 0, array.shape[axis]
    while done < length:
        block, place = divmod(start + done, size)
        width = min(size - place, length - done)
        count = (length - done) // size if width == size else 1
        piece = array[(*[slice(None)] * axis, slice(done, done + count * width))]
        shape = (*array.shape[:axis], count, width, *array.shape[axis + 1 :])
        yield piece.reshape(shape, copy=False), block, place
        done += count * width


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
