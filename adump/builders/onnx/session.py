"""Running one node of a graph, or a whole model, under onnxruntime."""

import contextlib
import ctypes
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from adump.builders.onnx.model import OnnxModel
from adump.model.errors import AdumpError, suggestion

_CPU = "CPUExecutionProvider"
_LARGEST_EMBEDDED = 1 << 29  # a model's message holds 2 GiB at most
_SMALLEST_EXTERNAL = 1 << 16  # bytes; shape inference cannot read a tensor in another file
_FATAL_ONLY = 4
_BEYOND_NUMPY = re.compile(r"tensor\((bfloat16|float[468]\w+|u?int[24])\)")


class NodeRunner:
    def __init__(self, model: OnnxModel, provider: str | None, seed: int) -> None:
        """Load the whole model once, so that an invalid one fails before capture starts."""
        self.model, self.seed = model, seed
        self.provider = _provider(provider or _CPU)
        self._types: dict[str, str] = {}  # onnxruntime's type name for each value so far
        self._options = session_options(optimised=False)
        self._options.enable_cpu_mem_arena = False  # an output would keep its whole arena alive
        self._runs = 0
        self._sessions: dict[int, tuple[object, Any]] | None = None  # see `in_loop`
        try:
            started = self._session(str(model.path)).get_providers()
        except Exception as error:  # its exceptions have no other base
            raise AdumpError(f"onnxruntime cannot load {model.path}: {reason(error)}") from error
        if self.provider not in started:
            raise AdumpError(
                f"onnxruntime could not start {self.provider}; choose another provider"
            )

    def run(
        self, node: onnx.NodeProto, values: Mapping[str, Any], constants: Collection[str]
    ) -> dict[str, Any]:
        """The node's outputs by name. `constants` stay initializers, which kernels may prepack."""
        embedded = {
            name: value
            for name, value in values.items()
            if isinstance(value, np.ndarray)
            and ((name in constants and value.nbytes < _LARGEST_EMBEDDED) or _exotic(value))
        }
        feed = {name: value for name, value in values.items() if name not in embedded}
        inputs = [helper.make_value_info(name, self._type(name, feed[name])) for name in feed]
        reusable = self._sessions if all(name in constants for name in embedded) else None
        before, session = (reusable or {}).get(id(node), (None, None))
        if before != inputs:
            session = self._node_session(node, inputs, embedded)
        if reusable is not None:
            reusable[id(node)] = inputs, session
        self._types |= {output.name: output.type for output in session.get_outputs()}
        return outputs_of(session, feed)

    @contextlib.contextmanager
    def in_loop(self) -> Iterator[None]:
        """Meanwhile a node keeps its session, for as long as its inputs keep their shapes."""
        outer = self._sessions
        self._sessions = {} if outer is None else outer
        try:
            yield
        finally:
            self._sessions = outer

    def bind(self, name: str, source: str) -> None:
        """Pass a type on to another name. An empty sequence or optional does not show its own."""
        self._types[name] = self._types.get(source, "tensor")

    def _node_session(
        self, node: onnx.NodeProto, inputs: list[onnx.ValueInfoProto], embedded: Mapping[str, Any]
    ) -> Any:
        graph = helper.make_graph(
            [node],
            "node",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
            [numpy_helper.from_array(value, name) for name, value in embedded.items()],
        )
        whole = self.model.model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, graph=graph
        )
        onnx.load_external_data_for_model(model, str(self.model.path.parent))
        self._runs += 1
        onnxruntime.set_seed((self.seed + self._runs) % 2**31)
        return self._session(model.SerializeToString())

    def _session(self, model: str | bytes) -> Any:
        return open_session(model, self._options, self.provider)

    def _type(self, name: str, value: Any) -> onnx.TypeProto:
        known = self._types.get(name, "tensor")
        if known.startswith("tensor") and isinstance(value, np.ndarray):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_type_proto(element, value.shape)
        return _parse_type(known)


def session_options(optimised: bool, saved_as: Path | None = None) -> Any:
    """With `optimised`, they are an application's: the defaults."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # its errors arrive as exceptions too
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
        weights = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{weights}_file_name", "weights")
        options.add_session_config_entry(f"{weights}_min_size_in_bytes", str(_SMALLEST_EXTERNAL))
    return options


def open_session(model: str | bytes, options: Any, provider: str, **more: Any) -> Any:
    # With its fallback, onnxruntime would print the error and carry on with the CPU.
    return onnxruntime.InferenceSession(
        model, options, providers=[provider], enable_fallback=False, **more
    )


def outputs_of(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {output.name: output.type for output in session.get_outputs()}
    if any(map(_BEYOND_NUMPY.fullmatch, kinds.values())):
        wrapped = {name: _ort_value(value) for name, value in feed.items()}
        results = [*map(_array, session.run_with_ort_values([*kinds], wrapped))]
    else:
        wrapped = {name: _ort_value(x) for name, x in feed.items() if _is_beyond_numpy(x)}
        results = session.run([*kinds], {**feed, **wrapped})
    return dict(zip(kinds, results, strict=True))


def _is_beyond_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _ort_value(array: Any) -> Any:
    if not _is_beyond_numpy(array):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    tensor = numpy_helper.from_array(array)  # which packs the types of under 8 bits
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    size = min(len(tensor.raw_data), value.tensor_size_in_bytes())
    ctypes.memmove(value.data_ptr(), tensor.raw_data, size)
    return value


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
