"""What a compiled graph owes its caller beside right values: types, and inputs left alone."""

import re
from collections.abc import Iterator, Mapping

import torch

from adump.builders.torch.compiled.graph import CHOICE, INPUT
from adump.builders.torch.schema import schema_of
from adump.kernels.expected import Expected, Violation
from adump.kernels.references.compiled.evaluation import Evaluator, aten_function, dtype_name
from adump.kernels.references.compiled.matching import buffer_of
from adump.model.tensor import Tensor

# What may write to its arguments: a custom or in-place operator, or a norm with running statistics.
_MAY_WRITE = re.compile(r"(?!aten\.|prims\.|python\.).*|\w+\.(\w+_|\w*batch_norm\w*)\.\w+")
_ALSO_VIEWS = re.compile(r"getitem|_unsafe_view|broadcast_in_dim|stride_order|device_put")
_OF_THE_CALLER = ("primals", "tangents")  # a backward graph may reuse what else was saved for it


def check_results(evaluator: Evaluator, results: Mapping[str, Tensor], is_backward: bool) -> None:
    """Raises `Violation` for a result of another type, or one in the memory of an input."""
    written = _written_buffers(evaluator)
    inputs = {t.place.buffer: t for _, t in _inputs(evaluator) if t.place}
    read_only = {buffer: tensor for buffer, tensor in inputs.items() if buffer not in written}
    for label, tensor in results.items():
        name = evaluator.graph.results[label]
        if (due := _declared_type(evaluator, name)) not in (None, tensor.dtype_name):
            raise Violation(f"its {label} is {tensor.dtype_name}, where the graph gives {due}")
        is_new = name in evaluator.described and _is_new(evaluator, _viewed(evaluator, name))
        if is_new and not is_backward and (buffer := buffer_of(tensor)) in read_only:
            shared = f"its {label} shares memory with {read_only[buffer].title}"
            raise Violation(f"{shared}, where the graph gives a new tensor")


def clobbered(evaluator: Evaluator, is_backward: bool) -> Iterator[Expected]:
    """The inputs that were changed although the graph only reads them, as they should be."""
    written, names = _written_buffers(evaluator), _written(evaluator)
    for name, tensor in _inputs(evaluator):
        may_change = name in names or bool(tensor.place and tensor.place.buffer in written)
        may_change |= is_backward and not name.startswith(_OF_THE_CALLER)
        if tensor.after and not may_change:
            finding = "it overwrote its caller's tensor, which the graph only reads"
            yield Expected(Tensor.of(tensor.numpy()), input=tensor.index, finding=finding)


def _inputs(evaluator: Evaluator) -> list[tuple[str, Tensor]]:
    given = evaluator.given.items()
    return [
        (n, t) for n, t in given if isinstance(t, Tensor) and evaluator.nodes[n].target == INPUT
    ]


def _written(evaluator: Evaluator) -> set[str]:
    """The nodes that the graph says it changes, or hands to an operator that may."""
    writers = (name for name, node in evaluator.nodes.items() if _MAY_WRITE.fullmatch(node.target))
    handed = {_viewed(evaluator, read) for name in writers for read in evaluator.reads[name]}
    return handed | evaluator.graph.results.keys()


def _written_buffers(evaluator: Evaluator) -> set[int]:
    names = _written(evaluator)
    return {t.place.buffer for name, t in _inputs(evaluator) if name in names and t.place}


def _viewed(evaluator: Evaluator, name: str) -> str:
    """The node whose memory this one may share."""
    while evaluator.reads[name]:
        target = evaluator.nodes[name].target
        function = aten_function(target)
        if not (_ALSO_VIEWS.search(target) or (function and schema_of(function).view)):
            break
        name = evaluator.reads[name][0]
    return name


def _is_new(evaluator: Evaluator, name: str) -> bool:
    return name not in evaluator.given and evaluator.nodes[name].target != CHOICE


def _declared_type(evaluator: Evaluator, name: str) -> str | None:
    """None where it may differ here from what it was in the program."""
    node, value = evaluator.nodes[_last_step(evaluator, name)], evaluator.described.get(name)
    # The type of a statistic that an operator saves for its gradient depends on the device.
    is_statistic = node.target == "python.getitem" and node.args[1:] != [0]
    is_statistic &= evaluator.nodes[_viewed(evaluator, name)].target.startswith("aten.")
    same_default = evaluator.graph.default_type == str(torch.get_default_dtype())
    if isinstance(value, torch.Tensor) and same_default and not is_statistic:
        return dtype_name(value)
    return None


def _last_step(evaluator: Evaluator, name: str) -> str:
    """The node that `name` is a view of, which may be one of an operator's several results."""
    base = _viewed(evaluator, name)
    while name != base and evaluator.reads[name][0] != base:
        name = evaluator.reads[name][0]
    return name
