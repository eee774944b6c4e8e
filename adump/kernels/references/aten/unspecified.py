"""Elements whose value PyTorch leaves open. A kernel that differs only there is unchecked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from adump.kernels.expected import Expected, Unchecked
from adump.kernels.references.aten import devices
from adump.kernels.references.aten.agreement import passes
from adump.kernels.references.aten.calls import AtenCall
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array

_WRITES_BY_INDEX = {"_index_put_impl", "index_copy", "index_put", "put", "scatter"}
_EDGE_ROUNDINGS = 4  # in finding a value's bin, as a share of the histogram's range


def check_decided(call: AtenCall, found: Sequence[Expected | None]) -> None:
    """Raise `Unchecked` if a result differs from the CPU's only where it may do so.

    Each open question says when it applies, which elements of the first result it frees, and why.
    """
    if not found or found[0] is None or found[0].values.shape != call.op.results[0].shape:
        return
    for applies, free_elements, reason in _OPEN_QUESTIONS:
        if not applies(call) or (right := passes(call.op.results[0], found[0])).all():
            continue
        if (right | free_elements(call)).all():
            raise Unchecked(reason)


def _written_twice(call: AtenCall) -> Array:
    """Adding ones in place of the values counts the writes to each element."""
    given, name = call.arguments, call.op.results[0].name
    target = torch.zeros(given["self"].shape)
    if call.base == "scatter":
        counts = target.scatter_add(given["dim"], given["index"], torch.ones(given["index"].shape))
    elif call.base == "index_copy":
        counts = target.index_add(given["dim"], given["index"], torch.ones(given["source"].shape))
    else:
        ones: dict[str, Any] = {
            key: torch.ones(given[key].shape) for key in ("source", "values") if key in given
        }
        return call.run(torch.float32, **ones, self=target, accumulate=True)[name] > 1
    return torch_adapter.to_numpy(counts > 1)


def _beside_an_edge(call: AtenCall) -> Array:
    """The bins with an edge so near to a value that rounding decides where it is counted."""
    values, given = np.sort(call.arguments["self"].double().numpy(), axis=None), call.arguments
    low, high = given.get("range") or (given.get("min", 0), given.get("max", 0))
    low, high = (values[0], values[-1]) if low == high else (low, high)
    unit = dtypes.precision(call.op.results[0].dtype_name).unit
    edges = np.linspace(low, high, given["bins"] + 1)
    margin = _EDGE_ROUNDINGS * unit * max(abs(low), abs(high))
    near = np.searchsorted(values, edges + margin) - np.searchsorted(values, edges - margin)
    near[[0, -1]] = 0
    movable = near[:-1] + near[1:]
    if given.get("weight") is not None or given.get("density"):
        return np.asarray(movable > 0)
    counted = dtypes.widen(call.op.results[0].numpy())
    exact = call.exact[call.op.results[0].name]
    return np.asarray((movable > 0) & (np.abs(counted - exact) <= movable + unit * exact))


def _tied_in_a_window(call: AtenCall) -> Array:
    """The inputs that equal the maximum of a window, if the pool could have chosen another."""
    given = call.arguments
    window = [given[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    values = given["self"].double()
    largest, first = torch.ops.aten.max_pool2d_with_indices(values, *window)
    # Among equal values, a larger position now wins.
    ranks = values.unique(return_inverse=True)[1].double()
    plane = torch.arange(values.shape[-2:].numel()).view(values.shape[-2:])
    last = torch.ops.aten.max_pool2d_with_indices(ranks * plane.numel() + plane, *window)[1]
    return torch_adapter.to_numpy(torch.isin(values, largest[first != last]))


def _out_of_range(call: AtenCall) -> Array:
    source = call.tensors()[-1 if call.base == "copy" else 0]
    limits = np.iinfo(call.op.results[0].dtype)
    values = torch_adapter.to_numpy(source.double().trunc())
    return ~((values >= limits.min) & (values < limits.max + 1))


def _casts_to_integer(call: AtenCall) -> bool:
    if call.base not in ("_to_copy", "copy") or call.op.results[0].dtype.kind not in "iu":
        return False
    return call.tensors()[-1 if call.base == "copy" else 0].is_floating_point()


_OPEN_QUESTIONS: tuple[tuple[Callable[[AtenCall], bool], Callable[[AtenCall], Array], str], ...] = (
    (
        lambda call: (
            call.base in _WRITES_BY_INDEX
            and not (call.arguments.get("accumulate") or call.arguments.get("reduce"))
            and "value" not in call.arguments
        ),
        _written_twice,
        "it writes to an element twice, and PyTorch does not say which value stays",
    ),
    (
        lambda call: (
            call.base in ("histc", "histogram")
            and isinstance(call.arguments["bins"], int)
            and dtypes.is_floating(call.op.results[0].dtype_name)
        ),
        _beside_an_edge,
        "some values are within rounding of a bin's edge, and it counted them in the other bin",
    ),
    (
        lambda call: (
            call.base.endswith("backward")
            and any(devices.is_pool_mask(call, tensor.dtype_name) for tensor in call.op.inputs)
        ),
        _tied_in_a_window,
        "its indices are an NPU's bit mask, and some windows have several largest values",
    ),
    (
        _casts_to_integer,
        _out_of_range,
        "it converts NaN or values out of range to integers, which PyTorch leaves undefined",
    ),
)
