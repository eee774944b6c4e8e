"""A possible cause, and the elements that it is tested on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from adump.analysis.compare.elements import CheckedBlock
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.sources import Source
from adump.model.statistics import finite_or_zero

_WITNESSES = 48
# Where a narrow type rounds, a difference in the last bit before it tips a few elements over.
ROUNDING_SPARE = 0.1


class NoPrediction(Exception):
    """The changed call is not valid, or does not apply to these elements."""


def numbers(values: Array) -> Array:
    """Any values as float64 or complex128, with at least one axis."""
    return np.atleast_1d(values).astype("c16" if values.dtype.kind == "c" else "f8", copy=False)


def typical(values: Array) -> float:
    """The median magnitude of a sample, less zeros and values that are not finite."""
    sizes = np.abs(values.ravel()[:: (values.size // 1024) | 1])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


class View:
    """A box of the wrong tensor, in memory. `unit` is the roundoff, or 0 for integers."""

    def __init__(self, box: Box, block: CheckedBlock, unit: float) -> None:
        self.box, self.block, self.unit = box, block, unit
        self.actual, self.expected = numbers(block.actual), numbers(block.expected)
        self.allowed = np.broadcast_to(block.allowed, self.actual.shape)
        self.bad: Array = block.bad.astype(bool, copy=False)

    @cached_property
    def residual(self) -> Array:
        return np.asarray(self.actual - self.expected)

    @cached_property
    def witnesses(self) -> tuple[Array, ...]:
        """The indices of a few wrong elements, on which most hypotheses already fail."""
        wrong = np.flatnonzero(self.bad)
        picks = np.linspace(0, wrong.size - 1, min(wrong.size, _WITNESSES)).astype(int)
        return np.unravel_index(wrong[picks], self.bad.shape)

    @cached_property
    def scale(self) -> Array:
        """The size that each element's rounding is relative to."""
        size = finite_or_zero(np.abs(self.actual))
        return np.asarray(size + (typical(self.actual) or typical(self.expected) or 1.0))

    @cached_property
    def slack(self) -> Array:
        """How far a prediction may be off: twice the bound, which grows with the actual values."""
        if not self.unit:
            return np.zeros(self.actual.shape)
        allowed = finite_or_zero(self.allowed)
        relative = typical(allowed / (np.abs(self.expected) + typical(self.expected)))
        relative = max(min(relative, self.unit**0.5), self.unit)
        return np.asarray(2 * np.maximum(allowed, relative * self.scale))

    def near(self, predicted: Array, at: tuple[Array, ...] | tuple[()] = ()) -> Array:
        """Which elements, of all or of those `at` some indices, hold the predicted values."""
        actual, predicted = self.actual[at], predicted[at]
        lost = ~np.isfinite(actual) & ~np.isfinite(predicted)
        return np.asarray((np.abs(actual - predicted) <= self.slack[at]) | lost)


V = TypeVar("V", bound=View)


@dataclass(frozen=True)
class Hypothesis(Generic[V]):
    """`predict` gives the values that this mistake would leave in a view.

    It may return a masked array, to make no claim about some elements.
    """

    kind: str
    text: str
    predict: Callable[[V], Array]
    subject: str = ""  # two that fit are both told if their subjects, or kinds and sources, differ
    freedom: float = 0.0  # the bits of it that were chosen to suit the data
    spare: float = 0.01  # the share of the wrong elements that it may miss
    everywhere: bool = False  # it cannot have been made in only a part of the tensor
    bound: Source | None = None  # its own allowed error, where the reference knows one
