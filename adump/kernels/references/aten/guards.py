"""Check indices and sizes before a call: some ATen kernels do not, and crash on bad ones."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.steps import Step
from adump.model.operator import Operator

_SLACK_ELEMENTS = 1 << 22
# Their results are about as large as their inputs, or of a size that only the data tells.
_NO_LARGER = (
    *("_local_scalar", "_log_softmax", "_safe_softmax", "_scaled_dot", "_softmax", "_to_copy"),
    *("_unique", "cat", "equal", "masked_select", "mean", "native_", "nonzero", "sum", "unique_"),
    *(
        "all",
        "amax",
        "any",
        "clone",
        "copy",
        "cummax",
        "cummin",
        "embedding_renorm",
        "fill",
        "flip",
    ),
    *("logsumexp", "mode", "nanmedian", "stack", "zeros_like", "ones_like", "empty_like"),
)
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_BROADCASTING = ("allclose", "masked_fill", "relu", "where")


def most_elements(op: Operator) -> int:
    """The largest result that we compute for an operator. What it recorded sets the scale."""
    return 4 * sum(tensor.size for tensor in op.tensors if tensor.has_data) + _SLACK_ELEMENTS


def check_results(op: Operator) -> None:
    if not all(tensor.has_data for tensor in op.results):
        raise Unchecked("its results have no data")


def check(call: Step) -> None:
    """Raise `Violation` for a call that would read out of bounds or outgrow what was recorded."""
    for fault in mismatches(call):  # first, since some meta kernels crash too
        raise Violation(fault)
    if (size := result_size(call)) > most_elements(call.op):
        raise Violation(f"its arguments ask for {size:,} elements, far more than it recorded")


def check_recurrent(call: Step) -> None:
    """A composite recurrent layer indexes its lists of weights, states and gates unchecked."""
    given, cell = call.arguments, call.base.removesuffix("_cell")
    if cell not in _GATES:
        return
    states = call.tensors("hx")
    fits = len(states) == (2 if cell == "lstm" else 1) and all(map(torch.numel, states))
    if fits and "params" in given:
        hidden, projected = states[-1].shape[-1], states[0].shape[-1]
        rows = [_GATES[cell] * hidden] * (4 if given["has_biases"] else 2)
        rows += [projected] if projected != hidden else []
        layers = given["num_layers"] * (2 if given["bidirectional"] else 1)
        fits = 0 < len(given["params"]) == layers * len(rows) and len(states[0]) == layers
        fits = fits and [len(weight) for weight in given["params"]] == rows * layers
    elif fits:
        fits = len(given["w_ih"]) == len(given["w_hh"]) == _GATES[cell] * states[0].shape[-1]
    if not fits:
        raise Violation("its weights and states do not fit its layers")


def result_size(call: Step) -> int:
    """Meta tensors can tell for any operator, but loading their code takes over a second."""
    base, given = call.base, call.arguments
    shapes = [tuple(tensor.shape) for tensor in call.tensors()]
    if call.schema.base.startswith(("_foreach_", "_fused_")):
        lists = [call.tensors(name) for name, value in given.items() if isinstance(value, list)]
        groups = zip(*filter(None, lists), strict=True)
        return sum(math.prod(np.broadcast_shapes(*(t.shape for t in group))) for group in groups)
    if (size := _size_without_meta_kernel(call)) is not None:
        return size
    if call.listed in (Kind.POINTWISE, Kind.ONE_STEP) or base in _BROADCASTING:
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


def _size_without_meta_kernel(call: Step) -> int | None:
    base, given = call.base, call.arguments
    if "hist" in base:
        bins = given["bins"] if isinstance(given["bins"], list | tuple) else [given["bins"]]
        return math.prod(max(n.numel() if isinstance(n, torch.Tensor) else n, 1) for n in bins)
    if base == "nonzero_static":
        return int(given["size"] * max(given["self"].dim(), 1))
    if base == "bincount":
        return int(max(given["minlength"], given["self"].max() if given["self"].numel() else 0))
    if base.startswith("max_unpool"):
        planes = given["self"].shape[: -len(given["output_size"])]
        return math.prod(abs(length) for length in (*planes, *given["output_size"]))
    if base.startswith("_ctc_loss"):
        longest = max(_integers(given["target_lengths"]), default=0)
        return int(given["log_probs"].shape[:2].numel() * (2 * longest + 1))
    if base == "segment_reduce":
        segments = max((t.shape[-1] for t in call.tensors()[1:]), default=1)
        return int(given["data"].shape[given["axis"] + 1 :].numel() * segments) * math.prod(
            given["data"].shape[: given["axis"]]
        )
    if base == "linalg_lstsq":
        matrix, right = given["self"], given["b"]
        batches = max(matrix.shape[:-2].numel(), 1) * max(right.shape[:-2].numel(), 1)
        if matrix.shape[:-2] == right.shape[: matrix.dim() - 2]:
            batches = matrix.shape[:-2].numel()
        columns = right.shape[-1] if right.dim() == matrix.dim() else 1
        return int(batches * max(matrix.shape[-2:]) * columns)
    return None


def _integers(value: torch.Tensor | list[int]) -> list[int]:
    return value.flatten().tolist() if isinstance(value, torch.Tensor) else list(value)


def _within(values: torch.Tensor, least: float, below: float) -> bool:
    return bool(((values >= least) & (values < below)).all())


def mismatches(call: Step) -> Iterator[str]:
    """How the arguments disagree with each other, in the ways that their kernel does not check."""
    base, given = call.base, call.arguments
    if base.startswith("_ctc_loss"):
        yield from _ctc_mismatches(call)
    for name, shape in _required_shapes(call).items():
        if given[name].shape != shape:
            yield f"its {name} has the shape {list(given[name].shape)}, and not {list(shape)}"
    if base == "segment_reduce":
        yield from _segment_mismatches(call)
    for name in (
        ("pivots", "LU_pivots")
        if base in ("linalg_ldl_solve", "linalg_lu_solve", "lu_unpack")
        else ()
    ):
        if name in given and given.get("unpack_pivots", True):
            rows = call.tensors()[0].shape[-2]
            if not _within(given[name].long().abs(), 1, rows + 1):
                yield "its pivots point outside its matrix"
    if base == "linalg_ldl_solve" and ((given["pivots"] < 0).sum(-1) % 2).any():
        yield "its negative pivots do not come in pairs"
    if "random_samples" in given and not _within(given["random_samples"], 0, 1):
        raise Unchecked("its random samples are not between 0 and 1")
    if base == "embedding_renorm" and not _within(
        given["indices"], -len(given["self"]), len(given["self"])
    ):
        yield "its indices point outside its table"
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


def _required_shapes(call: Step) -> dict[str, tuple[int, ...]]:
    """The shapes that these kernels take for granted, by argument."""
    base, given = call.base, call.arguments
    if base == "_pdist_backward":
        rows, _ = given["self"].shape
        return dict.fromkeys(("grad", "pdist"), (rows * (rows - 1) // 2,))
    if base == "_cdist_backward":
        first, second = given["x1"].shape, given["x2"].shape
        pairs = (*np.broadcast_shapes(first[:-2], second[:-2]), first[-2], second[-2])
        return {"grad": pairs, "cdist": pairs, "x2": (*second[:-1], first[-1])}
    if base.startswith("grid_sampler") and base.endswith("backward"):
        return {"grad_output": (*given["input"].shape[:2], *given["grid"].shape[1:-1])}
    if base.startswith("fractional_max_pool") and base.endswith("backward"):
        axes = 3 if "3d" in base else 2
        if len(given["output_size"]) != axes or given["self"].dim() - axes not in (1, 2):
            raise Violation(f"its input or its output_size is not that of a pool over {axes} axes")
        return {"grad_output": (*given["self"].shape[:-axes], *given["output_size"])}
    if base == "lu_unpack" and given["unpack_pivots"]:
        shape = given["LU_data"].shape
        return {"LU_pivots": (*shape[:-2], min(shape[-2:]))}
    if base == "_weight_norm_interface_backward":
        shape = given["saved_v"].shape
        kept = tuple(n if axis == given["dim"] else 1 for axis, n in enumerate(shape))
        return {"grad_w": shape, "saved_g": kept, "saved_norms": kept}
    if base.startswith("multi") and base.endswith("margin_loss_backward"):
        each = given["reduction"] == 0 and given["self"].dim() == 2
        if given["grad_output"].numel() != (len(given["self"]) if each else 1):
            raise Violation("its gradient does not have one value for each loss")
    return {}


def _ctc_mismatches(call: Step) -> Iterator[str]:
    given = call.arguments
    (steps, batch, labels), targets = given["log_probs"].shape, given["targets"]
    inputs, lengths = _integers(given["input_lengths"]), _integers(given["target_lengths"])
    longest = max(lengths, default=0)
    if targets.dim() == 2:
        fits = len(targets) == batch and longest <= targets.shape[1]
    else:
        fits = targets.dim() == 1 and sum(lengths) == len(targets)
    fits = fits and len(inputs) == len(lengths) == batch and min(inputs + lengths, default=0) >= 0
    if not fits or max(inputs, default=0) > steps:
        yield "its lengths do not fit its inputs and targets"
        return
    if targets.dim() == 2:  # what pads a row is never read
        targets = targets[torch.arange(targets.shape[1]) < torch.tensor(lengths)[:, None]]
    if not (_within(targets, 0, labels) and 0 <= given["blank"] < labels):
        yield "its targets or its blank are not among its labels"
    if "log_alpha" in given:
        if given["grad"].shape != (batch,) or given["neg_log_likelihood"].shape != (batch,):
            yield "its gradient and its loss do not have one value for each sequence"
        saved = given["log_alpha"].shape
        if len(saved) != 3 or saved[:2] != (batch, steps) or saved[2] <= 2 * longest:
            raise Unchecked("its log_alpha is not laid out as the CPU's is")


def _segment_mismatches(call: Step) -> Iterator[str]:
    data, axis, offsets = (call.arguments[name] for name in ("data", "axis", "offsets"))
    if offsets is None:
        lengths = call.arguments["lengths"]
        if not _within(lengths, 0, data.shape[axis] + 1):
            yield "its segments do not fit its data"
        offsets = lengths.cumsum(-1)
    fits = offsets.shape[:-1] == data.shape[: axis % data.dim()] and offsets.shape[-1]
    if not (fits and _within(offsets, 0, data.shape[axis] + 1) and (offsets.diff() >= 0).all()):
        yield "its segments do not fit its data"
