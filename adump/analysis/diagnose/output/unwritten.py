"""Elements that no store reached, and stores that reached too far."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import words
from adump.analysis.diagnose.hypothesis import Hypothesis, View
from adump.analysis.diagnose.indexing import padded_lengths
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model import poison
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

KIND = "never written"
_FEWEST_ALIKE = 8
_SHORTEST_RUN = 4  # the mean length of the runs that a lost tile leaves


def _holding(view: View, value: complex) -> Array:
    return np.asarray(view.actual == value if value == value else np.isnan(view.actual))


def _filled(value: complex, view: View) -> Array:
    return np.where(_holding(view, value), value, view.expected)


def _poisoned(tensor: Tensor, view: View) -> Array:
    found = np.atleast_1d(poison.find(tensor.read(view.box), tensor.dtype_name))
    return np.where(found, view.actual, view.expected)


def _read(tensor: Tensor, view: View) -> Array:
    return tensor.read(view.box)


def poisoned(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    actual = mismatch.check.actual
    if not actual.poisoned:
        return
    text = "never written: these elements hold the poison"
    if mismatch.location.count == actual.size:
        # A NaN keeps its bits through arithmetic, so the poison looks the same after `out += x`.
        text += "; or the kernel reads the output and adds to it, without clearing it first"
    yield Hypothesis(KIND, text, partial(_poisoned, actual))


def in_a_block(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """Zeros that fill one box or run, or a constant that fills a tail: no call need be tried."""
    blank = mismatch.in_view and not mismatch.view.actual.any()
    if mismatch.check.actual.dtype_name == "bool" or blank:
        return
    yield from _overrun(mismatch)
    view = mismatch.view
    box = tuple(slice(at.min(), at.max() + 1) for at in np.nonzero(view.bad))
    if mismatch.location.is_solid or not view.actual[box].any():
        yield from _zeros(mismatch)
    if mismatch.location.is_solid and _is_tail(mismatch) and np.isfinite(mismatch.wrong.actual[0]):
        yield from anywhere(mismatch)


def altogether(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """Nothing but zeros, which a reduction that starts at 0 can give as well."""
    if mismatch.check.actual.dtype_name != "bool" and not mismatch.view.actual.any():
        yield from _zeros(mismatch)


def _zeros(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    if not _follows_values(mismatch.view):
        yield Hypothesis(KIND, "never written: these elements are all zero", partial(_filled, 0))


def anywhere(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """What a buffer was filled with stays where nothing is written: in tiles, or in a rhythm."""
    view, value = mismatch.view, mismatch.wrong.actual[0]
    if mismatch.check.actual.dtype_name == "bool" or not _is_regular(mismatch):
        return
    yield from _zeros(mismatch)
    varied = np.unique(mismatch.wrong.expected).size > 1
    if mismatch.location.count >= _FEWEST_ALIKE and varied and not _follows_values(view):
        if abs(value) < np.inf:
            text = f"never written: these elements all hold {value:.7g}"
            yield Hypothesis(KIND, text, partial(_filled, value))
        elif _is_tail(mismatch) and np.isfinite(mismatch.wrong.expected).any():
            text = f"never written: these elements, up to the end, all hold {value.real}"
            yield Hypothesis(KIND, text, partial(_filled, value))


def _is_tail(mismatch: Mismatch) -> bool:
    location, size = mismatch.location, mismatch.check.actual.size
    return location.last == size - 1 and location.first > 0


def _is_regular(mismatch: Mismatch) -> bool:
    """Whether the place of the errors could come from indices, and not from a mask or the data."""
    view = mismatch.view
    held = _holding(view, mismatch.wrong.actual[0])
    if mismatch.location.is_solid or held[mismatch.location.spanned(view.box)].all():
        return True
    if view.bad.ndim > 1:
        rows = held.reshape(-1, held.shape[-1])
        if len(np.unique(rows, axis=0)) > max(len(rows) // _SHORTEST_RUN, 2):
            flat = held.reshape(*held.shape[:-2], -1) if held.ndim > 2 else held.reshape(1, -1)
            planes = flat.reshape(-1, flat.shape[-1])
            return bool((planes == planes[0]).all()) and len(words.runs(planes[0])) == 1
    return bool(held.sum() >= _SHORTEST_RUN * len(words.runs(held.ravel())))


def _follows_values(view: View) -> bool:
    """Whether it is the values that decide which elements are wrong, as in a clamp or underflow."""
    if view.expected.dtype.kind == "c":
        return False
    kept = ~view.bad & (view.actual != view.actual[view.bad][0])
    if min(view.bad.sum(), kept.sum()) < _FEWEST_ALIKE:
        return False
    for values in (view.expected, np.abs(view.expected)):
        wrong, right = values[view.bad], values[kept]
        if wrong.max() < right.min() or wrong.min() > right.max():
            return True
    return False


def _overrun(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """The lanes past the end of a row land on the start of the next one."""
    location, value = mismatch.location, mismatch.wrong.actual[0]
    if len(location.shape) < 2 or location.first < location.shape[-1]:
        return
    for rank in range(1, min(len(location.shape), 3)):
        length = int(np.prod(location.shape[-rank:]))
        view = mismatch.view
        if view.bad.shape[-rank:] != location.shape[-rank:]:
            continue
        hit = np.flatnonzero(view.bad.reshape(-1, length).any(axis=0))
        lanes, padded = int(hit[-1]) + 1, {length + 1: 0} | padded_lengths(length)
        if hit[0] == 0 and lanes < length and length + lanes in padded and location.first >= length:
            text = (
                f"a store without a mask overruns each {'row' if rank == 1 else 'plane'} of "
                f"{length}: {lanes} padding lanes ({value.real:g}) overwrite the start of the next"
            )
            yield Hypothesis("overrun", text, partial(_filled, value))


def unchanged(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """The result is still one of the inputs, or was added to it."""
    op, shape = mismatch.op, mismatch.location.shape
    for tensor in op.inputs if op and mismatch.location.count >= _FEWEST_ALIKE else ():
        if tensor.has_data and tensor.shape == shape:
            name = tensor.name or tensor.label
            text = f"never written, or only copied: it still holds {name}, unchanged"
            yield Hypothesis(KIND, text, partial(_read, tensor))
            text = f"the result is added to {name} (its old contents), and does not replace it"
            yield Hypothesis("accumulated", text, partial(_added, tensor))


def _added(tensor: Tensor, view: View) -> Array:
    return np.asarray(view.expected + tensor.read(view.box).astype(view.expected.dtype))
