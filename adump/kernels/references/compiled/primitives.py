"""The nodes of a compiled graph that are no ATen operators, each in terms of those that are."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from adump.builders.torch.compiled.graph import CHOICE

aten = torch.ops.aten


def _broadcast_in_dim(x: torch.Tensor, shape: Sequence[int], axes: Sequence[int]) -> torch.Tensor:
    lengths = dict(zip(axes, x.shape, strict=True))
    return x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _iota(length: int, *, start: int, step: int, dtype: Any, device: Any, **_: Any) -> torch.Tensor:
    return torch.arange(length, dtype=dtype, device=device) * step + start


def _online_softmax(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    largest = x.amax(dim, keepdim=True)
    return largest, (x - largest).exp().sum(dim, keepdim=True)


def _window_starts(like: torch.Tensor, stride: list[int], padding: list[int]) -> list[torch.Tensor]:
    """Where each output's window begins, along each pooled axis."""
    rank, starts = len(stride), []
    for axis, length in enumerate(like.shape[-rank:]):
        start = torch.arange(length, device=like.device) * stride[axis] - padding[axis]
        starts.append(start.reshape(-1, *[1] * (rank - 1 - axis)))
    return starts


def _unravelled(flat: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    return [flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]


def _ravelled(places: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    return sum(place * math.prod(sizes[axis + 1 :]) for axis, place in enumerate(places))


def _max_pool(
    x: torch.Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The maxima, and where each lies within its window."""
    pool = aten.max_pool2d_with_indices if len(window) == 2 else aten.max_pool3d_with_indices
    values, indices = pool(x, window, stride, padding, dilation, ceil_mode)
    places = _unravelled(indices, x.shape[-len(window) :])
    parts = zip(places, _window_starts(values, stride, padding), dilation, strict=True)
    inside = [(place - start) // step for place, start, step in parts]
    return values, _ravelled(inside, window).to(torch.int8)


def _pool_indices(
    offsets: torch.Tensor,
    window: list[int],
    sizes: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Any:
    starts = _window_starts(offsets, stride, padding)
    parts = zip(_unravelled(offsets.long(), window), starts, dilation, strict=True)
    return _ravelled([start + inside * step for inside, start, step in parts], sizes)


def _batch_norm(
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    mean: torch.Tensor,
    variance: torch.Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[torch.Tensor, ...]:
    """Its three usual results, and then the new running statistics."""
    if not training:
        results = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, 0, eps)
        return *results, mean, variance
    axes = [0, *range(2, x.ndim)]
    results = aten.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)
    return (
        *results,
        mean.lerp(x.mean(axes).to(mean), momentum),
        variance.lerp(x.var(axes).to(variance), momentum),
    )


def _first(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _chosen(test: Any, one: list[Any], other: list[Any]) -> list[Any]:
    """Without data, the first branch gives the types and shapes."""
    return one if getattr(test, "is_meta", False) or test else other


def _power(base: float, exponent: float) -> float:
    """Through floats, so that no graph can ask for a number with a billion digits."""
    result = math.pow(base, exponent)
    return int(result) if type(base) is type(exponent) is int and exponent >= 0 else result


TENSORS: dict[str, Callable[..., Any]] = {
    "prims.convert_element_type.default": lambda x, dtype: x.to(dtype),
    "prims.broadcast_in_dim.default": _broadcast_in_dim,
    CHOICE: _chosen,
    "prims.iota.default": _iota,
    "prims.rev.default": torch.flip,
    "prims.fma.default": lambda a, b, c: a * b + c,
    "prims.prepare_softmax_online.default": _online_softmax,
    "prims._low_memory_max_pool_with_offsets.default": _max_pool,
    "prims._low_memory_max_pool_offsets_to_indices.default": _pool_indices,
    "prims.device_put.default": _first,
    "prims.inductor_force_stride_order.default": _first,
    # Values are evaluated in any layout, which a view may not allow.
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten._native_batch_norm_legit_functional.default": _batch_norm,
    "aten.sym_size.int": torch.Tensor.size,
    "aten.sym_numel.default": torch.numel,
}
# Arithmetic on sizes. These take nothing but numbers.
NUMBERS: dict[str, Callable[..., Any]] = {
    "python.Add": operator.add,
    "python.Sub": operator.sub,
    "python.Mult": operator.mul,
    "python.Div": operator.truediv,
    "python.FloorDiv": operator.floordiv,
    "python.Mod": operator.mod,
    "python.Pow": _power,
    "python.USub": operator.neg,
    "python.Eq": operator.eq,
    "python.NotEq": operator.ne,
    "python.Lt": operator.lt,
    "python.LtE": operator.le,
    "python.Gt": operator.gt,
    "python.GtE": operator.ge,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch._sym_sqrt": math.sqrt,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}
