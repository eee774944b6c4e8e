"""Data flow: which operator produced each tensor, and which ones consumed it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from adump.model.dump import Dump, Use
from adump.model.operator import Operator


class Producers:
    """Finds which operator produced a tensor. Add one rank's operators in their starting order.

    Contents are identified by a digest or a similar key. The producer is the latest operator that
    wrote equal content, except those that enclose the reader: they write their outputs only after
    it has ended.
    """

    def __init__(self) -> None:
        self.writes: dict[Hashable, list[Use]] = defaultdict(list)
        self.parents: dict[int, int] = {}

    def enter(self, op: int, parent: int | None) -> None:
        if parent is not None and parent < op:
            self.parents[op] = parent

    def is_inside(self, inner: int, outer: int) -> bool:
        while inner > outer and inner in self.parents:
            if (inner := self.parents[inner]) == outer:
                return True
        return False

    def of(self, content: Hashable, reader: int) -> Iterator[Use]:
        """The writes that operator `reader` may have read, the likeliest first."""
        earlier = reversed(self.writes.get(content, ()))
        return (use for use in earlier if use.op < reader and not self.is_inside(reader, use.op))


@dataclass(frozen=True, slots=True)
class Flow:
    producers: list[Use | None]  # one for each input; None for source data
    consumers: list[list[Use]]  # for each output


def flow_of(dump: Dump, op: Operator) -> Flow:
    """An operator's producers and consumers. Consumers are followed through views."""
    digests = {t.digest for t in (*op.inputs, *op.outputs) if t.digest and t.size}
    producers, inner = Producers(), op
    while inner.parent is not None:
        producers.enter(inner.index, inner.parent)
        inner = dump.ops[inner.parent]
    consumers: dict[str, list[Use]] = {tensor.digest: [] for tensor in op.outputs}
    carriers = {(op.index, digest) for digest in consumers}
    for use in dump.uses(digests, op.index) if digests else ():
        if use.written:
            producers.writes[use.digest].append(use)
            if use.op > op.index and dump.ops[use.op].parent == op.index:
                carriers.add((use.op, use.digest))
        elif use.digest in consumers:
            producer = next(producers.of(use.digest, use.op), None)
            if producer and (producer.op, use.digest) in carriers:
                consumers[use.digest].append(use)
                carriers.add((use.op, use.digest))
    return Flow(
        [next(producers.of(tensor.digest, op.index), None) for tensor in op.inputs],
        [consumers[tensor.digest] for tensor in op.outputs],
    )
