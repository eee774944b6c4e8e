"""A wrong tensor, and all that is known of it before the search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adump.analysis.compare.elements import CheckedBlock, ElementCheck
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.tolerance import loosest
from adump.analysis.diagnose.budget import WHOLE_ELEMENTS
from adump.analysis.diagnose.hypothesis import View
from adump.analysis.diagnose.location import Location, axis_word
from adump.model import dtypes
from adump.model.blocks import Box, sides_within, window
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_MOST_SAMPLED_BOXES = 4
_GLANCE = 64  # elements, in which most inputs already show more than two values
_FEW = 4  # elements, which may be alike by chance


@dataclass(frozen=True)
class Mismatch:
    op: Operator | None
    pair: TensorPair
    check: ElementCheck
    location: Location
    worst: tuple[int, ...]
    axes: tuple[str, ...]

    @cached_property
    def unit(self) -> float:
        """The roundoff of the operator's precision; 0 for integers."""
        if self.check.exact:
            return 0.0
        found = loosest(self.check.actual, self.check.expected, declared=self.pair.declared)
        return found.unit if found else 0.0

    @cached_property
    def has_uniform_inputs(self) -> bool:
        """Whether each floating input holds one or two values, as a first test's ones do."""
        given = self.op.inputs if self.op else ()
        arrays = [
            t for t in given if t.has_data and t.size > 1 and dtypes.is_floating(t.dtype_name)
        ]
        blocks = (block for tensor in arrays for block in tensor.blocks())
        return any(t.size > _FEW for t in arrays) and all(
            np.unique(dtypes.widen(part)).size <= 2
            for block in blocks
            for part in (block.flat[:_GLANCE], block)
        )

    @cached_property
    def wrong(self) -> CheckedBlock:
        """A flat sample of the wrong elements."""
        boxes = self.location.boxes
        blocks = [self.check.block(box) for box in boxes[:: -(-len(boxes) // _MOST_SAMPLED_BOXES)]]
        return CheckedBlock(
            *(np.concatenate([block[at][block.bad] for block in blocks]) for at in range(5))
        )

    @cached_property
    def view(self) -> View:
        """The whole tensor if it is small, or else the part around its worst element."""
        shape = self.location.shape
        return self.view_of(window(shape, self.worst, sides_within(shape, WHOLE_ELEMENTS)))

    @property
    def in_view(self) -> bool:
        return self.check.actual.size <= WHOLE_ELEMENTS

    def view_of(self, box: Box) -> View:
        return View(box, self.check.block(box), self.unit)

    def covers(self, values: Tensor) -> bool:
        """Whether `values` could stand in for the expected tensor."""
        return self.pair.expected is not None and values.shape == self.pair.expected.shape

    def word(self, axis: int) -> str:
        word = axis_word(self.axes, axis, len(self.location.shape))
        return word if word == f"axis {axis}" else f"the {word} axis"
