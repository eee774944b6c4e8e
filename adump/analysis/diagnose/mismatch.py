"""What an explanation has to go on, and what it proposes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adump.analysis.compare.elements import CheckedBlock, ElementCheck
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.diagnose.location import Location, axis_word
from adump.model.blocks import Box, sides_within, window
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.sources import Source
from adump.model.tensor import Tensor

_MOST_SAMPLED_BOXES = 4


@dataclass(frozen=True)
class Mismatch:
    op: Operator | None
    pair: TensorPair
    check: ElementCheck
    location: Location
    worst: tuple[int, ...]
    axes: tuple[str, ...]

    @cached_property
    def wrong(self) -> CheckedBlock:
        """A flat sample of the wrong elements."""
        boxes = self.location.boxes
        blocks = [self.check.block(box) for box in boxes[:: -(-len(boxes) // _MOST_SAMPLED_BOXES)]]
        return CheckedBlock(
            *(np.concatenate([block[at][block.bad] for block in blocks]) for at in range(5))
        )

    def covers(self, values: Tensor) -> bool:
        """Whether `values` could stand in for the expected tensor."""
        return self.pair.expected is not None and values.shape == self.pair.expected.shape

    def word(self, axis: int) -> str:
        word = axis_word(self.axes, axis, len(self.location.shape))
        return word if word == f"axis {axis}" else f"the {word} axis"

    def around_worst(self, elements: int) -> Box:
        """A box of up to `elements` that holds the worst element."""
        shape = self.location.shape
        return window(shape, self.worst, sides_within(shape, elements))


@dataclass(frozen=True)
class Proposal:
    """`fits(box, block)` says which elements of a block are as this mistake would leave them."""

    kind: str
    text: str
    fits: Callable[[Box, CheckedBlock], Array]


Explainer = Callable[[Mismatch], Iterator[Proposal]]


def agree(
    check: ElementCheck, block: CheckedBlock, predicted: Array, bound: Array | None = None
) -> Array:
    """Where the actual values are the predicted ones, up to rounding.

    The prediction must also be much nearer than the expected value is, or any small nudge would
    explain an element that is barely wrong.
    """
    if check.bound is not None and bound is None:
        bound = block.allowed
    bound = None if bound is None else np.atleast_1d(bound)
    found = check.judge(block.actual, np.atleast_1d(predicted), bound)
    near: Array = found.error <= np.minimum(2 * found.allowed, block.error / 2)
    return np.asarray(near & (found.error != np.inf))


def predicting(
    mismatch: Mismatch, kind: str, text: str, values: Source, bound: Source | None = None
) -> Proposal:
    """The proposal that the wrong elements hold `values`."""
    return Proposal(
        kind,
        text,
        lambda box, block: agree(mismatch.check, block, values(box), bound(box) if bound else None),
    )
