"""Describing an error whose cause is not known: its outline, and how its values behave."""

import numpy as np

from adump.analysis.diagnose import words
from adump.analysis.diagnose.hypothesis import View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model import dtypes
from adump.model.dtypes import Array

_FILLED = 0.8  # of an outline's elements must be wrong; the others may be right by chance
_WIDEST_BORDER = 8
_FEWEST = 8  # wrong elements, for any statistic of them to mean something
_UNRELATED = 0.2  # correlation
_SMALL = 0.05  # relative errors below this are unlike anything that a buffer held
_LARGEST_EXPONENT = 88.7  # exp overflows float32 beyond it
_MASK_VALUE = -1e30


def outline(mismatch: Mismatch) -> str:
    """Where the errors lie, if that is a shape that no range along each axis can describe."""
    location, bad = mismatch.location, mismatch.view.bad
    if not mismatch.in_view or bad.ndim < 2 or location.count < _FEWEST or location.is_solid:
        return ""
    rank = bad.ndim
    for first in dict.fromkeys((rank - 2, max(rank - 3, 0))):
        plane = np.asarray(bad.any(tuple(at for at in range(rank) if at not in (first, first + 1))))
        axes = f"{mismatch.word(first)} and {mismatch.word(first + 1)}"
        rows, columns = np.meshgrid(*map(np.arange, plane.shape), indexing="ij")
        down, across = np.minimum(rows, rows[::-1]), np.minimum(columns, columns[:, ::-1])
        sides = sum(edge.mean() > 0.5 for edge in (*plane[[0, -1]], *plane.T[[0, -1]]))
        depths = {mismatch.word(first): down, mismatch.word(first + 1): across}
        for which, inward in (*depths.items(), (axes, np.minimum(down, across))):
            width = int(inward[plane].max()) + 1
            if width <= _WIDEST_BORDER and 2 * width < min(plane.shape) - 1 and sides > 1:
                return f"only at the borders of {which}, up to {width} deep"
        flat = np.flatnonzero(plane)
        if rank > 2 and plane.sum() == flat[-1] - flat[0] + 1 < plane.size and min(plane.shape) > 1:
            return f"elements {flat[0]}..{flat[-1]} of each plane of {axes}, in memory order"
        for word, side in (("above", columns - rows), ("below", rows - columns)):
            triangle = side >= side[plane].min()
            if (
                triangle.mean() < 2 / 3
                and plane[triangle].mean() > _FILLED
                and plane.sum() > _FEWEST
            ):
                return f"{word} a diagonal of {axes}"
    return ""


def describe(mismatch: Mismatch) -> str:
    """How the wrong values relate to the right ones; it names no cause."""
    name, details = _behaviour(mismatch)
    return name + details


def form(mismatch: Mismatch) -> str:
    """The same without its figures, so that it is equal for faults that look alike."""
    return _behaviour(mismatch)[0]


def _behaviour(mismatch: Mismatch) -> tuple[str, str]:
    view = mismatch.view
    got, due = view.actual[view.bad], view.expected[view.bad]
    if not np.isfinite(got).all():
        return _not_finite(mismatch, got), ""
    if got.size < _FEWEST or not np.isfinite(due).all():
        return "", ""
    if not got.any():
        return "the wrong elements are all zero", ""
    error = got - due
    if view.near(view.expected + error.mean())[view.bad].all():
        return "every wrong element is off by one constant", f", {error.mean():.4g}"
    rank = view.bad.ndim
    lines: list[tuple[tuple[int, ...], str]] = [((rank - 1,), "each row")]
    lines += [((at,), f"each line along {mismatch.word(at)}") for at in range(rank - 1)]
    for at in range(rank if rank > 2 else 0):
        others = tuple(other for other in range(rank) if other != at)
        lines.insert(0, (others, f"each index of {mismatch.word(at)}"))
    for axes, each in lines:
        if view.bad.sum() >= 4 * view.bad.any(axis=axes).sum() and (found := _along(view, axes)):
            return f"{each} {found[0]}", found[1]
    ratio = np.linalg.norm(error) / (np.linalg.norm(due) or 1)
    size = f"{ratio:.2g} times the values' size"
    if abs(_correlation(got, due)) < _UNRELATED:
        return "the wrong values are unrelated to the right ones, like stale memory", ""
    if error.dtype.kind == "f" and abs(np.sign(error).mean()) == 1:
        return f"every wrong value is too {'high' if error[0] > 0 else 'low'}", f", by {size}"
    if abs(_correlation(error, due)) < _UNRELATED:
        if ratio < _SMALL:
            return "the errors are small and of either sign", f", at {size}"
        return (
            "something unrelated is added to the right values",
            f", of {size}, like an output that was not cleared",
        )
    return "the errors follow the values", f", at {size}"


def _along(view: View, axes: tuple[int, ...]) -> tuple[str, str] | None:
    """Whether one factor or one offset accounts for each line."""
    due, got = view.expected * view.bad, view.actual * view.bad
    count = view.bad.sum(axes, keepdims=True)
    factor = (due.conj() * got).sum(axes, keepdims=True) / (abs(due) ** 2).sum(axes, keepdims=True)
    offset = (got - due).sum(axes, keepdims=True) / count
    for text, values, predicted in (
        ("is scaled by its own factor", factor, view.expected * factor),
        ("is off by its own constant", offset, view.expected + offset),
    ):
        if view.near(predicted)[view.bad].all():
            found = values[count > 0].real
            return text, _range(found.min(), found.max())
    return None


def _range(low: float, high: float) -> str:
    """With enough digits to tell its ends apart, as factors near 1 need."""
    for digits in range(4, 10):
        if (first := f"{low:.{digits}g}") != (last := f"{high:.{digits}g}"):
            return f", from {first} to {last}"
    return f", which is {low:.7g} in each"


def _correlation(a: Array, b: Array) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float(np.vdot(a, b).real / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _not_finite(mismatch: Mismatch, got: Array) -> str:
    what = "NaN" if np.isnan(got).any() else "infinity"
    sources = []
    for tensor in mismatch.op.inputs if mismatch.op else ():
        found = tensor.statistics() if dtypes.is_floating(tensor.dtype_name) else None
        name = tensor.name or tensor.label
        if found is None or not tensor.has_data or dtypes.is_complex(tensor.dtype_name):
            continue
        if any((dtypes.widen(block) <= _MASK_VALUE).any() for block in tensor.blocks()):
            sources.append(f"{name} holds masked values (-inf)")
        elif (largest := max(abs(found.min or 0), abs(found.max or 0))) > _LARGEST_EXPONENT:
            sources.append(f"{name} reaches {largest:.3g}, enough for a step to overflow")
    text = f"{what} where the reference has none"
    return f"{text}; {words.listed(sources)}" if sources else text
