"""Matrix products: plain, batched, split along K, and with 4-bit weights."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, bf16, cdiv, empty, lanes, load, memory, store, tf32, zeros
from ..words import (
    LAST_ONLY,
    MISSING,
    NARROW,
    PADDING,
    SAME,
    STALE,
    STRIDE,
    TRANSPOSED,
    TWICE,
    UNWRITTEN,
)

BM, BN, BK = 32, 32, 32
SPLITS, GROUP = 4, 64


def gemm(slip, a, b, bias=None, beta=1, alpha=1):
    (batch, m, k), n = a.shape, b.shape[2]
    a_ptr, a_batch, a_m, a_k = memory(a)
    b_ptr, b_batch, b_k, b_n = memory(b)
    if slip == "assumes_contiguous":
        b_k, b_n = n, 1
    out = empty(batch * m * n)
    grid_m, grid_n = m // BM if slip == "floor_grid" else cdiv(m, BM), cdiv(n, BN)
    for z, pid in np.ndindex(batch, grid_m * grid_n):
        pid_m, pid_n = divmod(pid, grid_m if slip == "pid_decode" else grid_n)
        rows, columns, ks = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN), lanes(0, BK)
        a_at = z * a_batch + rows * a_m + ks * a_k
        b_at = (0 if slip == "no_batch_offset" else z * b_batch) + ks[:, None] * b_k + columns * b_n
        acc = zeros((BM, BN))
        for step in range(k // BK if slip == "floor_k" else cdiv(k, BK)):
            in_k = ks < (k if slip == "k_mask" else k - step * BK)
            a_tile = load(a_ptr, a_at, (rows < m) & in_k)
            b_tile = load(b_ptr, b_at, in_k[:, None] & (columns < n))
            if slip == "tf32":
                a_tile, b_tile = tf32(a_tile), tf32(b_tile)
            acc = a_tile @ b_tile if slip == "assigned" else acc + a_tile @ b_tile
            a_at = a_at + BK * a_k
            b_at = b_at + (BK if slip == "advance_without_stride" else BK * b_k)
        acc *= alpha
        if bias is not None:
            at = rows if slip == "bias_by_row" else columns
            acc += (1 if slip == "beta_ignored" else beta) * load(bias, at, at < n)
        mask = rows < m if slip == "store_mask" else (rows < m) & (columns < n)
        store(out, (z * m + rows) * n + columns, acc, mask)
    return out


def mm(slip, a, b):
    return gemm(slip, a[None], b[None])


def bmm(slip, a, b):
    return gemm(slip, a, b)


def addmm(slip, bias, a, b, beta=1, alpha=1):
    return gemm(slip, a[None], b[None], bias, beta, alpha)


def mv(slip, a, x):
    m, k = a.shape
    out = empty(m)
    for pid in range(cdiv(m, BM)):
        rows, acc = lanes(pid * BM, BM), zeros(BM)
        for start in range(0, k, 8):
            ks = lanes(start, 8)
            tile = load(a.ravel(), rows[:, None] * k + ks, (rows[:, None] < m) & (ks < k))
            acc += tile @ load(x, ks, ks < k)
            if slip == "narrow_accumulator":
                acc = bf16(acc)
        store(out, rows, acc, rows < m)
    return out


def linear_split_k(slip, x, weight, bias):
    (m, k), n = x.shape, len(weight)
    out = empty(m * n) if slip == "not_zeroed" else zeros(m * n)
    share = k // SPLITS if slip == "split_remainder" else cdiv(k, SPLITS)
    for split, pid_m, pid_n in np.ndindex(SPLITS, cdiv(m, BM), cdiv(n, BN)):
        rows, columns = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN)
        end, acc = min((split + 1) * share, k), zeros((BM, BN))
        for start in range(split * share, end, BK):
            ks = lanes(start, BK)
            in_k = ks < (k if slip == "split_overlap" else end)
            x_tile = load(x.ravel(), rows * k + ks, (rows < m) & in_k)
            w_tile = load(weight.ravel(), columns * k + ks[:, None], in_k[:, None] & (columns < n))
            acc += x_tile @ w_tile
        if split == 0 or slip == "bias_each_split":
            acc += load(bias, columns, columns < n)
        atomic_add(out, rows * n + columns, acc, (rows < m) & (columns < n))
    return out.reshape(m, n)


def int4_matmul(slip, x, packed, scales):
    """Each byte holds two weights along K, the even one in its low half. The zero point is 8."""
    (m, k), n = x.shape, packed.shape[1]
    out = empty(m * n)
    for pid_m, pid_n in np.ndindex(cdiv(m, BM), cdiv(n, BN)):
        rows, columns = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN)
        acc = zeros((BM, BN))
        for start in range(0, k, BK):
            ks = lanes(start, BK)[:, None]
            byte = load(packed.ravel(), ks // 2 * n + columns, columns < n)
            half = 1 - ks % 2 if slip == "nibble_order" else ks % 2
            level = ((byte >> 4 * half) & 15).astype(np.float32) - 8
            group = 0 if slip == "first_scale" else start // GROUP
            scale = load(scales.ravel(), group * n + columns, columns < n)
            acc += load(x.ravel(), rows * k + ks.T, rows < m) @ (level * scale)
        store(out, rows * n + columns, acc, (rows < m) & (columns < n))
    return out.reshape(m, n)


def mm_call(m, k, n, order="C"):
    def make(rng):
        return {"a": rng.normal(size=(m, k)), "b": rng.normal(size=(k, n)).copy(order)}

    return Aten(ops.aten.mm.default, mm, make)


def bmm_call(batch, m, k, n):
    def make(rng):
        return {"a": rng.normal(size=(batch, m, k)), "b": rng.normal(size=(batch, k, n))}

    return Aten(ops.aten.bmm.default, bmm, make)


def addmm_call(m, k, n, **scalars):
    def make(rng):
        a, b = rng.normal(size=(m, k)), rng.normal(size=(k, n)) / k**0.5
        return {"bias": rng.normal(size=n), "a": a, "b": b, **scalars}

    return Aten(ops.aten.addmm.default, addmm, make)


def mv_call(m, k):
    def make(rng):
        return {"a": rng.uniform(size=(m, k)), "x": rng.uniform(size=k)}

    return Aten(ops.aten.mv.default, mv, make)


def linear_call(m, k, n):
    def reference(x, weight, bias):
        return x @ weight.T + bias

    def make(rng):
        x, weight = rng.normal(size=(m, k)), rng.normal(size=(n, k)) / k**0.5
        return {"x": x, "weight": weight, "bias": rng.normal(size=n)}

    return Recorded(reference, linear_split_k, make)


def int4_call(m, k, n):
    def reference(x, packed, scales):
        levels = np.stack([packed & 15, packed >> 4], axis=1).reshape(k, n) - 8.0
        return x @ (levels * np.repeat(scales, GROUP, axis=0))

    def make(rng):
        return {
            "x": rng.normal(size=(m, k)),
            "packed": rng.integers(256, size=(k // 2, n), dtype=np.uint8),
            "scales": rng.uniform(0.01, 0.04, (k // GROUP, n)),
        }

    return Recorded(reference, int4_matmul, make)


bug = partial(Bug, "products")
BUGS = [
    bug(
        mm_call(70, 100, 45),
        "floor_k",
        F32,
        "The K loop runs 100 // 32 times, so the last 4 terms of each sum are left out.",
        rf"{MISSING}|tail|\b96\b",
    ),
    bug(
        mm_call(50, 75, 90),
        "k_mask",
        BF16,
        "The K mask does not shrink as the loop advances, so the last tile adds 21 terms from "
        "past the end of K = 75.",
        rf"{PADDING}|\b21\b|\b96\b",
    ),
    bug(
        mm_call(40, 72, 56, order="F"),
        "assumes_contiguous",
        BF16,
        "The second matrix is a transposed view, but is read as if it were contiguous.",
        rf"{TRANSPOSED}|stride|contiguous",
    ),
    bug(
        mm_call(33, 96, 60),
        "advance_without_stride",
        F32,
        "The second matrix's pointer advances by 32 elements a step, instead of 32 rows of 60.",
        rf"{STRIDE}|advanc|pointer|offset",
    ),
    bug(
        bmm_call(3, 37, 128, 41),
        "assigned",
        BF16,
        "Each K tile overwrites the accumulator, so only the last 32 of 128 terms count.",
        rf"{LAST_ONLY}|{MISSING}",
    ),
    bug(
        mm_call(77, 64, 50),
        "floor_grid",
        BF16,
        "The grid has 77 // 32 row tiles, so the last 13 rows are never written.",
        rf"{UNWRITTEN}|uninit|garbage|tail|\b13\b",
    ),
    bug(
        mm_call(48, 200, 52),
        "tf32",
        F32,
        "The float32 operands are cut to TF32's 10 mantissa bits before the product.",
        NARROW,
    ),
    bug(
        mm_call(60, 48, 110),
        "pid_decode",
        F32,
        "The program id is split by the 2 row tiles instead of the 4 column tiles, so columns 64 "
        "on are never written.",
        rf"{UNWRITTEN}|uninit|garbage|program id|grid",
    ),
    bug(
        mm_call(45, 64, 70),
        "store_mask",
        F32,
        "The store has no column mask, so the last tile's 26 spare lanes write zeros over the "
        "start of the next row.",
        r"overw|overr[ua]n|spill|clobber|mask|(past|beyond) the end|next row",
    ),
    bug(
        bmm_call(4, 30, 50, 44),
        "no_batch_offset",
        F32,
        "The second operand lacks its batch offset, so all 4 batches use its first matrix.",
        rf"{SAME}|batch 0",
    ),
    bug(
        addmm_call(50, 80, 50),
        "bias_by_row",
        BF16,
        "The bias is indexed by row instead of by column.",
        r"bias.*(row|axis|transpos|broadcast)|(row|axis|transpos|broadcast).*bias|wrong axis",
    ),
    bug(
        addmm_call(36, 90, 75, beta=0.5, alpha=2.0),
        "beta_ignored",
        F32,
        "The bias is added in full, although beta is 0.5.",
        r"beta|bias",
    ),
    bug(
        mv_call(40, 6000),
        "narrow_accumulator",
        BF16,
        "The running sum of 6000 terms is kept in bfloat16, and rounded after every 8.",
        rf"{NARROW}|accumulat",
    ),
    bug(
        linear_call(20, 260, 70),
        "not_zeroed",
        F32,
        "The splits add atomically into an output that was never zeroed.",
        rf"{STALE}|garbage|old (content|value)",
    ),
    bug(
        linear_call(35, 203, 48),
        "split_remainder",
        BF16,
        "Each of 4 splits takes 203 // 4 terms, so the last 3 terms are left out.",
        rf"{MISSING}|remainder|\b200\b",
    ),
    bug(
        linear_call(24, 200, 66),
        "split_overlap",
        F32,
        "A split's last tile is masked by K and not by the split's end, so 14 terms after each of "
        "3 boundaries count twice.",
        TWICE,
    ),
    bug(
        linear_call(41, 256, 36),
        "bias_each_split",
        BF16,
        "Each of the 4 splits adds the bias, so it is added 4 times.",
        r"bias|(4|four) times",
    ),
    bug(
        int4_call(18, 192, 72),
        "nibble_order",
        BF16,
        "The two 4-bit weights of a byte are unpacked in the wrong order, which swaps neighbours "
        "along K.",
        r"nibble|swap|exchang|order|pair|interleav",
    ),
    bug(
        int4_call(27, 256, 40),
        "first_scale",
        F32,
        "The scales' pointer never advances, so all 4 groups of 64 use the first group's scales.",
        r"scales|group",
    ),
    bug(
        bmm_call(5, 21, 72, 38),
        "floor_k",
        BF16,
        "The K loop runs 72 // 32 times, so the last 8 terms of each sum are left out.",
        rf"{MISSING}|tail|\b64\b",
    ),
]
