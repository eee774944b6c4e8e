"""What each kind of ONNX operator should return, and the error that it is allowed."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import SINGLE, Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.orders import kernel_order
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.sensitivity import Arrays
from adump.kernels.expected import Expected, Unchecked, working_precision
from adump.kernels.references.inputs import Convert, nudged, single, widened
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.calls import native, outputs_of, run
from adump.kernels.references.onnx.definitions.table import Loose, Output, plus, values_of
from adump.kernels.references.onnx.terms import longest_sum
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import Caveat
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


def exactly_one_of(output: Output, actual: Tensor | None) -> Expected:
    """For a result that does not round: the right values that are nearest to the kernel's."""
    if isinstance(output, Loose) and actual is not None:
        return exactly(output.nearest(widened(actual)))
    return exactly(values_of(output))


def with_rounding(op: Operator, node: onnx_node.OnnxNode) -> list[Expected | None]:
    keeps_types = op.type in catalogue.KEEP_TYPES
    outputs = outputs_of(op, node, native if keeps_types else widened)
    exact = [*map(values_of, outputs)]
    # Only a cast from a wider type than float32 to a narrower one may round twice.
    if (
        op.type in ("Cast", "CastLike")
        and not op.inputs[0].dtype.itemsize > 4 > op.results[0].dtype.itemsize
    ):
        return [*map(exactly, exact)]
    floating = {at: t for at, t in enumerate(op.results) if dtypes.is_floating(t.dtype_name)}
    # Where several values are right, rounding is judged from the one nearest to the kernel's.
    due = dict(enumerate(exact))
    loose = {at: o for at, o in enumerate(outputs) if isinstance(o, Loose) and at in floating}
    due |= {at: output.nearest(widened(floating[at])) for at, output in loose.items()}
    if (node.domain, op.type) == ("", "Attention") and len(exact) > 1:
        due[len(exact) - 1] = _masked_alike(exact[-1], op.results[-1])

    def again(convert: Convert) -> Arrays:
        if keeps_types:
            return {}
        results = dict(enumerate(run(op, node, convert)))
        with np.errstate(all="ignore"):
            return results | {at: results[at] + (due[at] - exact[at]) for at in loose}

    def in_float32() -> Arrays:
        with contextlib.suppress(Unchecked):
            return again(single)
        return {}

    runs = Runs(op.inputs, due, lambda nudge: again(nudged(nudge)), in_float32)
    expected: list[Expected | None] = []
    for at, (output, actual) in enumerate(zip_longest(outputs, op.results[: len(outputs)])):
        if at not in floating:
            expected.append(exactly_one_of(output, actual))
            continue
        entry = rounded(runs, at, actual, _arithmetic(op, node, exact[at], actual))
        if at in loose and loose[at].caveat:
            entry = replace(entry, notes=(*entry.notes, Caveat(loose[at].caveat)))
        expected.append(entry)
    return expected


def _arithmetic(op: Operator, node: onnx_node.OnnxNode, exact: Array, result: Tensor) -> Arithmetic:
    kind, stored = catalogue.kind_of(op.type), dtypes.precision(result.dtype_name)
    computed = stored if op.type in catalogue.KEEP_TYPES else working_precision(op, result)
    if computed.bits > SINGLE.bits and (
        op.type in catalogue.FLOAT32_INSIDE or node.domain == "ai.onnx.ml"
    ):
        computed = SINGLE
    if op.type in catalogue.SCATTERS:
        additions = _updates_per_element(op, node)
        return Arithmetic(kind, computed, stored, additions.max(initial=1), additions=additions)
    terms = 1 if kind in (Kind.ONE_STEP, Kind.POINTWISE) else max(longest_sum(op, result.size), 1)
    return Arithmetic(kind, computed, stored, terms, operand=_operand(op, node, exact))


def _updates_per_element(op: Operator, node: onnx_node.OnnxNode) -> Array:
    """A scatter's terms, the old value among them. A kernel may round after each."""

    def ones(tensor: Tensor) -> Array:
        return np.ones(tensor.shape) if dtypes.is_floating(tensor.dtype_name) else native(tensor)

    return run(replace(op, arguments={**op.arguments, "reduction": "add"}), node, ones)[0]


def _operand(op: Operator, node: onnx_node.OnnxNode, exact: Array) -> Array | None:
    """The size of the values that cancel inside a kernel, if they can dwarf its result."""
    if op.type in catalogue.TIMES_INPUT:
        return np.broadcast_to(plus(*map(widened, op.inputs)), exact.shape)
    if op.type in catalogue.THROUGH_ONE or op.arguments.get("activation") in catalogue.THROUGH_ONE:
        return np.broadcast_to(1.0, exact.shape)
    if op.type in catalogue.TRANSFORMS and exact.size:
        # Each stage of a fast transform spreads its errors evenly over the whole spectrum.
        axis = _frequency_axis(op, node)
        with np.errstate(all="ignore"):
            power = np.mean(np.square(exact), (axis, -1), keepdims=True)
        stages = math.log2(2 * exact.shape[axis])
        return np.broadcast_to(np.sqrt(power * stages), exact.shape)
    return None


def _frequency_axis(op: Operator, node: onnx_node.OnnxNode) -> int:
    if op.type == "DFT" and node.opset < 20:
        return int(op.arguments.get("axis", 1))
    slot = node.inputs[2] if op.type == "DFT" and len(node.inputs) > 2 else None
    return int(op.inputs[slot].numpy().item()) if isinstance(slot, int) else -2


def top_k(op: Operator, node: onnx_node.OnnxNode) -> list[Expected | None]:
    """Sorted, there is one right answer, since ONNX gives a tie to the lower index.

    With `sorted=0` any distinct indices are right that pick the right values, in any order.
    """
    results, axis = run(op, node, native), op.arguments.get("axis", -1)
    actual = [t.numpy() for t in op.results]
    if op.arguments.get("sorted", 1) or len(actual) != 2 or len(results) != 2:
        return [*map(exactly, results)]
    if (order := kernel_order(results[::-1], actual[::-1], axis)) is None:
        return [*map(exactly, results)]
    values, indices = (np.take_along_axis(result, order, axis) for result in results)
    x = native(op.inputs[0])
    chosen = np.clip(actual[1].astype(indices.dtype), 0, x.shape[axis] - 1)
    picked = np.take_along_axis(x, chosen, axis)
    ours, theirs = (np.sort(dtypes.widen(side), axis) for side in (values, picked))
    same = ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all(axis, keepdims=True)
    right = same & np.diff(np.sort(chosen, axis), axis=axis).all(axis, keepdims=True)
    return [exactly(np.where(right, picked, values)), exactly(np.where(right, chosen, indices))]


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
