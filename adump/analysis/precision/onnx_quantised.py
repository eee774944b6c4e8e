"""The real values behind the integers of a quantised ONNX graph.

A DequantizeLinear node gives them as its result. Other nodes compute on the integers, and there
the names that onnxruntime's quantiser gives lead to the scale and the zero point.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from adump.analysis.precision.run import Run
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_PACKED_PRODUCTS = ("MatMulNBits", "MatMulBnb4")
_ADDED_TO_NAME = re.compile(r"(_quantized|_QuantizeLinear_Input|_Q\d|_Bnb4)$")
_ROWS_AT_ONCE = 1024


class Reading(NamedTuple):
    """One tensor of integers, dequantised."""

    load: Callable[[], Array]
    shape: Shape
    integers: Tensor
    op: Operator  # that made the integers or, if they are stored in the model, first read them
    before: Tensor | None  # what was quantised, if the run did that itself
    is_stored: bool


def onnx_name(op: Operator, tensor: Tensor) -> str:
    """A graph gives each value a name of its own. Other tensors' names are their parameters'."""
    return tensor.name if "onnx" in op.context else ""


class Quantised:
    """`found` goes by the names in the float model. It has several readings where the dump does
    not say along which axis the scales lie."""

    def __init__(self, run: Run, references: References) -> None:
        self.found: dict[str, list[Reading]] = defaultdict(list)
        ops = [op for op in run.program.ops.values() if "onnx" in op.context]
        self._ops = [op for op in ops if all(t.has_data for t in (*op.inputs, *op.outputs))]
        self._makers = {t.name: op for op in self._ops for t in op.outputs}
        self._tensors = {t.name: (op, t) for op in self._ops[::-1] for t in op.inputs + op.outputs}
        done: set[str] = set()
        for op in self._ops:
            if op.type == "DequantizeLinear" and op.inputs and op.outputs:
                if op.inputs[0].name not in done:
                    self._add(op.inputs[0], partial(_real, op.outputs[0]), op.outputs[0].shape)
                done.add(op.inputs[0].name)
            elif (
                op.type in _PACKED_PRODUCTS and op.inputs[1:] and op.inputs[0].shape and op.outputs
            ):
                shape = op.inputs[0].shape[-1], *op.outputs[0].shape[-1:]
                self._add(op.inputs[1], partial(_unpacked, op, references), shape)
        self.dequantised = set(self.found)  # those that the graph itself turns back into floats
        for name, (_, tensor) in self._tensors.items():
            if name.endswith("_quantized") and name not in done:
                self._add_by_name(tensor, name.removesuffix("_quantized"))

    def readings(self, name: str, shape: Shape) -> Iterator[Reading]:
        return (reading for reading in self.found.get(name, ()) if reading.shape == shape)

    def _add(self, integers: Tensor, load: Callable[[], Array], shape: Shape) -> None:
        maker = self._makers.get(integers.name)
        before = maker.inputs[0] if maker and maker.type in _QUANTISERS and maker.inputs else None
        op = maker or self._tensors[integers.name][0]
        before = before if before and before.shape == shape else None
        name = _ADDED_TO_NAME.sub("", (before or integers).name)
        self.found[name].append(Reading(load, shape, integers, op, before, maker is None))

    def _add_by_name(self, integers: Tensor, name: str) -> None:
        scale, zero = (self._tensors.get(f"{name}_{part}") for part in ("scale", "zero_point"))
        if scale is None or (zero and zero[1].size not in (1, scale[1].size)):
            return
        count = scale[1].size
        axes = [axis for axis, length in enumerate(integers.shape) if length == count]
        for axis in [-1] if count == 1 else axes:
            load = partial(_scaled, integers, scale[1], zero and zero[1], axis)
            self._add(integers, load, integers.shape)


def shared_inputs(expected: Run, quantised: Quantised) -> dict[str, set[str]]:
    """For a module, the others that must be wide too before its input is.

    Once an operator with weights has its input quantised, the graph's other readers get the
    dequantised value, such as the residual addition around an attention block.
    """
    found: dict[str, set[str]] = defaultdict(set)
    for use, tensor in expected.floats.items():
        if onnx_name(expected.program.ops[use.op], tensor) in quantised.dequantised:
            readers = {op for op, _ in expected.program.readers.get(use, ())} & {*expected.modules}
            weighted = set(filter(expected.has_weights, readers))
            for reader in readers - weighted:
                found[expected.modules[reader]] |= {expected.modules[op] for op in weighted}
    return dict(found)


def _real(tensor: Tensor) -> Array:
    return tensor.numpy().astype(np.float64)


def _scaled(integers: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Array:
    along = [-1 if at == axis else 1 for at in range(len(integers.shape))]
    centred = _real(integers) - (_real(zero).reshape(along) if zero else 0)
    return np.asarray(centred * _real(scale).reshape(along))


def _unpacked(op: Operator, references: References) -> Array:
    """The weights of a product: what it gives for the identity, less what it gives for zeros."""
    first, count = op.inputs[0], op.inputs[0].shape[-1]
    shape = count, op.outputs[0].shape[-1]
    parts = []
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = np.eye(min(_ROWS_AT_ONCE, count - start) + 1, count, start)
        rows[-1] = 0
        given = Tensor.of(rows, type=first.type, name=first.name)
        output = replace(Tensor.of(np.zeros((len(rows), shape[1]))), name=op.outputs[0].name)
        call = replace(op, inputs=(given, *op.inputs[1:]), outputs=(output,))
        try:
            reference = references.find(call)
            made = reference.compute(call)[0] if reference else None
        except (Unchecked, Violation):
            made = None
        if made is None or made.shape != output.shape:
            return np.full(shape, np.nan)
        product = dtypes.widen(made.numpy())
        parts.append(product[:-1] - product[-1])
    return np.concatenate(parts)
