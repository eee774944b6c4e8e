"""A recorded node as a call of its reference, steered around the known gaps of onnx.reference."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels.expected import Unchecked
from adump.kernels.references.inputs import Convert, single
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.definitions.table import Output, values_of
from adump.kernels.references.onnx.worker import evaluate
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import TensorRef


def element_count(op: Operator) -> int:
    return sum(tensor.size for tensor in (*op.inputs, *op.results))


def native(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy(), tensor.dtype.newbyteorder("="))


def _is_floating(tensor: Tensor) -> bool:
    return dtypes.is_floating(tensor.dtype_name)


def run(op: Operator, node: onnx_node.OnnxNode, convert: Convert) -> list[Array]:
    return [*map(values_of, outputs_of(op, node, convert))]


def outputs_of(op: Operator, node: onnx_node.OnnxNode, convert: Convert) -> list[Output]:
    """The node's outputs for its inputs as `convert` gives them."""
    inputs: list[Any] = []
    for slot in node.inputs:
        # Nudging an input that is quantized first would move it by whole steps.
        as_recorded = op.type == "DynamicQuantizeMatMul" and slot == 0
        read = native if as_recorded else convert
        arrays = [read(op.inputs[at]) for at in onnx_node.positions(slot)]
        inputs.append(arrays if isinstance(slot, tuple) else arrays[0] if arrays else None)
    attributes = dict(op.arguments)
    for name, value in attributes.items():
        if isinstance(value, TensorRef) and 0 <= value.index < len(op.inputs):
            attributes[name] = native(op.inputs[value.index])
    domain, opset = node.domain, node.opset
    if (domain, op.type) in catalogue.ADOPTED:
        domain, opset = "", catalogue.ADOPTED[domain, op.type]
    if not domain:
        opset = max(opset, catalogue.FIRST_OPSET.get(op.type, 0))
    call = onnx_node.NodeRequest(
        type=op.type,
        domain=domain,
        opset=opset,
        attributes=attributes,
        inputs=inputs,
        outputs=node.outputs,
        elements=element_count(op),
        wide=convert not in (native, single) and any(map(_is_floating, op.inputs)),
    )
    if op.type in catalogue.FLATTENING and node.opset < 13 and op.inputs:
        shape, axis = op.inputs[0].shape, attributes.get("axis", 1)
        if node.inputs != (0,) or not isinstance(axis, int):
            raise Unchecked("it does not have one input and an axis")
        matrix = inputs[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))
        call = replace(call, opset=13, attributes={"axis": 1}, inputs=[matrix])
        return [values_of(result).reshape(shape) for result in evaluate(call)]
    if op.type == "BatchNormalization" and node.opset < 14:
        # For these opsets onnx.reference mixes the batch's statistics in, even in inference.
        if sum(node.outputs) > 1 or not attributes.pop("spatial", 1):
            raise Unchecked("onnx.reference lacks this form of it")
        call = replace(call, opset=15)
    if op.type == "Scatter":
        call = replace(call, type="ScatterElements", opset=11)
    return evaluate(call)
