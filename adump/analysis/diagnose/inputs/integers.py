"""Integer inputs taken wrongly: indices, lengths and packed weights."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.indexing import tiles
from adump.analysis.diagnose.inputs.unknowns import run_with_gaps
from adump.analysis.diagnose.inputs.values import Change, changed
from adump.model import dtypes
from adump.model.dtypes import Array

KIND = "wrong index"


def misread(call: Call) -> Iterator[Hypothesis[Call]]:
    for operand in (x for x in call.operands if x.is_index):
        values = operand.values
        for text, change in _changes(values, call.lengths()):
            other = np.asarray(change(values))
            if not np.array_equal(other, values):
                yield changed(KIND, text, [operand], partial(_typed, change))
                predict = partial(_partly_valid, operand.slot, change)
                yield Hypothesis(KIND, f"{operand.name} is {text}", predict, operand.name)
        yield from _packed(call, operand)
        yield from _bounded(call, operand)
        yield from _negative(call, operand)
        for table in call.operands:
            yield from _indirect(operand, table)


def _typed(change: Change, values: Array) -> Array:
    return change(values).astype(values.dtype)


def _partly_valid(slot: int, change: Change, call: Call) -> Array:
    """Indices that leave the range of the true ones may read anything."""
    values = call.inputs[slot].values
    other = change(values)
    known = (other >= min(values.min(), 0)) & (other <= values.max())
    if known.all():
        raise NoPrediction
    return run_with_gaps(call, {slot: (np.where(known, other, values).astype(values.dtype), known)})


def _changes(values: Array, lengths: list[int]) -> Iterator[tuple[str, Change]]:
    top = int(values.max())
    yield "one too high (off by one)", lambda i: i.astype(np.int64) + 1
    yield "one too low (off by one)", lambda i: i.astype(np.int64) - 1
    yield "one too low (off by one), and clamped at 0", lambda i: np.maximum(i, 1) - 1
    yield "clamped one short of its largest value (off by one)", lambda i: np.minimum(i, top - 1)
    yield "ignored, as if all zero", np.zeros_like
    yield "ignored, as if all one", np.ones_like
    yield "ignored, as if all its largest value", lambda i: 0 * i + top
    yield "inverted, as a mask", lambda i: i == 0
    yield "ignored: the position is used, with no lookup", _positions
    yield "ignored: the position along its last axis is used", lambda i: _positions(i) % i.shape[-1]
    yield (
        "sorted, but what goes with it is not permuted",
        lambda i: np.sort(i.ravel()).reshape(i.shape),
    )
    if values.ndim:
        yield "taken as its inverse permutation: scatter and gather are swapped", np.argsort
    if values.itemsize == 8:
        yield (
            "int64, but read as int32",
            lambda i: i.ravel().view(np.int32)[: i.size].reshape(i.shape),
        )
    for name in ("int8", "uint8", "int16", "uint16"):
        yield f"cast to {name}, where it overflows and wraps", partial(_cast, name)
    for name in ("bfloat16", "float16", "float32"):
        yield f"rounded to {name}, which loses precision", partial(_cast, name)
    for length in lengths:
        yield f"clamped to {length - 1}, by the wrong length", partial(np.minimum, length - 1)
    for tile in tiles(top + 1, lengths):
        yield (
            f"rounded down to whole tiles of {tile}: the tail is missing",
            partial(_tiled, tile, 0),
        )
        yield f"rounded up to whole tiles of {tile}: no mask", partial(_tiled, tile, tile - 1)
        yield f"taken modulo {tile}", partial(_modulo, tile)
        yield f"capped at {tile}: the rest is missing", partial(np.minimum, tile)


def _positions(values: Array) -> Array:
    return np.arange(values.size).reshape(values.shape)


def _cast(name: str, values: Array) -> Array:
    return values.astype(dtypes.stored_dtype(name)).astype(np.int64)


def _tiled(tile: int, extra: int, values: Array) -> Array:
    return (values.astype(np.int64) + extra) // tile * tile


def _modulo(tile: int, values: Array) -> Array:
    return values % tile


def _packed(call: Call, operand: Operand) -> Iterator[Hypothesis[Call]]:
    """Bytes as quantised weights."""
    if operand.values.itemsize > 1:
        return
    for text, change in {
        "unpacked with its two nibbles swapped": lambda b: b << 4 | b >> 4 & 15,
        "unpacked with the low nibble for both": lambda b: b << 4 | b & 15,
        "unpacked with the high nibble for both": lambda b: b >> 4 << 4 | b >> 4 & 15,
        "unpacked with signed and unsigned nibbles confused": lambda b: b.view("u1") ^ 0x88,
    }.items():
        yield changed("wrong type", text, [operand], partial(_typed, change))
    other = "int8" if operand.values.dtype.kind == "u" else "uint8"
    yield changed(
        "wrong type", f"read as {other}: the sign is wrong", [operand], partial(_cast, other)
    )
    # A weight's step, whatever the packing: the result for bytes of 0x11 less that for zeros.
    for step, count in itertools.product((0x11, 1), (1, -1, 8, -8, 128, -128)):
        text = f"each value of {operand.name} is offset by {count:+}: the zero point is wrong"
        yield Hypothesis("input changed", text, partial(_zero_point, operand.slot, step, count))


def _zero_point(slot: int, step: int, count: int, call: Call) -> Array:
    zeros = np.zeros_like(call.inputs[slot].values)
    return np.asarray(
        call.run() + count * (call.run({slot: zeros + step}) - call.run({slot: zeros}))
    )


def _bounded(call: Call, index: Operand) -> Iterator[Hypothesis[Call]]:
    """A bounds check against the wrong length, which reads zeros for valid indices."""
    top = index.values.max()
    for table, limit in itertools.product(call.floats, call.lengths()):
        for axis in (at for at in table.long_axes() if limit <= top < table.shape[at]):
            text = f"{index.name} is masked by the wrong bound: indices from {limit} on read zeros"
            kept = (np.arange(table.shape[axis]) < limit).reshape(
                -1, *[1] * len(table.shape[axis + 1 :])
            )
            yield replace(changed(KIND, "", [table], partial(np.multiply, kept)), text=text)


def _negative(call: Call, index: Operand) -> Iterator[Hypothesis[Call]]:
    if index.values.min() >= 0:
        return
    yield changed(KIND, "clamped at 0 where negative", [index], partial(np.maximum, 0))
    yield changed(KIND, "taken by absolute value where negative", [index], np.abs)
    for table in call.floats:
        for axis in table.long_axes():
            text = f"negative values of {index.name} are not wrapped or skipped: they read before"
            predict = partial(_unwrapped, index.slot, table.slot, axis)
            yield Hypothesis(KIND, f"{text} the start of {table.name}'s axis {axis}", predict)
            text = f"negative values of {index.name} wrap around, and are not skipped"
            yield changed(KIND, text, [index], partial(_modulo, table.shape[axis]))


def _unwrapped(index: int, slot: int, axis: int, call: Call) -> Array:
    """Put what lies before each row of the table behind it, where negative indices count from."""
    table = call.inputs[slot]
    along = [np.arange(side.start, side.stop) for side in table.box]
    along[axis] = np.concatenate([along[axis], along[axis] - len(along[axis])])
    steps = zip(np.ix_(*along), table.memory.strides, strict=True)
    return run_with_gaps(call, {slot: table.memory.load(np.asarray(sum(i * s for i, s in steps)))})


def _indirect(index: Operand, table: Operand) -> Iterator[Hypothesis[Call]]:
    """An input that should be read by position, and is read through the index."""
    if table is index or not index.shape or not table.shape:
        return
    if table.shape[: len(index.shape)] == index.shape or table.shape[0] == index.values.size:
        text = f"{table.name} is gathered through {index.name}, and not read at its own position"
        yield Hypothesis(KIND, text, partial(_gathered, index.slot, table.slot), table.name)


def _gathered(index: int, slot: int, call: Call) -> Array:
    at, table = call.inputs[index].values.ravel(), call.inputs[slot].values
    if table.size % at.size:
        raise NoPrediction
    rows = table.reshape(at.size, -1)
    known = np.broadcast_to(((at >= 0) & (at < at.size))[:, None], rows.shape).reshape(table.shape)
    values = np.where(known, rows.take(at, axis=0, mode="clip").reshape(table.shape), 0)
    return run_with_gaps(call, {slot: (values.astype(table.dtype), known)})
