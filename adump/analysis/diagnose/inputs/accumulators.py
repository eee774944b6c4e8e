"""A sum that is kept in a narrow type as it grows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import rounding
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import ROUNDING_SPARE, Hypothesis
from adump.analysis.diagnose.inputs import terms
from adump.analysis.diagnose.output.carried import carried_over
from adump.model import dtypes
from adump.model.dtypes import Array

_TILES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_NEAR = 0.5  # the median relative error, beyond which rounding is not worth simulating


def accumulate(parts: Array, name: str, *, each_rounded: bool, start: Array | float = 0.0) -> Array:
    """The sum over the first axis, rounded to the type `name` after every step."""
    total = dtypes.round_to(np.zeros_like(parts[0]) + start, name)
    for part in dtypes.round_to(parts, name) if each_rounded else parts:
        total = dtypes.round_to(total + part, name)
    return total


def in_lanes(parts: Array, lanes: int, name: str, *, each_rounded: bool) -> Array:
    """Each of `lanes` keeps a narrow sum of every so many terms, and those are added exactly."""
    padding = np.zeros((-len(parts) % lanes, *parts.shape[1:]))
    rows = np.concatenate([parts, padding]).reshape(-1, lanes, *parts.shape[1:])
    return np.asarray(accumulate(rows, name, each_rounded=each_rounded).sum(axis=0))


def _by_tile(one: terms.Sum, tile: int, name: str, way: str, call: Call) -> Array:
    parts, base = one.terms(call, tile), one.base(call)
    if way == "parts":
        return np.asarray(dtypes.round_to(parts, name).sum(axis=0) + base)
    if way == "from base":
        return accumulate(parts, name, each_rounded=False, start=base)
    return np.asarray(accumulate(parts, name, each_rounded=way == "both") + base)


def _by_lane(one: terms.Sum, lanes: int, name: str, call: Call) -> Array:
    return np.asarray(in_lanes(one.terms(call), lanes, name, each_rounded=False) + one.base(call))


def narrow(call: Call) -> Iterator[Hypothesis[Call]]:
    positive = call.expected.dtype.kind == "f" and (call.actual * call.expected > 0).all()
    if not (np.median(np.abs(call.residual) / call.scale) < _NEAR / 4 or positive):
        return
    names = [n for n in ("bfloat16", "float16") if call.unit <= 8 * dtypes.precision(n).unit]
    for one in terms.sums(call):
        count = one.count(call)
        if one.terms(call).astype(bool).sum(axis=0).max() < 2:
            continue
        for name in names:
            text = f"{rounding.PREFIX}the accumulator is {name}"
            for tile in (n for n in _TILES if n < count):
                step = f"each {tile} terms" if tile > 1 else "each term"
                ways = {"sum": text, "both": text}
                ways["parts"] = f"{rounding.PREFIX}the partial sums are {name}"
                if one.base(call).any():
                    ways["from base"] = text
                for way, words in ways.items():
                    predict = partial(_by_tile, one, tile, name, way)
                    told = f"{words}, rounded after {step} along {one.place(call)}"
                    yield Hypothesis(rounding.KIND, told, predict, spare=ROUNDING_SPARE)
                if tile > 1:
                    told = f"{text}, in each of {tile} lanes along {one.place(call)}"
                    predict = partial(_by_lane, one, tile, name)
                    yield Hypothesis(rounding.KIND, told, predict, spare=ROUNDING_SPARE)


def not_cleared(call: Call) -> Iterator[Hypothesis[Call]]:
    """The accumulator keeps an earlier result, to which a bias had not been added yet."""
    for operand in call.floats:
        base = call.without(operand)
        if base is not None and base.any() and operand.values.size >= max(call.shape):
            for found in carried_over(call, base):
                yield Hypothesis(found.kind, found.text, found.predict, freedom=found.freedom)
