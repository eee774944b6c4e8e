"""Trainings that scale their losses in other ways, for float16 or to accumulate gradients."""

from collections.abc import Mapping, Sequence

from adump.analysis.regions.ends import End, Role
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Sweep
from adump.model.dump import Use
from adump.model.structure import ModuleCall

SCALED_LOSSES = "the runs scale or split their losses in other ways, but train alike"
_SCALING = ("aten.mul.", "aten.div.")


def split_batches(calls: Sequence[Sequence[ModuleCall]]) -> bool:
    """Whether two trainings call their models another number of times, on batches of other sizes.

    They then share their parameters and gradients, and a like size of other tensors means nothing.
    """
    outermost = [[call for call in own if call.parent is None] for own in calls]
    if not all(any(call.backward for call in own) for own in outermost):
        return False
    ours, theirs = ([call for call in own if not call.backward] for own in outermost)
    sizes = [
        [tensor.size for call in own[:1] for tensor in call.inputs[:1]] for own in (ours, theirs)
    ]
    return len(ours) != len(theirs) and sizes[0] != sizes[1]


def scaled_losses(
    sweep: Sweep,
    sides: Sequence[Side],
    sites: Mapping[End, Use],
    pairs: Sequence[tuple[End, End]],
    lone: Sequence[Sequence[End]],
    split: bool,
) -> set[End]:
    """The results that only lead to a loss and do not agree, if the variables speak for them:
    because all agree in the end, or because the batches are `split` in other ways."""
    trained = [sweep.matches.get(sites[end]) for end, _ in pairs if end.role is Role.VARIABLE]
    if not (trained and (split or all(match and match.agrees for match in trained))):
        return set()
    differing = [pair for pair in pairs if sites[pair[0]] in sweep.endpoints]
    ends = [[*(pair[at] for pair in differing), *lone[at]] for at in (0, 1)]
    found, is_scaled = set(), False
    for side, own in zip(sides, ends, strict=True):
        losses = _losses(side)
        is_scaled |= any(side.program.ops[use.op].type.startswith(_SCALING) for use in losses)
        behind: set[Use] = set()
        for loss in losses:
            behind.update([*side.cone(loss, behind.__contains__)])
        found |= {e for e in own if e.role is not Role.VARIABLE and e.sources.writers[0] in behind}
    return found if is_scaled or split else set()


def _losses(side: Side) -> list[Use]:
    """A backward pass begins with `ones_like` of its loss."""
    program = side.program
    seeds = (op for op in program.ops.values() if op.type == "aten.ones_like.default")
    places = {op.inputs[0].place for op in seeds if op.inputs and op.inputs[0].size == 1}
    buffers = {place.buffer for place in places if place}
    return [use for use, t in program.values.items() if t.place and t.place.buffer in buffers]
