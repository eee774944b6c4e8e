"""A dump as modules that pass floating values to each other."""

from collections.abc import Hashable

from adump.analysis.regions.ends import Role, ends_of
from adump.analysis.regions.program import Program
from adump.model import dtypes
from adump.model.dump import Dump, Use
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_NARROW_BITS = 16


def is_floating(tensor: Tensor) -> bool:
    return bool(tensor.size) and tensor.has_data and dtypes.is_floating(tensor.dtype_name)


def is_narrow(tensor: Tensor) -> bool:
    return is_floating(tensor) and dtypes.precision(tensor.dtype_name).bits <= _NARROW_BITS


def module_of(op: Operator) -> str:
    """The innermost module, which so stands for its own operators and not for its children's."""
    return op.module or op.name


class Run:
    def __init__(self, dump: Dump) -> None:
        if len(parts := dump.parts()) > 1:
            raise AdumpError(
                f"{dump.path} holds {len(parts)} processes; give one, such as {parts[0].path}"
            )
        self.dump = dump
        self.program = program = Program(dump.ops)
        self.floats = {use: t for use, t in program.values.items() if is_floating(t)}
        if not self.floats:
            raise AdumpError(
                f"{dump.path} has no floating results with their data; capture the run in full"
            )
        # The operators that make floating values, each with its module. Integers, such as tokens
        # and a router's choices, always stay as they were recorded.
        self.modules = {use.op: module_of(program.ops[use.op]) for use in self.floats}
        self.has_narrow_values = any(map(is_narrow, self.floats.values()))
        self.lowered_to = {op.precision for op in program.ops.values() if op.precision}
        self.is_quantised = any("quantize" in op.type.lower() for op in program.ops.values())
        self.results = self._results() or {max(self.floats): "the last value"}
        # The values that leave their module.
        self.boundaries = [
            use
            for use in self.floats
            if use in self.results
            or any(
                module_of(program.ops[reader]) != self.modules[use.op]
                for reader, _ in program.readers.get(use, ())
            )
        ]

    def _results(self) -> dict[Use, Hashable]:
        """Each result's values, with a key. The errors of those with one key are pooled.

        Gradients are pooled because some are zero but for rounding, and so wholly wrong alone.
        """
        roots = [call for call in self.dump.modules if call.parent is None and not call.backward]
        found: dict[Use, Hashable] = {}
        for end in ends_of(self.program, roots):
            backward = bool(self.program.ops[end.op].context.get("backward"))
            key = (end.role, backward) if backward or end.role is Role.VARIABLE else end.op
            if not end.optional:
                found |= {use: key for use in end.sources.writers if use in self.floats}
        return found

    def would_be_narrow(self, tensor: Tensor) -> bool:
        """A run in mixed precision shows which tensors it keeps wide. Any other shows none."""
        return is_narrow(tensor) if self.has_narrow_values else is_floating(tensor)

    def narrow_values(self) -> set[Use]:
        return {use for use, tensor in self.floats.items() if self.would_be_narrow(tensor)}

    def source_data(self, index: int) -> list[Tensor]:
        """An operator's floating inputs that no operator wrote, such as its weights."""
        pairs = zip(self.program.ops[index].inputs, self.program.sources[index], strict=True)
        return [tensor for tensor, found in pairs if is_floating(tensor) and not found.writers]

    def has_weights(self, index: int) -> bool:
        """Unnamed source data of the result's own shape is more likely the model's input."""
        shapes = [tensor.shape for tensor in self.program.ops[index].results]
        given = (tensor for tensor in self.source_data(index) if tensor.size > 1)
        return any(tensor.variable or tensor.shape not in shapes for tensor in given)

    def floats_read_by(self, index: int) -> list[Use]:
        return [use for use in self.program.read_by(index) if use in self.floats]
