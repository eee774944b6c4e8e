"""Running one node of a graph under onnxruntime."""

import ctypes
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from adump.builders.onnx.model import OnnxModel
from adump.model.errors import AdumpError, suggestion

_CPU = "CPUExecutionProvider"
_LARGEST_EMBEDDED = 1 << 29  # a model's message holds 2 GiB at most
_FATAL_ONLY = 4
_BEYOND_NUMPY = re.compile(r"tensor\((bfloat16|float[468]\w+|u?int[24])\)")


class NodeRunner:
    def __init__(self, graph: OnnxModel, provider: str | None, seed: int) -> None:
        """Load the whole model once, so that an invalid one fails before capture starts."""
        self._graph = graph
        self.provider = _provider(provider or _CPU)
        self._types: dict[str, str] = {}  # onnxruntime's type name for each value so far
        self._options = onnxruntime.SessionOptions()
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._options.log_severity_level = _FATAL_ONLY  # its errors arrive as exceptions too
        self._options.enable_cpu_mem_arena = False  # an output would keep its whole arena alive
        self._seed = seed
        self._runs = 0
        try:
            started = self._session(str(graph.path)).get_providers()
        except Exception as error:  # its exceptions have no other base
            raise AdumpError(f"onnxruntime cannot load {graph.path}: {reason(error)}") from error
        if self.provider not in started:
            raise AdumpError(
                f"onnxruntime could not start {self.provider}; choose another provider"
            )

    def run(
        self, node: onnx.NodeProto, values: Mapping[str, Any], constants: Collection[str]
    ) -> dict[str, Any]:
        """The node's outputs by name. `constants` stay initializers, which kernels may prepack."""
        embedded = [
            name
            for name, value in values.items()
            if isinstance(value, np.ndarray)
            and ((name in constants and value.nbytes < _LARGEST_EMBEDDED) or _exotic(value))
        ]
        feed = {name: value for name, value in values.items() if name not in embedded}
        outputs = list(filter(None, node.output))
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, self._type(name, feed[name])) for name in feed],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(values[name], name) for name in embedded],
        )
        whole = self._graph.model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, graph=graph
        )
        onnx.load_external_data_for_model(model, str(self._graph.path.parent))
        self._runs += 1
        onnxruntime.set_seed((self._seed + self._runs) % 2**31)
        session = self._session(model.SerializeToString())
        kinds = {output.name: output.type for output in session.get_outputs()}
        self._types |= kinds
        if any(map(_BEYOND_NUMPY.fullmatch, kinds.values())):
            wrapped = {name: onnxruntime.OrtValue.ortvalue_from_numpy(feed[name]) for name in feed}
            results = [*map(_array, session.run_with_ort_values(outputs, wrapped))]
        else:
            results = session.run(outputs, feed)
        return dict(zip(outputs, results, strict=True))

    def _session(self, model: str | bytes) -> Any:
        # With its fallback, onnxruntime would print the error and carry on with the CPU.
        return onnxruntime.InferenceSession(
            model, self._options, providers=[self.provider], enable_fallback=False
        )

    def _type(self, name: str, value: Any) -> onnx.TypeProto:
        known = self._types.get(name, "tensor")
        if known.startswith("tensor") and isinstance(value, np.ndarray):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_type_proto(element, value.shape)
        return _parse_type(known)


def reason(error: Exception) -> str:
    """An error of onnxruntime's on one line, without its codes and C++ signatures."""
    text = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?", "", str(error)
    )
    return " ".join(re.sub(r"\S+\.(?:cc|h):\d+ .*?\) (?:const )?", "", text).split())


def _provider(name: str) -> str:
    available: list[str] = onnxruntime.get_available_providers()
    for full in available:
        if name.lower() in (full.lower(), full.removesuffix("ExecutionProvider").lower()):
            return full
    raise AdumpError(
        f"this onnxruntime has no provider {name!r}, only {', '.join(available)}."
        + suggestion(name, [full.removesuffix("ExecutionProvider") for full in available])
    )


def _exotic(array: np.ndarray) -> bool:
    """Whether onnxruntime accepts this dtype only as an initializer, and not as an input."""
    return array.dtype.isbuiltin == 2 or array.dtype.kind == "O"


def _parse_type(text: str) -> onnx.TypeProto:
    """The type that onnxruntime writes as, for instance, `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    key, _, value = inner.partition(",")
    element = onnx.TensorProto.DataType.Value(key.upper())
    if kind == "map":
        return helper.make_map_type_proto(element, _parse_type(value))
    return helper.make_tensor_type_proto(element, None)


def _array(value: Any) -> Any:
    if not _BEYOND_NUMPY.fullmatch(value.data_type()):
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(
        onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    )
