"""Results that must be each other's counterparts, whatever values they hold.

Pairing results by their values would pass a model that returns the right tensors in the wrong
places, or a part of one, or an earlier one.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from adump.analysis.regions.ends import End, Role, returned, with_data
from adump.analysis.regions.program import Program
from adump.analysis.verdict.differences import changed_call
from adump.model.flow import Trace
from adump.model.operator import Operator
from adump.model.structure import ModuleCall
from adump.model.tensor import Tensor


def returned_in_one_place(
    programs: Sequence[Program], calls: Sequence[Sequence[ModuleCall]]
) -> Iterator[tuple[End, End]]:
    """What the outermost calls return under one name, or at one position, and nothing then reads.

    A result that is worked on later is judged by what comes of it.
    """
    for both in zip(*calls, strict=True) if len(calls[0]) == len(calls[1]) else ():
        places = _places([call.outputs for call in both])
        ours, theirs = (
            {
                own[tensor]: end
                for tensor, end in returned(program, call)
                if tensor in own and not _is_read_after(program, end, call)
            }
            for program, call, own in zip(programs, both, places, strict=True)
        )
        yield from ((ours[place], theirs[place]) for place in ours if place in theirs)


def _places(sides: Sequence[Sequence[Tensor]]) -> list[dict[Tensor, Hashable]]:
    """By name if the two share any, and otherwise by position, if both return as many.

    A name with a dot is that of an object's part, such as a cache's, which each run may lay out
    in its own way.
    """
    sides = [[tensor for tensor in side if "." not in tensor.name] for side in sides]
    counts = [Counter(tensor.name for tensor in side) for side in sides]
    if any(name and name in counts[1] for name in counts[0]):
        alike = {name for name, count in counts[0].items() if counts[1][name] == count}
        return [
            {
                tensor: (tensor.name, sum(other.name == tensor.name for other in side[:at]))
                for at, tensor in enumerate(side)
                if tensor.name in alike
            }
            for side in sides
        ]
    as_many = len(sides[0]) == len(sides[1])
    return [{tensor: at for at, tensor in enumerate(side) if as_many} for side in sides]


def _is_read_after(program: Program, end: End, call: ModuleCall) -> bool:
    readers = (reader for use in end.sources.writers for reader in program.readers.get(use, ()))
    return any(index >= call.ops.stop for index, _ in readers)


def last_views(
    programs: Sequence[Program], partners: Mapping[int, int]
) -> Iterator[tuple[End, End]]:
    """Views such as `logits[:, -1]` that the programs end in, and take with other arguments."""
    unread = [_unread_views(program) for program in programs]
    for index, op in unread[0].items():
        partner = unread[1].get(partners.get(index, -1))
        if partner and changed_call(op, partner):
            ours, theirs = _view_end(programs[0], op), _view_end(programs[1], partner)
            if ours and theirs:
                yield ours, theirs


def _unread_views(program: Program) -> dict[int, Operator]:
    read = {
        found.view.op for sources in program.sources.values() for found in sources if found.view
    }
    return {
        index: op
        for index, op in program.ops.items()
        if not (op.traits.computes or op.module or index in read or op.context.get("backward"))
        if len(op.outputs) == 1 and op.outputs[0].size
    }


def _view_end(program: Program, op: Operator) -> End | None:
    sources = program.sources_of(Trace.of(op.outputs[0]), op.index + 1)
    tensor = with_data(program, op.outputs[0], sources) if sources.writers else None
    return End(tensor, sources, Role.UNREAD, f"{op.name} {tensor.label}") if tensor else None
