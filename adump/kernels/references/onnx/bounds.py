"""What each kind of ONNX operator should return, and the error that it is allowed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from adump.kernels.bounds.tolerances import dot_error
from adump.kernels.bounds.trusted import expected_from, single, widened
from adump.kernels.expected import Expected, Unchecked, operator_precision
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.calls import native, run
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_SINGLE_UNIT, _SINGLE_NORMAL = 2.0**-24, 2.0**-126
_ONE_STEP_UNITS = 4
_THROUGH_ONE_UNITS = 16
_SPECTRUM_UNITS = 64
_VARIANCE_UNITS, _MOST_LOST = 16, 1e3
# Terms that cancel keep the partial sums small, so their error stops growing with their number.
_CANCELLING_UNITS = 64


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


def _bounded(exact: Array, allowed: Callable[[Array, Box], Array]) -> Expected:
    """`allowed` gets the magnitudes in a box, and the box."""
    values = Tensor.of(exact)

    def bound(box: Box) -> Array:
        with np.errstate(all="ignore"):
            found = allowed(np.abs(dtypes.widen(values.read(box))), box)
            return np.asarray(np.where(np.isfinite(found), found, 0), np.float64)

    return Expected(values, Tensor("float64", exact.shape, bound))


def one_step(op: Operator, exact: Array) -> Expected:
    stored = dtypes.precision(op.results[0].dtype_name)
    if op.type in ("Cast", "CastLike"):
        # Only a cast from a wider type than float32 may round twice.
        if stored.bits >= 32 or dtypes.ITEMSIZES[op.inputs[0].dtype_name] <= 4:
            return exactly(exact)
        return _bounded(exact, lambda size, _: 2 * stored.unit * size + stored.tiny)
    precision = operator_precision(op, op.results[0]) or stored
    relative = _ONE_STEP_UNITS * precision.unit
    floor = _underflow(op.results[0])
    return _bounded(exact, lambda size, _: relative * size + floor)


def _underflow(result: Tensor) -> float:
    """Devices may flush to zero what is subnormal in float32."""
    stored = dtypes.precision(result.dtype_name)
    return max(stored.tiny, _SINGLE_NORMAL) if stored.bits <= 32 else stored.tiny


def summed(op: Operator, node: onnx_node.OnnxNode, exact: Array) -> Expected:
    def magnitudes(tensor: Tensor) -> Array:
        values = widened(tensor)
        return np.asarray(np.abs(values)) if dtypes.is_floating(tensor.dtype_name) else values

    factors = {
        name: abs(value)
        for name, value in op.arguments.items()
        if name in ("alpha", "beta") and isinstance(value, float)
    }
    scale = Tensor.of(run(op, node, magnitudes, **factors)[0])
    precision = operator_precision(op, op.results[0])
    assert precision is not None
    terms = _terms(op, exact.size) + 2
    unit = min(precision.unit, _SINGLE_UNIT)  # narrow types sum in float32
    of_result = dot_error(terms, unit) + 2 * precision.unit
    of_terms = min(dot_error(terms, unit), _CANCELLING_UNITS * unit)
    if precision.bits < 32:  # and round partial sums, or the product before the bias
        of_terms += 2 * precision.unit / math.sqrt(terms)
    floor = _underflow(op.results[0])
    return _bounded(
        exact, lambda size, box: np.maximum(of_result * size, of_terms * scale.read(box)) + floor
    )


def _terms(op: Operator, outputs: int) -> int:
    """How many products go into one output, or a little more."""
    shapes = [tensor.shape for tensor in op.inputs]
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
    return math.prod(first) // max(outputs, 1)


def general(op: Operator, node: onnx_node.OnnxNode, exact: list[Array]) -> list[Expected | None]:
    trusted: list[Array] = []
    if op.type not in catalogue.KEEP_TYPES:
        with contextlib.suppress(Unchecked):
            trusted = run(op, node, partial(_as_a_kernel_has_it, op))
    if op.type == "Attention" and len(exact) > 1:
        exact[-1] = _masked_alike(exact[-1], op.results[-1])
    terms = 1 if op.type in catalogue.POINTWISE | catalogue.CANCELLING else None
    if op.type in catalogue.OVER_IMAGES:
        terms = math.prod(op.inputs[0].shape[2:])
    # ONNX's attributes are float32, and so is much of what onnx.reference does with float64.
    judged = replace(op, precision=op.precision or "float32")
    floor = _floor(op, exact[0]) if exact else 0.0
    return [
        expected_from(
            judged,
            next(iter(judged.results[at:]), None),
            values,
            next(iter(trusted[at:]), None),
            terms=terms,
            floor=floor,
        )
        for at, values in enumerate(exact)
    ]


def _as_a_kernel_has_it(op: Operator, tensor: Tensor) -> Array:
    """An input for the run that shows what rounding does."""
    if op.type == "Attention":  # its scores are rounded to the inputs' type
        return native(tensor)
    values = single(tensor)
    centred = op.type in catalogue.CANCELLING and tensor is op.inputs[0]
    grid = op.type == "GridSample" and tensor is not op.inputs[0]  # onnx.reference rounds it
    if not (centred or (grid and op.arguments.get("mode") != "nearest")):
        return values
    ways = np.random.default_rng(0).choice(np.array([-np.inf, np.inf], "f4"), values.shape)
    return np.asarray(np.nextafter(values, ways))


def _floor(op: Operator, exact: Array) -> float:
    """The error that is allowed however small the output."""
    units = _THROUGH_ONE_UNITS if op.type in catalogue.THROUGH_ONE else 0.0
    if op.type in catalogue.SPECTRA:
        units = _SPECTRUM_UNITS * _largest(exact)
    if op.type == "GroupNormalization" and exact.size:
        # ONNX defines its variance as the mean square less the squared mean.
        groups = widened(op.inputs[0]).reshape(len(exact) * op.arguments["num_groups"], -1)
        with np.errstate(all="ignore"):
            lost = _largest(groups.mean(axis=1) ** 2 / groups.var(axis=1))
        units = _VARIANCE_UNITS * min(lost, _MOST_LOST) * _largest(exact)
    return units * _SINGLE_UNIT + _SINGLE_NORMAL


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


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
            _bounded(values, lambda size, _: _ONE_STEP_UNITS * _SINGLE_UNIT * size)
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
