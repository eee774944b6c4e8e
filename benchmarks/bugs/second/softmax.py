"""Softmax, its logarithm and gradient, and cross entropy."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import bf16, cdiv, empty, lanes, load, memory, store, zeros
from ..words import LAST_ONLY, MISSING, NARROW, OVERFLOW, PADDING, TRANSPOSED, UNWRITTEN

BLOCK, ROWS = 64, 4
LOG2E = 1.4426950408889634


def online_statistics(slip, x_ptr, base, step, n):
    """A row's maximum and sum of exponentials, in one pass over its tiles."""
    top, total = np.float32(-np.inf), np.float32(0)
    for tile in range(n // BLOCK if slip == "floor_tiles" else cdiv(n, BLOCK)):
        columns = lanes(tile * BLOCK, BLOCK)
        other = 0 if slip == "zero_padding" else -np.inf
        x = load(x_ptr, base + columns * step, columns < n, other)
        new_top = np.float32(0) if slip == "no_maximum" else max(top, x.max())
        if slip != "no_rescale":
            total *= np.exp(top - new_top)
        part = np.exp(x - new_top).sum()
        top, total = new_top, part if slip == "assigned" else total + part
    return top, total


def rowwise(slip, x, dim, finish):
    x_ptr, *strides = memory(x)
    dim %= 2
    if slip == "dim_ignored":
        dim = 1
    out_strides = x.shape[1], 1
    if slip == "assumes_contiguous":
        strides = out_strides
    out, n = empty(x.size), x.shape[dim]
    for row in range(x.shape[1 - dim]):
        base, step = row * strides[1 - dim], strides[dim]
        top, total = online_statistics(slip, x_ptr, base, step, n)
        for start in range(0, n, BLOCK):
            columns = lanes(start, BLOCK)
            y = finish(load(x_ptr, base + columns * step, columns < n), top, total)
            store(out, row * out_strides[1 - dim] + columns * out_strides[dim], y, columns < n)
    return out


def softmax(slip, x, dim, half_to_float):
    def finish(tile, top, total):
        e = np.exp(tile - top)
        return (bf16(e) if slip == "narrow_exponentials" else e) / total

    return rowwise(slip, x, dim, finish)


def log_softmax(slip, x, dim, half_to_float):
    def finish(tile, top, total):
        return tile - top - (np.log2(total) if slip == "log2" else np.log(total))

    return rowwise(slip, x, dim, finish)


def softmax_backward(slip, grad, y, dim, dtype):
    rows, n = y.shape
    out = empty(y.size)
    for row in range(rows):
        dots = zeros(BLOCK)
        for start in range(0, n, BLOCK):
            at, mask = lanes(row * n + start, BLOCK), lanes(start, BLOCK) < n
            if slip == "unmasked_dot":
                mask = True
            dots += load(grad.ravel(), at, mask) * load(y.ravel(), at, mask)
        dot = dots[:32].sum() if slip == "one_warp" else dots.sum()
        for start in range(0, n, BLOCK):
            at, mask = lanes(row * n + start, BLOCK), lanes(start, BLOCK) < n
            store(out, at, load(y.ravel(), at, mask) * (load(grad.ravel(), at, mask) - dot), mask)
    return out


def masked_softmax(slip, x, keep, scale):
    """A row fits one block, and a program takes four rows. `keep` is [batch, keys]."""
    _, queries, n = x.shape
    count = x.size // n
    out, columns = zeros(x.size), lanes(0, 1 << (n - 1).bit_length())
    for pid in range(count // ROWS if slip == "floor_grid" else cdiv(count, ROWS)):
        rows = lanes(pid * ROWS, ROWS)[:, None]
        mask = (rows < count) & (columns < n)
        z = load(x.ravel(), rows * n + columns, mask) * scale
        batch = 0 if slip == "first_mask" else rows // queries
        kept = load(keep.ravel(), batch * n + columns, mask)
        z = z * kept if slip == "mask_multiplied" else np.where(kept, z, -np.inf)
        z = np.where(columns < n, z, -np.inf)
        z = z - z.max(axis=1, keepdims=True)
        e = np.exp2(z if slip == "exp2" else z * LOG2E)
        total = e.sum(axis=None if slip == "whole_block_sum" else 1, keepdims=True)
        store(out, rows * n + columns, e / total, mask)
    return out.reshape(x.shape)


def cross_entropy(slip, logits, labels):
    rows, n = logits.shape
    out = empty(rows)
    for row in range(rows):
        top, total = online_statistics(slip, logits.ravel(), row * n, 1, n)
        label = load(labels, row)
        log_sum = np.log(total) if slip == "maximum_not_restored" else top + np.log(total)
        loss = log_sum - load(logits.ravel(), row * n + label)
        store(out, row, loss if label != -100 or slip == "ignore_index" else 0)
    return out


def forward_call(kernel, rows, n, dim=-1, spread=2.0, order="C"):
    def make(rng):
        x = rng.normal(0, spread, (rows, n)).copy(order)
        return {"x": x, "dim": dim, "half_to_float": False}

    operator = ops.aten._softmax if kernel is softmax else ops.aten._log_softmax
    return Aten(operator.default, kernel, make)


class Backward(Aten):
    """Gives the operator the dtype of its tensors, which it takes as an argument."""

    def invoke(self, arguments):
        return super().invoke({**arguments, "dtype": arguments["y"].dtype})


def backward_call(rows, n):
    def make(rng):
        e = np.exp(rng.normal(size=(rows, n)))
        y = e / e.sum(1, keepdims=True)
        return {"grad": rng.normal(size=(rows, n)), "y": y, "dim": -1, "dtype": None}

    return Backward(ops.aten._softmax_backward_data.default, softmax_backward, make)


def masked_call(batch, queries, keys):
    def reference(x, keep, scale):
        z = np.where(keep[:, None], x * scale, -np.inf)
        e = np.exp(z - z.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    def make(rng):
        keep = np.arange(keys) < rng.choice(np.arange(keys // 2, keys), (batch, 1), replace=False)
        return {"x": rng.normal(0, 8, (batch, queries, keys)), "keep": keep, "scale": 0.125}

    return Recorded(reference, masked_softmax, make)


def entropy_call(rows, n):
    def reference(logits, labels):
        picked = logits[np.arange(rows), labels.clip(min=0)]
        return np.where(labels == -100, 0, np.logaddexp.reduce(logits, axis=1) - picked)

    def make(rng):
        labels = np.where(rng.uniform(size=rows) < 0.2, -100, rng.integers(n, size=rows))
        return {"logits": rng.normal(0, 2, (rows, n)), "labels": labels}

    return Recorded(reference, cross_entropy, make)


bug = partial(Bug, "softmax")
BUGS = [
    bug(
        forward_call(softmax, 23, 150),
        "floor_tiles",
        F32,
        "The statistics cover 150 // 64 tiles, so the last 22 columns are left out of the "
        "denominator.",
        rf"{MISSING}|tail|\b128\b|\b22\b",
    ),
    bug(
        forward_call(softmax, 31, 77, spread=1.0),
        "zero_padding",
        BF16,
        "The 51 masked lanes are loaded as 0 instead of -inf, and add to the denominator.",
        rf"{PADDING}|\b51\b",
    ),
    bug(
        forward_call(log_softmax, 18, 210),
        "zero_padding",
        F32,
        "The 46 masked lanes are loaded as 0 instead of -inf, and add to the sum of exponentials.",
        rf"{PADDING}|\b46\b",
    ),
    bug(
        forward_call(softmax, 20, 130, spread=35.0),
        "no_maximum",
        BF16,
        "The row's maximum is not subtracted, so logits above 88 overflow.",
        OVERFLOW,
    ),
    bug(
        forward_call(softmax, 17, 300),
        "no_rescale",
        F32,
        "The running sum is not rescaled when a later tile of 64 raises the maximum.",
        r"rescal|online|running|correction|denominator|normali[sz]",
    ),
    bug(
        forward_call(log_softmax, 25, 192),
        "assigned",
        BF16,
        "Each tile overwrites the sum of exponentials, so only the last 64 of 192 columns count.",
        rf"{LAST_ONLY}|{MISSING}",
    ),
    bug(
        forward_call(softmax, 45, 70, dim=0),
        "dim_ignored",
        BF16,
        "It normalises along the last axis, although dim is 0.",
        r"axis|\bdim",
    ),
    bug(
        forward_call(softmax, 38, 90, order="F"),
        "assumes_contiguous",
        F32,
        "The input is a transposed view, but is read as if it were contiguous.",
        rf"{TRANSPOSED}|stride|contiguous",
    ),
    bug(
        forward_call(softmax, 27, 111),
        "narrow_exponentials",
        F32,
        "The float32 exponentials are rounded to bfloat16 before the division.",
        NARROW,
    ),
    bug(
        forward_call(log_softmax, 14, 250),
        "log2",
        BF16,
        "It subtracts the base-2 logarithm of the sum instead of the natural one.",
        r"log2|base|1\.44|ln ?2",
    ),
    bug(
        backward_call(29, 100),
        "unmasked_dot",
        F32,
        "The dot product's loads have no mask, so it adds 28 terms from the next row.",
        rf"{PADDING}|next row|\b28\b",
    ),
    bug(
        backward_call(22, 140),
        "one_warp",
        BF16,
        "The dot product is reduced over one warp, so 32 of every 64 lanes are left out.",
        rf"{MISSING}|warp|\bhalf\b",
    ),
    bug(
        masked_call(3, 13, 50),
        "floor_grid",
        BF16,
        "The grid has 39 // 4 programs, so the last 3 rows are never written.",
        rf"{UNWRITTEN}|tail|remainder",
    ),
    bug(
        masked_call(4, 10, 70),
        "first_mask",
        F32,
        "The mask lacks its batch offset, so all 4 batches use the first one's mask.",
        r"mask|keep",
    ),
    bug(
        masked_call(2, 18, 45),
        "mask_multiplied",
        BF16,
        "Masked logits are multiplied by 0 instead of set to -inf, so they still get weight.",
        r"mask|keep",
    ),
    bug(
        masked_call(3, 12, 100),
        "exp2",
        F32,
        "It calls exp2 without multiplying by log2(e), which scales the logits by 0.693.",
        r"exp2|base|log2|ln ?2|0\.69|1\.44|temperature",
    ),
    bug(
        masked_call(2, 14, 60),
        "whole_block_sum",
        BF16,
        "The sum has no axis, so the denominator covers all 4 rows of a block.",
        r"axis|denominator|normali[sz]|(4|four) rows|sums? to",
    ),
    bug(
        entropy_call(40, 500),
        "maximum_not_restored",
        F32,
        "The row's maximum is not added back to the logarithm of the sum.",
        r"\bmax",
    ),
    bug(
        entropy_call(55, 333),
        "ignore_index",
        BF16,
        "Rows with the label -100 get a loss instead of 0.",
        r"ignore|-100|label|mask|should be zero",
    ),
    bug(
        forward_call(log_softmax, 33, 85),
        "floor_tiles",
        F32,
        "The statistics cover 85 // 64 tiles, so the last 21 columns are left out of the sum of "
        "exponentials.",
        rf"{MISSING}|tail|\b64\b|\b21\b",
    ),
]
