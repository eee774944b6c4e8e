"""Where every operator of a run stands: what it reads, and in which step. It takes one pass."""

from collections.abc import Iterator
from typing import NamedTuple

from adump.analysis.schedule.parts import RankPart
from adump.model.errors import DamageError
from adump.model.flow import Producers, Trace, results_of
from adump.model.tensor import Tensor
from adump.report.page.runs import Runs

_MOST_INPUTS = 200
_MOST_WRITERS = 8  # of one input that was written in pieces
_HASHED_BYTES = 256 << 20  # of a format that stores no digests; later tensors get no links


class Links(NamedTuple):
    reads: list[list[int]]  # for each input, the rows that wrote it
    train_step: int | None = None
    token: int | None = None
    backward: bool = False


def links_of(runs: Runs) -> list[Links]:
    """By row."""
    found = [Links([])] * len(runs.result.ops)
    tracer = _Tracer()
    for part in runs.job.actual:
        for row, links in _of_rank(runs, part, tracer):
            found[row] = links
    return found


def _of_rank(runs: Runs, part: RankPart, trace: "_Tracer") -> Iterator[tuple[int, Links]]:
    ops, producers = runs.dump(part).ops, Producers()
    for index in part.indices:
        op = ops[index]
        producers.enter(index, op.parent)
        reads = []
        for tensor in op.inputs[:_MOST_INPUTS]:
            traced = trace(tensor)
            sources = producers.sources(traced, index)
            producers.add_read(traced, index)
            # A parameter of zeros is no copy of some earlier result of zeros.
            writers = (sources.writers if tensor.variable else sources.likely)[:_MOST_WRITERS]
            uses = (*writers, sources.view) if sources.view else writers
            rows = (runs.rows.get(use.op + part.offset) for use in uses)
            reads.append([row for row in dict.fromkeys(rows) if row is not None])
        for use, tensor in results_of(op):
            producers.add(use, trace(tensor))
        if (row := runs.rows.get(index + part.offset)) is not None:
            yield row, Links(reads, op.train_step, op.token, bool(op.context.get("backward")))


class _Tracer:
    def __init__(self) -> None:
        self._room = _HASHED_BYTES

    def __call__(self, tensor: Tensor) -> Trace:
        digest = tensor.digest
        if not digest and not tensor.place and tensor.has_data and tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            try:
                digest = tensor.content_digest()
            except DamageError:
                digest = ""
        return Trace.of(tensor, digest if tensor.size else "")
