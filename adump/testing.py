"""Assertions that fail with adump's diagnosis."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adump.analysis.compare.comparison import TOO_LOOSE, Basis
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnose.diagnosis import diagnose
from adump.analysis.diffing import diff
from adump.builders import active
from adump.builders.recorder import Recorder
from adump.kernels.user_code.loading import load_function
from adump.model import adapters, dtypes
from adump.model.dump import Dump
from adump.model.errors import AdumpError, warn
from adump.model.tensor import Tensor
from adump.model.values import leaves
from adump.readers import open_dump
from adump.report import diff_view, text
from adump.storage.reader import STILL_WRITTEN

if TYPE_CHECKING:
    from adump.checking.results import CheckResult

__all__ = ["assert_kernel", "assert_matches", "load_function"]


def assert_kernel(kernel: Any, reference: Any, *shapes: Any, **options: Any) -> "CheckResult":
    """Run `adump.check`, and raise AssertionError with its findings unless the kernel passes."""
    __tracebackhide__ = True
    from adump.checking.check import check

    result = check(kernel, reference, *shapes, **options)
    if not result.passed:
        raise AssertionError(repr(result))
    if result.refused or result.unchecked or result.constant_notes:
        warn(repr(result))
    return result


def assert_matches(
    actual: Any,
    expected: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    axes: tuple[str, ...] = (),
    precision: str = "",
    **options: Any,
) -> None:
    """Raise AssertionError, saying where and why, unless `actual` matches.

    Give two arrays, or tuples, lists or dicts of them, with `axes` to name their axes and
    `precision` if they were computed in a lower one on purpose. Or give what `adump.diff` takes,
    with its options; `actual` may be a capture that is still open.
    """
    __tracebackhide__ = True
    if isinstance(actual, str | os.PathLike | Dump | Recorder):
        if precision:
            raise AdumpError(
                "a dump holds its precision; declare it with @adump.record(precision=)"
            )
        lines = _dump_faults(actual, expected, rtol=rtol, atol=atol, **options)
    elif expected is None or options:
        raise AdumpError(
            "an array is compared with a second array, and takes rtol, atol, axes and precision"
        )
    else:
        lines = [*_tensor_faults(actual, expected, Override(rtol, atol), axes, precision)]
        lines = lines and ["the tensors do not match", *lines]
    if lines:
        raise AssertionError("\n".join(lines))


def _dump_faults(actual: Any, expected: Any, **options: Any) -> list[str]:
    if not isinstance(actual, Dump):
        path = Path(actual.path if isinstance(actual, Recorder) else actual)
        if live := [r for r in active.OPEN if Path(r.path).resolve() == path.resolve()]:
            live[0].flush()
            with live[0].paused(), open_dump(path) as dump:
                if dump.incomplete == STILL_WRITTEN:  # it holds all that has run so far
                    dump.incomplete = ""
                return _dump_faults(dump, expected, **options)
        actual = path
    result = diff(actual, expected, **options)
    return [] if result.passed else [*diff_view.diff_lines(result)]


def _parts(value: Any) -> dict[str, Any]:
    """The arrays of a result, by their places in it. A list of plain numbers is one array."""

    def walk(item: Any, place: str) -> Iterator[tuple[str, Any]]:
        if isinstance(item, dict):
            for key, inner in item.items():
                yield from walk(inner, f"{place}[{key!r}]")
        elif isinstance(item, list | tuple) and any(map(_is_no_number, leaves(item))):
            for at, inner in enumerate(item):
                yield from walk(inner, f"{place}[{at}]")
        elif item is not None:
            yield place, item

    return dict(walk(value, "actual"))


def _is_no_number(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Tensor) or adapters.is_tensor(leaf)


def _tensor_faults(
    actual: Any, expected: Any, override: Override, axes: tuple[str, ...], precision: str
) -> Iterator[str]:
    ours, theirs = _parts(actual), _parts(expected)
    if ["actual"] in (list(ours), list(theirs)) and not isinstance(actual, dict):
        ours, theirs = {"actual": actual}, {"actual": expected}  # rows beside one array are stacked
    if all(leaf is None for leaf in leaves((actual, expected))):
        raise AdumpError("neither side holds an array, so nothing can be compared")
    declared = dtypes.precision(precision) if precision else None
    for label in ours | theirs:
        one, other = (Tensor.of(side[label]) if label in side else None for side in (ours, theirs))
        if one and len(axes) == len(one.shape) > 0:
            one = replace(one, axes=axes)
        pair = TensorPair(label, one, other, override, declared)
        about = pair.result(False)
        found = about.comparison
        if found.basis is Basis.NOTHING:
            raise AdumpError(f"these tensors cannot be compared: {found.reason}")
        if TOO_LOOSE in found.notes:
            warn(f"{TOO_LOOSE}: {found.tolerance}")
        if not found.passed:
            if one and other:
                about = replace(about, diagnosis=diagnose(None, pair, found.worst))
            for entry in diff_view.tensor_fields(about):
                yield from text.field(*entry)
