"""What each kind of ONNX operator should return, and the error that it is allowed."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import SINGLE, Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.orders import kernel_order
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.sensitivity import Arrays, Nudge
from adump.kernels.expected import Expected, Unchecked, working_precision
from adump.kernels.references.inputs import nudged, single, widened
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.calls import native, run
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_ONE_STEP_UNITS = 4


def exactly(values: Array) -> Expected:
    tensor = Tensor.of(values)
    if not dtypes.is_floating(tensor.dtype_name):
        return Expected(tensor)
    return Expected(tensor, Tensor.of(np.broadcast_to(0.0, values.shape)))


def cast_to_integers(op: Operator, values: Array) -> Expected:
    """ONNX leaves it undefined what becomes of a float that the integer type cannot hold."""
    x, actual = op.inputs[0], op.results[0]
    same_form = (values.shape, values.dtype) == (actual.shape, actual.dtype)
    if same_form and dtypes.is_floating(x.dtype_name) and values.dtype != bool:
        import ml_dtypes

        limits: Any = ml_dtypes.iinfo(values.dtype)  # type: ignore[no-untyped-call]
        held = (widened(x) >= limits.min) & (widened(x) < limits.max + 1)
        values = np.where(held, values, actual.numpy())
    return exactly(values)


def with_rounding(op: Operator, node: onnx_node.OnnxNode) -> list[Expected | None]:
    keeps_types = op.type in catalogue.KEEP_TYPES
    exact = run(op, node, native if keeps_types else widened)
    # Only a cast from a wider type than float32 to a narrower one may round twice.
    if (
        op.type in ("Cast", "CastLike")
        and not op.inputs[0].dtype.itemsize > 4 > op.results[0].dtype.itemsize
    ):
        return [*map(exactly, exact)]
    if op.type == "Attention" and len(exact) > 1:
        exact[-1] = _masked_alike(exact[-1], op.results[-1])

    def with_nudge(nudge: Nudge) -> Arrays:
        return {} if keeps_types else dict(enumerate(run(op, node, nudged(nudge))))

    def in_float32() -> Arrays:
        with contextlib.suppress(Unchecked):
            return {} if keeps_types else dict(enumerate(run(op, node, single)))
        return {}

    runs = Runs(op.inputs, dict(enumerate(exact)), with_nudge, in_float32)
    floating = {at: t for at, t in enumerate(op.results) if dtypes.is_floating(t.dtype_name)}
    return [
        rounded(runs, at, floating[at], _arithmetic(op, floating[at]))
        if at in floating
        else exactly(values)
        for at, values in enumerate(exact)
    ]


def _arithmetic(op: Operator, result: Tensor) -> Arithmetic:
    kind, stored = catalogue.kind_of(op.type), dtypes.precision(result.dtype_name)
    computed = stored if op.type in catalogue.KEEP_TYPES else working_precision(op, result)
    if kind in (Kind.POINTWISE, Kind.GENERAL) and computed.bits > SINGLE.bits:
        computed = SINGLE  # ONNX's attributes are, and so is much of what onnx.reference does
    operand = None
    if op.type in catalogue.THROUGH_ONE:
        operand = np.broadcast_to(1.0, result.shape)
        if op.type in catalogue.TIMES_INPUT and op.inputs[0].shape == result.shape:
            operand = op.inputs[0].numpy()
    terms = 1 if kind in (Kind.ONE_STEP, Kind.POINTWISE) else max(_terms(op, result.size), 1)
    return Arithmetic(kind, computed, stored, terms, operand=operand)


def top_k(op: Operator, node: onnx_node.OnnxNode) -> list[Expected | None]:
    results, axis = run(op, node, native), op.arguments.get("axis", -1)
    if not op.arguments.get("sorted", 1):
        order = kernel_order(results[::-1], [t.numpy() for t in op.results[::-1]], axis)
        results = (
            results if order is None else [np.take_along_axis(r, order, axis) for r in results]
        )
    return [*map(exactly, results)]


def _terms(op: Operator, outputs: int) -> int:
    """How many products go into one output, or a little more."""
    shapes = [tensor.shape for tensor in op.inputs] or [()]
    first = shapes[0] or (1,)
    match op.type:
        case "MatMul":
            return first[-1]
        case "Gemm":
            return first[0 if op.arguments.get("transA") else -1]
        case "Conv":
            return math.prod(shapes[1][1:])
        case "ConvTranspose":
            return math.prod(shapes[1][:1] + shapes[1][2:])
        case "AveragePool":
            return max(math.prod(op.arguments["kernel_shape"]), 1)
        case "Sum" | "Mean":
            return len(shapes)
        case "CumSum":
            return max(first)
        case "Einsum":
            return max(max(math.prod(shape) // max(outputs, 1), *shape, 1) for shape in shapes)
    if op.type in catalogue.OVER_IMAGES:
        return math.prod(first[2:])
    reduced = math.prod(first) // max(outputs, 1)
    return reduced if op.type in catalogue.SUMS else max(reduced, *first[-2:])


def _masked_alike(scores: Array, result: Tensor) -> Array:
    """A kernel may mask with its type's lowest number in place of -inf."""
    if scores.shape != result.shape or not dtypes.is_floating(result.dtype_name):
        return scores
    lowest = -dtypes.precision(result.dtype_name).largest
    return np.where(np.isneginf(scores) & (widened(result) == lowest), lowest, scores)


def quantized(op: Operator, node: onnx_node.OnnxNode) -> list[Expected | None]:
    """Exact, except where a quotient is so near a half that its own rounding can tip it."""
    first, *others = run(op, node, native)
    actual = op.results[0].numpy()
    if actual.shape == first.shape and actual.dtype == first.dtype and (actual != first).any():
        for tipped in _tipped(op, node, others):
            first = np.where(tipped == actual, actual, first)
    results = zip(others, op.results[1:], strict=False)
    return [
        exactly(first),
        *(
            Expected(Tensor.of(values), Tensor.of(_ONE_STEP_UNITS * SINGLE.unit * np.abs(values)))
            if dtypes.is_floating(result.dtype_name)
            else exactly(values)
            for values, result in results
        ),
    ]


def _tipped(op: Operator, node: onnx_node.OnnxNode, others: list[Array]) -> Iterator[Array]:
    """The quantized values with the divisor a few roundings smaller, and larger."""
    if op.type == "DynamicQuantizeLinear":
        if len(others) != 2:
            return
        divisor, zero = (Tensor.of(values) for values in others)
        op = replace(op, type="QuantizeLinear", inputs=(op.inputs[0], divisor, zero))
        node = replace(node, inputs=(0, 1, 2), outputs=(True,))
    else:
        slot = node.inputs[catalogue.QUANTIZERS[op.type]]
        divisor = op.inputs[onnx_node.positions(slot)[0]]
    if not dtypes.is_floating(divisor.dtype_name):
        return
    scale = widened(divisor)
    step = _ONE_STEP_UNITS * dtypes.precision(divisor.dtype_name).unit
    # A power of two divides exactly, so its ties must go to the even side.
    inexact = (np.frexp(scale)[0] != 0.5) | (op.type != "QuantizeLinear")
    for sign in (-1, 1):
        nudged = np.asarray(scale * (1 + sign * step * inexact)).astype(divisor.dtype)
        yield run(op, node, lambda t, n=nudged: n if t is divisor else native(t))[0]  # type: ignore[misc]
