"""An ONNX node against onnx.reference, run in float64 on the node's recorded inputs."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels import onnx_node
from adump.kernels import onnx_rules as rules
from adump.kernels.bounds import dot_error
from adump.kernels.expected import Alternative, Expected, Reference, Unchecked, operator_precision
from adump.kernels.function_reference import expected_from, single, widened
from adump.kernels.onnx_worker import Call, evaluate
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import Opaque, TensorRef, leaves

MAX_ELEMENTS = 1 << 28
_SINGLE_UNIT, _SINGLE_NORMAL = 2.0**-24, 2.0**-126
_ONE_STEP_UNITS = 4
_THROUGH_ONE_UNITS = 16
_SPECTRUM_UNITS = 64
# Terms that cancel keep the partial sums small, so their error stops growing with their number.
_CANCELLING_UNITS = 64

Convert = Callable[[Tensor], Array]


class OnnxReference:
    def expect(self, op: Operator) -> Sequence[Expected | None]:
        node = onnx_node.read(op)
        _refuse(op, node)
        floating = any(dtypes.is_floating(result.dtype_name) for result in op.results)
        if op.type in rules.QUANTIZERS or op.type == "DynamicQuantizeLinear":
            return _quantized(op, node)
        scatters = (
            op.type in rules.SCATTERS and op.arguments.get("reduction") not in rules.COMBINING
        )
        if op.type in ("Cast", "CastLike") and not floating:
            return [_cast_to_integers(op, values) for values in _run(op, node, _native)]
        if op.type in rules.EXACT or scatters or not floating:
            expected: list[Expected | None] = [*map(_exactly, _run(op, node, _native))]
            if op.type == "Dropout" and node.opset < 12:  # its mask was undefined in inference
                expected[1:] = [None] * (len(expected) - 1)
            return expected
        exact = _run(op, node, _native if op.type in rules.KEEP_TYPES else widened)
        if len(exact) == len(op.results) == 1 and op.type in rules.ONE_STEP:
            return [_one_step(op, exact[0])]
        if len(exact) == len(op.results) == 1 and op.type in rules.SUMS:
            return [_summed(op, node, exact[0])]
        return _general(op, node, exact)

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        return iter(())


def reference_for(op: Operator) -> Reference | None:
    if onnx_node.read(op).domain not in rules.DOMAINS:
        return None
    if importlib.util.find_spec("onnx") is None:
        raise Unchecked("its reference needs onnx: pip install 'adump[onnx]'")
    return OnnxReference()


def _refuse(op: Operator, node: onnx_node.Node) -> None:
    tensors = (*op.inputs, *op.results)
    if kinds := [slot for slot in node.inputs if isinstance(slot, str)]:
        raise Unchecked(f"an input was not stored: it is {kinds[0]}")
    if not op.results or any(isinstance(leaf, Opaque) for leaf in leaves(op.arguments)):
        raise Unchecked("an attribute was not stored" if op.results else "it has no numeric output")
    if not all(tensor.has_data and tensor.dtype_name != dtypes.BYTES for tensor in tensors):
        raise Unchecked("the dump lacks the values of its tensors")
    # The limits follow the tensors' sizes, which a broadcast tensor could claim at no cost.
    if any(tensor.size > 1 << 16 and tensor.packed_shape != tensor.shape for tensor in tensors):
        raise Unchecked("it has a large broadcast tensor, which ONNX never makes")
    if (elements := _elements(op)) > MAX_ELEMENTS:
        raise Unchecked(f"its tensors have {elements:,} elements, past the limit of 2^28")
    mode = node.inputs[2] if op.type == "Dropout" and len(node.inputs) > 2 else None
    if op.type in rules.RANDOM or (isinstance(mode, int) and op.inputs[mode].numpy().any()):
        raise Unchecked("it is random")
    if op.type == "ImageDecoder":
        raise Unchecked("its reference would hand the dump's bytes to an image library")
    if op.type == "TopK" and not op.arguments.get("sorted", 1):
        raise Unchecked("with sorted=0 the order of its output is undefined")


def _elements(op: Operator) -> int:
    return sum(tensor.size for tensor in (*op.inputs, *op.results))


def _native(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy(), tensor.dtype.newbyteorder("="))


def _run(op: Operator, node: onnx_node.Node, convert: Convert, **changes: Any) -> list[Array]:
    """The node's outputs for its inputs as `convert` gives them."""
    inputs: list[Any] = []
    for slot in node.inputs:
        arrays = [convert(op.inputs[at]) for at in onnx_node.positions(slot)]
        inputs.append(arrays if isinstance(slot, tuple) else arrays[0] if arrays else None)
    attributes = {**op.arguments, **changes}
    for name, value in attributes.items():
        if isinstance(value, TensorRef) and 0 <= value.index < len(op.inputs):
            attributes[name] = _native(op.inputs[value.index])
    call = Call(op.type, node.domain, node.opset, attributes, inputs, node.outputs, _elements(op))
    if op.type in rules.FLATTENING and node.opset < 13 and op.inputs:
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
    if op.type in ("QuantizeLinear", "DequantizeLinear"):  # older forms are special cases of this
        call = replace(call, opset=max(call.opset, 19))
    if op.type == "Scatter":
        call = replace(call, type="ScatterElements", opset=11)
    return evaluate(call)


def _exactly(values: Array) -> Expected:
    tensor = Tensor.of(values)
    if not dtypes.is_floating(tensor.dtype_name):
        return Expected(tensor)
    return Expected(tensor, Tensor.of(np.broadcast_to(0.0, values.shape)))


def _cast_to_integers(op: Operator, values: Array) -> Expected:
    """ONNX leaves it undefined what becomes of a float that the integer type cannot hold."""
    x, actual = op.inputs[0], op.results[0]
    same_form = (values.shape, values.dtype) == (actual.shape, actual.dtype)
    if same_form and dtypes.is_floating(x.dtype_name) and values.dtype != bool:
        import ml_dtypes

        limits: Any = ml_dtypes.iinfo(values.dtype)  # type: ignore[no-untyped-call]
        held = (widened(x) >= limits.min) & (widened(x) < limits.max + 1)
        values = np.where(held, values, actual.numpy())
    return _exactly(values)


def _bounded(exact: Array, allowed: Callable[[Array, Box], Array]) -> Expected:
    """`allowed` gets the magnitudes in a box, and the box."""
    values = Tensor.of(exact)

    def bound(box: Box) -> Array:
        with np.errstate(all="ignore"):
            found = allowed(np.abs(dtypes.widen(values.read(box))), box)
            return np.asarray(np.where(np.isfinite(found), found, 0), np.float64)

    return Expected(values, Tensor("float64", exact.shape, bound))


def _one_step(op: Operator, exact: Array) -> Expected:
    stored = dtypes.precision(op.results[0].dtype_name)
    if op.type in ("Cast", "CastLike"):
        # Only a cast from a wider type than float32 may round twice.
        if stored.bits >= 32 or dtypes.ITEMSIZES[op.inputs[0].dtype_name] <= 4:
            return _exactly(exact)
        return _bounded(exact, lambda size, _: 2 * stored.unit * size + stored.tiny)
    precision = operator_precision(op, op.results[0]) or stored
    relative = _ONE_STEP_UNITS * precision.unit
    floor = _underflow(op.results[0])
    return _bounded(exact, lambda size, _: relative * size + floor)


def _underflow(result: Tensor) -> float:
    """Devices may flush to zero what is subnormal in float32."""
    stored = dtypes.precision(result.dtype_name)
    return max(stored.tiny, _SINGLE_NORMAL) if stored.bits <= 32 else stored.tiny


def _summed(op: Operator, node: onnx_node.Node, exact: Array) -> Expected:
    def magnitudes(tensor: Tensor) -> Array:
        values = widened(tensor)
        return np.asarray(np.abs(values)) if dtypes.is_floating(tensor.dtype_name) else values

    factors = {
        name: abs(value)
        for name, value in op.arguments.items()
        if name in ("alpha", "beta") and isinstance(value, float)
    }
    scale = Tensor.of(_run(op, node, magnitudes, **factors)[0])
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


def _general(op: Operator, node: onnx_node.Node, exact: list[Array]) -> list[Expected | None]:
    precision = operator_precision(op)
    unit = precision.unit if precision else _SINGLE_UNIT

    def jittered(tensor: Tensor) -> Array:
        """onnx.reference centres its input first, which hides what a large mean costs a kernel."""
        values = single(tensor)
        if op.type not in rules.CENTRING or tensor is not op.inputs[0]:
            return values
        ways = np.random.default_rng(0).choice(np.float32([-np.inf, np.inf]), values.shape)
        return np.asarray(np.nextafter(values, ways))

    trusted: list[Array] = []
    if unit >= _SINGLE_UNIT and op.type not in rules.KEEP_TYPES:
        with contextlib.suppress(Unchecked):
            trusted = _run(op, node, jittered)
    # ONNX's attributes are float32, and so is much of what onnx.reference does with float64.
    judged = replace(op, precision=op.precision or "float32")
    floor = _THROUGH_ONE_UNITS * _SINGLE_UNIT if op.type in rules.THROUGH_ONE else _SINGLE_NORMAL
    if op.type in rules.SPECTRA and exact:
        largest = np.abs(exact[0][np.isfinite(exact[0])]).max(initial=0)
        floor += _SPECTRUM_UNITS * _SINGLE_UNIT * float(largest)
    if op.type == "Attention" and len(exact) > 1:
        exact[-1] = _masked_alike(exact[-1], op.results[-1])
    terms = 1 if op.type in rules.POINTWISE | rules.CENTRING else None
    return [
        expected_from(judged, at, values, trusted[at : at + 1], terms=terms, floor=floor)
        for at, values in enumerate(exact)
    ]


def _masked_alike(scores: Array, result: Tensor) -> Array:
    """A kernel may mask with its type's lowest number in place of -inf."""
    if scores.shape != result.shape or not dtypes.is_floating(result.dtype_name):
        return scores
    lowest = -dtypes.precision(result.dtype_name).largest
    return np.where(np.isneginf(scores) & (widened(result) == lowest), lowest, scores)


def _quantized(op: Operator, node: onnx_node.Node) -> list[Expected | None]:
    """Exact, except where a quotient is so near a half that its own rounding can tip it."""
    first, *others = _run(op, node, _native)
    actual = op.results[0].numpy()
    if actual.shape == first.shape and actual.dtype == first.dtype and (actual != first).any():
        for tipped in _tipped(op, node, others):
            first = np.where(tipped == actual, actual, first)
    results = zip(others, op.results[1:], strict=False)
    return [
        _exactly(first),
        *(
            _bounded(values, lambda size, _: _ONE_STEP_UNITS * _SINGLE_UNIT * size)
            if dtypes.is_floating(result.dtype_name)
            else _exactly(values)
            for values, result in results
        ),
    ]


def _tipped(op: Operator, node: onnx_node.Node, others: list[Array]) -> Iterator[Array]:
    """The quantized values with the divisor a few roundings smaller, and larger."""
    if op.type == "DynamicQuantizeLinear":
        if len(others) != 2:
            return
        divisor, zero = (Tensor.of(values) for values in others)
        op = replace(op, type="QuantizeLinear", inputs=(op.inputs[0], divisor, zero))
        node = replace(node, inputs=(0, 1, 2), outputs=(True,))
    else:
        slot = node.inputs[rules.QUANTIZERS[op.type]]
        divisor = op.inputs[onnx_node.positions(slot)[0]]
    if not dtypes.is_floating(divisor.dtype_name):
        return
    scale = widened(divisor)
    step = _ONE_STEP_UNITS * dtypes.precision(divisor.dtype_name).unit
    # A power of two divides exactly, so its ties must go to the even side.
    inexact = (np.frexp(scale)[0] != 0.5) | (op.type != "QuantizeLinear")
    for sign in (-1, 1):
        nudged = np.asarray(scale * (1 + sign * step * inexact)).astype(divisor.dtype)
        yield _run(op, node, lambda t, n=nudged: n if t is divisor else _native(t))[0]  # type: ignore[misc]
