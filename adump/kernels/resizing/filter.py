"""The separable float64 resize. It goes axis by axis, for whichever box is read."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from adump.kernels.resizing import taps
from adump.kernels.resizing.plan import ATTRIBUTES, Axis, ResizePlan, make_plan
from adump.model import dtypes
from adump.model.blocks import Box, box_shape, boxes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, invalid, suggestion
from adump.model.tensor import Tensor

Read = Callable[[Box], Array]
Locate = Callable[[slice], Array]  # from outputs along one axis to their source coordinates
# From inputs [before, outputs, taps, after] and weights [outputs, taps] to the outputs.
Combine = Callable[[Array, Array], Array]

_WORK_ELEMENTS = 1 << 21
_MAX_RESULT_ELEMENTS = 1 << 32


def resize(x: Any, sizes: Sequence[int] | None = None, **attributes: Any) -> Array:
    """`x` resized in float64 (complex128), as ONNX's Resize defines it.

    Give `sizes` or `scales`. The other keywords are ONNX's attributes, with its defaults, and
    `roi`.
    """
    for name in attributes.keys() - ATTRIBUTES:
        raise AdumpError(f"Resize has no attribute {name!r}.{suggestion(name, ATTRIBUTES)}")
    tensor = Tensor.of(x)
    plan = make_plan(tensor.shape, {"sizes": sizes, **attributes})
    if math.prod(plan.shape) > _MAX_RESULT_ELEMENTS:
        raise invalid("the resized shape", list(plan.shape), "of at most 2^32 elements")
    read = resized(tensor, plan)
    result = np.empty(plan.shape, dtypes.wide_dtype(tensor.dtype_name))
    for box in boxes(plan.shape):
        result[box] = read(box)
    return result


def resized(x: Tensor, plan: ResizePlan, locate: Mapping[int, Locate] | None = None) -> Read:
    """The result by box. Nearest mode keeps integers as they are."""
    if plan.convention.mode == "nearest":
        read, combine = lambda box: dtypes.widen(x.read(box)), _only
    else:
        read, combine = widened(x), weighted_sum
    fill = plan.convention.extrapolation_value
    for at in passes(plan):
        read = along(read, plan, at, combine, locate=(locate or {}).get(at), fill=fill)
    return read


def widened(x: Tensor) -> Read:
    def read(box: Box) -> Array:
        with np.errstate(invalid="ignore"):
            return x.read(box).astype(dtypes.wide_dtype(x.dtype_name))

    return read


def passes(plan: ResizePlan) -> list[int]:
    """The axes that change. Those that shrink go first, so that nothing in between is large."""
    moving = [at for at, axis in enumerate(plan.axes) if axis.moves]
    return sorted(moving, key=lambda at: plan.axes[at].target / max(plan.axes[at].source, 1))


def weighted_sum(inputs: Array, weights: Array) -> Array:
    total: Array = np.einsum("botc,ot->boc", inputs, weights)
    if np.isnan(total).any():  # an infinity or NaN under a weight of zero takes no part
        total = np.where(weights[:, :, None] == 0, 0, inputs * weights[:, :, None]).sum(axis=2)
    return total


def _only(inputs: Array, weights: Array) -> Array:
    return inputs[:, :, 0]


def along(
    source: Read,
    plan: ResizePlan,
    at: int,
    combine: Combine,
    *,
    locate: Locate | None = None,
    fill: float | None = None,
    margin: int = 0,
) -> Read:
    """`source` with axis `at` resized. `margin` adds that many taps on each side, unweighted."""
    convention, axis = plan.convention, plan.axes[at]
    locate = locate or partial(taps.coordinates, convention, axis)
    count = taps.tap_count(convention, axis) + 2 * margin
    ends = np.clip(locate(slice(0, min(axis.target, 2))), -axis.source, 2 * axis.source)
    step = max(axis.step, float(np.ptp(ends)) if ends.size else 0)

    def read(box: Box) -> Array:
        shape = box_shape(box)
        if not all(shape):
            return np.empty(shape)
        before, rows, after = math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :])
        span = min((rows - 1) * step + count, axis.source)
        if before * after * max(span, rows * count) > _WORK_ELEMENTS and max(shape) > 1:
            longest = shape.index(max(shape))
            return np.concatenate([read(half) for half in _halves(box, longest)], longest)
        with np.errstate(all="ignore"):
            where = locate(box[at])
            index, weights = taps.taps(convention, axis, where)
            index = _with_margin(index, axis, margin)
            first, last = int(index.min()), int(index.max())
            block = source((*box[:at], slice(first, last + 1), *box[at + 1 :]))
            result = combine(block.reshape(before, -1, after).take(index - first, 1), weights)
            if fill is not None and (beyond := taps.outside(convention, axis, where)).any():
                result = np.where(beyond[:, None], fill, result)
        return result.reshape(shape)

    return read


def _with_margin(index: Array, axis: Axis, margin: int) -> Array:
    if not margin:
        return index
    wider = np.concatenate([index[:, :1] - margin, index, index[:, -1:] + margin], axis=1)
    return np.asarray(np.clip(wider, 0, axis.source - 1))


def _halves(box: Box, at: int) -> list[Box]:
    start, stop = box[at].start, box[at].stop
    middle = (start + stop) // 2
    return [
        (*box[:at], side, *box[at + 1 :]) for side in (slice(start, middle), slice(middle, stop))
    ]
