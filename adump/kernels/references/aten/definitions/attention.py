"""PyTorch's fused attentions. They differ in the causal mask and the log-sum-exp's layout."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.softmax_attention import Attention
from adump.kernels.references.aten.definitions.table import (
    Recorded,
    Results,
    defines,
    kernels_own,
    require,
)

_FUSED = "aten._scaled_dot_product"


def _terms(given: Mapping[str, Any], position: int) -> int:
    return int(max(*given["query"].shape[-2:], *given["key"].shape[-2:]))


def _forward(attention: Attention, recorded: Recorded, with_logsumexp: bool = True) -> Results:
    found = attention.forward()
    gave_nan = found.may_be_nan & kernels_own(recorded, 0, found.output).isnan()
    output = found.output.masked_fill(gave_nan, math.nan)
    if not with_logsumexp:
        return output, None
    # Kernels differ in the log-sum-exp of a masked row, and some pad it or add an axis.
    ours, theirs = found.logsumexp, recorded.get(1)
    if theirs is None or _unpadded(theirs, attention.query).shape != ours.shape:
        return output, ours
    whole = theirs.to(ours.dtype, copy=True)
    part = _unpadded(whole, attention.query)
    free = found.empty | (gave_nan.any(-1) & part.isnan())
    part.copy_(torch.where(free, part, ours))
    return output, whole


def _unpadded(logsumexp: Tensor, query: Tensor) -> Tensor:
    """cuDNN's has a last axis of 1; the efficient kernel pads its rows to a multiple of 32."""
    if logsumexp.dim() == query.dim():
        logsumexp = logsumexp.squeeze(-1)
    return logsumexp[..., : query.shape[-2]]


def _diagonal(is_causal: bool, offset: int = 0) -> int | None:
    return offset if is_causal else None


@defines("aten.scaled_dot_product_attention", Kind.PRODUCT, terms=_terms)
def whole(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    recorded: Recorded,
) -> Tensor | None:
    attention = Attention(query, key, value, scale, attn_mask, _diagonal(is_causal))
    return _forward(attention, recorded, with_logsumexp=False)[0]


@defines(
    f"{_FUSED}_flash_attention_for_cpu {_FUSED}_efficient_attention {_FUSED}_cudnn_attention",
    Kind.PRODUCT,
    terms=_terms,
)
def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    recorded: Recorded,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    compute_log_sumexp: bool = True,
) -> Results:
    mask = attn_bias if attn_mask is None else attn_mask
    attention = Attention(query, key, value, scale, mask, _diagonal(is_causal))
    return _forward(attention, recorded, compute_log_sumexp)


@defines(f"{_FUSED}_flash_attention", Kind.PRODUCT, terms=_terms)
def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    recorded: Recorded,
) -> Results:
    """Unlike the others, its causal mask ends in the lower right corner."""
    ahead = _diagonal(is_causal, key.shape[-2] - query.shape[-2])
    return _forward(Attention(query, key, value, scale, ahead=ahead), recorded)


@defines(
    f"{_FUSED}_flash_attention_for_cpu_backward {_FUSED}_cudnn_attention_backward",
    Kind.PRODUCT,
    terms=_terms,
    multipliers=("key", "query", "grad_out"),
)
def fused_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Results:
    require(not dropout_p, "dropout")
    mask = attn_bias if attn_mask is None else attn_mask
    attention = Attention(query, key, value, scale, mask, _diagonal(is_causal))
    return attention.backward(grad_out, out, _unpadded(logsumexp, query))[:3]


@defines(
    f"{_FUSED}_flash_attention_backward",
    Kind.PRODUCT,
    terms=_terms,
    multipliers=("key", "query", "grad_out"),
)
def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    require(not dropout_p, "dropout")
    ahead = _diagonal(is_causal, key.shape[-2] - query.shape[-2])
    return Attention(query, key, value, scale, ahead=ahead).backward(grad_out, out, logsumexp)[:3]


@defines(
    f"{_FUSED}_efficient_attention_backward",
    Kind.PRODUCT,
    terms=_terms,
    multipliers=("key", "query", "grad_out_"),
)
def efficient_backward(
    grad_out_: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool,
    scale: float | None,
) -> Results:
    require(not dropout_p, "dropout")
    attention = Attention(query, key, value, scale, attn_bias, _diagonal(is_causal))
    of_bias = attn_bias is not None and grad_input_mask[3]
    return attention.backward(grad_out_, out, _unpadded(logsumexp, query), of_bias)
