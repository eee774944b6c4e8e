"""An assertion that fails with adump's diagnosis."""

import os
from dataclasses import replace
from typing import Any

from adump.analysis.compare.comparison import compare
from adump.analysis.compare.results import TensorResult
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnose.diagnosis import diagnose
from adump.analysis.diffing import diff
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.model.tensor import Tensor
from adump.report import diff_view, text

__all__ = ["assert_matches"]


def assert_matches(
    actual: Any,
    expected: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    axes: tuple[str, ...] = (),
    **options: Any,
) -> None:
    """Raise AssertionError, saying where and why, unless `actual` matches.

    Give two arrays, with `axes` to name their axes; or what `adump.diff` takes, with its options.
    """
    __tracebackhide__ = True
    if isinstance(actual, str | os.PathLike | Dump):
        result = diff(actual, expected, rtol=rtol, atol=atol, **options)
        if not result.passed:
            raise AssertionError("\n".join(diff_view.diff_lines(result)))
        return
    if expected is None or options:
        raise AdumpError("an array is compared with a second array, and takes rtol, atol and axes")
    ours, theirs = Tensor.of(actual), Tensor.of(expected)
    found = compare(ours, theirs, rtol=rtol, atol=atol)
    if not found.passed:
        pair = TensorPair(
            "actual", replace(ours, axes=axes or ours.axes), theirs, Override(rtol, atol)
        )
        diagnosis = diagnose(None, pair, found.worst)
        about = TensorResult("actual", ours.dtype_name, ours.shape, found, diagnosis)
        lines = (line for entry in diff_view.tensor_fields(about) for line in text.field(*entry))
        raise AssertionError("\n".join(["the tensors do not match", *lines]))
