"""Mistakes that change each element where it stands."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import solving
from adump.analysis.diagnose.hypothesis import Hypothesis, View, numbers
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model import dtypes
from adump.model.dtypes import Array

Change = Callable[[Array], Array]

_NARROW_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "float32")
_LARGEST = dict(zip(_NARROW_FLOATS, (448.0, 57344.0, 65504.0, 3.4028234663852886e38), strict=True))
_TYPE_LIMITS = (*_LARGEST.values(), 127, 128, 255, 32767, 32768)
_FEWEST = 4  # wrong elements: fewer fit some function by chance
_FEWEST_INTEGERS = 8
FUNCTIONS: dict[str, Change] = {
    "a leaky ReLU": lambda x: np.where(x < 0, x / 100, x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "GELU's tanh form": lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "a sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "the absolute value": np.abs,
    "exp (or a log is missing)": np.exp,
    "log (or an exp is missing)": np.log,
    "a square root": np.sqrt,
    "a square (or a square root is missing)": np.square,
    "the reciprocal (inverse)": np.reciprocal,
    "the reciprocal square root": lambda x: x**-0.5,
    "rounding to whole numbers": np.rint,
    "truncation to whole numbers": np.trunc,
    "rounding down to whole numbers": np.floor,
}


def _mapped(kind: str, text: str, change: Change) -> Hypothesis[View]:
    whole = kind == "extra step"
    return Hypothesis(kind, text, lambda view: change(view.expected), everywhere=whole)


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values[None]


def _wrapped(modulus: int, view: View) -> Array:
    return np.where(view.block.error % modulus == 0, view.actual, view.expected)


def _overflowed(largest: float, view: View) -> Array:
    beyond = np.abs(_parts(view.expected)).max(axis=0) > 0.97 * largest
    return np.where(beyond & ~np.isfinite(view.actual), view.actual, view.expected)


def out_of_range(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    wrong, check = mismatch.wrong, mismatch.check
    got, due = _parts(numbers(wrong.actual)), _parts(numbers(wrong.expected))
    for bits in (32, 16, 8) if check.exact else ():
        if not (np.abs(got - due) % 2.0 ** (bits + 8)).any():  # a wider type wrapped, if any
            continue
        text = f"overflow: the values wrapped around at {bits} bits"
        yield Hypothesis("overflow", text, partial(_wrapped, 2**bits))
    if not np.isfinite(got).all():
        for name, top in reversed(_LARGEST.items()):
            text = f"overflow: these values are beyond {name}, which ends at {top:g}"
            yield Hypothesis("overflow", text, partial(_overflowed, top))
        return
    low, high = got.min(), got.max()
    limits = [low if (due < low).any() else None, high if (due > high).any() else None]
    known = [limit for limit in limits if limit is not None]
    clipped = (got == low) & (due < low) | (got == high) & (due > high)
    # One wrong value is at some limit by definition, unless that limit is a type's.
    typical = any(abs(limit) in _TYPE_LIMITS for limit in known)
    if not known or (len(known) == 2 and low == high):
        return
    others = _parts(mismatch.view.actual)
    if (limits[0] is not None and (others < low).any()) or (
        limits[1] is not None and (others > high).any()
    ):
        return
    # With no value inside the limits, an accumulator that stalled would look the same.
    passes = ((others != low) & (others != high)).any()
    if not (typical or (passes and np.unique(due[clipped]).size >= 3)):
        return

    def clip(values: Array) -> Array:
        if values.dtype.kind == "c":
            return clip(values.real) + 1j * clip(values.imag)
        return np.asarray(np.clip(values, *limits))

    text = f"saturation: the values are clipped at {' and '.join(f'{n:.7g}' for n in known)}"
    if limits == [0, None]:
        text += ", as by a ReLU: negative values become 0"
    yield _mapped("saturation", text, clip)


def signs_and_parts(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    if dtypes.is_complex(mismatch.check.expected.dtype_name):
        yield _mapped("conjugated", "conjugated: the imaginary parts are negated", np.conj)
        text = "real and imaginary parts swapped"
        yield _mapped("parts swapped", text, lambda values: 1j * values.conj())
        yield _mapped("negated", "the real parts are negated", lambda values: -values.conj())
        for text, change in {
            "the imaginary parts are never written: they are zero": lambda z: z.real,
            "the real parts are never written: they are zero": lambda z: 1j * z.imag,
            "the real part is stored as the imaginary part too": lambda z: z.real * (1 + 1j),
            "the imaginary part is stored as the real part too": lambda z: z.imag * (1 + 1j),
        }.items():
            yield _mapped("part lost", text, change)
    if mismatch.wrong.expected.dtype.kind != "u":
        yield _mapped("negated", "negated", np.negative)


def scaled(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    got, due = (np.asarray(side, np.complex128) for side in mismatch.wrong[:2])
    usable = np.isfinite(got) & np.isfinite(due) & (due != 0)
    size = np.abs(due[usable]).max(initial=0)
    got, due = got[usable] / size, due[usable] / size
    if np.unique(due).size < 2:
        return
    factor = complex((due.conj() * got).sum() / (due.conj() * due).sum().real)
    if not factor or not np.isfinite(factor) or abs(factor + 1) < 4 * mismatch.unit:
        return
    shown = factor if abs(factor.imag) > 1e-2 * abs(factor - 1) else factor.real
    digits = 4 + max(int(-np.log10(abs(factor - 1) or 1)) - 1, 0)
    if (
        abs(factor.imag) < mismatch.unit
        and abs(round(factor.real, 1) / factor - 1) < mismatch.unit / 2
    ):
        shown = round(factor.real, 1)
    text = f"scaled by {shown:.{digits}g}"
    if mismatch.op and isinstance(shown, float):
        sizes = [n for tensor in mismatch.op.inputs for n in (*tensor.shape, tensor.size)]
        text += solving.meaning(shown, sizes, max(mismatch.unit / 2, 1e-5))
    exact = factor if mismatch.view.expected.dtype.kind == "c" else factor.real
    if mismatch.check.exact:
        yield _mapped("scaled", text, lambda values: np.round(values * exact, 6))
    else:
        yield _mapped("scaled", text, lambda values: values * exact)


def step_after(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """A function of the right result."""
    view = mismatch.view
    if mismatch.location.count < _FEWEST or view.expected.dtype.kind == "c":
        return
    due = view.expected[view.witnesses]
    if np.unique(due).size < _FEWEST:
        return
    if not mismatch.check.exact:
        for name, change in FUNCTIONS.items():
            if np.isclose(change(due), view.actual[view.witnesses], 0.1, 0.1, True).mean() > 0.5:
                yield _mapped("extra step", f"the result went through {name}", change)
    elif mismatch.location.count >= _FEWEST_INTEGERS:
        step = int(np.gcd.reduce(view.residual[view.bad].astype(np.int64)))
        text = f"the values are right modulo {step}: an index is local to its tile, with no offset"
        if step > 1:
            yield _mapped("extra step", text, lambda values: values % step)
        for bits in range(1, 11):
            text = f"the values are divided by {1 << bits}: the number of a tile, not an index"
            yield _mapped("extra step", text, partial(_divided, 1 << bits))


def _divided(size: int, values: Array) -> Array:
    return values // size


def offset(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """With a reference to rule out other causes: one constant added to every element."""
    view = mismatch.view
    if mismatch.pair.reference and view.bad.all() and view.bad.size >= _FEWEST_INTEGERS:
        amount = np.average(view.residual, weights=view.scale**-2)
        text = f"{amount:.4g} is added to every element: an offset, or an accumulator's first value"
        yield _mapped("offset", text, lambda values: values + amount)
