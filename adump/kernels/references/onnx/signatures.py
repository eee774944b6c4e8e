"""An ONNX operator's inputs and attributes, for a kernel that is judged by the operator's name."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from onnx import AttributeProto, defs

from adump.kernels.references.signatures import Parameter, Signature, Takes
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves

_TAKES: dict[int, Takes] = {
    AttributeProto.INT: Takes.INTEGER,
    AttributeProto.INTS: Takes.INTEGERS,
    AttributeProto.FLOAT: Takes.NUMBER,
    AttributeProto.FLOATS: Takes.NUMBERS,
}
_OPTIONS: Any = defs.OpSchema.FormalParameterOption  # its stub lacks the members
_SINGLE, _VARIADIC = _OPTIONS.Single, _OPTIONS.Variadic


def names() -> list[str]:
    return sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})


def signatures(name: str) -> list[Signature]:
    """The operator in the newest opset. A kernel may take its later inputs as plain numbers."""
    name = name.removeprefix("onnx.")
    if not (name.isascii() and defs.has(name)):
        return []
    schema = defs.get_schema(name)
    kinds = {
        key: _TAKES.get(int(cast(int, a.type)), Takes.TEXT) for key, a in schema.attributes.items()
    }
    # Attributes have no order, so only the sole one of its type can be found without its name.
    attributes = [
        Parameter(key, takes, schema.attributes[key].required, [*kinds.values()].count(takes) == 1)
        for key, takes in kinds.items()
    ]
    return [
        Signature(
            name,
            [*(_input(x, at >= tensors) for at, x in enumerate(schema.inputs)), *attributes],
            partial(_recorded, schema),
        )
        for tensors in range(len(schema.inputs), 0, -1)
    ]


def _input(formal: Any, as_numbers: bool) -> Parameter:
    takes = Takes.TENSORS if formal.option == _VARIADIC else Takes.TENSOR
    if as_numbers:
        takes = Takes.INTEGERS if formal.type_str == "tensor(int64)" else Takes.NUMBER
    return Parameter(formal.name, takes, required=formal.option == _SINGLE)


def _recorded(schema: Any, op: Operator, arguments: Mapping[str, Any]) -> Operator:
    inputs: list[Tensor] = []
    slots: list[int | None] = []
    for formal in schema.inputs:
        value = arguments.get(formal.name)
        refs = [leaf for leaf in leaves(value) if isinstance(leaf, TensorRef)]
        tensors = [op.inputs[ref.index] for ref in refs]
        if not refs and value is not None:
            same_type = formal.type_str == schema.inputs[0].type_str
            constant = np.asarray(value, inputs[0].dtype if same_type else None)
            tensors = [Tensor.of(constant, type=TensorType.INPUT, name=formal.name)]
        slots += range(len(inputs), len(inputs) + len(tensors)) or [None]
        inputs += tensors
    while slots and slots[-1] is None:
        slots.pop()
    outputs = [True] * max(len(op.outputs), schema.min_output)
    node = {"opset": schema.since_version, "domain": "", "inputs": slots, "outputs": outputs}
    return replace(
        op,
        type=schema.name,
        inputs=tuple(replace(tensor, index=at) for at, tensor in enumerate(inputs)),
        arguments={k: v for k, v in arguments.items() if k in schema.attributes and v is not None},
        context={"onnx": node},
    )
