"""Recording each node as an operator. It runs alone, so its inputs are in the dump beforehand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from adump.builders.launch import Launch
from adump.builders.onnx.model import domain, is_random, module_of, name_of
from adump.builders.onnx.plain_run import PlainRun
from adump.builders.onnx.session import NodeRunner, reason
from adump.builders.onnx.walk import Step, Values, Walk
from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError
from adump.model.info import OperatorDetails, OperatorInfo, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.traits import Traits
from adump.model.values import Opaque, TensorRef


class Recording(Walk):
    """A node that fails is recorded as failed, and raises an `AdumpError`."""

    def __init__(
        self, runner: NodeRunner, recorder: Recorder, kept: PlainRun | None, prefix: str = ""
    ) -> None:
        super().__init__(runner)
        self._recorder, self._kept, self._prefix = recorder, kept, prefix

    def step(self, step: Step) -> Values:
        turns = "".join(f"[{at}]" for *_, at in step.scope if at is not None)
        node, name = step.node, f"{self._prefix}{name_of(step.node)}{turns}"
        try:
            # Not `recorder.op`: that would take a line of the command itself as the call site.
            with Launch(self._recorder, self._describe(step, name), None) as launch:
                unrolled = self.unrolled(step)
                made = self.runner.run(node, step.values, step.constants)
                for output, value in made.items():
                    _add_output(launch, output, value)
                for output, value in unrolled.items():
                    for label, array in tensors_of(output, value):
                        launch.add(TensorInfo(array, TensorType.WORKSPACE, f"{label} unrolled"))
        except AdumpError:  # a node inside it has failed
            raise
        except Exception as error:  # onnxruntime's exceptions have no other base
            raise AdumpError(
                f"{self.model.path} stopped at node {name!r} ({node.op_type}): "
                f"{reason(error)}. {self._recorder.path} holds the run up to there"
            ) from error
        if self._kept:
            self._kept.add(step, launch, made, unrolled)
        return made

    def _describe(self, step: Step, operator_name: str) -> OperatorInfo:
        node, values = step.node, step.values
        tensors: list[TensorInfo] = []

        def keep(name: str, value: Any) -> Any:
            """The positions of a value's tensors, or the kind of a value that has none."""
            if value is None:
                return None
            if kind := _unstorable(value):
                return kind
            if isinstance(value, list):
                return [keep(f"{name}[{at}]", item) for at, item in enumerate(value)]
            tensors.append(TensorInfo(value, TensorType.INPUT, name))
            return len(tensors) - 1

        slots = [keep(name, values.get(name)) for name in node.input]
        for name in values:
            if name not in node.input:  # a subgraph reads it
                keep(name, values[name])
        arguments = {}
        for attribute in node.attribute:
            value = self.model.attribute(attribute)
            if isinstance(value, np.ndarray):
                slot = keep(attribute.name, value)
                value = TensorRef(TensorType.INPUT, slot) if isinstance(slot, int) else Opaque(slot)
            arguments[attribute.name] = value
        about = {
            "opset": self.model.opsets[domain(node.domain)],
            "domain": domain(node.domain),
            "inputs": slots,
            "outputs": [bool(name) for name in node.output],
        }
        if not step.scope and (given := [n for n in node.output if n in step.graph.outputs]):
            about["model_outputs"] = given
        unrolls = self.can_unroll(node)
        traits = Traits(with_children=unrolls, random=unrolls and is_random(node))
        details = OperatorDetails(module=module_of(node), context={"onnx": about} | traits.stored())
        return call_info(node.op_type, operator_name, tensors, arguments, details)


def _unstorable(value: Any) -> str:
    """The kind of a value that is neither a numeric tensor nor a sequence of them."""
    if isinstance(value, list):
        return next(filter(None, map(_unstorable, value)), "")
    if isinstance(value, np.ndarray):
        return "text" if value.dtype.kind in "OU" else ""
    return "a map" if isinstance(value, dict) else "not a dense tensor"


def tensors_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value's numeric tensors, with the names that they have in a dump."""
    if isinstance(value, list) and not _unstorable(value):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
    elif not _unstorable(value):
        yield name, value


def _add_output(launch: Launch, name: str, value: Any) -> None:
    if value is not None and (kind := _unstorable(value)):
        launch.unstored += (f"{name} ({kind})",)
    for label, array in tensors_of(name, value):
        launch.output(array, label)
