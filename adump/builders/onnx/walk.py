"""Running a model one node at a time, and the nodes in its subgraphs too."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto

from adump.builders.onnx import control
from adump.builders.onnx.model import Graph, needs
from adump.builders.onnx.session import NodeRunner

Values = dict[str, Any]
# One run of a graph. For each node around it: its first output, the attribute and the iteration.
Scope = tuple[tuple[str, str, int | None], ...]
Key = tuple[Scope, str]  # a value


@dataclass(frozen=True)
class Step:
    """One run of a node."""

    graph: Graph
    scope: Scope
    node: NodeProto
    values: Values  # all that it reads
    constants: Collection[str]


class Walk:
    """A subclass overrides `step`, to record or to change what each node gives."""

    def __init__(self, runner: NodeRunner) -> None:
        self.runner, self.model = runner, runner.model

    def run(self, inputs: Mapping[str, Any]) -> Values:
        graph = self.model.graph
        return dict(zip(graph.outputs, self.graph(graph, (), inputs, ()), strict=True))

    def graph(
        self, graph: Graph, scope: Scope, given: Mapping[str, Any], constant: Collection[str]
    ) -> list[Any]:
        """The graph's outputs. `constant` names those of the `given` values that never change."""
        last_use = {name: at for at, node in enumerate(graph.nodes) for name in needs(node)}
        last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        constants, live = {*constant, *(graph.constants.keys() - given.keys())}, dict(given)

        def value(name: str) -> Any:
            return live[name] if name in live else self.model.array(graph.constants[name])

        for at, node in enumerate(graph.nodes):
            values = {name: value(name) for name in needs(node)}
            made = self.step(Step(graph, scope, node, values, constants))
            if node.op_type == "Constant":
                constants.update(made)
            live |= made
            for name in (*values, *made):
                if last_use.get(name, at) == at:
                    live.pop(name, None)
        return [*map(value, graph.outputs)]

    def step(self, step: Step) -> Values:
        made = self.unrolled(step)
        if made and all(value is not None for value in made.values()):
            return made
        return self.runner.run(step.node, step.values, step.constants)

    def can_unroll(self, node: NodeProto) -> bool:
        return control.can_unroll(node, self.model.opsets.get("", 0))

    def unrolled(self, step: Step) -> Values:
        """A node's outputs, from running the nodes of its subgraphs. Nothing if it has none."""
        node, runner = step.node, self.runner
        if not self.can_unroll(node):
            return {}
        first = 2 if node.op_type == "Loop" else 0  # after its counter and its condition
        sources = list(node.input[first:])  # the names of what the next iteration is given

        def body(attribute: str, iteration: int | None, inputs: Sequence[Any]) -> list[Any]:
            graph = step.graph.subgraphs(node)[attribute]
            names = [value.name for value in graph.inputs]
            for name, source in zip(names[first:], sources, strict=False):
                runner.bind(name, source)
            outer = {n: v for n, v in step.values.items() if n not in graph.constants}
            constant = {name for name in outer if name in step.constants} - set(names)
            scope = (*step.scope, (node.output[0], attribute, iteration))
            given = outer | dict(zip(names, inputs, strict=False))
            made = self.graph(graph, scope, given, constant)
            sources[:] = graph.outputs[first // 2 :]
            return made

        with contextlib.nullcontext() if node.op_type == "If" else runner.in_loop():
            results = control.unrolled(node, [step.values.get(name) for name in node.input], body)
        for name, source in zip(node.output, sources, strict=False):
            runner.bind(name, source)
        return {name: value for name, value in zip(node.output, results, strict=True) if name}
