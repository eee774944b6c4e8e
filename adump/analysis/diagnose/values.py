"""Mistakes that change each element where it stands."""

from collections.abc import Callable, Iterator

import numpy as np

from adump.analysis.compare.elements import CheckedBlock
from adump.analysis.diagnose.mismatch import Mismatch, Proposal, agree, predicting
from adump.model import dtypes, extensions, poison
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

_NARROW_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "float32")
_LARGEST = dict(zip(_NARROW_FLOATS, (448.0, 57344.0, 65504.0, 3.4028234663852886e38), strict=True))
_FEWEST_ALIKE = 8


def _mapped(mismatch: Mismatch, kind: str, text: str, change: Callable[[Array], Array]) -> Proposal:
    return Proposal(
        kind, text, lambda _, block: agree(mismatch.check, block, change(block.expected))
    )


def never_written(mismatch: Mismatch) -> Iterator[Proposal]:
    actual = mismatch.check.actual

    def poisoned(box: Box, block: CheckedBlock) -> Array:
        return np.atleast_1d(poison.find(actual.read(box), actual.dtype_name))

    if actual.poisoned:
        yield Proposal("never written", "never written: these elements hold the poison", poisoned)
    if actual.dtype_name != "bool":
        text = "never written: these elements are all zero"
        yield Proposal("never written", text, lambda _, block: block.actual == 0)


def constant(mismatch: Mismatch) -> Iterator[Proposal]:
    """What a buffer was filled with stays where nothing is written."""
    value = mismatch.wrong.actual[0]
    varied = np.unique(mismatch.wrong.expected).size > 1
    if mismatch.location.count >= _FEWEST_ALIKE and varied and abs(value) < np.inf:
        text = f"never written: these elements all hold {value:.7g}"
        yield Proposal("never written", text, lambda _, block: block.actual == value)


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values[None]


def out_of_range(mismatch: Mismatch) -> Iterator[Proposal]:
    wrong, check = mismatch.wrong, mismatch.check
    for bits in (8, 16, 32) if check.exact else ():
        text = f"overflow: the values wrapped around at {bits} bits"
        yield Proposal("overflow", text, lambda _, b, n=2**bits: b.error % n == 0)  # type: ignore[misc]
    got, due = _parts(wrong.actual), _parts(wrong.expected)
    if not check.exact and not np.isfinite(got).all():
        least = np.abs(due).max(axis=0).min()
        for name in reversed([name for name, top in _LARGEST.items() if least > 0.97 * top]):
            text = f"overflow: these values are beyond {name}, which ends at {_LARGEST[name]:g}"
            yield Proposal("overflow", text, lambda _, block: ~np.isfinite(block.actual))
        return
    low, high = got.min(), got.max()
    limits = [low if (due < low).any() else None, high if (due > high).any() else None]
    clipped = (got == low) & (due < low) | (got == high) & (due > high)
    # One wrong value is at some limit by definition, unless that limit is a type's.
    typical = any(
        abs(limit) in (*_LARGEST.values(), 127, 128, 255, 32767, 32768)
        for limit in limits
        if limit is not None
    )
    if not (typical or np.unique(due[clipped]).size >= 3) or limits == [None, None]:
        return
    others = _parts(check.block(mismatch.around_worst(1 << 16)).actual)
    if (limits[0] is not None and (others < low).any()) or (
        limits[1] is not None and (others > high).any()
    ):
        return

    def clip(values: Array) -> Array:
        if values.dtype.kind == "c":
            return clip(values.real) + 1j * clip(values.imag)
        return np.asarray(np.clip(values, *limits))

    at = " and ".join(f"{limit:.7g}" for limit in limits if limit is not None)
    if not (limits[0] is not None and limits[1] is not None and low == high):
        yield _mapped(mismatch, "saturation", f"saturation: the values are clipped at {at}", clip)


def signs_and_parts(mismatch: Mismatch) -> Iterator[Proposal]:
    if dtypes.is_complex(mismatch.check.expected.dtype_name):
        yield _mapped(
            mismatch, "conjugated", "conjugated: the imaginary parts are negated", np.conj
        )
        text = "real and imaginary parts swapped"
        yield _mapped(mismatch, "parts swapped", text, lambda values: 1j * values.conj())
    if mismatch.wrong.expected.dtype.kind != "u":
        yield _mapped(mismatch, "negated", "negated", np.negative)


def scaled(mismatch: Mismatch) -> Iterator[Proposal]:
    got, due = (np.asarray(side, np.complex128) for side in mismatch.wrong[:2])
    usable = np.isfinite(got) & np.isfinite(due) & (due != 0)
    size = np.abs(due[usable]).max(initial=0)
    got, due = got[usable] / size, due[usable] / size
    if np.unique(due).size < 2 and mismatch.check.actual.size > 1:
        return
    factor = complex((due.conj() * got).sum() / (due.conj() * due).sum().real) if due.size else 0
    if not factor or not np.isfinite(factor) or (due.size < 2):
        return
    shown = factor if abs(factor.imag) > 1e-2 * abs(factor - 1) else factor.real
    digits = 4 + max(int(-np.log10(abs(factor - 1) or 1)) - 1, 0)

    def fits(box: Box, block: CheckedBlock) -> Array:
        if mismatch.check.exact:
            return np.asarray(np.abs(block.actual - block.expected * factor.real) < 1e-6)
        predicted = block.expected * (factor if block.expected.dtype.kind == "c" else factor.real)
        slack = 2 * block.allowed * max(abs(factor), 1)
        return np.asarray(np.abs(block.actual - predicted) <= np.minimum(slack, block.error / 2))

    yield Proposal("scaled", f"scaled by {shown:.{digits}g}", fits)


def by_other_packages(mismatch: Mismatch) -> Iterator[Proposal]:
    """Each installed function yields a kind, a text and the array that this mistake would give."""
    for target in extensions.installed("explanations").values():
        for kind, text, values in extensions.load(target)(mismatch.op, mismatch.check.expected):
            if mismatch.covers(predicted := Tensor.of(values)):
                yield predicting(mismatch, kind, text, predicted.read)


def by_reference(mismatch: Mismatch) -> Iterator[Proposal]:
    """The mistakes that the operator's own reference knows of."""
    if mismatch.op and mismatch.pair.reference:
        for other in mismatch.pair.reference.alternatives(
            mismatch.op, mismatch.pair.position, mismatch.worst
        ):
            values, bound = other.expected.values, other.expected.bound
            named = other.kind in other.text or other.kind == "convention"
            text = other.text if named else f"{other.kind}: {other.text}"
            if mismatch.covers(values):
                yield predicting(
                    mismatch, other.kind, text, values.read, bound.read if bound else None
                )
