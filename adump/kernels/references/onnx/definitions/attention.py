"""onnxruntime's fused attention operators, and the rotary embedding that they may include.

Inside, queries, keys and values are laid out as [batch, head, token, feature].
"""

import math
from collections.abc import Sequence

import numpy as np

from adump.kernels.references.onnx.definitions.table import (
    Loose,
    Output,
    defines,
    plus,
    uncovered,
)
from adump.model.dtypes import Array

MASK_VALUE = -10000.0
_NO_KEYS = "some queries are masked from every key, so their outputs are only checked for size"
_PADDING = "the outputs for padding tokens are unspecified, and were not checked"


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def softmax(scores: Array, sink: Array | float = -np.inf) -> Array:
    """`sink` is the score of one more key, whose weight is thrown away."""
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - top)
    return np.asarray(weights / (weights.sum(-1, keepdims=True) + np.exp(sink - top)))


def _scores(q: Array, k: Array, scale: float) -> Array:
    return np.asarray(q @ k.swapaxes(-1, -2) * (scale or 1 / math.sqrt(q.shape[-1])))


def _unpadded(mask: Array | None, batch: int, keys: int) -> Array:
    """Which keys count, as [batch, 1, 1 or query, key], from any form of a padding mask."""
    at = np.arange(keys)
    if mask is None:
        kept = np.ones((batch, keys), bool)
    elif mask.ndim in (2, 3) and mask.shape[-1] == keys:
        kept = mask > 0
    elif mask.shape == (batch,):  # where each sequence ends
        kept = at < mask[:, None]
    elif mask.shape == (2 * batch,):  # and then where each starts
        kept = (at < mask[:batch, None]) & (at >= mask[batch:, None])
    else:
        raise uncovered(f"a mask of shape {list(mask.shape)}")
    return kept.reshape(len(kept), 1, -1, keys)


def _attend(
    qkv: Sequence[Array],
    mask: Array | None,
    bias: Array | None,
    *,
    causal: int,
    scale: float,
    mask_value: float,
) -> Output:
    q, k, v = qkv
    queries, keys = q.shape[2], k.shape[2]
    kept = _unpadded(mask, len(q), keys)
    scores = plus(_scores(q, k, scale), bias)
    scores = np.where(kept, scores, scores + mask_value)
    if causal:
        earlier = np.tri(queries, keys, keys - queries, bool)
        scores, kept = np.where(earlier, scores, -np.inf), kept & earlier
    y = softmax(scores) @ v
    if (blind := ~kept.any(-1, keepdims=True)).any():
        # The mask's value drowns such a row's scores, so any average of the values may come out.
        slack = np.broadcast_to(blind * np.ptp(v, axis=2, keepdims=True), y.shape)
        return Loose.around(merge_heads(y), merge_heads(slack), _NO_KEYS)
    return merge_heads(y)


@defines("Attention", do_rotary=(0,), past_present_share_buffer=(0,), rotary_embedding_dim=(0,))
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_VALUE,
) -> tuple[Output, Array | None]:
    cuts = np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3
    q, k, v = (split_heads(part, num_heads) for part in np.split(plus(x @ weights, bias), cuts, -1))
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    y = _attend(
        (q, k, v),
        mask,
        attention_bias,
        causal=unidirectional,
        scale=scale,
        mask_value=mask_filter_value,
    )
    return y, np.stack([k, v]) if k.shape == v.shape else None


@defines("MultiHeadAttention")
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_VALUE,
) -> tuple[Output, Array, Array]:
    if k is None or v is None:
        raise uncovered("packed queries, keys or values")
    biases = [None] * 3 if bias is None else np.split(bias, [q.shape[2], 2 * q.shape[2]])
    q = split_heads(plus(q, biases[0]), num_heads)
    if k.ndim == 3:  # with four axes they come from a cache, and have their bias already
        k, v = (split_heads(plus(*pair), num_heads) for pair in ((k, biases[1]), (v, biases[2])))
    if unidirectional and k.shape[2] != q.shape[2]:
        raise uncovered("causal attention with unequal numbers of new queries and keys")
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    y = _attend(
        (q, k, v),
        mask,
        attention_bias,
        causal=unidirectional,
        scale=scale,
        mask_value=mask_filter_value,
    )
    return y, k, v


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn pairs of features by each token's angles. Features past the tables' width stay."""
    if (positions < 0).any():
        raise uncovered("negative positions")
    half = cos.shape[1]
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    cos, sin, y = cos[positions][:, None], sin[positions][:, None], x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


@defines("RotaryEmbedding", is_packed_batching=(0,), scale=(1.0,))
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    if rotary_embedding_dim not in (0, 2 * cos.shape[1]):
        raise uncovered("tables of another width than rotary_embedding_dim")
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.size == 1:  # the first token's
        positions = positions.item() + np.arange(heads.shape[2])[None]
    y = _rotated(heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)


def _cached(past: Array | None, new: Array, starts: Array, length: int) -> Array:
    """A cache of `length` tokens: each sequence's past up to its start, and then the new ones."""
    cache = np.zeros((*new.shape[:2], length, new.shape[3]), new.dtype)
    for row, start in enumerate(starts):
        if past is not None:
            cache[row, :, :start] = past[row, :, :start]
        elif start:
            raise uncovered("earlier tokens without a cache")
        cache[row, :, start : start + new.shape[2]] = new[row]
    return cache


@defines(
    "GroupQueryAttention",
    causal=(1,),
    k_quant_type=("NONE",),
    v_quant_type=("NONE",),
    kv_cache_bit_width=(0,),
    qk_output=(0,),
    sliding_window_cache=(0,),
)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_tokens: Array,
    longest: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 0.0,  # only for the norms' weights, which are not covered
) -> tuple[Output, ...]:
    if k is None or v is None:
        packed = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = np.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = split_heads(q, num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    tokens, lengths = q.shape[2], last_tokens.ravel().astype(np.int64) + 1
    # A first prompt may be padded on the right. Later tokens end where their sequence does.
    first_prompt = tokens == longest.item()
    starts = np.zeros_like(lengths) if first_prompt else lengths - tokens
    if (starts < 0).any() or k.shape[2] != tokens:
        raise uncovered("more new tokens than the sequence has, or fewer keys than queries")
    places = starts[:, None] + np.arange(tokens)
    if do_rotary and cos is not None and sin is not None:
        angles = places if position_ids is None else position_ids
        if first_prompt and (angles != angles.flat[0] + places).any():
            raise uncovered("a first prompt whose positions are not consecutive")
        q, k = (_rotated(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    room = max(longest.item(), 0 if past_key is None else past_key.shape[2])
    caches = _cached(past_key, k, starts, room), _cached(past_value, v, starts, room)

    keys = np.arange(longest.item())
    k, v = (np.repeat(cache[:, :, : keys.size], num_heads // kv_num_heads, 1) for cache in caches)
    scores = _scores(q, k, scale)
    if softcap > 0:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        scores = scores + attention_bias[..., : keys.size]
    age = places[:, None, :, None] - keys
    seen = (age >= 0) & (age < (local_window_size if local_window_size > 0 else np.inf))
    sink: Array | float = 0.0 if smooth_softmax == 1 else -np.inf
    if head_sink is not None:
        sink = head_sink[:, None, None]
    y = merge_heads(softmax(np.where(seen, scores, -np.inf), sink) @ v)

    padding = np.where(places >= lengths[:, None], np.inf, 0)[..., None]
    unused = np.where(np.arange(room) >= lengths[:, None], np.inf, 0)[:, None, :, None]
    return (
        Loose.around(y, padding, _PADDING) if padding.any() else y,
        *(Loose.around(cache, unused) for cache in caches),
    )
