"""What two runs came to: their results as recorded, their tokens and their parameters."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.compare.comparison import Comparison, compare_tensors
from adump.analysis.compare.tolerance import Override
from adump.analysis.regions.ends import End, Role
from adump.analysis.regions.likeness import Arrangement
from adump.analysis.verdict import growth
from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.dump import Dump
from adump.model.structure import Step, StepKind
from adump.model.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Output:
    """One of the run's results, against the expected one."""

    name: str
    index: int  # of the operator that wrote it
    expected_index: int
    dtype: str
    shape: Shape
    comparison: Comparison
    close: bool  # it passes, or is off by no more than rounding can add up to over a run
    after_choice: bool = False  # the runs had chosen differently by then, as at a token
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class TokenDifference:
    """The first generated token that differs. A margin is how far a run's own pick led."""

    number: int  # from 0
    sequence: int  # in the batch
    actual: int
    expected: int
    actual_margin: float | None = None
    expected_margin: float | None = None


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first training step after which a parameter is outside the tolerance."""

    step: int
    parameter: str  # the one that is furthest off
    comparison: Comparison
    others: int  # further parameters that differ at that step


def beside(ours: Tensor, theirs: Tensor, arrangement: Arrangement | None = None) -> Tensor:
    """The expected tensor in the shape of the actual one."""
    flat = Arrangement.flat(ours, theirs)
    if ours.shape == theirs.shape and arrangement in (None, flat):
        return theirs
    return Tensor.of((arrangement or flat)(theirs.numpy()))


def without_padding(tensor: Tensor, real_rows: Array) -> Tensor:
    return Tensor.of(tensor.numpy().reshape(real_rows.size, -1)[real_rows])


def outputs_of(
    compared: Sequence[tuple[End, End, Comparison]],
    unit: float,
    exact: bool,
    offsets: Sequence[int],
) -> list[Output]:
    """With `exact`, the user gave the tolerance, and nothing outside it is close."""
    flips = (end.op for end, _, found in compared if _is_choice(end) and not found.passed)
    first_choice = min(flips, default=math.inf)
    # Some gradients are zero but for rounding, so variables are judged together.
    variables = [found for end, _, found in compared if end.role is Role.VARIABLE]
    together = _joint_error(variables)
    has_returned = any(end.role is Role.RETURNED for end, _, _ in compared)
    found = []
    for end, other, comparison in compared:
        if (end.optional and end.role is not Role.VARIABLE) or (
            end.role is Role.SCORES and has_returned
        ):
            continue
        error = growth.relative_error(comparison)
        if end.role is Role.VARIABLE and math.isfinite(error):
            error = min(error, together)
        floating = dtypes.is_floating(end.tensor.dtype_name)
        close = floating and not exact and error <= growth.most_rounding(unit)
        found.append(
            Output(
                end.name,
                index=end.op + offsets[0],
                expected_index=other.op + offsets[1],
                dtype=end.tensor.dtype_name,
                shape=end.tensor.shape,
                comparison=comparison,
                close=comparison.passed or close,
                after_choice=end.op >= first_choice,
            )
        )
    return found


def _is_choice(end: End) -> bool:
    return end.chosen and end.tensor.dtype_name != "bool"


def _joint_error(comparisons: Sequence[Comparison]) -> float:
    errors = sizes = 0.0
    for found in comparisons:
        if found.rms_error and found.relative_l2_error and math.isfinite(found.rms_error):
            errors += found.rms_error * found.rms_error * found.size
            typical = found.rms_error / found.relative_l2_error
            sizes += typical * typical * found.size
    return math.sqrt(errors / sizes) if sizes else math.inf


def first_token(dumps: Sequence[Dump], ends: Sequence[Sequence[End]]) -> TokenDifference | None:
    """Generations are aligned from the last, since earlier ones may be warm-ups."""
    ours, theirs = (_generations(dump) for dump in dumps)
    count = min(len(ours), len(theirs))
    for generation in zip(ours[len(ours) - count :], theirs[len(theirs) - count :], strict=True):
        for steps in zip(*generation, strict=False):
            for row, (got, due) in enumerate(zip(steps[0].ids, steps[1].ids, strict=False)):
                if got != due:
                    return TokenDifference(
                        steps[0].number,
                        row,
                        got,
                        due,
                        _margin(steps[0], ends[0], row, got, due),
                        _margin(steps[1], ends[1], row, due, got),
                    )
    return None


def _generations(dump: Dump) -> list[list[Step]]:
    found: list[list[Step]] = []
    for step in dump.steps:
        if step.kind is StepKind.TOKEN:
            if not (step.number and found):
                found.append([])
            found[-1].append(step)
    return found


def _margin(step: Step, ends: Sequence[End], row: int, own: int, other: int) -> float | None:
    """By the scores that the token was picked from, or else by the model's logits."""
    fitting = [
        end
        for end in ends
        if end.op in step.ops and dtypes.is_floating(end.tensor.dtype_name)
        if len(shape := end.tensor.shape) in (2, 3) and shape[0] == len(step.ids)
        if shape[-1] > max(own, other) and min(own, other) >= 0
    ]
    if not fitting:
        return None
    tensor = max(fitting, key=lambda end: end.role is Role.SCORES).tensor
    scores = np.asarray(tensor[row, -1] if len(tensor.shape) == 3 else tensor[row], np.float64)
    return float(scores[own]) - float(scores[other])


def first_divergence(
    dumps: Sequence[Dump], warm_ups: Sequence[Container[int]], override: Override
) -> Divergence | None:
    """Steps are aligned by their order, and parameters by their names."""
    for ours, theirs in zip(*map(_training_steps, dumps, warm_ups), strict=False):
        wrong = {}
        for name in sorted(ours.trained | theirs.trained):
            if name in ours.values and name in theirs.values:
                actual, expected = _as_stored(ours.values[name]), _as_stored(theirs.values[name])
                found = compare_tensors(actual, expected, override)
                if not found.passed and found.mismatched:
                    wrong[name] = found
        if wrong:
            worst = max(wrong, key=lambda name: growth.relative_error(wrong[name]))
            return Divergence(ours.number, worst, wrong[worst], len(wrong) - 1)
    return None


class _Trained(NamedTuple):
    number: int
    values: Mapping[str, Tensor]  # each variable as the step wrote it, or else as it read it
    trained: set[str]  # those that it wrote, and that have a gradient


def _training_steps(dump: Dump, warm_up: Container[int]) -> Iterator[_Trained]:
    for step in dump.steps:
        if step.kind is StepKind.TRAINING and not _is_within(step.ops, warm_up):
            names, values, written = set[str](), dict[str, Tensor](), set[str]()
            for op in map(dump.ops.__getitem__, step.ops):
                names.update(tensor.variable for tensor in op.tensors)
                for tensor in op.inputs:
                    if tensor.variable and tensor.has_data:
                        values.setdefault(tensor.variable, tensor)
                for tensor in op.results:
                    if tensor.variable and tensor.place and tensor.place.written:
                        values[tensor.variable] = tensor
                        written.add(tensor.variable)
            yield _Trained(step.number, values, {n for n in written if f"{n}.grad" in names})


def _is_within(ops: range, warm_up: Container[int]) -> bool:
    """For the most part: a step may begin or end with the making of the next one's inputs."""
    return 2 * sum(index in warm_up for index in ops) > len(ops)


def _as_stored(tensor: Tensor) -> Tensor:
    """A product reads a transposed view of its weight."""
    return Tensor.of(tensor.numpy().transpose(tensor.order)) if tensor.strides else tensor
