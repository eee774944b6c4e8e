"""A run's results: what it leaves behind, as against what it computes on the way."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from msgspec import structs

from adump.analysis.regions.assembly import assemble
from adump.analysis.regions.program import ITEM, Program
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.flow import Sources, Trace
from adump.model.operator import Operator
from adump.model.records import Status
from adump.model.structure import ModuleCall
from adump.model.tensor import Tensor

_NEVER = 2**62  # later than any version or operator
# `zero_grad` does this to a gradient, or else drops it.
_CLEARING = ("aten.zero_.default", "aten._foreach_zero_.default")


class Role(Enum):
    RETURNED = auto()  # by an outermost module
    UNREAD = auto()  # by any later operator
    VARIABLE = auto()  # its last value, if that is unread or trained, or a forward pass wrote it
    CHOICE = auto()  # integers that were chosen by floating values, as a token is
    SCORES = auto()  # those values. Equal choices alone would prove little


@dataclass(frozen=True, eq=False)
class End:
    tensor: Tensor  # as recorded
    sources: Sources
    role: Role
    name: str
    key: str = ""  # a name that the other run would give it too
    optional: bool = False  # the other run may well lack it
    module: str = ""  # that returned it
    chosen: bool = False  # it holds integers that depend on computed floating values

    @property
    def op(self) -> int:
        """The operator that wrote it last."""
        return self.sources.writers[0].op

    @property
    def identity(self) -> Hashable:
        """Equal for two that stand for one result."""
        return self.name, self.sources.writers


def ends_of(program: Program, calls: Sequence[ModuleCall]) -> list[End]:
    """In the order of the run. `calls` are the forward calls of the outermost modules."""
    found: list[End] = []
    hidden: set[int] = set()  # operators whose results matter only if their module returns them
    for call in calls:
        if ends := [end for _, end in returned(program, call)]:
            hidden.update(call.ops)
            found += [end for end in ends if not _used_up(program, end, call)]
    found += [
        _whole(program, use, Role.UNREAD)
        for use, tensor in program.values.items()
        if use in program.readers and tensor.name in _graph_outputs(program.ops[use.op])
    ]
    taken = {use for end in found for use in end.sources.writers}
    last = {tensor.variable: use for use, tensor in program.values.items() if tensor.variable}
    inner = {
        (program.ops[use.op].parent, tensor.digest): use for use, tensor in program.values.items()
    }
    for name, use in last.items():
        # A backward pass reads a batch norm's running figures, but makes nothing of them. And a
        # parameter is what a training leaves behind, even if the model runs once more.
        if (use.op in hidden or f"{name}.grad" in last) and use in program.readers:
            found.append(replace(_whole(program, use, Role.VARIABLE), key=name, optional=True))
    for use, tensor in program.values.items():
        if use in taken or use in program.readers or _is_overwritten(program, use):
            continue
        if last.get(tensor.variable) == use:
            is_cleared = program.ops[use.op].type in _CLEARING and tensor.variable.endswith(".grad")
            end = _whole(program, use, Role.VARIABLE)
            found.append(replace(end, key=tensor.variable, optional=is_cleared))
        elif use.op not in hidden and not _is_by_product(program, use):
            end = _whole(program, use, Role.UNREAD)
            while tensor.digest and (use.op, tensor.digest) in inner:  # it only hands that on
                use = inner[use.op, tensor.digest]
            found.append(replace(end, sources=Sources((use,), whole=True)))
    found += _choices(program, found)
    chosen = _chosen(program)
    has_floats = any(_is_floating(end.tensor) for end in found)
    found = [
        replace(
            end,
            optional=end.optional or (has_floats and _is_aside(program, end, chosen)),
            chosen=end.sources.writers[0] in chosen,
        )
        for end in found
    ]
    return sorted(found, key=lambda end: end.op)


def _graph_outputs(op: Operator) -> Collection[str]:
    """Those of an ONNX node's outputs that are its model's too."""
    about = op.context.get("onnx")
    names = about.get("model_outputs") if isinstance(about, dict) else None
    return names if isinstance(names, list) else ()


def returned(program: Program, call: ModuleCall) -> Iterator[tuple[Tensor, End]]:
    """Each of a call's outputs that the program computed, with its end."""
    for tensor in call.outputs if call.status is Status.OK else ():
        sources = program.sources_of(Trace.of(tensor), call.ops.stop)
        if sources.writers and tensor.size:
            name = f"{call.path} {tensor.name or tensor.label}"
            if found := with_data(program, tensor, sources):
                yield tensor, End(found, sources, Role.RETURNED, name, module=call.path)


def _used_up(program: Program, end: End, call: ModuleCall) -> bool:
    """A cache is returned too, but what it holds has already shown in the other results."""
    return all(
        any(
            index in call.ops and program.ops[index].inputs[slot].size >= program.values[use].size
            for index, slot in program.readers.get(use, ())
        )
        for use in end.sources.writers
    )


def _is_overwritten(program: Program, use: Use) -> bool:
    trace = Trace.of(program.values[use], "")
    if trace.place is None:
        return False
    at_the_end = trace._replace(place=structs.replace(trace.place, version=_NEVER))
    return use not in program.sources_of(at_the_end, _NEVER).writers


def _is_by_product(program: Program, use: Use) -> bool:
    """Such as the mean that a layer norm saves, or a step inside another operator."""
    op = program.ops[use.op]
    if op.parent in program.ops:
        return True
    is_framework = op.type.startswith("aten.") and not op.context.get("backward")
    return bool(is_framework and use.slot and program.written[use.op][0] in program.readers)


def _whole(program: Program, use: Use, role: Role) -> End:
    op, tensor = program.ops[use.op], program.values[use]
    own_name = tensor.name if "onnx" in op.context else ""
    name = tensor.variable or own_name or f"{op.name} {tensor.label}"
    return End(tensor, Sources((use,), whole=True), role, name, own_name)


def _chosen(program: Program) -> set[Use]:
    """The integer values that depend on computed floating ones."""
    found: set[Use] = set()
    for use, tensor in program.values.items():
        read = program.read_by(use.op) if not _is_floating(tensor) else ()
        if any(other in found or _is_floating(program.values[other]) for other in read):
            found.add(use)
    return found


def _is_aside(program: Program, end: End, chosen: set[Use]) -> bool:
    """PyTorch programs count positions and test masks beside their work, each in its own way."""
    use, op = end.sources.writers[0], program.ops[end.op]
    if end.role is not Role.UNREAD or not op.type.startswith("aten."):
        return False
    if use.slot and not op.context.get("backward"):
        return True
    if op.context.get("backward") and any(u in program.readers for u in program.written[use.op]):
        return True  # a fused attention gives three gradients, though fewer may be wanted
    if op.type == ITEM and op.inputs and op.inputs[0].variable:  # an optimizer's count of steps
        return True
    is_test = end.tensor.dtype_name == "bool" and end.tensor.size == 1
    return is_test or not (_is_floating(end.tensor) or use in chosen)


def _choices(program: Program, ends: Sequence[End]) -> list[End]:
    """Go back from the integer results to the floating values that decided them."""
    found = []
    todo = [use for end in ends if not _is_floating(end.tensor) for use in end.sources.writers]
    seen, choosers, final = set(todo), set(), set(todo)
    while todo:
        use = todo.pop()
        op = program.ops[use.op]
        for tensor, sources in zip(op.inputs, program.sources[use.op], strict=True):
            if not _is_floating(tensor):
                todo += [writer for writer in sources.writers if writer not in seen]
                seen.update(sources.writers)
            elif sources.writers and (use.op, tensor.index) not in choosers:
                choosers.add((use.op, tensor.index))
                found.append(End(tensor, sources, Role.SCORES, f"{op.name} {tensor.label}"))
                if use not in final:
                    found.append(replace(_whole(program, use, Role.CHOICE), optional=True))
    return found


def _is_floating(tensor: Tensor) -> bool:
    return dtypes.is_floating(tensor.dtype_name)


def with_data(program: Program, tensor: Tensor, sources: Sources) -> Tensor | None:
    """A view stores no data, so it is read from the values behind it."""
    if tensor.has_data:
        return tensor
    written = [program.values[use] for use in reversed(sources.writers)]

    def read(box: Box) -> Array:
        pieces = [(piece, dtypes.widen(piece.numpy())) for piece in written]
        return np.asarray(assemble(tensor, pieces, True)[box or ...], tensor.dtype)

    same_type = all(piece.dtype_name == tensor.dtype_name for piece in written)
    return replace(tensor, source=read) if sources.whole and same_type else None
