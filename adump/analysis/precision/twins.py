"""The values that two runs of one model share."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from adump.analysis.pair.alignment import align
from adump.analysis.precision.measures import Error
from adump.analysis.precision.onnx_quantised import Quantised, onnx_name
from adump.analysis.precision.run import Run, is_floating
from adump.analysis.regions.likeness import Arrangement, arrangements
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.operator import Operator
from adump.model.tensor import Tensor

# Two unrelated tensors of one size differ by about 1.4, and an int8 model's worst by 0.45.
UNRELATED = 0.7


class Twin(NamedTuple):
    """What the run under test had in the place of a value, dequantised if need be."""

    load: Callable[[], Array]
    dtype: str  # the floating type that it was held in
    error: Error  # against the expected run's value, or else the exact one
    op: Operator | None = None  # that made it, if it is another run's


def wide(tensor: Tensor) -> Array:
    return dtypes.widen(tensor.numpy())


def input_error(twin: Twin, op: Operator) -> float:
    """How far the inputs that a twin was made from are from those of `op`, but for weights."""
    pairs = zip(twin.op.inputs if twin.op else (), op.inputs, strict=False)
    errors = (
        Error.of(wide(ours), wide(theirs)).relative
        for ours, theirs in pairs
        if is_floating(ours) and is_floating(theirs)
        if ours.shape == theirs.shape and not (theirs.variable or theirs.name.startswith("self."))
    )
    return max(errors, default=0.0)


def own_twins(run: Run, exact: Mapping[Use, Array]) -> dict[Use, Twin]:
    """With no other run, each boundary's twin is its own recorded data."""
    found = {}
    for use in run.boundaries:
        tensor = run.floats[use]
        error = Error.of(wide(tensor), exact[use])
        found[use] = Twin(partial(wide, tensor), dtypes.part_name(tensor.dtype_name), error)
    return found


def twins_of(actual: Run, expected: Run, quantised: Quantised) -> dict[Use, Twin]:
    """For values of `expected`: by name in two ONNX graphs, or by where they leave modules."""
    found = dict(_by_name(actual, expected, quantised))
    named = {expected.modules[use.op] for use in found}
    sides = [_by_module(run) for run in (actual, expected)]
    for module in sides[0].keys() & sides[1].keys() - named:
        found.update(_in_order(actual, sides[0][module], expected, sides[1][module]))
    if lost := [use for use in sorted(expected.results) if use not in found]:
        taken = {twin.op.index for twin in found.values() if twin.op}
        left = [use for use in sorted(actual.results) if use.op not in taken]
        found.update(_in_order(actual, left, expected, lost))
    return dict(sorted(found.items()))


def _by_name(actual: Run, expected: Run, quantised: Quantised) -> Iterator[tuple[Use, Twin]]:
    ours = {onnx_name(actual.program.ops[u.op], t): u for u, t in actual.floats.items()}
    for use, theirs in expected.floats.items():
        if not (name := onnx_name(expected.program.ops[use.op], theirs)):
            continue
        options = []
        if (same := ours.get(name)) and actual.floats[same].shape == theirs.shape:
            options.append(_twin(actual, same, theirs, Arrangement.flat(theirs, theirs)))
        # A quantiser drops a ReLU where the integers' range does its work, so only they are right.
        for reading in quantised.readings(name, theirs.shape):
            error = Error.of(reading.load(), wide(theirs))
            options.append(Twin(reading.load, "float32", error, reading.op))
        if options:
            yield use, min(options, key=lambda twin: twin.error.noise)


def _by_module(run: Run) -> dict[str, list[Use]]:
    found = defaultdict(list)
    for use in run.boundaries:
        found[run.modules[use.op]].append(use)
    return found


def _in_order(
    actual: Run, ours: list[Use], expected: Run, theirs: list[Use]
) -> Iterator[tuple[Use, Twin]]:
    """Unless both lists have the same shapes throughout, the values must be alike."""
    mine, due = [actual.floats[use] for use in ours], [expected.floats[use] for use in theirs]
    alike = [t.shape for t in mine] == [t.shape for t in due]
    for at, other in align([t.size for t in mine], [t.size for t in due]):
        if dtypes.is_complex(mine[at].dtype_name) != dtypes.is_complex(due[other].dtype_name):
            continue
        ways = arrangements(due[other], mine[at])
        options = [_twin(actual, ours[at], due[other], way) for way in ways]
        twin = min(options, key=lambda twin: twin.error.noise)
        if alike or twin.error.relative < UNRELATED:
            yield theirs[other], twin


def _twin(actual: Run, use: Use, theirs: Tensor, arranged: Arrangement) -> Twin:
    tensor = actual.floats[use]

    def load() -> Array:
        return arranged(wide(tensor))

    error = Error.of(load(), wide(theirs))
    return Twin(load, dtypes.part_name(tensor.dtype_name), error, actual.program.ops[use.op])


def parting(expected: Run, twins: dict[Use, Twin]) -> int | None:
    """The first expected operator whose twin looked up other rows of a weight: other tokens."""
    for use, twin in twins.items():
        op = expected.program.ops[use.op]
        if twin.op and twin.op.type == op.type and not expected.floats_read_by(use.op):
            for ours, theirs in zip(twin.op.inputs, op.inputs, strict=False):
                comparable = ours.has_data and theirs.has_data and ours.shape == theirs.shape
                integers = ours.dtype.kind in "iu" and theirs.dtype.kind in "iu"
                if comparable and integers and (ours.numpy() != theirs.numpy()).any():
                    return op.index
    return None


def unseen_before(expected: Run, twins: Mapping[Use, Twin]) -> dict[str, set[str]]:
    """For a module with twins, the modules with weights but no twins whose error it shows."""
    seen = {expected.modules[use.op] for use in twins}
    found: dict[str, set[str]] = defaultdict(set)
    carried: dict[Use, set[str]] = {}
    for use in expected.floats:
        module = expected.modules[use.op]
        unseen = {m for read in expected.floats_read_by(use.op) for m in carried.get(read, ())}
        if module not in seen and expected.has_weights(use.op):
            unseen.add(module)
        if use not in twins:
            carried[use] = unseen
        elif unseen:
            found[module] |= unseen
    return dict(found)
