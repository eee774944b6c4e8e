"""A recorded node as a call of onnx.reference, which is steered around its known gaps."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels.expected import Unchecked
from adump.kernels.references.inputs import Convert
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.worker import NodeRequest, evaluate
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import TensorRef


def element_count(op: Operator) -> int:
    return sum(tensor.size for tensor in (*op.inputs, *op.results))


def native(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy(), tensor.dtype.newbyteorder("="))


def run(op: Operator, node: onnx_node.OnnxNode, convert: Convert, **changes: Any) -> list[Array]:
    """The node's outputs for its inputs as `convert` gives them."""
    inputs: list[Any] = []
    for slot in node.inputs:
        arrays = [convert(op.inputs[at]) for at in onnx_node.positions(slot)]
        inputs.append(arrays if isinstance(slot, tuple) else arrays[0] if arrays else None)
    attributes = {**op.arguments, **changes}
    for name, value in attributes.items():
        if isinstance(value, TensorRef) and 0 <= value.index < len(op.inputs):
            attributes[name] = native(op.inputs[value.index])
    call = NodeRequest(
        op.type, node.domain, node.opset, attributes, inputs, node.outputs, element_count(op)
    )
    if op.type in catalogue.FLATTENING and node.opset < 13 and op.inputs:
        shape, axis = op.inputs[0].shape, attributes.get("axis", 1)
        if node.inputs != (0,) or not isinstance(axis, int):
            raise Unchecked("it does not have one input and an axis")
        matrix = inputs[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))
        call = replace(call, opset=13, attributes={"axis": 1}, inputs=[matrix])
        return [result.reshape(shape) for result in evaluate(call)]
    if op.type == "BatchNormalization" and node.opset < 14:
        # For these opsets onnx.reference mixes the batch's statistics in, even in inference.
        if sum(node.outputs) > 1 or not attributes.pop("spatial", 1):
            raise Unchecked("onnx.reference lacks this form of it")
        call = replace(call, opset=15)
    call = replace(call, opset=max(call.opset, catalogue.FIRST_OPSET.get(op.type, 0)))
    if op.type == "Scatter":
        call = replace(call, type="ScatterElements", opset=11)
    return evaluate(call)
