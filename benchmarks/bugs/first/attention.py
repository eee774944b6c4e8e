"""Flash attention, and decoding from a paged cache with the keys split over programs."""

from functools import partial
from itertools import product

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import bf16, cdiv, full, lanes, load, memory, store, zeros
from ..words import MISSING, NARROW, PADDING, SAME, STRIDE, TRANSPOSED, UNWRITTEN

BM, BN, PAGE = 16, 32, 16


def tile(x, b, h, rows, dims, contiguous=False):
    """Some rows of one head of a [batch, heads, length, dim] tensor."""
    _, heads, length, dim = x.shape
    pointer, stride_b, stride_h, stride_s, _ = memory(x)
    if contiguous:
        stride_b, stride_h, stride_s = heads * length * dim, length * dim, dim
    at = b * stride_b + h * stride_h + rows[:, None] * stride_s + dims
    return load(pointer, at, (rows[:, None] < length) & (dims < dim))


def visible(bug, rows, keys, length, causal, offset, window):
    """Which keys each query may see. `offset` is the position of query 0 among the keys."""
    position = rows[:, None] + (0 if bug == "causal_top_left" else offset)
    if bug == "causal_local_rows":
        position = position % BM
    seen = np.broadcast_to((keys < length) | (bug == "padded_keys_unmasked"), (BM, BN))
    if bug == "causal_by_block_only":
        seen = seen & (keys // BN <= position // BN)
    elif causal:
        seen = seen & (keys <= position + (bug == "sees_next_key"))
    if window:
        seen = seen & (position - keys < window + (bug == "window_inclusive"))
    return seen


def flash(
    bug, q, k, v, dropout_p=0.0, is_causal=False, attn_mask=None, scale=None, offset=0, window=0
):
    batch, heads, queries, dim = q.shape
    kv_heads, length = k.shape[1:3]
    dims = np.arange(1 << (dim - 1).bit_length())
    if scale is None or bug == "scale_argument_ignored":
        scale = (dims.size if bug == "scale_of_padded_dim" else dim) ** -0.5
    out, lse = zeros(q.size), zeros(batch * heads * queries)
    programs = queries // BM if bug == "query_tail" else cdiv(queries, BM)
    for b, h, pid in product(range(batch), range(heads), range(programs)):
        rows = lanes(pid * BM, BM)
        kv = h % kv_heads if bug == "kv_head_by_modulo" else h // (heads // kv_heads)
        q_tile = tile(q, b, h, rows, dims) * scale
        top, total, acc = full((BM, 1), -1e30), zeros((BM, 1)), zeros((BM, dims.size))
        end = min(length, (pid + 1) * BM + offset + 1) if is_causal else length
        for block in range(end // BN if bug == "key_tail" else cdiv(end, BN)):
            keys = lanes(block * BN, BN)
            s = q_tile @ tile(k, b, kv, keys, dims).T
            if bug == "scaled_twice":
                s *= scale
            if attn_mask is not None:
                head = 0 if bug == "bias_head_offset" else h
                s += tile(attn_mask, b, head, rows, keys) * (scale if bug == "bias_scaled" else 1)
            s = np.where(visible(bug, rows, keys, length, is_causal, offset, window), s, -np.inf)
            new = np.maximum(top, s.max(1, keepdims=True))
            p, factor = np.exp(s - new), np.exp(top - new)
            top, total = new, total * factor + p.sum(1, keepdims=True)
            if bug != "accumulator_not_rescaled":
                acc *= factor
            v_rows = lanes(0, BN) if bug == "v_not_advanced" else keys
            v_tile = tile(v, b, kv, v_rows, dims, contiguous=bug == "v_assumed_contiguous")
            acc += (bf16(p) if bug == "probabilities_in_bf16" else p) @ v_tile
        at = (b * heads + h) * queries + rows
        result = acc if bug == "final_division_missing" else acc / total
        store(out, at[:, None] * dim + dims, result, (rows[:, None] < queries) & (dims < dim))
        log = (top + np.log(total))[:, 0]
        store(lse, at, log / np.log(2) if bug == "lse_in_base_2" else log, rows < queries)
    return out.reshape(q.shape), lse


def causal_flash(bug, q, k, v, window):
    """The queries are the last of the keys, as when a prompt is continued."""
    return flash(bug, q, k, v, is_causal=True, offset=k.shape[2] - q.shape[2], window=window)[0]


def paged_decode(bug, q, k_cache, v_cache, table, lengths):
    """One query for each sequence. Each page gives a partial result, and these are merged."""
    batch, dim = q.shape
    out = zeros(q.shape)
    for b in range(batch):
        length = lengths[0 if bug == "length_of_first_sequence" else b]
        if bug == "newest_token_missed":
            length -= 1
        parts, logs = [], []
        for logical in range(cdiv(length, PAGE)):
            page = b * table.shape[1] + logical if bug == "table_bypassed" else table[b, logical]
            live = lanes(logical * PAGE, PAGE) < length
            at = lanes(page * PAGE, PAGE)[:, None] * dim + np.arange(dim)
            s = np.where(live, load(k_cache.ravel(), at, live[:, None]) @ q[b] * dim**-0.5, -np.inf)
            p = np.exp(s - s.max())
            parts.append(p @ load(v_cache.ravel(), at, live[:, None]) / p.sum())
            logs.append(s.max() + np.log(p.sum()))
        weights = full(len(logs), 1) if bug == "splits_averaged" else np.exp(logs - np.max(logs))
        out[b] = weights @ np.array(parts) / weights.sum()
    return out


def attend(scores, v):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def causal_reference(q, k, v, window):
    k, v = (np.repeat(t, q.shape[1] // t.shape[1], axis=1) for t in (k, v))
    queries, length = q.shape[2], k.shape[2]
    distance = np.arange(length - queries, length)[:, None] - np.arange(length)
    seen = (distance >= 0) & (distance < (window or length))
    return attend(np.where(seen, q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), -np.inf), v)


def paged_reference(q, k_cache, v_cache, table, lengths):
    dim, out = q.shape[1], []
    for query, pages, length in zip(q, table, lengths, strict=True):
        k, v = (cache[pages].reshape(-1, dim)[:length] for cache in (k_cache, v_cache))
        out.append(attend(k @ query / np.sqrt(dim), v))
    return np.array(out)


def sdpa(batch, heads, queries, length, dim, causal=False, bias=False, v_view=False, **named):
    def make(rng):
        q, k, v = (rng.normal(size=(batch, heads, n, dim)) for n in (queries, length, length))
        if v_view:
            v = v.swapaxes(1, 2).copy().swapaxes(1, 2)
        mask = {"attn_mask": rng.normal(size=(batch, heads, queries, length))} if bias else {}
        return {"q": q, "k": k, "v": v, "dropout_p": 0.0, "is_causal": causal, **mask, **named}

    return Aten(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, flash, make)


def own(heads, kv_heads, queries, length, dim, window=0):
    def make(rng):
        k, v = rng.normal(size=(2, 1, kv_heads, length, dim))
        return {"q": rng.normal(size=(1, heads, queries, dim)), "k": k, "v": v, "window": window}

    return Recorded(causal_reference, causal_flash, make)


def paged(dim, *lengths):
    def make(rng):
        batch, pages = len(lengths), cdiv(max(lengths), PAGE)
        k, v = rng.normal(size=(2, batch * pages, PAGE, dim))
        return {
            "q": rng.normal(size=(batch, dim)),
            "k_cache": k,
            "v_cache": v,
            "table": rng.permutation(batch * pages).reshape(batch, pages).astype(np.int32),
            "lengths": np.array(lengths, np.int32),
        }

    return Recorded(paged_reference, paged_decode, make)


CAUSAL = r"causal|mask|future|diagonal"
RESCALE = r"rescal|online|running max|correction"
bug = partial(Bug, "attention")
BUGS = [
    bug(
        own(2, 2, 20, 70, 32),
        "causal_top_left",
        F32,
        "the causal mask is aligned top left, so query i sees keys 0..i and not 0..i + 50",
        f"{CAUSAL}|align",
    ),
    bug(
        sdpa(1, 3, 50, 50, 32, causal=True),
        "causal_local_rows",
        BF16,
        "the causal mask uses the row within the tile, so query i sees only keys 0..i % 16",
        CAUSAL,
    ),
    bug(
        sdpa(2, 2, 24, 41, 32),
        "padded_keys_unmasked",
        BF16,
        "the 23 padded keys of the last tile score 0 and not -inf, so they join the denominator",
        PADDING,
    ),
    bug(
        sdpa(1, 2, 37, 75, 16),
        "padded_keys_unmasked",
        F32,
        "the 21 padded keys of the last tile score 0 and not -inf, so they join the denominator",
        PADDING,
    ),
    bug(
        sdpa(1, 2, 70, 70, 24, causal=True),
        "causal_by_block_only",
        F32,
        "the diagonal tile is not masked, so a query sees the future keys in its own tile of 32",
        CAUSAL,
    ),
    bug(
        sdpa(2, 2, 45, 45, 32, causal=True),
        "sees_next_key",
        BF16,
        "the causal mask is off by one, so query i also sees key i + 1",
        f"{CAUSAL}|off.by.one",
    ),
    bug(
        own(2, 2, 60, 60, 16, window=24),
        "window_inclusive",
        F32,
        "the sliding window holds 25 keys and not 24",
        r"window|\b25\b|off.by.one|extra key",
    ),
    bug(
        sdpa(1, 4, 30, 52, 64, scale=0.25),
        "scale_argument_ignored",
        BF16,
        "the scale is 1 / sqrt(64) = 0.125, though the operator says 0.25",
        r"\bscale\b|temperature|0\.125",
    ),
    bug(
        sdpa(1, 2, 33, 47, 40),
        "scale_of_padded_dim",
        F32,
        "the scale is 1 / sqrt(64), from the padded head size, and not 1 / sqrt(40)",
        r"\bscale\b|temperature|0\.125|sqrt",
    ),
    bug(
        sdpa(2, 2, 43, 43, 16),
        "query_tail",
        BF16,
        "the grid is rounded down to tiles of 16, so queries 32..42 are never written",
        UNWRITTEN,
    ),
    bug(
        own(6, 2, 28, 28, 32),
        "kv_head_by_modulo",
        BF16,
        "query head h uses key and value head h % 2 and not h // 3",
        r"head|group|gqa",
    ),
    bug(
        sdpa(1, 3, 26, 77, 32),
        "key_tail",
        F32,
        "the key loop stops at the last full tile of 32, so keys 64..76 are missing",
        rf"\b64\b|{MISSING}",
    ),
    bug(
        sdpa(2, 2, 19, 110, 48),
        "key_tail",
        BF16,
        "the key loop stops at the last full tile of 32, so keys 96..109 are missing",
        rf"\b96\b|{MISSING}",
    ),
    bug(
        own(3, 3, 35, 35, 16),
        "scaled_twice",
        F32,
        "both q and the scores are scaled, so the scale is 1 / 16 and not 1 / 4",
        r"\bscale\b|twice|temperature|0\.0625",
    ),
    bug(
        sdpa(1, 4, 22, 38, 32, bias=True),
        "bias_head_offset",
        BF16,
        "the additive mask lacks its head offset, so every head uses that of head 0",
        r"mask|bias",
    ),
    bug(
        sdpa(2, 2, 21, 50, 16, bias=True),
        "bias_scaled",
        F32,
        "the additive mask is multiplied by the scale of 0.25, as the scores are",
        r"mask|bias",
    ),
    bug(
        sdpa(1, 2, 40, 100, 32),
        "accumulator_not_rescaled",
        BF16,
        "the accumulator is not rescaled when the running maximum grows, "
        "so earlier tiles of keys weigh too much",
        RESCALE,
    ),
    bug(
        own(2, 1, 18, 90, 24),
        "accumulator_not_rescaled",
        F32,
        "the accumulator is not rescaled when the running maximum grows, "
        "so earlier tiles of keys weigh too much",
        RESCALE,
    ),
    bug(
        sdpa(1, 2, 29, 96, 32),
        "v_not_advanced",
        F32,
        "the pointer into v is not advanced, so key j is paired with value j % 32",
        f"advanc|{SAME}",
    ),
    bug(
        sdpa(2, 3, 25, 36, 16, v_view=True),
        "v_assumed_contiguous",
        BF16,
        "v lies as [batch, length, heads, dim], but is read as [batch, heads, length, dim]",
        f"{STRIDE}|{TRANSPOSED}|contiguous",
    ),
    bug(
        sdpa(1, 2, 34, 66, 32),
        "probabilities_in_bf16",
        F32,
        "the probabilities are rounded to bfloat16 before they multiply v",
        NARROW,
    ),
    bug(
        sdpa(1, 3, 23, 58, 24),
        "final_division_missing",
        BF16,
        "the accumulator is never divided by the sum of exponentials",
        r"normali[sz]|divi[ds]|denominator",
    ),
    bug(
        sdpa(2, 2, 27, 44, 32),
        "lse_in_base_2",
        F32,
        "the log-sum-exp is stored in base 2, so it is 1.4427 times too large",
        r"1\.44|log2|base.2|ln ?\(?2",
    ),
    bug(
        paged(32, 40, 70, 23, 55),
        "length_of_first_sequence",
        BF16,
        "every sequence is taken to have the length of the first, 40",
        r"length|\b40\b",
    ),
    bug(
        paged(48, 35, 50, 19, 66, 28),
        "newest_token_missed",
        F32,
        "the length is one short, so the newest key of each sequence is missing",
        f"length|off.by.one|{MISSING}",
    ),
    bug(
        paged(64, 45, 30, 61),
        "table_bypassed",
        BF16,
        "the block table is not consulted, so pages are read in the order in which they lie",
        r"table|page|indirect",
    ),
    bug(
        paged(40, 52, 75, 37, 20),
        "splits_averaged",
        F32,
        "the partial results of the pages are averaged, and not weighted by their log-sum-exp",
        f"averag|weight|merg|combin|{RESCALE}",
    ),
]
