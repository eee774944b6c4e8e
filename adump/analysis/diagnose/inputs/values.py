"""An input that is read in the right places, but taken for other values."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from adump.analysis.diagnose import rounding, solving, words
from adump.analysis.diagnose.call import Call, Operand, names, subject
from adump.analysis.diagnose.hypothesis import ROUNDING_SPARE, Hypothesis
from adump.analysis.diagnose.output import tiles
from adump.analysis.diagnose.output.values import FUNCTIONS
from adump.kernels.references import quantising
from adump.model import dtypes
from adump.model.dtypes import Array

Change = Callable[[Array], Array]


def _halved(values: Array) -> Array:
    floats = np.ascontiguousarray(values).view(np.float64).ravel()
    return np.asarray(floats[: values.size] + 1j * floats[1 : values.size + 1]).reshape(
        values.shape
    )


def _half_late(values: Array) -> Array:
    return np.asarray(values.imag + 1j * np.roll(values.real, -1))


_FLOATS: tuple[tuple[str, str, Change], ...] = (
    ("input ignored", "ignored (missing, as if zero)", np.zeros_like),
    ("input ignored", "ignored (missing, as if one)", np.ones_like),
    ("negated", "negated: subtracted for added, or the reverse (wrong sign)", np.negative),
    ("input changed", "taken by absolute value", np.abs),
    ("input changed", "squared (applied twice, or a square root is missing)", np.square),
    ("input changed", "taken by square root", np.sqrt),
    ("input changed", "inverted: divided by for multiplied, or the reverse", np.reciprocal),
    ("input changed", "put through exp (or a log is missing)", np.exp),
    ("input changed", "put through log (or an exp is missing)", np.log),
    ("input changed", "truncated to whole numbers", lambda x: np.trunc(x.real)),
    ("input changed", "clamped at zero, as by a ReLU", lambda x: np.maximum(x.real, 0)),
    ("input changed", "taken as 1 minus the value", lambda x: 1 - x),
    ("input changed", "cleared of NaN: a NaN is not propagated", lambda x: np.nan_to_num(x, nan=0)),
    ("input changed", "compared so that NaN is ignored", lambda x: np.where(x != x, -np.inf, x)),
)
_COMPLEX: tuple[tuple[str, str, Change], ...] = (
    ("conjugated", "conjugated", np.conj),
    ("part lost", "taken as real: the imaginary part is ignored", lambda z: z.real + 0j),
    ("part lost", "taken as imaginary: the real part is ignored", lambda z: 1j * z.imag),
    ("shifted", "read one float late: each imaginary part, then the next real", _half_late),
    ("parts swapped", "read with real and imaginary parts swapped", lambda z: 1j * z.conj()),
    ("part lost", "read with the real part for the imaginary too", lambda z: z.real * (1 + 1j)),
    ("part lost", "read with the imaginary part for the real too", lambda z: z.imag * (1 + 1j)),
    ("not interleaved", "indexed in floats, not complex pairs: the stride is halved", _halved),
)
_MASKS: tuple[tuple[str, str, Change], ...] = (
    ("mask changed", "inverted: the mask has the opposite sense", np.logical_not),
    ("mask ignored", "ignored, as if the mask were all true", np.ones_like),
    ("mask ignored", "ignored, as if the mask were all false", np.zeros_like),
)


def _run(slots: Sequence[int], change: Change, call: Call) -> Array:
    return call.run({slot: np.asarray(change(call.inputs[slot].values)) for slot in slots})


def changed(kind: str, text: str, group: Sequence[Operand], change: Change) -> Hypothesis[Call]:
    predict = partial(_run, [operand.slot for operand in group], change)
    return Hypothesis(kind, f"{subject(group)} {text}", predict, names(group))


def mapped(call: Call) -> Iterator[Hypothesis[Call]]:
    for operand in call.operands:
        by_type = {"b": _MASKS, "f": _FLOATS, "c": (*_COMPLEX, *_FLOATS[:3])}
        for kind, text, change in by_type.get(operand.values.dtype.kind, ()):
            yield changed(kind, text, [operand], change)
        if operand.values.dtype.kind == "c":
            for each, length, tile in tiles.plane_layouts(operand.shape):
                for move, text in (
                    (tiles.from_planes, "as real parts, then imaginary parts: not interleaved"),
                    (tiles.as_planes, "with real and imaginary parts de-interleaved twice"),
                ):
                    change = partial(tiles.relaid, move, length, tile)
                    yield changed("not interleaved", f"read in {each} {text}", [operand], change)
        for name in _same_width(operand):
            text = f"read as {name}: the bits of another type"
            yield changed("wrong type", text, [operand], partial(_as_bits, operand, name))
    for one, other in itertools.permutations(call.operands, 2):
        if one.values.size == other.values.size and one.floating == other.floating:
            if one.slot < other.slot:
                text = f"{one.name} and {other.name} are swapped"
                yield Hypothesis(
                    "swapped", text, partial(_taken, {one.slot: other.slot, other.slot: one.slot})
                )
            text = f"{other.name} is read in place of {one.name}"
            yield Hypothesis("swapped", text, partial(_taken, {one.slot: other.slot}))
    small = [x for x in call.floats if x.values.size < call.actual.size]
    for one, other in itertools.permutations(small, 2):
        text = f"{one.name} and {other.name} are both ignored (missing)"
        yield Hypothesis("input ignored", text, partial(_neutral, one.slot, other.slot), "both")


def _same_width(operand: Operand) -> list[str]:
    own = operand.memory.tensor.dtype_name
    return {"bfloat16": ["float16"], "float16": ["bfloat16"], "complex32": ["bfloat16"]}.get(
        own, []
    )


def _as_bits(operand: Operand, name: str, values: Array) -> Array:
    own = dtypes.stored_dtype(dtypes.part_name(operand.memory.tensor.dtype_name))
    floats = np.ascontiguousarray(values).view(np.float64)
    return floats.astype(own).view(dtypes.stored_dtype(name)).astype("f8").view(values.dtype)


def _taken(sources: dict[int, int], call: Call) -> Array:
    given = call.inputs
    return call.run({to: given[at].values.reshape(given[to].shape) for to, at in sources.items()})


def _neutral(factor: int, term: int, call: Call) -> Array:
    given = call.inputs
    return call.run({factor: np.ones_like(given[factor].values), term: 0 * given[term].values})


def narrowed(call: Call) -> Iterator[Hypothesis[Call]]:
    """Inputs that pass through a narrower type, and perhaps the result too."""
    groups = [(call.floats, "the inputs are")]
    if len(call.floats) > 1:
        groups += [([x], subject([x])) for x in call.floats]
    if len(call.floats) > 2:
        groups += [(list(pair), subject(pair)) for pair in itertools.combinations(call.floats, 2)]
    for how, convert in rounding.conversions(call.unit):
        for group, which in groups:
            text = f"{rounding.PREFIX}{which} {how}"
            predict = partial(_run, [x.slot for x in group], convert)
            yield Hypothesis(rounding.KIND, text, predict, spare=ROUNDING_SPARE)


def ties(call: Call) -> Iterator[Hypothesis[Call]]:
    """Integers that are rounded from floats, with another rule for values halfway between two."""
    if call.unit or np.abs(call.residual).max() > 1:
        return
    for operand in (x for x in call.floats if x.shape == call.shape):
        for way, rule in quantising.TIE_RULES.items():
            text = f"values exactly on the edge of a step (ties) are rounded {way}"
            yield Hypothesis("wrong tie", text, partial(_run, [operand.slot], rule))


def other_activation(call: Call) -> Iterator[Hypothesis[Call]]:
    """The reference is one well-known function of its input, and the kernel another."""
    for x in (x for x in call.floats if x.shape == call.shape and x.values.dtype.kind == "f"):
        due = next((name for name, f in FUNCTIONS.items() if call.gives(f(x.values))), "")
        for name, function in FUNCTIONS.items() if due else ():
            kind = "wrong GELU" if "GELU" in name and "GELU" in due else "wrong step"
            text = f"it computes {name}, and the reference {due}"
            yield Hypothesis(kind, text, partial(_applied, function, x.slot))


def _applied(function: Change, slot: int, call: Call) -> Array:
    return function(call.inputs[slot].values)


def fitted(call: Call) -> Iterator[Hypothesis[Call]]:
    """An input times a constant, or plus one."""
    sizes = [n for operand in call.operands for n in operand.memory.shape]
    for operand in call.floats:
        base = call.without(operand)
        ways: list[tuple[np.ufunc, float]] = [(np.add, 0.0)]
        if base is None or base.any():  # otherwise a factor would only scale the result
            ways.append((np.multiply, 1.0))
        for function, start in ways:
            value = solving.solve(
                call, partial(_with_constant, call, operand.slot, function), start
            )
            if not value:
                continue
            if function is np.add:
                kind, text = (
                    "input changed",
                    f"offset by {value:g}: taken as {value:g} + {operand.name}",
                )
            elif base is not None and value > 1 and value == round(value):
                kind, text = "input scaled", f"counted {words.times(value)}"
            else:
                kind, text = "input scaled", f"scaled by {value:g}{_meaning(call, value, sizes)}"
            found = changed(kind, text, [operand], partial(function, value))
            yield Hypothesis(kind, found.text, found.predict, found.subject, solving.FITTED_BITS)


def _with_constant(call: Call, slot: int, function: np.ufunc, value: float) -> Array:
    return call.run({slot: function(call.inputs[slot].values, value)})


def _meaning(call: Call, factor: float, sizes: list[int]) -> str:
    for name, value in call.op.arguments.items():
        if type(value) is float and abs(value - factor) <= 1e-3 * abs(factor):
            return f" (the value of {name})"
    return solving.meaning(factor, sizes, max(call.unit, 1e-4))
