"""A small input, such as a bias or a scale, that meets the result in the wrong place."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose.call import Call, names, subject
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.unknowns import run_with_gaps
from adump.model.dtypes import Array


def wrong_axis(call: Call) -> Iterator[Hypothesis[Call]]:
    """A vector that is indexed by another axis of the output than its own."""
    for group in call.groups():
        shape = group[0].shape
        if sum(n > 1 for n in shape) != 1 or not all(x.floating for x in group):
            continue
        if len(call.shape) > 1 and max(shape) in call.shape:
            for axis in (at for at, n in enumerate(call.shape) if n > 1):
                text = f"{subject(group)} indexed by axis {axis} of the output: broadcast wrongly"
                predict = partial(_broadcast, [x.slot for x in group], axis)
                yield Hypothesis("wrong broadcast", text, predict, names(group))
                predict = partial(_reshaped, [x.slot for x in group], axis)
                yield Hypothesis("wrong broadcast", text, predict, names(group))
            if len(group) == 1:
                text = f"{subject(group)} indexed by the flat offset modulo its length"
                yield Hypothesis(
                    "wrong broadcast", text, partial(_broadcast, [group[0].slot], None)
                )


def _reshaped(slots: list[int], axis: int, call: Call) -> Array:
    """For a reference that itself broadcasts whatever it is given."""
    side = call.box[axis]
    at = np.arange(side.start, side.stop).reshape(-1, *[1] * (len(call.shape) - axis - 1))
    return run_with_gaps(call, {slot: call.inputs[slot].memory.load(at) for slot in slots})


def _broadcast(slots: list[int], axis: int | None, call: Call) -> Array:
    """For inputs that act on each element alone, as a bias and a scale do."""
    zeros = {slot: 0 * call.inputs[slot].values for slot in slots}
    total = base = call.run(zeros)
    length = call.inputs[slots[0]].memory.size
    if axis is None:
        at = np.arange(base.size).reshape(base.shape) % length
    else:
        side = call.box[axis]
        at = np.arange(side.start, side.stop).reshape(-1, *[1] * (base.ndim - axis - 1))
    for slot in slots:
        values, _ = call.inputs[slot].memory.load(at)
        total = total + (call.run({**zeros, slot: zeros[slot] + 1}) - base) * values
    if call.near(total).all():
        return total
    return np.ma.masked_array(total, np.broadcast_to(at >= length, total.shape))


def too_late(call: Call) -> Iterator[Hypothesis[Call]]:
    """An input that is applied to the finished result, and not inside."""
    for operand in call.floats if len(call.floats) > 1 else ():
        if call.without(operand) is not None:
            continue  # nothing comes after it
        vector = operand.values.ndim == 1
        ranks = range(len(call.shape)) if vector else [0]
        for trailing in ranks:
            for how, verb in ((np.add, "added"), (np.multiply, "multiplied")):
                text = f"{operand.name} is {verb} after the last step (activation), not before it"
                predict = partial(_applied_last, operand.slot, trailing, how)
                yield Hypothesis("wrong order", text, predict, operand.name)


def _applied_last(slot: int, trailing: int, how: np.ufunc, call: Call) -> Array:
    values = call.inputs[slot].values
    placed: Array = values.reshape(values.shape + (1,) * trailing)
    sides = zip(placed.shape[::-1], call.shape[::-1], strict=False)
    if placed.ndim > len(call.shape) or any(own not in (1, full) for own, full in sides):
        raise NoPrediction
    return np.asarray(how(call.run({slot: np.full_like(values, how.identity)}), placed))
