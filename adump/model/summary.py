"""Operators in brief, for work on millions of them: listing, pairing, and finding equal ones."""

from msgspec import Struct

from adump.model.operator import Operator
from adump.model.records import Status, Task


class Summary(Struct, gc=False):
    """What sets one operator apart from the others of its *form*.

    Operators have one form if nothing else differs between them but their arguments, their
    tensors' values and places, and their times. A run usually has few forms.
    """

    like: Operator  # the first of its form: it gives the type, status, shapes, call site and so on
    index: int
    name: str
    step: int
    rank: int | None
    parent: int | None
    module: str
    task: Task | None
    train_step: int | None
    token: int | None
    input_digests: list[str]
    output_digests: list[str]
    # Three hashes that are the same in every process. They are 0 if the format gives none, or if
    # the operator is not whole; it is then its own `like`.
    form: int = 0
    call: int = 0  # of its type, module, arguments and input digests
    results: int = 0  # of the digests of its outputs and of the inputs that it changed

    @classmethod
    def of(cls, op: Operator) -> "Summary":
        outputs = op.outputs if op.status is Status.OK else ()
        return cls(
            like=op,
            index=op.index,
            name=op.name,
            step=op.step,
            rank=op.rank,
            parent=op.parent,
            module=op.module,
            task=op.task,
            train_step=op.train_step,
            token=op.token,
            input_digests=[tensor.digest for tensor in op.inputs],
            output_digests=[tensor.digest for tensor in outputs],
        )
