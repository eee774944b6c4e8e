"""Capturing an ONNX model. Each node runs alone, so its inputs are in the dump before it starts."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from adump.builders.launch import Launch
from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError
from adump.model.info import OperatorDetails, OperatorInfo, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.values import Opaque, TensorRef

if TYPE_CHECKING:
    from onnx import NodeProto


class OnnxRun:
    """One run of a model. The constructor checks the model, the provider and the inputs."""

    def __init__(
        self,
        model: Path,
        inputs: Path | None,
        provider: str | None,
        seed: int,
        dims: Mapping[str, int],
    ) -> None:
        for package in ("onnx", "onnxruntime"):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise AdumpError(
                    f"running {model} needs {package}: pip install 'adump[onnx]'"
                ) from error
        from adump.builders.onnx import inputs as onnx_inputs
        from adump.builders.onnx import model as onnx_graph
        from adump.builders.onnx import session as onnx_session

        self._graph = onnx_graph.OnnxModel(model)
        self._runner = onnx_session.NodeRunner(self._graph, provider, seed)
        self._inputs = onnx_inputs.model_inputs(self._graph, inputs, seed, dims)
        self._facts = {
            "model": str(model),
            "inputs": str(inputs) if inputs else None,
            "provider": self._runner.provider,
            "seed": seed,
        }

    def record(self, recorder: Recorder) -> None:
        """Run every node. A node that fails is recorded as failed, and raises an `AdumpError`."""
        from adump.builders.onnx.model import needs
        from adump.builders.onnx.session import reason

        graph = self._graph
        recorder.annotate({"onnx": self._facts})
        last_use = {name: at for at, node in enumerate(graph.nodes) for name in needs(node)}
        constants = graph.constants.keys() - self._inputs.keys()
        live: dict[str, Any] = dict(self._inputs)
        for at, node in enumerate(graph.nodes):
            try:
                values = {
                    name: live[name] if name in live else graph.array(graph.constants[name])
                    for name in needs(node)
                }
                # Not `recorder.op`: that would take a line of the command itself as the call site.
                with Launch(recorder, self._describe(node, values), None) as launch:
                    made = self._runner.run(node, values, constants)
                    for name, value in made.items():
                        _add_output(launch, name, value)
            except Exception as error:  # onnxruntime's exceptions have no other base
                raise AdumpError(
                    f"{graph.path} stopped at node {_name(node)!r} ({node.op_type}): "
                    f"{reason(error)}. {recorder.path} holds the run up to there"
                ) from error
            if node.op_type == "Constant":
                constants.update(made)
            live |= made
            for name in (*values, *made):
                if last_use.get(name, at) == at:
                    live.pop(name, None)

    def _describe(self, node: "NodeProto", values: Mapping[str, Any]) -> OperatorInfo:
        from adump.builders.onnx.model import domain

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
            value = self._graph.attribute(attribute)
            if isinstance(value, np.ndarray):
                slot = keep(attribute.name, value)
                value = TensorRef(TensorType.INPUT, slot) if isinstance(slot, int) else Opaque(slot)
            arguments[attribute.name] = value
        about = {
            "opset": self._graph.opsets[domain(node.domain)],
            "domain": domain(node.domain),
            "inputs": slots,
            "outputs": [bool(name) for name in node.output],
        }
        # Exporters name a node by the modules around it: /encoder/layer.0/MatMul.
        module = node.name.rpartition("/")[0].strip("/").replace("/", ".")
        details = OperatorDetails(module=module, context={"onnx": about})
        return call_info(node.op_type, _name(node), tensors, arguments, details)


def _name(node: "NodeProto") -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def _unstorable(value: Any) -> str:
    """The kind of a value that is neither a numeric tensor nor a sequence of them."""
    if isinstance(value, list):
        return next(filter(None, map(_unstorable, value)), "")
    if isinstance(value, np.ndarray):
        return "text" if value.dtype.kind in "OU" else ""
    return "a map" if isinstance(value, dict) else "not a dense tensor"


def _add_output(launch: Launch, name: str, value: Any) -> None:
    if value is None:
        return
    if kind := _unstorable(value):
        launch.unstored += (f"{name} ({kind})",)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            launch.output(item, f"{name}[{at}]")
    else:
        launch.output(value, name)
