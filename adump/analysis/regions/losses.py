"""Trainings that scale their losses in other ways, for float16 or to accumulate gradients."""

from collections.abc import Mapping, Sequence

from adump.analysis.regions.ends import End, Role
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Sweep
from adump.model.dump import Use

SCALED_LOSSES = "the runs scale or split their losses in other ways, but train alike"
_SCALING = ("aten.mul.", "aten.div.")


def scaled_losses(
    sweep: Sweep,
    sides: Sequence[Side],
    sites: Mapping[End, Use],
    pairs: Sequence[tuple[End, End]],
    lone: Sequence[Sequence[End]],
) -> set[End]:
    """The results that only lead to a loss and do not agree, if all variables agree in the end."""
    trained = [sweep.matches.get(sites[end]) for end, _ in pairs if end.role is Role.VARIABLE]
    if not (trained and all(match and match.agrees for match in trained)):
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
    return found if is_scaled else set()


def _losses(side: Side) -> list[Use]:
    """A backward pass begins with `ones_like` of its loss."""
    program = side.program
    seeds = (op for op in program.ops.values() if op.type == "aten.ones_like.default")
    places = {op.inputs[0].place for op in seeds if op.inputs and op.inputs[0].size == 1}
    buffers = {place.buffer for place in places if place}
    return [use for use, t in program.values.items() if t.place and t.place.buffer in buffers]
