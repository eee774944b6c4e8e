"""Running one node in onnx.reference, and keeping that in float64. Only the worker calls this."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from adump.kernels.expected import Unchecked
from adump.kernels.references.onnx.node import NodeRequest
from adump.model.dtypes import Array

_INNER_TYPES = ("stash_type", "softmax_precision")  # attributes that name a type to compute in


class _WideNumPy:
    """NumPy, except that its float32 is float64."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, "float64" if name == "float32" else name)


@contextlib.contextmanager
def _in_float64(evaluator: Any) -> Iterator[None]:
    """Several of onnx.reference's operators compute in `np.float32` whatever they are given."""
    module: Any = sys.modules[type(evaluator.rt_nodes_[0]).__module__]
    if not module.__name__.startswith("onnx.reference.ops.op_") or not hasattr(module, "np"):
        yield
        return
    module.np = _WideNumPy()
    try:
        yield
    finally:
        module.np = np


def by_onnx_reference(call: NodeRequest) -> list[Array]:
    import onnx
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator

    if not onnx.defs.has(call.type, call.opset, call.domain):
        raise Unchecked(f"onnx {onnx.__version__} has no such operator in opset {call.opset}")
    schema = onnx.defs.get_schema(call.type, call.opset, call.domain)
    inputs = ["" if value is None else f"in{at}" for at, value in enumerate(call.inputs)]
    outputs = [f"out{at}" if wanted else "" for at, wanted in enumerate(call.outputs)]
    node = helper.make_node(call.type, inputs, outputs, domain=call.domain)
    attributes = dict(call.attributes)
    if call.wide:
        inner = [name for name in _INNER_TYPES if name in schema.attributes]
        attributes |= dict.fromkeys(inner, onnx.TensorProto.DOUBLE)
    for name, value in attributes.items():
        if name not in schema.attributes:
            raise Unchecked(f"ONNX's {call.type} has no attribute {name!r}")
        kind: Any = schema.attributes[name].type
        kind = int(kind)
        if kind in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS):
            raise Unchecked("it runs a subgraph")
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    feed = {name: value for name, value in zip(inputs, call.inputs, strict=True) if name}
    graph = helper.make_graph(
        [node],
        "node",
        [  # an operator that ONNX defines as a function is built from its inputs' types
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, np.ndarray)
            else onnx.ValueInfoProto(name=name)
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
    )
    opsets = {"": onnx.defs.onnx_opset_version(), call.domain: call.opset}
    evaluator = ReferenceEvaluator(graph, opsets=opsets)
    with _in_float64(evaluator) if call.wide else contextlib.nullcontext():
        results = evaluator.run(None, feed)
    arrays = [
        np.asarray(item)
        for result in results
        for item in (result if isinstance(result, list) else [result])
        if item is not None
    ]
    if not arrays or any(array.dtype.kind in "OUS" for array in arrays):
        raise Unchecked("its output is not numeric")
    return arrays
