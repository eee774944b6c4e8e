"""Data flow, from digests: who made an operator's inputs, and who read its outputs."""

from dataclasses import dataclass

from adump.model.dump import Dump, Use
from adump.model.operator import Operator


@dataclass(frozen=True, slots=True)
class Flow:
    producers: list[Use | None]  # one for each input; None for source data
    consumers: list[list[Use]]  # for each output


def flow_of(dump: Dump, op: Operator) -> Flow:
    digests = {
        tensor.digest for tensor in (*op.inputs, *op.outputs) if tensor.digest and tensor.size
    }
    uses = dump.uses(digests, op.index) if digests else []
    enclosing, parent = set(), op.parent
    while parent is not None:  # these wrote their outputs only after this operator ran
        enclosing.add(parent)
        parent = dump.ops[parent].parent
    producers = {
        use.digest: use
        for use in uses
        if use.written and use.op < op.index and use.op not in enclosing
    }
    consumers: dict[str, list[Use]] = {tensor.digest: [] for tensor in op.outputs}
    rewritten = set()
    for use in uses:
        if use.op > op.index and use.digest in consumers and use.digest not in rewritten:
            if not use.written:
                consumers[use.digest].append(use)
            elif dump.ops[use.op].parent != op.index and not any(
                reader.op == use.op for reader in consumers[use.digest]
            ):
                rewritten.add(use.digest)  # made afresh, so later reads are of that
    return Flow(
        [producers.get(tensor.digest) for tensor in op.inputs],
        [consumers[tensor.digest] for tensor in op.outputs],
    )
