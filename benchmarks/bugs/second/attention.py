"""Flash attention, and decoding from a paged cache."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import bf16, cdiv, empty, full, lanes, load, memory, store, zeros
from ..words import MISSING, NARROW, PADDING, SAME, STRIDE, TRANSPOSED, UNWRITTEN

BM, BN, PAGE = 32, 32, 16


def flash(slip, q, k, v, dropout_p=0.0, is_causal=False, attn_mask=None, scale=None, window=None):
    """With a window, the queries are the last of the keys' positions, as in a chunked prefill."""
    (batch, heads, m, d), (_, kv_heads, n, _) = q.shape, k.shape
    (q_ptr, q_b, q_h, q_m, _), (k_ptr, k_b, k_h, k_n, _) = memory(q), memory(k)
    v_ptr, v_b, v_h, v_n, _ = memory(v)
    if slip == "k_strides_for_v":
        v_b, v_h, v_n = k_b, k_h, k_n
    block_d = 1 << (d - 1).bit_length()
    if scale is None or slip == "scale_ignored":
        scale = (block_d if slip == "padded_scale" else d) ** -0.5
    past = n - m if window and slip != "no_past_offset" else 0
    out, lse, ds = zeros(q.size), zeros(batch * heads * m), lanes(0, block_d)
    for b, h, pid in np.ndindex(batch, heads, m // BM if slip == "floor_grid" else cdiv(m, BM)):
        kv = h % kv_heads if slip == "head_modulo" else h // (heads // kv_heads)
        rows = lanes(pid * BM, BM)[:, None]
        q_tile = load(q_ptr, b * q_b + h * q_h + rows * q_m + ds, (rows < m) & (ds < d))
        top, total, acc = full((BM, 1), -1e30), zeros((BM, 1)), zeros((BM, block_d))
        end = min(n, past + (pid + 1) * BM) if is_causal else n
        for step in range(end // BN if slip == "floor_keys" else cdiv(end, BN)):
            keys = lanes(step * BN, BN)
            mask = (keys[:, None] < n) & (ds < d)
            k_tile = load(k_ptr, b * k_b + kv * k_h + keys[:, None] * k_n + ds, mask)
            v_rows = lanes(0, BN) if slip == "v_not_advanced" else keys
            v_tile = load(v_ptr, b * v_b + kv * v_h + v_rows[:, None] * v_n + ds, mask)
            scores = q_tile @ k_tile.T
            if attn_mask is not None:
                at = ((b * heads + h) * m + rows) * n + keys
                bias = load(attn_mask.ravel(), at, (rows < m) & (keys < n))
                scores += bias if slip == "bias_scaled" else bias / scale
            seen = True if slip == "padded_keys" else keys < n
            if is_causal and slip != "diagonal_unmasked":
                seen = seen & (keys <= rows + past + (1 if slip == "one_ahead" else 0))
            if window:
                back = rows + past - keys
                seen = seen & (back <= window if slip == "window_inclusive" else back < window)
            scores = np.where(seen, scores * scale, -np.inf)
            new_top = np.maximum(top, scores.max(axis=1, keepdims=True))
            p, alpha = np.exp(scores - new_top), np.exp(top - new_top)
            total = total * alpha + p.sum(axis=1, keepdims=True)
            if slip == "narrow_probabilities":
                p = bf16(p)
            acc = (acc if slip == "no_rescale" else acc * alpha) + p @ v_tile
            top = new_top
        at = (b * heads + h) * m + rows
        store(out, at * d + ds, acc / total, (rows < m) & (ds < d))
        store(lse, at, np.log(total) + (0 if slip == "lse_without_maximum" else top), rows < m)
    return out.reshape(q.shape), lse


def windowed(slip, q, k, v, window):
    return flash(slip, q, k, v, is_causal=True, window=window)[0]


def paged_decode(slip, q, k_cache, v_cache, table, lengths):
    """One query a sequence. Each page gives a partial result, and a second stage merges them."""
    batch, heads, d = q.shape
    out, ds = empty(q.size), lanes(0, d)
    for b, h in np.ndindex(batch, heads):
        length = int(load(lengths, 0 if slip == "first_length" else b))
        query = load(q.ravel(), (b * heads + h) * d + ds) * d**-0.5
        pages = cdiv(length, PAGE)
        parts, lses = zeros((pages, d)), zeros(pages)
        for i in range(pages):
            entry = b * table.shape[1] + i
            page = entry if slip == "table_skipped" else load(table.ravel(), entry)
            at = (lanes(page * PAGE, PAGE)[:, None] * heads + h) * d + ds
            scores = load(k_cache.ravel(), at) @ query
            if slip != "last_page_unmasked":
                scores = np.where(lanes(i * PAGE, PAGE) < length, scores, -np.inf)
            p = np.exp(scores - scores.max())
            parts[i] = p @ load(v_cache.ravel(), at) / p.sum()
            lses[i] = scores.max() + np.log(p.sum())
        weights = full(pages, 1) if slip == "plain_average" else np.exp(lses - lses.max())
        store(out, (b * heads + h) * d + ds, weights @ parts / weights.sum())
    return out.reshape(q.shape)


def attend(q, k, v, seen):
    scores = np.where(seen, q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True) @ v


def flash_call(batch, heads, m, n, d, causal=False, bias=False, v_by_token=False, **options):
    def make(rng):
        q, (k, v) = rng.normal(size=(batch, heads, m, d)), rng.normal(size=(2, batch, heads, n, d))
        if v_by_token:
            v = v.swapaxes(1, 2).copy().swapaxes(1, 2)
        mask = {"attn_mask": rng.normal(size=(batch, heads, m, n))} if bias else {}
        return {"q": q, "k": k, "v": v, "dropout_p": 0.0, "is_causal": causal, **mask, **options}

    return Aten(ops.aten._scaled_dot_product_flash_attention_for_cpu.default, flash, make)


def window_call(heads, kv_heads, m, n, d, size):
    def reference(q, k, v, window):
        back = np.arange(n - m, n)[:, None] - np.arange(n)
        k, v = (np.repeat(t, heads // kv_heads, axis=1) for t in (k, v))
        return attend(q, k, v, (back >= 0) & (back < window))

    def make(rng):
        k, v = rng.normal(size=(2, 1, kv_heads, n, d))
        return {"q": rng.normal(size=(1, heads, m, d)), "k": k, "v": v, "window": size}

    return Recorded(reference, windowed, make)


def paged_call(heads, d, sizes):
    def reference(q, k_cache, v_cache, table, lengths):
        k, v = (c[table].reshape(len(q), -1, heads, d).swapaxes(1, 2) for c in (k_cache, v_cache))
        seen = np.arange(k.shape[2]) < lengths[:, None, None, None]
        return attend(q[:, :, None], k, v, seen)[:, :, 0]

    def make(rng):
        batch, pages = len(sizes), cdiv(max(sizes), PAGE)
        k_cache, v_cache = rng.normal(size=(2, batch * pages, PAGE, heads, d))
        return {
            "q": rng.normal(size=(batch, heads, d)),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "table": rng.permutation(batch * pages).reshape(batch, pages),
            "lengths": np.array(sizes),
        }

    return Recorded(reference, paged_decode, make)


bug = partial(Bug, "attention")
BUGS = [
    bug(
        flash_call(2, 3, 40, 40, 16, v_by_token=True),
        "k_strides_for_v",
        BF16,
        "V is laid out as [batch, token, head, d], but is read with the strides of K.",
        rf"{STRIDE}|{TRANSPOSED}|contiguous",
    ),
    bug(
        flash_call(1, 3, 45, 70, 32, scale=0.1),
        "scale_ignored",
        F32,
        "The scores are scaled by 1 / sqrt(32), although the scale passed is 0.1.",
        r"scale|temperature",
    ),
    bug(
        flash_call(2, 2, 37, 50, 40),
        "padded_scale",
        BF16,
        "The scale is 1 / sqrt(64), from the padded head size, instead of 1 / sqrt(40).",
        r"scale|temperature|sqrt",
    ),
    bug(
        flash_call(1, 4, 75, 75, 16, causal=True),
        "floor_grid",
        F32,
        "The grid has 75 // 32 query tiles, so the last 11 queries are never written.",
        rf"{UNWRITTEN}|tail|\b11\b",
    ),
    bug(
        flash_call(2, 2, 30, 83, 32),
        "floor_keys",
        BF16,
        "The key loop runs 83 // 32 times, so the last 19 keys are left out.",
        rf"{MISSING}|tail|\b64\b|\b19\b",
    ),
    bug(
        flash_call(1, 2, 50, 90, 24),
        "v_not_advanced",
        F32,
        "V's pointer never advances, so every key tile is paired with values 0 to 31.",
        rf"{SAME}|advanc|\bv\b",
    ),
    bug(
        flash_call(1, 3, 35, 60, 32, bias=True),
        "bias_scaled",
        F32,
        "The additive mask is added before the scale, so it is also multiplied by 1 / sqrt(32).",
        r"mask|bias",
    ),
    bug(
        flash_call(2, 2, 44, 44, 32),
        "padded_keys",
        BF16,
        "The last tile's 20 padded keys score 0 instead of -inf, and add to the denominator.",
        rf"{PADDING}|denominator|\b20\b",
    ),
    bug(
        flash_call(1, 2, 70, 70, 32, causal=True),
        "diagonal_unmasked",
        BF16,
        "Causality only bounds the loop over tiles, so a query sees later keys within its own "
        "tile of 32.",
        r"causal|mask|future|diagonal",
    ),
    bug(
        flash_call(2, 2, 53, 53, 16, causal=True),
        "one_ahead",
        F32,
        "The causal mask is off by one, so a query also sees the next key, if it lies in the same "
        "tile.",
        r"causal|mask|future|diagonal|off.by.one",
    ),
    bug(
        flash_call(1, 3, 41, 100, 32),
        "narrow_probabilities",
        F32,
        "The float32 probabilities are rounded to bfloat16 before the product with V.",
        NARROW,
    ),
    bug(
        flash_call(2, 2, 36, 110, 16),
        "no_rescale",
        BF16,
        "The output accumulator is not rescaled when a later tile of 32 keys raises the maximum.",
        r"rescal|online|running|correction|alpha",
    ),
    bug(
        flash_call(1, 4, 47, 47, 32, causal=True),
        "lse_without_maximum",
        F32,
        "The saved log-sum-exp lacks the row's maximum.",
        r"\bmax",
    ),
    bug(
        window_call(2, 2, 25, 70, 32, 128),
        "no_past_offset",
        BF16,
        "The causal mask ignores the 45 cached keys, so it is aligned to the top left instead of "
        "the bottom right.",
        r"causal|mask|align|offset|\b45\b",
    ),
    bug(
        window_call(6, 2, 40, 40, 16, 24),
        "head_modulo",
        BF16,
        "Query head h uses key head h % 2 instead of h // 3.",
        r"head|group|gqa",
    ),
    bug(
        window_call(2, 1, 66, 66, 24, 20),
        "window_inclusive",
        F32,
        "The sliding window takes 21 keys instead of 20.",
        r"window|\b21\b|off.by.one|extra key",
    ),
    bug(
        paged_call(3, 32, (37, 60, 21, 52)),
        "first_length",
        F32,
        "Every sequence uses the first one's length, 37.",
        r"length|\b37\b",
    ),
    bug(
        paged_call(4, 16, (45, 30, 58)),
        "table_skipped",
        BF16,
        "It takes the position in the page table for the page, without looking it up.",
        r"table|page|indirect",
    ),
    bug(
        paged_call(2, 40, (19, 70, 48, 33, 7)),
        "last_page_unmasked",
        F32,
        "The last page of 16 is not masked by the length, so stale keys past the end are attended "
        "to.",
        rf"{PADDING}|length|stale",
    ),
    bug(
        paged_call(4, 32, (66, 41, 90)),
        "plain_average",
        BF16,
        "The pages' partial results are averaged equally, without their log-sum-exp weights.",
        r"averag|weight|merg|combin|rescal|lse|log.?sum",
    ),
]
