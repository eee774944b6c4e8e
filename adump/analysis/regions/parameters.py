"""Saying how a parameter differs from the expected one."""

import numpy as np

from adump.analysis.compare.results import Diagnosis
from adump.analysis.regions.likeness import SINGLE, gap
from adump.analysis.regions.source_data import SourceData
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

_UNRELATED = 0.9  # the least relative error of a tensor with nothing in common
_NEAR = 0.1  # of the expected value: far more than rounding, and 3% of random weights by chance
_MOST_NEAR, _MOST_CORRELATED = 0.25, 0.5


def loading_mistake(
    tensors: tuple[Tensor, Tensor],
    arrays: tuple[Array, Array],
    sides: tuple[SourceData, SourceData],
) -> tuple[str, str] | None:
    """The kind and the words for a wrongly loaded checkpoint, where the values prove it."""
    (actual, expected), (ours, theirs) = arrays, sides
    keys = [side.shared.get(t.content_digest()) for side, t in zip(sides, tensors, strict=True)]
    is_square = actual.ndim > 1 and actual.shape[-1] == actual.shape[-2]
    if is_square and gap(actual.swapaxes(-1, -2), expected).within(SINGLE):
        return "transposed", "is transposed"
    if actual.size > 1 and (actual == actual.flat[0]).all():
        return "not loaded", f"is all {actual.flat[0]:g}, as if it was not loaded"
    if keys[0] is not None and keys[0] != keys[1] and (other := _holder(theirs, keys[0])):
        if keys[1] is not None and _holder(ours, keys[1]) == other:
            return "swapped", f"is swapped with {other}"
        return "misplaced", f"holds the expected run's {other}"
    return None


def _holder(side: SourceData, key: object) -> str:
    tensors = (side.tensors[digest] for digest, found in side.shared.items() if found == key)
    return next((tensor.variable for tensor in tensors if tensor.variable), "")


def otherwise(actual: Array, expected: Array, found: Diagnosis | None) -> tuple[str, str]:
    """The kind and the words where no `loading_mistake` fits, after the usual explanations."""
    if found and found.kind:
        return found.kind, f"differs: {found.text}"
    if gap(np.sort(actual, None), np.sort(expected, None)).within(SINGLE):
        return "reordered", "holds the expected values in another order"
    if gap(actual, expected).error > _UNRELATED and _has_nothing_in_common(actual, expected):
        return "not loaded", "is unrelated to the expected one, as if it was not loaded"
    return "", "differs from the expected one"


def _has_nothing_in_common(actual: Array, expected: Array) -> bool:
    """One huge element gives a large error too. So few elements may be near their expected values,
    and the two may not rise and fall together."""
    with np.errstate(all="ignore"):
        is_near = np.abs(actual - expected) <= _NEAR * np.abs(expected)
        ours, theirs = actual - actual.mean(), expected - expected.mean()
        sizes = np.linalg.norm(ours) * np.linalg.norm(theirs)
        is_correlated = abs(np.vdot(ours, theirs)) > _MOST_CORRELATED * sizes
    return bool(is_near.mean() <= _MOST_NEAR and not is_correlated)
