"""One rank's operators as a program: which results each input is made of."""

from collections import defaultdict
from collections.abc import Iterable

from adump.model.dump import Use
from adump.model.flow import Producers, Sources, Trace, results_of
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor

USER = "its user"
ITEM = "aten._local_scalar_dense.default"
_ROUND = 0.25


def read_at(index: int, slot: int) -> Use:
    return Use(index, TensorType.INPUT, slot, written=False)


class Program:
    """A *value* is a result that an operator wrote, named by its `Use`. A view makes no value.

    A *read* is an input of an operator, and a *site* is a value or a read.

    It holds descriptions only, and reads no data unless the format keeps no digests.
    """

    def __init__(self, ops: Iterable[Operator]) -> None:
        self.ops: dict[int, Operator] = {}  # by index, in the order of the run
        self.values: dict[Use, Tensor] = {}  # as they were recorded
        self.written: dict[int, list[Use]] = {}  # by operator, for those that wrote any
        self.sources: dict[int, list[Sources]] = {}  # for each input of each operator
        self.readers: dict[Use, list[tuple[int, int]]] = defaultdict(list)  # operator and slot
        self.numbers: dict[int, dict[str, Use]] = {}  # the arguments that `item()` gave
        self._producers = producers = Producers()
        items: dict[float, Use] = {}
        for op in ops:
            self.ops[op.index] = op
            producers.enter(op.index, op.parent)
            self.sources[op.index] = [self._of_input(op, tensor) for tensor in op.inputs]
            given = op.arguments.items() if items else ()
            if found := {k: items[v] for k, v in given if type(v) is float and v in items}:
                self.numbers[op.index] = found
            for use, tensor in results_of(op) if op.status is Status.OK else ():
                trace = _trace(op, tensor)
                if _is_value(op, tensor, trace):
                    self.values[use] = tensor
                    self.written.setdefault(op.index, []).append(use)
                    producers.add(use, trace)
                    if number := _item(op, tensor):
                        items[number] = use
                elif trace.place:
                    producers.add(use, trace._replace(content=""))
        for index in self.written:
            for slot, sources in enumerate(self.sources[index]):
                for use in sources.writers:
                    self.readers[use].append((index, slot))
        self.readers = dict(self.readers)
        # Without them, nothing links a slice to the tensor that it was taken from.
        self.has_places = any(t.place and t.place.version is not None for t in self.values.values())

    def _of_input(self, op: Operator, tensor: Tensor) -> Sources:
        if not (tensor.has_data and tensor.size):  # its values play no part
            return Sources(exact=True)
        self._producers.add_read(trace := _trace(op, tensor), op.index)
        return self.sources_of(trace, op.index)

    def sources_of(self, trace: Trace, reader: int) -> Sources:
        """The values that a tensor is made of, such as a module's output, at operator `reader`."""
        found = self._producers.sources(trace, reader)
        writers = tuple(use for use in found.likely if use in self.values)
        if writers == found.writers:
            return found
        whole = writers == (found.copy_of,)
        return found._replace(writers=writers, whole=whole, exact=False, copy_of=None)

    def add_reader(self, name: str, tensor: Tensor, sources: Sources, module: str = "") -> Use:
        """Add an operator, after all others, that only reads. It stands for the program's user."""
        index = next(reversed(self.ops)) + 1
        self.ops[index] = Operator(index, USER, name, inputs=(tensor,), module=module)
        self.sources[index] = [sources]
        for use in sources.writers:
            self.readers.setdefault(use, []).append((index, 0))
        return read_at(index, 0)

    def tensor(self, site: Use) -> Tensor:
        """A value or a read, as it was recorded."""
        return self.values[site] if site.written else self.ops[site.op].inputs[site.slot]

    def behind(self, site: Use) -> tuple[Use, ...]:
        """The values that a site holds: itself, or those that it reads."""
        return (site,) if site.written else self.sources[site.op][site.slot].writers

    def reads(self, index: int) -> list[Use]:
        """An operator's reads of tensors that have values."""
        inputs = enumerate(self.ops[index].inputs)
        return [read_at(index, slot) for slot, tensor in inputs if tensor.has_data and tensor.size]

    def read_by(self, index: int) -> list[Use]:
        """The values that an operator reads."""
        return [use for found in self.sources[index] for use in found.writers]


def _item(op: Operator, result: Tensor) -> float | None:
    """What `item()` gave, unless it is so round that a constant of the program's may equal it."""
    if op.type != ITEM or result.dtype_name != "float64" or result.size != 1:
        return None
    number = float(result.numpy().item())
    return number if number % _ROUND else None


def _trace(op: Operator, tensor: Tensor) -> Trace:
    content = tensor.content_digest() if tensor.size else ""
    # An ONNX graph names each value once, which tells apart those with equal bytes.
    return Trace.of(tensor, f"{tensor.name} {content}" if "onnx" in op.context else content)


def _is_value(op: Operator, tensor: Tensor, trace: Trace) -> bool:
    if not (tensor.has_data and tensor.size):
        return False
    return trace.place.written if trace.place else True
