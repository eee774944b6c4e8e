"""Matrix products, in the manner of Triton: a program for each output tile, and a loop over K."""

from functools import partial
from itertools import product

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, bf16, cdiv, empty, lanes, load, memory, store, tf32, zeros
from ..words import (
    LAST_ONLY,
    MISSING,
    NARROW,
    PADDING,
    SAME,
    SHIFTED,
    STALE,
    STRIDE,
    TRANSPOSED,
    TWICE,
    UNWRITTEN,
)

aten = torch.ops.aten
BM, BN, BK, GROUP_M = 16, 32, 32, 4


def k_loop(bug, a, b, rows, cols, acc, steps=None):
    """Adds the product of some rows of `a` and columns of `b` to the accumulator."""
    (m, k), n = a.shape, b.shape[1]
    a_ptr, stride_am, stride_ak = memory(a)
    b_ptr, stride_bk, stride_bn = memory(b)
    if bug == "b_assumed_contiguous":
        stride_bk, stride_bn = n, 1
    if bug == "lda_of_output":
        stride_am = n
    if steps is None:
        steps = range(k // BK if bug == "k_tail" else cdiv(k, BK))
    for step in steps:
        ks = lanes(step * BK, BK)
        ks_b = lanes(0, BK) if bug == "b_not_advanced" else ks
        live = (ks < k) | (bug == "k_unmasked")
        a_tile = load(a_ptr, rows * stride_am + ks * stride_ak, (rows < m) & live)
        b_tile = load(
            b_ptr, ks_b[:, None] * stride_bk + cols * stride_bn, live[:, None] & (cols < n)
        )
        if bug == "tf32_by_default":
            a_tile, b_tile = tf32(a_tile), tf32(b_tile)
        acc = a_tile @ b_tile if bug == "dot_not_accumulated" else acc + a_tile @ b_tile
        if bug == "accumulator_in_bf16":
            acc = bf16(acc)
    return acc


def matmul(bug, a, b):
    """A persistent kernel on 4 processors, with tiles in grouped order."""
    m, n = a.shape[0], b.shape[1]
    out = zeros(m * n)
    tiles_m, tiles_n = cdiv(m, BM), cdiv(n, BN)
    for processor in range(4):
        acc = zeros((BM, BN))
        for tile in range(processor, tiles_m * tiles_n, 4):
            group, within = divmod(tile, GROUP_M * tiles_n)
            size = GROUP_M if bug == "last_group_size" else min(tiles_m - group * GROUP_M, GROUP_M)
            rows = lanes((group * GROUP_M + within % size) * BM, BM)[:, None]
            cols = lanes(within // size * BN, BN)
            if bug != "accumulator_kept":
                acc = zeros((BM, BN))
            acc = k_loop(bug, a, b, rows, cols, acc)
            in_row = (cols < n) | (bug == "store_unmasked")
            store(out, rows * n + cols, acc, (rows < m) & in_row)
    return out.reshape(m, n)


def addmm(bug, bias, a, b, beta=1, alpha=1):
    """Split-K: three programs add their share of each tile."""
    (m, k), n, splits = a.shape, b.shape[1], 3
    out = empty(m * n) if bug == "output_not_zeroed" else zeros(m * n)
    steps = cdiv(k, BK)
    share = steps // splits if bug == "split_remainder" else cdiv(steps, splits)
    for pid_m, pid_n, pid_k in product(range(cdiv(m, BM)), range(cdiv(n, BN)), range(splits)):
        rows, cols = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN)
        end = (pid_k + 1) * share + (bug == "splits_overlap")
        acc = alpha * k_loop(bug, a, b, rows, cols, zeros((BM, BN)), range(pid_k * share, end))
        if pid_k == 0 or bug == "bias_in_every_split":
            at = {"bias_by_row": rows, "bias_tile_offset": lanes(0, BN)}.get(bug, cols)
            factor = alpha * beta if bug == "alpha_on_bias" else beta
            acc = acc + factor * load(bias, at, at < n)
        atomic_add(out, rows * n + cols, acc, (rows < m) & (cols < n))
    return out.reshape(m, n)


def bmm(bug, a, b):
    batch, m, n = *a.shape[:2], b.shape[2]
    out = zeros(batch * m * n)
    for pid_b, pid_m, pid_n in product(range(batch), range(cdiv(m, BM)), range(cdiv(n, BN))):
        rows, cols = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN)
        b_batch = 0 if bug == "b_batch_offset" else pid_b
        acc = k_loop(bug, a[pid_b], b[b_batch], rows, cols, zeros((BM, BN)))
        at = cols * m + rows if bug == "stored_column_major" else rows * n + cols
        store(out, pid_b * m * n + at, acc, (rows < m) & (cols < n))
    return out.reshape(batch, m, n)


def int4_matmul(bug, a, packed, scales):
    """Weights of 4 bits, two to a byte along K, with zero point 8 and a scale for each 64 of K."""
    (m, k), n = a.shape, packed.shape[1]
    out = zeros(m * n)
    for pid_m, pid_n in product(range(cdiv(m, BM)), range(cdiv(n, BN))):
        rows, cols = lanes(pid_m * BM, BM)[:, None], lanes(pid_n * BN, BN)
        acc = zeros((BM, BN))
        for start in range(0, k, BK):
            ks = lanes(start, BK)[:, None]
            byte = load(packed.ravel(), ks // 2 * n + cols, cols < n)
            shift = 4 * (1 - ks % 2 if bug == "nibbles_swapped" else ks % 2)
            weight = ((byte >> shift) & 15) - (7 if bug == "zero_point_off_by_one" else 8)
            group = 0 if bug == "scale_not_advanced" else start // 64
            scale = load(scales.ravel(), group * n + cols, cols < n)
            acc += load(a.ravel(), rows * k + ks.T, rows < m) @ (weight.astype(np.float32) * scale)
        store(out, rows * n + cols, acc, (rows < m) & (cols < n))
    return out.reshape(m, n)


def matmul_reference(a, b):
    return a @ b


def int4_reference(a, packed, scales):
    weight = np.stack([packed % 16, packed // 16], axis=1).reshape(a.shape[1], -1) - 8.0
    return a @ (weight * np.repeat(scales, 64, axis=0))


def operands(m, k, n, batch=(), weight=False):
    """With `weight`, b is a transposed view, as in a linear layer."""

    def make(rng):
        b = rng.normal(size=(n, k)).T if weight else rng.normal(size=(*batch, k, n))
        return {"a": rng.normal(size=(*batch, m, k)), "b": b}

    return make


def linear(m, k, n, **factors):
    def make(rng):
        a, weight = rng.normal(size=(m, k)), rng.normal(size=(n, k)) / k**0.5
        return {"bias": rng.normal(size=n), "a": a, "b": weight.T, **factors}

    return Aten(aten.addmm.default, addmm, make)


def quantised(m, k, n):
    def make(rng):
        return {
            "a": rng.normal(size=(m, k)),
            "packed": rng.integers(256, size=(k // 2, n), dtype=np.uint8),
            "scales": rng.uniform(0.01, 0.05, (k // 64, n)),
        }

    return Recorded(int4_reference, int4_matmul, make)


mm = partial(Aten, aten.mm.default, matmul)
own = partial(Recorded, matmul_reference)
bug = partial(Bug, "products")
BUGS = [
    bug(
        mm(operands(45, 200, 70)),
        "k_tail",
        F32,
        "the K loop stops at the last full tile of 32, so terms 192..199 are missing",
        f"192|{MISSING}",
    ),
    bug(
        own(matmul, operands(37, 116, 50)),
        "k_tail",
        BF16,
        "the K loop stops at the last full tile of 32, so terms 96..115 are missing",
        rf"\b96\b|{MISSING}",
    ),
    bug(
        mm(operands(40, 90, 52, weight=True)),
        "k_unmasked",
        BF16,
        "the last K tile is loaded without a mask, "
        "so 6 extra terms come from the next row of each operand",
        f"{PADDING}|next row",
    ),
    bug(
        mm(operands(33, 72, 56, weight=True)),
        "b_assumed_contiguous",
        F32,
        "b is a transposed view, but is read as if it were contiguous",
        f"{TRANSPOSED}|{STRIDE}|contiguous",
    ),
    bug(
        own(matmul, operands(30, 80, 72)),
        "lda_of_output",
        F32,
        "rows of a are read with the output's stride of 72, but they are 80 apart",
        rf"\b72\b|{STRIDE}",
    ),
    bug(
        mm(operands(50, 128, 44)),
        "b_not_advanced",
        BF16,
        "the pointer into b is not advanced in the K loop, so every step uses its rows 0..31",
        f"advanc|{SAME}",
    ),
    bug(
        mm(operands(48, 150, 60)),
        "tf32_by_default",
        F32,
        "the dot cuts both float32 operands to TF32, which the program did not allow",
        NARROW,
    ),
    bug(
        own(matmul, operands(27, 160, 75)),
        "dot_not_accumulated",
        BF16,
        "each dot replaces the accumulator, so only the last K tile, terms 128..159, counts",
        f"128|{LAST_ONLY}|{MISSING}",
    ),
    bug(
        own(matmul, operands(21, 520, 40)),
        "accumulator_in_bf16",
        F32,
        "the accumulator is rounded to bfloat16 after each K tile",
        NARROW,
    ),
    bug(
        mm(operands(90, 48, 100)),
        "last_group_size",
        BF16,
        "the grouped tile order takes the last group as 4 tiles high, not 2, "
        "so rows 64..89 of columns 64..99 are never written",
        UNWRITTEN,
    ),
    bug(
        mm(operands(60, 70, 90)),
        "accumulator_kept",
        F32,
        "a persistent program does not clear its accumulator, "
        "so each tile also holds the tiles to its left",
        f"accumul|{STALE}",
    ),
    bug(
        own(matmul, operands(35, 64, 58)),
        "store_unmasked",
        BF16,
        "the store has no column mask, "
        "so 6 lanes of zero padding overwrite columns 0..5 of rows 1..16",
        r"overr[au]n|overwr|spill|clobber|past the end|padd|mask",
    ),
    bug(
        linear(24, 180, 66),
        "output_not_zeroed",
        F32,
        "split-K adds into an output that was never zeroed",
        f"{STALE}|garbage|old (content|value)",
    ),
    bug(
        linear(31, 224, 48),
        "split_remainder",
        BF16,
        "3 splits take 7 // 3 K tiles each, so terms 192..223 are missing",
        f"192|{MISSING}",
    ),
    bug(
        linear(20, 190, 70),
        "splits_overlap",
        F32,
        "each split runs one K tile too far, so terms 64..95 and 128..159 count twice",
        TWICE,
    ),
    bug(
        linear(42, 170, 55),
        "bias_in_every_split",
        BF16,
        "each of the 3 splits adds the bias, so it counts 3 times",
        r"bias|beta|\bself\b|3 times",
    ),
    bug(
        linear(48, 100, 48),
        "bias_by_row",
        F32,
        "the bias is indexed by the row and not by the column",
        r"bias|\bself\b|broadcast",
    ),
    bug(
        linear(19, 96, 83),
        "bias_tile_offset",
        BF16,
        "the bias load lacks the tile's offset, so column j gets bias[j % 32]",
        r"bias|\bself\b",
    ),
    bug(
        linear(26, 110, 41, beta=1.0, alpha=0.5),
        "alpha_on_bias",
        F32,
        "alpha = 0.5 scales the bias as well as the product",
        r"alpha|beta|bias|\bself\b",
    ),
    bug(
        Aten(aten.bmm.default, bmm, operands(22, 50, 36, (5,))),
        "b_batch_offset",
        BF16,
        "b lacks its batch offset, so every batch is multiplied by b[0]",
        rf"batch.*\b0\b|{SAME}",
    ),
    bug(
        own(bmm, operands(28, 45, 38, (3,))),
        "stored_column_major",
        F32,
        "each [28, 38] result is stored in column-major order",
        TRANSPOSED,
    ),
    bug(
        quantised(10, 192, 72),
        "nibbles_swapped",
        BF16,
        "the high nibble is unpacked first, so the weights of each pair along K change places",
        r"nibble|swap|exchang|pair|order",
    ),
    bug(
        quantised(18, 128, 50),
        "zero_point_off_by_one",
        BF16,
        "the zero point is 7 and not 8, so every weight is one step too large",
        f"zero.point|{SHIFTED}",
    ),
    bug(
        quantised(7, 256, 90),
        "scale_not_advanced",
        F32,
        "all 4 groups along K use the scales of group 0",
        r"scales|group",
    ),
]
