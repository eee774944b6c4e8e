"""An input read at wrong addresses: other strides, another index, an offset that wraps."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call, Operand, names, subject
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.unknowns import run_with_gaps
from adump.analysis.diagnose.output import tiles
from adump.analysis.diagnose.output.stores import stored
from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array

# From the indices along each axis of an input, and its true strides, to the offsets that are read.
Address = Callable[[list[Array], Shape], Array]
Group = Sequence[Operand]

_MOST_PERMUTED_AXES = 5
_MOST_PITCHES = 400
_MOST_SLICES = 64
_FEWEST_LOCATED = 16


def _misread(addresses: Mapping[int, Address], call: Call) -> Array:
    loads = {}
    for slot, address in addresses.items():
        operand = call.inputs[slot]
        indices = [np.arange(side.start, side.stop) for side in operand.box]
        loads[slot] = operand.memory.load(address(indices, operand.memory.strides))
    if all(((v == call.inputs[slot].values) | ~known).all() for slot, (v, known) in loads.items()):
        raise NoPrediction  # nothing is known of what it reads wrongly
    return run_with_gaps(call, loads)


def misread(kind: str, text: str, group: Group, address: Address) -> Hypothesis[Call]:
    predict = partial(_misread, {operand.slot: address for operand in group})
    return Hypothesis(kind, f"{subject(group)} read {text}", predict, names(group))


def strided(strides: Shape, indices: list[Array], _: Shape) -> Array:
    return indexing.grid([at * step for at, step in zip(indices, strides, strict=True)])


def _remapped(axis: int, source: Array, indices: list[Array], strides: Shape) -> Array:
    return strided(strides, [source[i] if at == axis else i for at, i in enumerate(indices)], ())


def _through(change: Callable[[Array], Array], indices: list[Array], strides: Shape) -> Array:
    return change(strided(strides, indices, ()))


def layouts(call: Call) -> Iterator[Hypothesis[Call]]:
    """The same buffer, taken to have its axes in another order."""
    for group in call.groups():
        shape, own = group[0].memory.shape, group[0].memory.strides
        long = [axis for axis, n in enumerate(shape) if n > 1]
        if all(operand.memory.strides != c_strides(shape) for operand in group):
            text = f"as if contiguous: its strides {list(own)} are ignored"
            yield misread("wrong stride", text, group, partial(strided, c_strides(shape)))
        for one, other in itertools.combinations(long, 2):
            swapped = list(own)
            swapped[one], swapped[other] = own[other], own[one]
            text = f"transposed: the strides of axes {one} and {other} are swapped"
            yield misread("transposed", text, group, partial(strided, tuple(swapped)))
        for order in itertools.permutations(long) if len(long) <= _MOST_PERMUTED_AXES else ():
            full = [*(axis for axis in range(len(shape)) if axis not in long), *order]
            strides = indexing.strides_in_order(shape, full)
            if any(strides[axis] != own[axis] for axis in long) and list(order) != long:
                text = (
                    f"transposed, in another layout: as {[shape[at] for at in order]} in memory, "
                    f"with strides {list(strides)} and not {list(own)}"
                )
                yield (read := misread("transposed", text, group, partial(strided, strides)))
                if len(shape) == len(call.shape):
                    predict = partial(
                        _also_stored, read, indexing.strides_in_order(call.shape, full)
                    )
                    yield Hypothesis(
                        read.kind, f"{read.text}, and the output is stored so", predict
                    )
        if len(long) > 2:
            text = f"flipped along axes {len(shape) - 2} and {len(shape) - 1} (rotated, reversed)"
            yield misread("permuted", text, group, partial(_flipped_plane, shape))


def _flipped_plane(shape: Shape, indices: list[Array], strides: Shape) -> Array:
    flipped = [n - 1 - at for n, at in zip(shape[-2:], indices[-2:], strict=True)]
    return strided(strides, [*indices[:-2], *flipped], ())


def strides(call: Call) -> Iterator[Hypothesis[Call]]:
    """One stride that comes of a padded length, or belongs to another tensor."""
    others = [
        *(tensor.shape for tensor in call.op.outputs),
        *(x.memory.shape for x in call.operands),
    ]
    for group in call.groups():
        memory = group[0].memory
        for axis in (at for at, n in enumerate(memory.shape) if n > 1):
            for stride in indexing.likely_strides(memory.shape, memory.strides, axis, others):
                yield from _with_stride(call, group, axis, stride)


def pitches(call: Call) -> Iterator[Hypothesis[Call]]:
    """Every length that an axis may be taken to have, from the true one outwards."""
    for group in call.groups():
        shape, own = group[0].memory.shape, group[0].memory.strides
        long = sorted((axis for axis, n in enumerate(shape) if n > 1), key=own.__getitem__)
        for inner, axis in itertools.pairwise(long):
            near = sorted(range(1, 2 * shape[inner] + 16), key=lambda n: abs(n - shape[inner]))
            for length in near[1 : _MOST_PITCHES if inner == long[0] else _MOST_PITCHES // 8]:
                yield from itertools.islice(_with_stride(call, group, axis, length * own[inner]), 2)


def _with_stride(call: Call, group: Group, axis: int, stride: int) -> Iterator[Hypothesis[Call]]:
    memory = group[0].memory
    own = memory.strides
    word = indexing.stride_word(len(own), axis, memory.tensor.axes)
    text = f"with {word} of {stride}, not {own[axis]}"
    if axis == len(own) - 2 and stride > own[axis] and own == c_strides(memory.shape):
        told = f"with a row pitch of {own[axis]}, from a buffer whose rows are padded to {stride}"
        yield misread("wrong stride", told, group, partial(_from_padded, own[axis], stride))
    both = (indexing.with_stride(own, axis, stride, outer_too=outer) for outer in (True, False))
    for changed in dict.fromkeys(both):
        yield (read := misread("wrong stride", text, group, partial(strided, changed)))
        if memory.shape == call.shape and axis == len(own) - 2:
            predict = partial(_also_stored, read, changed)
            yield Hypothesis(read.kind, f"{read.text}, and the output is stored so", predict)


def _from_padded(width: int, pitch: int, indices: list[Array], strides: Shape) -> Array:
    """The dump has only the elements, but the kernel's own copy may have had padding too."""
    rows, columns = np.divmod(strided(strides, indices, ()), pitch)
    return np.where(columns < width, rows * width + columns, -1)


def _also_stored(read: Hypothesis[Call], strides: Shape, call: Call) -> Array:
    offsets = [np.arange(n) * step for n, step in zip(call.shape, strides, strict=True)]
    return stored(call, read.predict(call), offsets)


def _axis_groups(call: Call) -> Iterator[dict[Operand, int]]:
    """Axes that one index may run over: of each input, of its like, and of all with that length."""
    seen = []
    for group in call.groups():
        for axis, length in enumerate(group[0].memory.shape):
            if length > 1:
                seen.append(dict.fromkeys(group, axis))
                yield seen[-1]
    for length in dict.fromkeys(n for x in call.operands for n in x.memory.shape if n > 1):
        shared = {
            x: x.memory.shape.index(length) for x in call.operands if length in x.memory.shape
        }
        if shared not in seen:
            yield shared


def _along(axes: Mapping[Operand, int], kind: str, text: str, source: Array) -> Hypothesis[Call]:
    group, (first, axis) = list(axes), next(iter(axes.items()))
    labels, rank = first.memory.tensor.axes, len(first.shape)
    place = f"axis {axis}" if len(set(axes.values())) == 1 else f"their axis of {len(source)}"
    if len(labels) == rank and labels[axis]:
        place += f" ({labels[axis]})"
    elif axis == 0 and rank > 2:
        place += " (the batch)"
    addresses = {x.slot: partial(_remapped, at, source) for x, at in axes.items()}
    text = f"{subject(group)} read along {place} {text}"
    return Hypothesis(kind, text, partial(_misread, addresses), names(group))


def indices(call: Call) -> Iterator[Hypothesis[Call]]:
    """A wrong index along one axis."""
    hints = call.tile_hints()
    for axes in _axis_groups(call):
        first, axis = next(iter(axes.items()))
        for remap in indexing.remaps(first.memory.shape[axis], hints):
            yield _along(axes, *remap)


def missing_offsets(call: Call) -> Iterator[Hypothesis[Call]]:
    """The commonest of those, which are worth trying early when the reference is slow."""
    return (found for found in indices(call) if "offset is missing" in found.text)


def tile_steps(call: Call) -> Iterator[Hypothesis[Call]]:
    """A pointer that moves from tile to tile by the wrong stride, and rows that start too early."""
    for group in call.groups():
        shape, own = group[0].memory.shape, group[0].memory.strides
        for axis, length in enumerate(shape):
            for tile in (n for n in indexing.tiles(length) if n >= 4 and not n & (n - 1)):
                for stride in dict.fromkeys(s for s in (1, *own, *call.shape) if s != own[axis]):
                    text = (
                        f"with a pointer that advances along axis {axis} by {tile} x {stride} for "
                        f"each tile, not {tile} x {own[axis]}: the wrong stride"
                    )
                    yield misread(
                        "wrong stride", text, group, partial(_stepped, axis, tile, stride)
                    )
        for block in (2, 4, 8, 16, 32, 64) if len(shape) > 1 else ():
            if shape[-1] % block:
                text = f"with each row's offset rounded down to a multiple of {block}: misaligned"
                yield misread("shifted", text, group, partial(_aligned, block))
        for kind, text, move in tiles.plane_moves(shape):
            yield misread(kind, f"wrongly: {text}", group, partial(_moved, move))
        if len(shape) > 2 and min(shape[:2]) > 1:
            text = "with axes 0 and 1 (batch and head) decoded the wrong way round from one index"
            yield misread("wrong index", text, group, partial(_decoded, shape))


def _stepped(axis: int, tile: int, stride: int, indices: list[Array], strides: Shape) -> Array:
    offsets = [at * step for at, step in zip(indices, strides, strict=True)]
    offsets[axis] = offsets[axis] + indices[axis] // tile * tile * (stride - strides[axis])
    return indexing.grid(offsets)


def _aligned(block: int, indices: list[Array], strides: Shape) -> Array:
    starts = strided(strides[:-1], indices[:-1], ())[..., None]
    return np.asarray(starts // block * block + indices[-1] * strides[-1])


def _moved(move: tiles.Move, indices: list[Array], strides: Shape) -> Array:
    rows, columns = move(indices[-2][:, None], indices[-1])
    planes = strided(strides[:-2], indices[:-2], ())[..., None, None]
    return np.asarray(planes + rows * strides[-2] + columns * strides[-1])


def _decoded(shape: Shape, indices: list[Array], strides: Shape) -> Array:
    joint = indices[0][:, None] * shape[1] + indices[1]
    outer = joint % shape[0] * strides[0] + joint // shape[0] * strides[1]
    return np.asarray(np.add.outer(outer, strided(strides[2:], indices[2:], ())))


def slices(call: Call) -> Iterator[Hypothesis[Call]]:
    """For each slice of the output, the slice of an input that it was really computed from."""
    for axes in _axis_groups(call):
        first, axis = next(iter(axes.items()))
        length = first.shape[axis]
        if length > _MOST_SLICES or length != first.memory.shape[axis] or length not in call.shape:
            continue
        runs = [
            call.attempt({x.slot: x.values.take([at] * length, own) for x, own in axes.items()})
            for at in range(length)
        ]
        if any(run is None or run.shape != call.shape for run in runs):
            continue
        gaps = np.nan_to_num(np.abs(np.array(runs) - call.actual) / call.scale, nan=1).clip(0, 1)
        for out in (at for at, n in enumerate(call.shape) if n == length):
            others = tuple(at for at in range(len(call.shape)) if at != out)
            best = gaps.sum(axis=tuple(at + 1 for at in others)).argmin(axis=0)
            source = np.where(call.bad.any(axis=others), best, np.arange(length))
            moved = np.flatnonzero(source != np.arange(length))
            shown = [f"{at} takes {source[at]}" for at in moved[:4]]
            if moved.size > len(shown):
                shown.append("...")
            text = f"at wrong indices: {', '.join(shown)}"
            if moved.size:
                found = _along(axes, "wrong index", text, source)
                bits = moved.size * math.log2(length)
                yield Hypothesis(found.kind, found.text, found.predict, found.subject, 2 * bits)


def offsets(call: Call) -> Iterator[Hypothesis[Call]]:
    """The flat offset itself is wrong: its base, or the width of its integer."""
    for group in call.groups():
        memory = group[0].memory
        size, width = memory.size, memory.tensor.dtype.itemsize
        for shift in (-1, 1, -2, 2, -4, 4, -8, 8) if size > 8 else ():
            text = f"at an offset of {shift:+} elements: shifted in memory"
            yield misread("shifted", text, group, partial(_through, partial(np.add, shift)))
        if len(memory.shape) > 1:
            for tile in indexing.tiles(size)[:12]:
                text = f"at offset % {tile}: the tile's offset is missing, so the first is reused"
                yield misread("repeated", text, group, partial(_through, partial(_wrap, tile)))
        for bits in range(7, size.bit_length()):
            limit = 1 << bits
            counts = {bits: "elements", bits + 1: "halves of complex numbers"}
            counts = counts if group[0].values.dtype.kind == "c" else {bits: "elements"}
            counts[bits + width.bit_length() - 1] = "bytes"
            held = [f" ({n}-bit, in {what})" for n, what in counts.items() if n in (8, 16, 32)]
            text = f"through an offset that overflows and wraps at {limit} elements{''.join(held)}"
            yield misread("offset overflow", text, group, partial(_through, partial(_wrap, limit)))
        for name, digits in (("float16", 11), ("float32", 24)):
            if size > 1 << digits:
                text = f"through an offset that is rounded to {name}"
                yield misread(
                    "offset overflow", text, group, partial(_through, partial(_via, name))
                )


def _wrap(modulus: int, offsets: Array) -> Array:
    return offsets % modulus


def _via(name: str, offsets: Array) -> Array:
    return np.asarray(np.nan_to_num(offsets.astype(name), posinf=-1), np.int64)


def signed_offsets(call: Call) -> Iterator[Hypothesis[Call]]:
    for operand in call.floats:
        width = operand.memory.tensor.dtype.itemsize
        for bits, (what, size) in itertools.product((16, 32), (("elements", 1), ("bytes", width))):
            if (limit := (1 << bits - 1) // size) < operand.memory.size:
                text = (
                    f"{operand.name} is read by a {bits}-bit offset in {what}, which overflows: "
                    f"just the results that need its elements from {limit} on are wrong"
                )
                yield Hypothesis("offset overflow", text, partial(_past, operand.slot, limit))


def _past(slot: int, limit: int, call: Call) -> Array:
    """What lies before a buffer is unknown, but just the elements that read it must be wrong."""
    operand = call.inputs[slot]
    indices = [np.arange(side.start, side.stop) for side in operand.box]
    offsets = strided(operand.memory.strides, indices, ())
    surely, maybe = (
        np.isnan(call.run({slot: np.where(beyond, np.nan, operand.values)}))
        for beyond in (offsets.min(axis=-1, keepdims=True) >= limit, offsets >= limit)
    )
    if min(surely.sum(), (~maybe).sum()) < _FEWEST_LOCATED or call.bad[surely].mean() < 0.9:
        raise NoPrediction
    return np.where(maybe, call.actual, call.expected)
