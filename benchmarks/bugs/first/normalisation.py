"""Layer, RMS, group and batch normalisation: a program for each row, group or channel."""

from functools import partial
from itertools import product

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import bf16, cdiv, fp16, lanes, load, store, zeros
from ..words import MISSING, NARROW, PADDING, SHIFTED, STALE, STRIDE, UNWRITTEN

aten = torch.ops.aten
BLOCK = 64


def layer_norm(bug, x, shape, weight, bias, eps):
    """Three passes over each row: the mean, the variance, and the result."""
    n = shape[0]
    rows, x_ptr = x.size // n, x.ravel()
    out, means, rstds = zeros(x.size), zeros(rows), zeros(rows)
    blocks = [lanes(start, BLOCK) for start in range(0, n, BLOCK)]
    summed = blocks[: n // BLOCK] if bug == "statistics_skip_tail" else blocks
    count = len(blocks) * BLOCK if bug == "divided_by_padded_width" else n
    if bug == "eps_hard_coded":
        eps = 1e-5
    for row in range(rows):
        tiles = [load(x_ptr, row * n + cols, cols < n) for cols in summed]
        mean = sum(tiles).sum() / count
        squares = zeros(BLOCK)
        for cols, tile in zip(summed, tiles, strict=True):
            centred = tile if bug == "variance_not_centred" else tile - mean
            squares += (
                centred**2 if bug == "padding_in_variance" else np.where(cols < n, centred**2, 0)
            )
        variance = squares.sum() / (n - 1 if bug == "unbiased_variance" else count)
        rstd = 1 / (
            np.sqrt(variance) + eps if bug == "eps_outside_root" else np.sqrt(variance + eps)
        )
        means[row], rstds[row] = mean, variance if bug == "variance_saved_as_rstd" else rstd
        for cols in blocks:
            at = cols % BLOCK if bug == "affine_block_offset" else cols
            w, b = load(weight, at, cols < n), load(bias, at, cols < n)
            normal = (load(x_ptr, row * n + cols, cols < n) - mean) * rstd
            y = (normal + b) * w if bug == "bias_before_weight" else normal * w + b
            store(out, row * n + cols, y, cols < n)
    return out.reshape(x.shape), means, rstds


def add_rms_norm(bug, x, residual, weight, eps):
    """The RMS norm of x + residual. A program takes 4 rows."""
    rows, n = x.shape
    out = zeros(x.size)
    pitch = cdiv(n, 16) * 16 if bug == "aligned_pitch" else n
    for pid in range(rows // 4 if bug == "row_remainder" else cdiv(rows, 4)):
        squares = zeros(BLOCK)
        for row in range(4 * pid, min(4 * pid + 4, rows)):
            if bug != "sum_kept_between_rows":
                squares = zeros(BLOCK)
            staged = []
            for start in range(0, n, BLOCK):
                cols = lanes(start, BLOCK)
                plain = load(x.ravel(), row * pitch + cols, cols < n)
                added = plain + load(residual.ravel(), row * pitch + cols, cols < n)
                square = (plain if bug == "statistics_before_residual" else added) ** 2
                squares += fp16(square) if bug == "squares_in_half" else square
                staged.append((cols, added))
            total = squares[:32].sum() if bug == "one_warp_reduced" else squares.sum()
            rstd = 1 / np.sqrt((total if bug == "sum_for_mean" else total / n) + eps)
            if bug == "rstd_in_bf16":
                rstd = bf16(rstd)
            for cols, added in staged:
                w = load(weight, cols, cols < n) + (bug == "one_plus_weight")
                store(out, row * n + cols, added * rstd * w, cols < n)
    return out.reshape(x.shape)


def group_norm(bug, x, weight, bias, batch, channels, pixels, groups, eps):
    """The statistics of each block are merged by Chan's formula."""
    size = channels // groups * pixels
    out, means, rstds = zeros(x.size), zeros(batch * groups), zeros(batch * groups)
    for pid in range(batch * groups):
        count, mean, m2 = 0, np.float32(0), np.float32(0)
        for start in range(0, size, BLOCK):
            tile = load(x.ravel(), pid * size + lanes(start, min(BLOCK, size - start)))
            delta, total = tile.mean() - mean, count + tile.size
            m2 += ((tile - tile.mean()) ** 2).sum()
            if bug != "merge_lacks_delta":
                m2 += delta**2 * count * tile.size / total
            mean, count = mean + delta * tile.size / total, total
        means[pid], rstds[pid] = mean, 1 / np.sqrt(m2 / count + eps)
        for start in range(0, size, BLOCK):
            i, group = lanes(start, BLOCK), pid % groups
            channel = group if bug == "affine_by_group" else (group * size + i) // pixels
            normal = (load(x.ravel(), pid * size + i, i < size) - mean) * rstds[pid]
            store(
                out, pid * size + i, normal * load(weight, channel) + load(bias, channel), i < size
            )
    return out.reshape(x.shape), means, rstds


def batch_norm(bug, x, weight, bias, mean, variance, eps):
    """Inference, with the statistics folded into a scale and a shift."""
    batch, channels, pixels = *x.shape[:2], x[0, 0].size
    out = zeros(x.size)
    for n, c in product(range(batch), range(channels)):
        spread = variance[c] + eps
        scale = weight[c] / (spread if bug == "root_missing" else np.sqrt(spread))
        shift = bias[c] - (mean[c] if bug == "mean_not_scaled" else mean[c] * scale)
        for start in range(0, pixels, BLOCK):
            i = lanes(start, BLOCK)
            at = (n * channels + c) * pixels + i
            store(out, at, load(x.ravel(), at, i < pixels) * scale + shift, i < pixels)
    return out.reshape(x.shape)


def rms_reference(x, residual, weight, eps):
    h = x + residual
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + eps) * weight


def batch_norm_reference(x, weight, bias, mean, variance, eps):
    weight, bias, mean, variance = (v[:, None, None] for v in (weight, bias, mean, variance))
    return (x - mean) / np.sqrt(variance + eps) * weight + bias


def affine(rng, n):
    return {"weight": rng.normal(1, 0.3, n), "bias": rng.normal(0, 0.5, n)}


def layer(*shape, mean=0.5, std=1.0, eps=1e-5):
    def make(rng):
        return {
            "x": rng.normal(mean, std, shape),
            "shape": shape[-1:],
            **affine(rng, shape[-1]),
            "eps": eps,
        }

    return Aten(aten.native_layer_norm.default, layer_norm, make)


def rms(rows, n, outlier=None):
    def make(rng):
        x, residual = rng.normal(size=(2, rows, n))
        if outlier:
            residual[::5, 17] = outlier
        return {"x": x, "residual": residual, "weight": rng.normal(1, 0.3, n), "eps": 1e-6}

    return Recorded(rms_reference, add_rms_norm, make)


def grouped(batch, channels, height, width, groups):
    def make(rng):
        x = rng.normal(size=(batch, channels, height, width)) + rng.normal(size=(channels, 1, 1))
        sizes = {"batch": batch, "channels": channels, "pixels": height * width, "groups": groups}
        return {"x": x, **affine(rng, channels), **sizes, "eps": 1e-5}

    return Aten(aten.native_group_norm.default, group_norm, make)


def batched(*shape):
    def make(rng):
        statistics = {"mean": rng.normal(size=shape[1]), "variance": rng.uniform(0.3, 3, shape[1])}
        return {"x": rng.normal(size=shape), **affine(rng, shape[1]), **statistics, "eps": 1e-5}

    return Recorded(batch_norm_reference, batch_norm, make)


bug = partial(Bug, "normalisation")
BUGS = [
    bug(
        layer(18, 150),
        "statistics_skip_tail",
        BF16,
        "the mean and variance sum only full blocks of 64, "
        "so columns 128..149 are missing from them",
        f"128|{MISSING}",
    ),
    bug(
        layer(3, 7, 200),
        "divided_by_padded_width",
        F32,
        "the mean and variance are divided by the padded width 256 and not by 200",
        r"256|padd|divi[ds]|count",
    ),
    bug(
        layer(25, 96),
        "divided_by_padded_width",
        BF16,
        "the mean and variance are divided by the padded width 128 and not by 96",
        r"128|padd|divi[ds]|count",
    ),
    bug(
        layer(20, 136, mean=0, std=0.02, eps=1e-12),
        "eps_hard_coded",
        F32,
        "eps is fixed at 1e-05, though the operator says 1e-12",
        r"\beps",
    ),
    bug(
        layer(14, 176, mean=1),
        "variance_not_centred",
        BF16,
        "the variance is the mean of x squared, with the mean not subtracted",
        r"cent(re|er)|subtract|rms|mean.square|second moment",
    ),
    bug(
        layer(2, 11, 80, mean=1),
        "padding_in_variance",
        BF16,
        "the 48 masked lanes are not zeroed after the mean is subtracted, "
        "so each adds mean^2 to the sum of squares",
        PADDING,
    ),
    bug(
        layer(30, 72),
        "unbiased_variance",
        F32,
        "the variance is divided by 71 and not by 72",
        r"unbiased|bessel|n ?- ?1|\b71\b|sample var",
    ),
    bug(
        layer(22, 100, mean=0, std=0.05),
        "eps_outside_root",
        F32,
        "eps is added to the standard deviation and not to the variance",
        r"\beps",
    ),
    bug(
        layer(17, 120, std=2),
        "variance_saved_as_rstd",
        BF16,
        "the third output holds the variance and not 1 / sqrt(variance + eps)",
        r"variance|recipro|invers",
    ),
    bug(
        layer(12, 168),
        "affine_block_offset",
        F32,
        "weight and bias lack the block's offset, so column j uses those of column j % 64",
        r"weight|gamma|affine",
    ),
    bug(
        layer(4, 6, 90),
        "bias_before_weight",
        BF16,
        "the bias is added before the weight multiplies, so it is scaled too",
        r"bias|beta",
    ),
    bug(
        rms(19, 100),
        "aligned_pitch",
        F32,
        "rows are read with a pitch of 112, the width rounded up to 16, but they are 100 apart",
        f"112|{STRIDE}",
    ),
    bug(
        rms(23, 144),
        "row_remainder",
        BF16,
        "the grid is rounded down to programs of 4 rows, so rows 20..22 are never written",
        UNWRITTEN,
    ),
    bug(
        rms(18, 160),
        "sum_kept_between_rows",
        F32,
        "the sum of squares is not cleared between the 4 rows of a program, "
        "so it includes the rows before",
        f"accumul|{STALE}",
    ),
    bug(
        rms(15, 208),
        "statistics_before_residual",
        BF16,
        "the RMS is that of x alone, without the residual",
        r"residual",
    ),
    bug(
        rms(16, 130, outlier=400),
        "squares_in_half",
        BF16,
        "the squares are float16, so an activation of 400 overflows and its whole row becomes 0",
        r"overflow|float16|fp16|half|\binf",
    ),
    bug(
        rms(21, 192),
        "one_warp_reduced",
        F32,
        "only the first of two warps is reduced, "
        "so the sum of squares lacks columns 32..63 of each 64",
        f"warp|half|{MISSING}",
    ),
    bug(
        rms(13, 112),
        "sum_for_mean",
        BF16,
        "the sum of squares is not divided by 112, "
        "so the result is sqrt(112) = 10.6 times too small",
        r"112|10\.[56]|0\.09[45]|\bsum\b",
    ),
    bug(rms(26, 88), "rstd_in_bf16", F32, "each row's 1 / RMS is rounded to bfloat16", NARROW),
    bug(
        rms(11, 240),
        "one_plus_weight",
        BF16,
        "the kernel multiplies by 1 + weight, as in Gemma, and not by weight",
        r"weight|gamma",
    ),
    bug(
        grouped(2, 12, 7, 9, 3),
        "merge_lacks_delta",
        F32,
        "merging the blocks' variances omits the term for the difference of their means",
        r"varian|welford|merg",
    ),
    bug(
        grouped(3, 16, 6, 5, 4),
        "affine_by_group",
        BF16,
        "weight and bias are indexed by the group and not by the channel",
        r"weight|gamma|affine",
    ),
    bug(
        batched(2, 10, 9, 11),
        "root_missing",
        F32,
        "the kernel divides by the variance and not by its square root",
        r"root|sqrt|varian",
    ),
    bug(
        batched(3, 7, 10, 10),
        "mean_not_scaled",
        BF16,
        "the folded shift is bias - mean and not bias - mean * scale, "
        "so each channel is off by a constant",
        f"mean|constant|{SHIFTED}",
    ),
]
