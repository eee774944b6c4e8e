"""Sums, extremes, variances and scans."""

from functools import partial
from itertools import product

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, bf16, cdiv, empty, full, lanes, load, store, zeros
from ..words import LAST_ONLY, MISSING, NARROW, PADDING, SHIFTED, STALE, TWICE

aten = torch.ops.aten
BLOCK = 64


def tree(bug, shared):
    """Halves a block of partial sums until one is left."""
    shared, live = shared.copy(), shared.size
    while live > (2 if bug == "last_tree_step" else 1):
        half = live // 2 if bug == "tree_assumes_power_of_two" else cdiv(live, 2)
        pairs = min(half, live - half)
        shared[:pairs] += shared[half : half + pairs]
        live = half
    return shared[0]


def row_sum(bug, x, dim=None, keepdim=False, threads=BLOCK):
    rows, n = x.shape
    out = zeros(rows)
    for row in range(rows):
        acc = zeros(threads)
        for block in range(n // threads if bug == "tail" else cdiv(n, threads)):
            start = block * threads
            if bug == "tail_moved_back":
                start = min(start, n - threads)
            cols = lanes(start, threads)
            acc += load(x.ravel(), row * n + cols, (cols < n) | (bug == "tail_unmasked"))
            if bug == "accumulator_in_bf16":
                acc = bf16(acc)
        out[row] = tree(bug, acc)
    return out


def column_mean(bug, x, dim=None, keepdim=False):
    """A program takes 32 rows of 64 columns, and adds its share to the output."""
    rows, n = x.shape
    out = empty(n) if bug == "output_not_zeroed" else zeros(n)
    chunks = cdiv(rows, 32)
    for chunk, start in product(range(chunks), range(0, n, BLOCK)):
        r, cols = lanes(chunk * 32, 32)[:, None], lanes(start, BLOCK)
        partial_sum = load(x.ravel(), r * n + cols, (r < rows) & (cols < n)).sum(0)
        count = {"mean_of_means": chunks * int((r < rows).sum()), "divided_by_other_axis": n}.get(
            bug, rows
        )
        write = store if bug == "store_for_atomic" else atomic_add
        write(out, cols, partial_sum / count, cols < n)
    return out


def row_max(bug, x, dim=None, keepdim=False):
    rows, n = x.shape
    out = zeros(rows)
    for row in range(rows):
        best = full(BLOCK, 0 if bug == "starts_at_zero" else -np.inf)
        for start in range(0, n, BLOCK):
            cols = lanes(start, BLOCK)
            best = np.maximum(best, load(x.ravel(), row * n + cols, cols < n, -np.inf))
        out[row] = best[:32].max() if bug == "one_warp_reduced" else best.max()
    return out


def argmax(bug, x, dim=None, keepdim=False):
    rows, n = x.shape
    out = np.zeros(rows, np.int64)
    for row in range(rows):
        best = -np.inf
        for start in range(0, n, BLOCK):
            cols = lanes(start, BLOCK)
            values = load(x.ravel(), row * n + cols, cols < n, -np.inf)
            if values.max() > best:
                best = values.max()
                out[row] = values.argmax() + (0 if bug == "index_within_block" else start)
    return out


def variance(bug, x, dim=None, correction=1):
    rows, n = x.shape
    out = zeros(rows)
    for row in range(rows):
        blocks = [lanes(start, BLOCK) for start in range(0, n, BLOCK)]
        tiles = [(load(x.ravel(), row * n + cols, cols < n), cols < n) for cols in blocks]
        mean = sum(values for values, _ in tiles).sum() / n
        squares = sum(live * (values - mean) ** 2 for values, live in tiles).sum()
        if bug == "one_pass":
            squares = sum(values**2 for values, _ in tiles).sum() - n * mean**2
        out[row] = squares / (n if bug == "correction_ignored" else n - correction)
    return out


def cumsum(bug, x, dim=1):
    """Two programs share the rows. Each block is scanned in log steps, and passes on a carry."""
    rows, n = x.shape
    out = zeros(x.size)
    for pid in range(2):
        carry = np.float32(0)
        for row in range(pid * cdiv(rows, 2), min((pid + 1) * cdiv(rows, 2), rows)):
            if bug != "carry_kept_between_rows":
                carry = np.float32(0)
            for start in range(0, n, BLOCK):
                cols = lanes(start, BLOCK)
                values = load(x.ravel(), row * n + cols, cols < n)
                scan = values.copy()
                for step in range(5 if bug == "scan_one_step_short" else 6):
                    scan[1 << step :] += scan[: -(1 << step)].copy()
                result = carry + (scan - values if bug == "exclusive" else scan)
                store(out, row * n + cols, result, cols < n)
                if bug != "carry_dropped":
                    carry = scan[-1] if bug == "carry_replaced" else carry + scan[-1]
    return out.reshape(x.shape)


def recurrence(bug, decay, x):
    """h[t] = decay[t] * h[t - 1] + x[t], in chunks of 16 steps that are joined by their states."""
    steps, n = x.shape
    out, cols, state = zeros(x.size), np.arange(n), zeros(n)
    for start in range(0, steps, 16):
        local, gain = zeros(n), full(n, 1)
        for t in range(start, min(start + 16, steps)):
            a = load(decay.ravel(), t * n + cols)
            local, gain = a * local + load(x.ravel(), t * n + cols), gain * a
            h = local + (state if bug == "state_not_decayed" else gain * state)
            store(out, t * n + cols, h)
        state = h
    return out.reshape(x.shape)


def sum_reference(x, threads):
    return x.sum(1)


def mean_reference(x):
    return x.mean(0)


def cumsum_reference(x):
    return x.cumsum(1)


def recurrence_reference(decay, x):
    h = x.copy()
    for t in range(1, len(x)):
        h[t] += decay[t] * h[t - 1]
    return h


def matrix(rows, n, mean=0.0, **rest):
    return lambda rng: {"x": rng.normal(mean, 1, (rows, n)), **rest}


def decaying(rng):
    return {"decay": rng.uniform(0.7, 1, (70, 24)), "x": rng.normal(size=(70, 24))}


summed = partial(Aten, aten.sum.dim_IntList, row_sum)
own_sum = partial(Recorded, sum_reference, row_sum)
averaged = partial(Aten, aten.mean.dim, column_mean)
largest = partial(Aten, aten.amax.default, row_max)
scanned = partial(Aten, aten.cumsum.default, cumsum)
own_scan = partial(Recorded, cumsum_reference, cumsum)
CARRY = r"carry|restart|reset|prefix|(each|per|previous|every).(tile|block|chunk)"
bug = partial(Bug, "reductions")
BUGS = [
    bug(
        summed(matrix(40, 300, dim=[1])),
        "tail",
        F32,
        "the loop stops at the last full block of 64, so terms 256..299 are missing",
        f"256|{MISSING}",
    ),
    bug(
        own_sum(matrix(55, 210, threads=64)),
        "tail",
        BF16,
        "the loop stops at the last full block of 64, so terms 192..209 are missing",
        f"192|{MISSING}",
    ),
    bug(
        summed(matrix(48, 170, dim=[1])),
        "tail_moved_back",
        BF16,
        "the last block is moved back to fit, so terms 106..127 count twice",
        TWICE,
    ),
    bug(
        summed(matrix(36, 180, dim=[1])),
        "tail_unmasked",
        F32,
        "the last block has no mask, so each sum includes the first 12 elements of the next row",
        f"{PADDING}|next row",
    ),
    bug(
        summed(matrix(20, 2000, 1, dim=[1])),
        "accumulator_in_bf16",
        F32,
        "the partial sums are kept in bfloat16",
        NARROW,
    ),
    bug(
        summed(matrix(64, 150, dim=[1])),
        "last_tree_step",
        BF16,
        "the tree omits its last step, so all the odd terms are missing",
        rf"\bodd|\beven|half|{MISSING}",
    ),
    bug(
        own_sum(matrix(30, 250, threads=96)),
        "tree_assumes_power_of_two",
        F32,
        "the tree over 96 threads drops a sum when 3 are left, "
        "so every third term, 2, 5, 8 and so on, is missing",
        f"third|{MISSING}",
    ),
    bug(
        averaged(matrix(90, 75, dim=[0])),
        "output_not_zeroed",
        BF16,
        "the atomic adds go into an output that was never zeroed",
        f"{STALE}|garbage|old (content|value)",
    ),
    bug(
        averaged(matrix(75, 100, dim=[0])),
        "mean_of_means",
        F32,
        "the means of chunks of 32, 32 and 11 rows are averaged equally, "
        "so rows 64..74 weigh too much",
        r"weigh|mean of|unequal|partial|last (tile|block|chunk)",
    ),
    bug(
        averaged(matrix(50, 80, 1, dim=[0])),
        "divided_by_other_axis",
        BF16,
        "the sum of 50 rows is divided by the 80 columns, so the mean is 0.625 of the right one",
        r"\b80\b|0\.62|1\.6|divi[ds]|count",
    ),
    bug(
        Recorded(mean_reference, column_mean, matrix(120, 70)),
        "store_for_atomic",
        F32,
        "the chunks store and do not add, so only the last, rows 96..119, counts",
        f"{LAST_ONLY}|{MISSING}",
    ),
    bug(
        largest(matrix(45, 130, -3, dim=[1])),
        "starts_at_zero",
        BF16,
        "the maximum starts at 0 and not -inf, so rows of negative values give 0",
        r"initial|start|identity|clamp|clip|negative|relu|padd",
    ),
    bug(
        largest(matrix(52, 200, dim=[1])),
        "one_warp_reduced",
        F32,
        "only the first of two warps is reduced, so columns 32..63 of each 64 are never compared",
        f"warp|half|{MISSING}",
    ),
    bug(
        Aten(aten.argmax.default, argmax, matrix(38, 220, dim=1)),
        "index_within_block",
        BF16,
        "the index lacks the block's offset, so it is the right one modulo 64",
        r"\b64\b|modulo|offset|local|within",
    ),
    bug(
        Aten(aten.var.correction, variance, matrix(42, 85, dim=[1], correction=1)),
        "correction_ignored",
        F32,
        "the squares are divided by 85 and not by 84",
        r"correction|biased|bessel|n ?- ?1|\b8[45]\b|0\.988",
    ),
    bug(
        Aten(aten.var.correction, variance, matrix(28, 160, 300, dim=[1], correction=1)),
        "one_pass",
        F32,
        "the variance is E[x^2] - E[x]^2 in float32, "
        "which cancels for a mean of 300 and a deviation of 1",
        r"cancel|(one|single).pass|E\[|precision",
    ),
    bug(
        scanned(matrix(10, 140, dim=1)),
        "carry_kept_between_rows",
        BF16,
        "the carry is not reset between a program's 5 rows, "
        "so each starts from the total of those before",
        STALE,
    ),
    bug(
        scanned(matrix(9, 200, dim=1)),
        "scan_one_step_short",
        F32,
        "the scan of 64 lanes takes 5 steps and not 6, "
        "so lanes 32..63 sum only the last 32 terms of their block",
        rf"\b32\b|{MISSING}",
    ),
    bug(
        scanned(matrix(12, 100, dim=1)),
        "exclusive",
        BF16,
        "the scan is exclusive, so each sum lacks its own element",
        f"exclusive|{SHIFTED}",
    ),
    bug(
        scanned(matrix(7, 230, dim=1)),
        "carry_dropped",
        F32,
        "no carry is passed on, so the sum restarts every 64 elements",
        CARRY,
    ),
    bug(
        own_scan(matrix(11, 150)),
        "carry_dropped",
        BF16,
        "no carry is passed on, so the sum restarts every 64 elements",
        CARRY,
    ),
    bug(
        own_scan(matrix(8, 280)),
        "carry_replaced",
        F32,
        "the carry is the total of the one block before and not of all, "
        "so from column 128 on the earlier blocks are missing",
        f"{CARRY}|{MISSING}",
    ),
    bug(
        Recorded(recurrence_reference, recurrence, decaying),
        "state_not_decayed",
        BF16,
        "the state that enters each chunk of 16 steps is added without its decay",
        r"decay|state|carr(y|ie)",
    ),
]
