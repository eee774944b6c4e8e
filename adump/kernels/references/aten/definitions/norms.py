"""The normalisations that only accelerators have."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.table import Results, defines, require


def _per_channel(given: Mapping[str, Any], position: int) -> int:
    return int(given["input"].numel() // max(given["weight"].numel(), 1))


@defines("aten.cudnn_batch_norm aten.miopen_batch_norm", Kind.GENERAL, terms=_per_channel)
def batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> Results:
    return torch.native_batch_norm(
        input,
        weight,
        bias,
        running_mean,
        running_var,
        training,
        exponential_average_factor,
        epsilon,
    )


@defines(
    "aten.cudnn_batch_norm_backward aten.miopen_batch_norm_backward",
    Kind.GENERAL,
    terms=_per_channel,
)
def batch_norm_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    save_mean: Tensor | None,
    save_var: Tensor | None,
    epsilon: float,
) -> Results:
    """It runs only in training. Despite its name, `save_var` is the inverse standard deviation."""
    return tuple(
        torch.ops.aten.native_batch_norm_backward(
            grad_output, input, weight, None, None, save_mean, save_var, True, epsilon, [True] * 3
        )
    )


def row_or_column(tensor: Tensor, shape: Any, position: int) -> int:
    """The terms of a norm over the last axes: a row's, or for the weight's gradient a column's."""
    row = max(math.prod(shape), 1)
    return tensor.numel() // row if position else row


@defines(
    "aten._fused_rms_norm",
    Kind.GENERAL,
    terms=lambda given, _: math.prod(given["normalized_shape"]),
)
def rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    rstd = (input.square().mean(_last_axes(input, normalized_shape), keepdim=True) + eps).rsqrt()
    return input * rstd if weight is None else input * rstd * weight, rstd


@defines(
    "aten._fused_rms_norm_backward",
    Kind.GENERAL,
    terms=lambda given, at: row_or_column(given["input"], given["normalized_shape"], at),
)
def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
) -> Results:
    axes = _last_axes(input, normalized_shape)
    rstd = rstd.reshape(*input.shape[: -len(axes)], *[1] * len(axes))
    normalised = input * rstd
    weighted = grad_out if weight is None else grad_out * weight
    of_input = rstd * (weighted - normalised * (weighted * normalised).mean(axes, keepdim=True))
    if weight is None:
        return of_input, None
    return of_input, (grad_out * normalised).sum_to_size(weight.shape)


def _last_axes(tensor: Tensor, shape: list[int]) -> list[int]:
    fits = shape and list(tensor.shape[-len(shape) :]) == list(shape)
    require(fits and not tensor.is_complex(), "this shape or type of input")
    return list(range(-len(shape), 0))
