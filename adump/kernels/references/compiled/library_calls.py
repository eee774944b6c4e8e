"""The operators that a compiled graph calls and does not generate, such as `addmm`.

Each has a verdict of its own, on the arguments that it was given. Here they are held to the graph.
"""

import contextlib
from collections.abc import Iterator

from adump.builders.torch.compiled.graph import Node
from adump.builders.torch.schema import schema_of
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.compiled.evaluation import aten_function
from adump.kernels.references.compiled.matching import Matching
from adump.kernels.references.compiled.nodes import NodeResult
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_PLAIN = (bool, int, float, type(None))


def check(op: Operator, found: Matching) -> None:
    """Raises `Violation` for the first call whose output is not the value of its node."""
    settled = found.confirmed | found.taken_as_given
    for name, writer in found.writers.items():
        output = found.evaluator.known.get(name)
        if writer.traits.with_parent or name in settled or not isinstance(output, Tensor):
            continue
        with contextlib.suppress(Unchecked):
            result = NodeResult(found.evaluator, name, output, found.written_with(name))
            if not (expected := result.expected(op)).admits(output):
                nodes = (found.evaluator.nodes[step] for step in reversed(result.steps))
                call = next((n for n in nodes if _base(n.target) == _base(writer.type)), None)
                changes = [*_changed_arguments(writer, call)] if call else []
                what = ", and ".join(changes) or "does not give the value that the graph has there"
                raise Violation(f"its call of {writer.type} {what}; {expected.notes[-1]}")


def _base(target: str) -> str:
    return target.rpartition(".")[0]


def _changed_arguments(call: Operator, node: Node) -> Iterator[str]:
    if function := aten_function(node.target):
        for name, due in schema_of(function).bind(tuple(node.args), node.kwargs).items():
            given = call.arguments.get(name, due)
            if type(given) in _PLAIN and type(due) in _PLAIN and given != due:
                yield f"has {name}={given} where the graph has {due}"
