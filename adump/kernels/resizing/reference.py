"""The reference for ONNX's Resize, for ATen's upsample operators and for a user's own Resize."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.rounded import with_known_bound
from adump.kernels.expected import (
    Alternative,
    Expected,
    Reference,
    Unchecked,
    operator_precision,
    working_precision,
)
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.resizing.bound import Resizing
from adump.kernels.resizing.conventions import search
from adump.kernels.resizing.plan import ATTRIBUTES, Axis, ResizePlan, make_plan
from adump.kernels.resizing.taps import SINGLE
from adump.model import dtypes
from adump.model.errors import AdumpError, DamageError
from adump.model.limits import MAX_RANK
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import TensorRef

_ATEN = re.compile(
    r"aten\._?upsample_(?P<kind>nearest|nearest_exact|(?:bi|tri)?linear|bicubic)"
    r"(?P<rank>[123])d(?P<antialias>_aa)?\.\w+"
)
_ATEN_NEAREST = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "nearest_exact": {"nearest_mode": "round_prefer_ceil"},
}
_LARGEST_BROADCAST = 1 << 26  # elements; tiny in a dump, but slow for the reference
_MOST_TAPS = 4096  # under one output, as far as the test for a bias allows for them
_PILLOW = {"antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5}


class ResizeReference(Reference):
    def expect(self, op: Operator) -> Sequence[Expected | None]:
        expected, result = _resizing(op).expected(), op.results[0]
        if expected.bound is not None:
            computed = working_precision(replace(op, inputs=op.inputs[:1]), result)
            how = Arithmetic(
                Kind.GENERAL, computed, dtypes.precision(result.dtype_name), _MOST_TAPS
            )
            expected = with_known_bound(expected, result, how)
        return [expected, *[None] * (len(op.results) - 1)]

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        return search(_resizing(op), at) if result == 0 else iter(())


def _resizing(op: Operator) -> Resizing:
    if not op.inputs or not op.results:
        raise Unchecked("a resize needs an input and an output")
    x, actual = op.inputs[0], op.results[0]
    if not (x.has_data and actual.has_data) or dtypes.BYTES in (x.dtype_name, actual.dtype_name):
        raise Unchecked("the dump lacks the values of its input or output")
    if x.size > _LARGEST_BROADCAST and x.packed_shape != x.shape:
        raise Unchecked("its input is broadcast to more than 2^26 elements")
    if dtypes.is_complex(x.dtype_name) != dtypes.is_complex(actual.dtype_name):
        raise Unchecked("only one of its input and output is complex")
    # Scales and regions say nothing of the precision.
    precision = operator_precision(replace(op, inputs=(x,), outputs=()))
    unit = precision.unit if precision else SINGLE
    if dtypes.is_floating(actual.dtype_name):
        unit = max(unit, dtypes.precision(actual.dtype_name).unit)
    try:
        if named := _ATEN.fullmatch(op.type):
            plan = _aten_plan(op, named)
            return Resizing(x, actual, plan, unit, _aten_shortcuts(plan))
        given = _onnx_arguments(op) if "onnx" in op.context else _own_arguments(op)
        return Resizing(x, actual, make_plan(x.shape, given, actual.shape), unit)
    except DamageError:
        raise
    except AdumpError as error:
        raise Unchecked(str(error)) from error


def _small(tensor: Tensor, name: str) -> Any:
    if tensor.size > 2 * MAX_RANK:
        raise Unchecked(f"{name} has {tensor.size:,} elements")
    return dtypes.widen(tensor.numpy())


def _onnx_arguments(op: Operator) -> dict[str, Any]:
    node = onnx_node.read(op)
    names = ("roi", "scales", "sizes") if node.opset > 10 else ("scales",)
    given = dict(op.attrs)
    for name, slot in zip(names, node.inputs[1:], strict=False):
        if isinstance(slot, int):
            given[name] = _small(op.inputs[slot], name)
    if node.opset > 10:
        return given
    plan = make_plan(op.inputs[0].shape, given)
    if plan.convention.mode == "nearest" and any(axis.step > 1 for axis in plan.axes):
        raise Unchecked("before opset 11, ONNX does not say how nearest mode rounds in shrinking")
    return given | _ATEN_NEAREST["nearest"]


def _own_arguments(op: Operator) -> dict[str, Any]:
    given = dict(op.attrs)
    for name in ATTRIBUTES:
        if tensors := [tensor for tensor in op.inputs[1:] if tensor.name == name]:
            given[name] = np.concatenate([_small(tensor, name).ravel() for tensor in tensors])
    return given


def _aten_plan(op: Operator, named: re.Match[str]) -> ResizePlan:
    x, arguments, rank = op.inputs[0], op.arguments, int(named["rank"])
    first = arguments.get("self", arguments.get("input"))
    if len(x.shape) != rank + 2 or not isinstance(first, TensorRef):
        raise Unchecked(f"its input is not a tensor of rank {rank + 2}")
    corners, antialias = bool(arguments.get("align_corners")), bool(named["antialias"])
    given: dict[str, Any] = {"axes": list(range(2, rank + 2))}
    if named["kind"] in _ATEN_NEAREST:
        given |= _ATEN_NEAREST[named["kind"]]
    else:
        given["mode"] = "cubic" if named["kind"] == "bicubic" else "linear"
        if antialias:
            given |= _PILLOW
        elif corners:
            given["coordinate_transformation_mode"] = "align_corners"
    if arguments.get("output_size") is None:
        plan = make_plan(x.shape, given | {"scales": arguments.get("scale_factors")})
        axes = list(plan.axes)
    else:
        plan = make_plan(x.shape, given | {"sizes": arguments["output_size"]})
        axes = list(plan.axes)
        names = ["scales"] if rank == 1 else ["scales_d", "scales_h", "scales_w"][-rank:]
        for at, name in enumerate(names, 2):
            if isinstance(scale := arguments.get(name), int | float) and 2.0**-40 < scale < 2.0**40:
                axes[at] = replace(axes[at], scale=(scale, 1))
    if corners:
        # The scale then plays no part. With antialias, ATen keeps half_pixel's centres, and only
        # spaces them as align_corners does.
        for at, axis in enumerate(axes[2:], 2):
            axes[at] = Axis.between(axis.source, axis.target)
            if antialias and axes[at].moves:
                spacing = (axis.target - 1, axis.source - 1) if axis.target > 1 else (1, 0)
                axes[at] = replace(axis, scale=spacing)
    return ResizePlan(plan.convention, tuple(axes))


def _aten_shortcuts(plan: ResizePlan) -> dict[int, Axis]:
    """Some of ATen's kernels ignore the scale where a length stays, or in nearest mode doubles."""
    factors = (1, 2) if plan.convention.mode == "nearest" else (1,)
    return {
        at: Axis.between(axis.source, axis.target)
        for at, axis in enumerate(plan.axes)
        if any(axis.target == factor * axis.source for factor in factors)
    }


def reference_for(op: Operator) -> Reference | None:
    if "onnx" in op.context:
        applies = op.type in ("Resize", "Upsample") and not onnx_node.read(op).domain
    else:
        applies = op.type == "Resize" or bool(_ATEN.fullmatch(op.type))
    return ResizeReference() if applies else None
