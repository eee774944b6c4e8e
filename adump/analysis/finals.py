"""The tensors that a run leaves behind as its final results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adump.analysis.compare.comparison import Comparison
from adump.analysis.regions.ends import ends_of
from adump.analysis.regions.outputs import Output
from adump.analysis.regions.program import Program
from adump.model.dump import Dump
from adump.model.operator import Operator
from adump.model.structure import ModuleCall
from adump.model.tensor import Tensor

_FEWEST_OPERATORS = 200  # of each rank, however many ranks there are
_HASHED_BYTES = 256 << 20  # of a format that stores no digests, to follow its data flow


@dataclass(frozen=True, slots=True)
class Final:
    name: str
    index: int  # of the operator that wrote it
    tensor: Tensor | None  # None if it is only a part of what that operator wrote
    comparison: Comparison | None = None


def tensor_of(output: Output, op: Operator) -> Tensor | None:
    """Which of an operator's results a compared output is; None if it is only part of one."""
    fitting = [tensor for tensor in op.results if tensor.size == output.comparison.size]
    named = [t for t in fitting if output.name in (t.variable, t.name, f"{op.name} {t.label}")]
    return next(iter(named or fitting), None)


def compared(dump: Dump, outputs: Sequence[Output]) -> Iterator[Final]:
    """The results that a diff of two runs has already found."""
    for output in outputs:
        tensor = tensor_of(output, dump.ops[output.index])
        yield Final(output.name, output.index, tensor, output.comparison)


def of_one_run(dump: Dump, count: int) -> Iterator[Final]:
    """The results that the last `count` operators wrote, which the ranks share among them."""
    parts = dump.placed_parts() or [(dump, 0)]
    for part, offset in parts:
        ops = _last_operators(part, max(count // len(parts), _FEWEST_OPERATORS))
        if not ops:
            continue
        program = Program(ops)
        for end in ends_of(program, _outermost_calls(part, ops[0].index)):
            yield Final(end.name, end.op + offset, end.tensor)
        for op, tensor in _unread_statistics(ops):
            yield Final(f"{op.name} {tensor.label}", op.index + offset, tensor)


def _unread_statistics(ops: Sequence[Operator]) -> Iterator[tuple[Operator, Tensor]]:
    """Results that keep only their statistics are in no program. Digests show which are read."""
    last_read = {tensor.digest: op.index for op in ops for tensor in op.inputs}
    for op in ops:
        for tensor in op.results:
            is_unread = tensor.digest and last_read.get(tensor.digest, 0) <= op.index
            if tensor.recorded_statistics and not tensor.has_data and (is_unread or op is ops[-1]):
                yield op, tensor


def _last_operators(dump: Dump, count: int) -> list[Operator]:
    found, room = [], _HASHED_BYTES
    for index in reversed(range(len(dump.ops))[-count:]):
        op = dump.ops[index]
        room -= sum(t.nbytes for t in op.tensors if t.has_data and not t.digest)
        if room < 0:
            break
        found.append(op)
    return found[::-1]


def _outermost_calls(dump: Dump, first: int) -> list[ModuleCall]:
    """The forward calls that began at operator `first` or later."""
    found = []
    for call in reversed(dump.modules):
        if call.ops.start < first:
            break
        if call.parent is None and not call.backward:
            found.append(call)
    return found[::-1]
