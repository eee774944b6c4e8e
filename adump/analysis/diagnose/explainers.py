"""Every source of hypotheses, in the order of the search."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, View
from adump.analysis.diagnose.inputs import (
    accumulators,
    arguments,
    broadcasts,
    extents,
    integers,
    reads,
    terms,
)
from adump.analysis.diagnose.inputs import values as input_values
from adump.analysis.diagnose.kinds import (
    attention,
    complex_product,
    extremes,
    normalisation,
    pooling,
    scan,
    scatter,
    segments,
    sliding,
    softmax,
    traced,
)
from adump.analysis.diagnose.mismatch import Mismatch
from adump.analysis.diagnose.output import (
    carried,
    known,
    movement,
    precision,
    stores,
    tiles,
    unwritten,
    values,
)


@dataclass(frozen=True)
class Explainer:
    propose: Callable[[Any], Iterable[Hypothesis[Any]]]
    changes_call: bool  # it takes a `Call`; otherwise a `Mismatch`
    first_only: bool = False  # its later hypotheses say the same in worse words


@dataclass(frozen=True)
class Stage:
    """Explainers that compete. Of two that fit equally, the earlier is told first."""

    explainers: tuple[Explainer, ...]
    last_resort: bool = False  # it runs only if the stages before it found nothing at all


def _output(*proposers: Callable[[Mismatch], Iterable[Hypothesis[View]]]) -> tuple[Explainer, ...]:
    return tuple(Explainer(one, changes_call=False, first_only=True) for one in proposers)


def _call(
    *proposers: Callable[[Call], Iterable[Hypothesis[Call]]], first_only: bool = False
) -> tuple[Explainer, ...]:
    return tuple(Explainer(one, changes_call=True, first_only=first_only) for one in proposers)


_KINDS = _call(
    complex_product.propose,
    softmax.propose,
    attention.propose,
    normalisation.propose,
    extremes.propose,
    scan.propose,
    scatter.propose,
    segments.propose,
    pooling.propose,
    sliding.propose,
)

# The search ends with the first stage that explains everything, so the cheap and plain come first.
STAGES = (
    Stage(_output(known.by_other_packages)),
    Stage(_output(known.by_reference)),
    Stage(_output(unwritten.poisoned)),
    Stage(_output(unwritten.in_a_block)),
    Stage(_output(values.signs_and_parts, precision.rounded, unwritten.unchanged)),
    Stage(_call(input_values.ties, first_only=True)),
    Stage(
        (
            *_output(unwritten.altogether, values.out_of_range, values.scaled),
            *_call(arguments.misread),
            *_KINDS,
            *_call(input_values.fitted),
        )
    ),
    Stage(_output(values.step_after, values.offset, movement.transposed, tiles.not_interleaved)),
    Stage(_output(tiles.within_tiles, movement.moved)),
    Stage(
        _call(
            input_values.mapped, input_values.narrowed, broadcasts.wrong_axis, broadcasts.too_late
        )
    ),
    Stage(
        (
            *_output(stores.misplaced, carried.not_cleared),
            *_call(terms.weights, first_only=True),
            *_call(reads.layouts),
        )
    ),
    Stage(_call(reads.missing_offsets)),
    Stage(
        (
            *_call(integers.misread),
            *_call(extents.too_long, extents.too_short, first_only=True),
            *_call(reads.strides),
        )
    ),
    Stage(_call(reads.indices, extents.tiles_alone)),
    Stage(_call(reads.offsets, reads.tile_steps, reads.slices)),
    Stage(_call(terms.flat_weights, terms.weights_inside, first_only=True), last_resort=True),
    Stage(_call(accumulators.narrow, accumulators.not_cleared)),
    Stage(_call(traced.propose)),
    Stage(_call(input_values.other_activation), last_resort=True),
    Stage(_call(reads.pitches)),
    Stage(_call(normalisation.one_pass, scatter.races, reads.signed_offsets), last_resort=True),
    Stage(_output(unwritten.anywhere), last_resort=True),
    Stage(_output(precision.noise), last_resort=True),
)
