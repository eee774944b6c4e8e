"""One call and its result, recorded as ATen's, as ONNX's, and as a user's own with a reference."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

import adump
from adump.builders.calls import split_arguments
from adump.model.info import OperatorDetails

ROUTES = ("aten", "onnx", "user")


@dataclass
class Operation:
    function: object
    shapes: list
    aten_type: str
    aten_inputs: str
    onnx_type: str
    aten_arguments: dict = field(default_factory=dict)
    onnx_attributes: dict = field(default_factory=dict)

    def inputs(self, dtype):
        random = np.random.default_rng(0)
        return [random.normal(size=shape).astype(dtype) for shape in self.shapes]


OPERATIONS = {
    "product": Operation(np.matmul, [(24, 200), (200, 40)], "mm.default", "self mat2", "MatMul"),
    "add": Operation(np.add, [(24, 40), (40,)], "add.Tensor", "self other", "Add"),
    "tanh": Operation(np.tanh, [(24, 40)], "tanh.default", "self", "Tanh"),
    "gelu": Operation(
        lambda x: x / 2 * (1 + special.erf(x / 2**0.5)), [(24, 40)], "gelu.default", "self", "Gelu"
    ),
    "softmax": Operation(
        lambda x: special.softmax(x, -1),
        [(24, 40)],
        "_softmax.default",
        "self",
        "Softmax",
        {"dim": -1, "half_to_float": False},
    ),
    "mean": Operation(
        lambda x: x.mean(keepdims=True),
        [(24, 40)],
        "mean.dim",
        "self",
        "ReduceMean",
        {"dim": [0, 1], "keepdim": True},
    ),
}


def rounded(values, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def record(route, operation, inputs, output, path="run.h5"):
    """Write the dump of one operator that gave `output`, and return the references it needs."""
    op_type, given, details = "Own", {f"input{at}": x for at, x in enumerate(inputs)}, None
    if route == "aten":
        op_type = f"aten.{operation.aten_type}"
        given = dict(zip(operation.aten_inputs.split(), inputs, strict=True))
        given |= operation.aten_arguments
    tensors, arguments = split_arguments(given, {})
    if route == "onnx":
        op_type, arguments = operation.onnx_type, operation.onnx_attributes
        node = {"opset": 21, "domain": "", "inputs": [*range(len(inputs))], "outputs": [True]}
        details = OperatorDetails(context={"onnx": node})
    info = adump.OperatorInfo(op_type, "op", True, None, tensors, (), {}, arguments, details)
    with adump.capture(path, overwrite=True) as recorder, recorder.op(info) as launch:
        launch.output(output, "result")
    return {"Own": operation.function} if route == "user" else {}


def judge(route, operation, inputs, output):
    return adump.diff("run.h5", references=record(route, operation, inputs, output)).ops[0]
