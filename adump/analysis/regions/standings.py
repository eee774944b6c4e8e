"""What a comparison of two programs says of each of their operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import structs

from adump.analysis.regions.blame import Fault
from adump.analysis.regions.program import USER
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Sweep
from adump.analysis.verdict import causes
from adump.analysis.verdict.causes import Origin
from adump.analysis.verdict.facts import Logic, Standing
from adump.model.dump import Use
from adump.model.records import Status


def standings_of(
    sweep: Sweep,
    opaque: Mapping[int, int],
    lone: Sequence[Sequence[Use]],
    faults: Sequence[Fault],
    grown: Sequence[int],
    offsets: Sequence[int],
) -> tuple[dict[int, Standing], ...]:
    """By side and index. An operator that gets none is left to the rules for pairs.

    `lone` are the results without a counterpart. `grown` wrote results that are far off.
    """
    checker = sweep.checker
    sides = checker.ours, checker.theirs
    known: Sequence[Callable[[Use], bool]] = (
        sweep.agreed.__contains__,
        lambda site: site.written and checker.is_known(site),
    )
    skipped = set(opaque), set(opaque.values())
    found = tuple(
        _of_side(sides[at], skipped[at] | _unsettled(sides[at], lone[at], known[at]), offsets[at])
        for at in (0, 1)
    )
    for index in grown:
        if index in found[0]:
            found[0][index] = structs.replace(found[0][index], logic=Logic.GROWN)
    if grown:
        found[0].update({at: structs.replace(s, far_off=True) for at, s in found[0].items()})
    _enter_faults(found, faults, offsets)
    return found


def _unsettled(side: Side, lone: Iterable[Use], known: Callable[[Use], bool]) -> set[int]:
    """The operators that lead to a result which the other run does not compute."""
    seen: set[Use] = set()
    for site in lone:
        seen.update([*side.cone(site, lambda other: other in seen or known(other))])
    return {site.op for site in seen if site.written and not known(site)}


def _of_side(side: Side, skipped: set[int], offset: int) -> dict[int, Standing]:
    found, program = {}, side.program
    for index, op in program.ops.items():
        if op.type == USER or op.status is not Status.OK:
            continue
        reads = tuple(dict.fromkeys(use.op + offset for use in program.read_by(index)))
        is_empty = op.results and not any(tensor.size for tensor in op.results)
        if index in skipped:
            continue
        if index in side.unevaluated:
            cause = causes.NotEvaluated(side.unevaluated[index])
            found[index] = Standing(Logic.UNKNOWN, cause, reads=reads)
        elif index in program.written or is_empty or not op.traits.computes:
            found[index] = Standing(Logic.AGREES, reads=reads)
    return found


def _enter_faults(
    found: Sequence[dict[int, Standing]], faults: Sequence[Fault], offsets: Sequence[int]
) -> None:
    """The earliest fault of each group stands for it. A tensor that it spoils is inherited."""
    leaders: dict[object, Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.spoilt):
        leader = leaders.setdefault(fault.group, fault)
        if leader is fault:
            found[fault.side][fault.op] = fault.standing
    for fault in faults:
        leader, standing = leaders[fault.group], found[0].get(fault.spoilt)
        if standing and standing.logic not in (Logic.DIFFERS, Logic.OTHER_INPUT):
            origin = Origin(leader.op + offsets[leader.side], "fault", expected=bool(leader.side))
            found[0][fault.spoilt] = structs.replace(standing, origin=origin)
