"""Check indices and sizes before a call: some ATen kernels do not, and crash on bad ones."""

import math
from collections.abc import Iterator

import numpy as np

from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.calls import AtenCall

_SLACK_ELEMENTS = 1 << 22
# Their results are about as large as their inputs, or of a size that only the data tells.
_NO_LARGER = (
    *("_local_scalar", "_log_softmax", "_safe_softmax", "_scaled_dot", "_softmax", "_to_copy"),
    *("_unique", "cat", "equal", "masked_select", "mean", "native_", "nonzero", "sum", "unique_"),
)


def check(call: AtenCall) -> None:
    """Raise `Violation` for a call that would read out of bounds or outgrow what was recorded."""
    present = sum(tensor.size for tensor in call.op.tensors if tensor.has_data)
    if not all(tensor.has_data for tensor in call.op.results):
        raise Unchecked("its results have no data")
    if (size := _result_size(call)) > 4 * present + _SLACK_ELEMENTS:
        raise Violation(f"its arguments ask for {size:,} elements, far more than it recorded")
    for fault in _mismatches(call):
        raise Violation(fault)


def _result_size(call: AtenCall) -> int:
    """Meta tensors can tell for any operator, but loading their code takes over a second."""
    base, given = call.base, call.arguments
    shapes = [tuple(tensor.shape) for tensor in call.tensors()]
    if call.schema.base.startswith(("_foreach_", "_fused_")):
        lists = [call.tensors(name) for name, value in given.items() if isinstance(value, list)]
        groups = zip(*filter(None, lists), strict=True)
        return sum(math.prod(np.broadcast_shapes(*(t.shape for t in group))) for group in groups)
    if call.kind in (Kind.POINTWISE, Kind.ONE_STEP) or base in ("where", "relu", "masked_fill"):
        return math.prod(np.broadcast_shapes(*(shape for shape in shapes if shape != (0,))))
    if base in ("mm", "addmm", "bmm") and not call.schema.outs:
        return math.prod((*shapes[-2][:-1], *shapes[-1][-1:]))
    if base == "repeat_interleave":
        return int(given["repeats"].sum())
    if base == "index":  # a mask picks as many elements as it has true ones
        picks = call.tensors("indices")
        masks = [pick.dtype.itemsize == 1 for pick in picks]
        counts = [(int(p.sum()),) if m else p.shape for p, m in zip(picks, masks, strict=True)]
        kept, axis = list(shapes[0]), 0
        for pick in given["indices"]:
            width = pick.dim() if pick is not None and pick.dtype.itemsize == 1 else 1
            if pick is not None:
                kept[axis : axis + width] = [1] * width
            axis += width
        return math.prod((*np.broadcast_shapes(*counts), *kept))
    if base.startswith(_NO_LARGER) or base in catalogue.SCATTERS - {"embedding_dense_backward"}:
        return max(map(math.prod, shapes), default=0)
    try:
        return call.result_sizes()
    except NotImplementedError:  # an operator on the list without a meta kernel
        return max(map(math.prod, shapes), default=0)


def _mismatches(call: AtenCall) -> Iterator[str]:
    base, given = call.base, call.arguments
    if "batch_norm" in base:
        channels = given["input"].shape[1]
        for name in ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd"):
            saved = name.startswith("save")
            used = given["train"] if saved and "train" in given else True
            if used and any(tensor.numel() != channels for tensor in call.tensors(name)):
                yield f"its {name} does not have one value for each of {channels} channels"
        training = given.get("training", given.get("train", base.endswith("with_update")))
        needed = ("save_mean", "save_invstd") if training else ("running_mean", "running_var")
        if any(given.get(name, 0) is None for name in needed):
            yield f"it lacks {' or '.join(needed)}"
    if base == "native_layer_norm_backward":
        rows = given["input"].numel() // max(math.prod(given["normalized_shape"]), 1)
        if given["mean"].numel() != rows or given["rstd"].numel() != rows:
            yield f"its mean and rstd do not have one value for each of {rows} rows"
    if base.endswith("norm_backward") and given["grad_out"].shape != given["input"].shape:
        yield "its gradient and its input differ in shape"
    if base.startswith("_fused_"):
        lists = [call.tensors(name) for name in given if name != "state_steps"]
        shapes = {
            tuple(t.shape for t in tensors)
            for tensors in lists
            if len(tensors) > 1 or any(t.dim() for t in tensors)
        }
        if len(shapes) > 1:
            yield "its parameters, gradients and states differ in shape"
    if base.startswith("_scaled_dot"):
        query, key = given["query"].shape, given["key"].shape
        same = [given[name].shape == query for name in ("out", "grad_out") if name in given]
        same += [given["logsumexp"].shape == query[:-1]] if "logsumexp" in given else []
        same += [given["value"].shape == key, query[0] == key[0], key[1] and not query[1] % key[1]]
        if not all(same):
            yield "the shapes of its query, key, value and saved results do not agree"
    if "max_pool" in base and base.endswith("backward"):
        indices, plane = given["indices"], given["self"].shape[-3 if "3d" in base else -2 :]
        if indices.shape != given["grad_output"].shape:
            yield "its indices and its gradient differ in shape"
        if indices.numel() and not 0 <= indices.min() <= indices.max() < math.prod(plane):
            yield "its indices point outside its input"
