"""Softmax in one block, online softmax, its backward pass, and cross-entropy."""

from functools import partial

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import bf16, cdiv, full, lanes, load, memory, store, zeros
from ..words import (
    MISSING,
    NARROW,
    OVERFLOW,
    PADDING,
    SHIFTED,
    STALE,
    STRIDE,
    TRANSPOSED,
    UNWRITTEN,
)

aten = torch.ops.aten
BLOCK = 64


def softmax(bug, x, dim, half_to_float):
    """A matrix whose rows, along `dim`, each fit one block."""
    x_ptr, *strides = memory(x)
    rows, n = x.shape[1 - dim], x.shape[dim]
    row_stride, col_stride = (
        (n, 1) if bug == "assumed_contiguous" else (strides[1 - dim], strides[dim])
    )
    cols = np.arange(1 << (n - 1).bit_length())
    if bug == "block_capped":
        cols = cols[:256]
    out = zeros(x.size)
    for row in range(rows):
        live = cols <= n if bug == "mask_inclusive" else cols < n
        other = 0 if bug == "padded_with_zero" else -np.inf
        values = load(x_ptr, row * row_stride + cols * col_stride, live, other)
        shifted = values if bug == "maximum_not_subtracted" else values - values.max()
        weights = np.exp2(shifted) if bug == "exp2_without_log2e" else np.exp(shifted)
        if bug == "exponentials_in_bf16":
            weights = bf16(weights)
        warps = weights.reshape(-1, 32).sum(1)
        total = np.repeat(warps, 32) if bug == "warps_not_combined" else warps.sum()
        store(out, row * n + cols if dim else cols * rows + row, weights / total, cols < n)
    return out.reshape(x.shape)


def running_statistics(bug, x_ptr, base, n, top, total):
    """The maximum of a row and its sum of exponentials, in one pass."""
    for block in range(n // BLOCK if bug == "sum_skips_tail" else cdiv(n, BLOCK)):
        cols = lanes(block * BLOCK, BLOCK)
        values = load(x_ptr, base + cols, cols < n, -np.inf)
        new = np.maximum(top, values.max())
        safe = new if new > -np.inf or bug == "masked_block_unguarded" else np.float32(0)
        factor = 1 if bug == "sum_not_rescaled" else np.exp(top - safe)
        top, total = new, total * factor + np.exp(values - safe).sum()
    return top, total


def online_softmax(bug, x, dim=-1, half_to_float=False, log=False):
    """Eight persistent programs stride over the rows."""
    n = x.shape[-1]
    rows, out = x.size // n, zeros(x.size)
    for pid in range(8):
        top, total = np.float32(-np.inf), np.float32(0)
        for row in range(pid, min(rows, 8) if bug == "no_grid_stride_loop" else rows, 8):
            if bug != "statistics_kept":
                top, total = (
                    np.float32(0 if bug == "maximum_starts_at_zero" else -np.inf),
                    np.float32(0),
                )
            top, total = running_statistics(bug, x.ravel(), row * n, n, top, total)
            for start in range(0, n, BLOCK):
                cols = lanes(start, BLOCK)
                values = load(x.ravel(), row * n + cols, cols < n, -np.inf)
                shifted = values - (values.max() if bug == "block_maximum_in_second_pass" else top)
                if log:
                    y = shifted - (np.log2(total) if bug == "log2_for_log" else np.log(total))
                else:
                    y = np.exp(shifted) / total
                store(out, row * n + cols, y, cols < n)
    return out.reshape(x.shape)


def log_softmax(bug, x, dim, half_to_float):
    return online_softmax(bug, x, log=True)


def masked_softmax(bug, x, keep, scale):
    """Scores are [batch, queries, keys], and `keep` is [batch, keys]."""
    batch, queries, n = x.shape
    cols, out = np.arange(1 << (n - 1).bit_length()), zeros(x.size)
    for row in range(batch * queries):
        b = 0 if bug == "mask_batch_offset" else row // queries
        kept = load(keep.ravel(), b * n + cols, cols < n)
        values = load(x.ravel(), row * n + cols, cols < n, -np.inf)
        if bug != "scale_ignored":
            values *= scale
        if bug != "masked_after_sum":
            values = np.where(kept, values, full(1, -np.inf))
        weights = np.exp(values - values.max())
        store(out, row * n + cols, kept * weights / weights.sum(), cols < n)
    return out.reshape(x.shape)


def softmax_backward(bug, grad, y, dim, input_dtype):
    rows, n = y.shape
    out = zeros(y.size)
    for row in range(rows):
        blocks = [lanes(start, BLOCK) for start in range(0, n, BLOCK)]
        tiles = [[load(t.ravel(), row * n + cols, cols < n) for t in (grad, y)] for cols in blocks]
        dot = sum(g if bug == "dot_lacks_y" else g * p for g, p in tiles).sum()
        for cols, (g, p) in zip(blocks, tiles, strict=True):
            store(out, row * n + cols, p * (g - dot), cols < n)
    return out.reshape(y.shape)


def cross_entropy(bug, logits, labels):
    rows, n = logits.shape
    out = zeros(rows)
    for row in range(rows):
        top, total = running_statistics(bug, logits.ravel(), row * n, n, np.float32(-np.inf), 0)
        lse = np.log(total) if bug == "maximum_not_added_back" else top + np.log(total)
        label = load(labels, row + (bug == "labels_shifted"))
        out[row] = lse - load(logits.ravel(), row * n + label)
    return out


def softmax_reference(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def masked_reference(x, keep, scale):
    return softmax_reference(np.where(keep[:, None], x * scale, -np.inf))


def cross_entropy_reference(logits, labels):
    return -np.log(softmax_reference(logits)[np.arange(len(labels)), labels])


def scores(
    rows, n, mean=0, std=2, dim=1, kernel=softmax, operator=aten._softmax.default, left_padding=0
):
    def make(rng):
        x = rng.normal(mean, std, (rows, n))
        x[::3, :left_padding] = -np.inf
        return {"x": x, "dim": dim, "half_to_float": False}

    return Aten(operator, kernel, make)


def own(*shape, mean=0):
    return Recorded(
        softmax_reference, online_softmax, lambda rng: {"x": rng.normal(mean, 2, shape)}
    )


def masked(batch, queries, n):
    def make(rng):
        keep = np.arange(n) < np.linspace(n - 3, n // 3, batch)[:, None]
        return {"x": rng.normal(0, 6, (batch, queries, n)), "keep": keep, "scale": 0.25}

    return Recorded(masked_reference, masked_softmax, make)


def backward(rows, n):
    def make(rng):
        grad, x = rng.normal(size=(2, rows, n))
        return {"grad": grad, "y": softmax_reference(x), "dim": 1, "input_dtype": torch.float32}

    return Aten(aten._softmax_backward_data.default, softmax_backward, make)


def loss(rows, n):
    def make(rng):
        return {"logits": rng.normal(0, 2, (rows, n)), "labels": rng.integers(n, size=rows)}

    return Recorded(cross_entropy_reference, cross_entropy, make)


online = partial(scores, kernel=online_softmax)
logarithmic = partial(scores, kernel=log_softmax, operator=aten._log_softmax.default)
RESCALE = r"rescal|online|running max|correction|denominator|normali[sz]|sums? to"
bug = partial(Bug, "softmax")
BUGS = [
    bug(
        scores(50, 36, dim=0),
        "assumed_contiguous",
        F32,
        "the softmax is along axis 0, but each run of 50 is read as if it were contiguous",
        f"axis|dim|{STRIDE}|{TRANSPOSED}",
    ),
    bug(
        scores(9, 300),
        "block_capped",
        BF16,
        "the block is capped at 256 with no loop, "
        "so columns 256..299 are neither summed nor written",
        f"256|{UNWRITTEN}",
    ),
    bug(
        scores(24, 45),
        "mask_inclusive",
        F32,
        "the load's mask is <= 45, so the first element of the next row joins the denominator",
        f"{PADDING}|next row|off.by.one|one (more|too many)",
    ),
    bug(
        scores(20, 70, std=1),
        "padded_with_zero",
        BF16,
        "the 58 masked lanes are loaded as 0 and not -inf, so they join the denominator",
        f"{PADDING}|zeros",
    ),
    bug(
        scores(15, 197),
        "padded_with_zero",
        F32,
        "the 59 masked lanes are loaded as 0 and not -inf, so they join the denominator",
        f"{PADDING}|zeros",
    ),
    bug(
        scores(18, 90, std=40),
        "maximum_not_subtracted",
        BF16,
        "the maximum is not subtracted, so exp overflows for scores above 88",
        OVERFLOW,
    ),
    bug(
        scores(22, 110),
        "exp2_without_log2e",
        F32,
        "exp2 is used without the factor log2(e), as if the scores were scaled by 0.693",
        r"exp2|base.2|log2|ln ?\(?2|0\.69|1\.44|temperature",
    ),
    bug(
        scores(16, 120),
        "exponentials_in_bf16",
        F32,
        "the exponentials are rounded to bfloat16",
        NARROW,
    ),
    bug(
        scores(14, 128),
        "warps_not_combined",
        BF16,
        "each warp divides by its own sum, so every 32 columns sum to 1",
        r"\b32\b|warp|(each|per).(tile|block|chunk)|separately",
    ),
    bug(
        online(12, 230),
        "sum_skips_tail",
        F32,
        "the first pass stops at the last full block of 64, "
        "so columns 192..229 are missing from the denominator",
        f"192|{MISSING}",
    ),
    bug(
        own(3, 7, 150),
        "sum_skips_tail",
        BF16,
        "the first pass stops at the last full block of 64, "
        "so columns 128..149 are missing from the denominator",
        f"128|{MISSING}",
    ),
    bug(
        online(13, 180, left_padding=70),
        "masked_block_unguarded",
        BF16,
        "a first block that is all -inf gives exp(-inf - -inf), so its whole row is NaN",
        r"-inf|infinit|masked",
    ),
    bug(
        online(19, 270),
        "sum_not_rescaled",
        F32,
        "the running sum is not rescaled when the maximum grows, so the denominator is too large",
        RESCALE,
    ),
    bug(
        own(17, 330),
        "sum_not_rescaled",
        BF16,
        "the running sum is not rescaled when the maximum grows, so the denominator is too large",
        RESCALE,
    ),
    bug(
        own(21, 100),
        "no_grid_stride_loop",
        F32,
        "each of 8 programs takes one row and does not loop, so rows 8..20 are never written",
        UNWRITTEN,
    ),
    bug(
        online(27, 140),
        "statistics_kept",
        BF16,
        "the running maximum and sum are not reset between a program's rows, "
        "so row r includes rows r - 8, r - 16 and so on",
        f"accumul|{STALE}",
    ),
    bug(
        own(10, 170, mean=-120),
        "maximum_starts_at_zero",
        F32,
        "the running maximum starts at 0, "
        "so for scores near -120 every exponential underflows and the result is 0 / 0",
        r"underflow|max(imum)?\b|0 ?/ ?0",
    ),
    bug(
        online(11, 210),
        "block_maximum_in_second_pass",
        BF16,
        "the second pass subtracts each block's own maximum, "
        "so each 64 columns have their own wrong factor",
        r"max(imum)?\b|rescal|(each|per).(tile|block|chunk)",
    ),
    bug(
        logarithmic(16, 155),
        "log2_for_log",
        F32,
        "log-softmax subtracts log2 of the sum and not its natural logarithm",
        r"log2|base.2|ln ?\(?2|1\.44|0\.69",
    ),
    bug(
        masked(4, 9, 52),
        "mask_batch_offset",
        BF16,
        "the mask lacks its batch offset, so every batch uses that of batch 0",
        r"mask|keep",
    ),
    bug(
        masked(3, 10, 77),
        "scale_ignored",
        BF16,
        "the scale of 0.25 is never applied to the scores",
        r"\bscale\b|temperature|0\.25",
    ),
    bug(
        masked(3, 12, 60),
        "masked_after_sum",
        F32,
        "the mask is applied after the division, so masked keys stay in the denominator",
        r"mask|keep|denominator|normali[sz]",
    ),
    bug(
        backward(15, 105),
        "dot_lacks_y",
        F32,
        "the backward pass subtracts sum(grad) and not sum(grad * y)",
        r"\bsum|\bdot\b|weight",
    ),
    bug(
        loss(40, 250),
        "maximum_not_added_back",
        BF16,
        "the log-sum-exp does not add the maximum back, so each loss is short by its row's maximum",
        r"max(imum)?\b",
    ),
    bug(
        loss(33, 190),
        "labels_shifted",
        F32,
        "the kernel shifts labels that were already shifted, so row r uses the label of row r + 1",
        f"label|{SHIFTED}",
    ),
]
