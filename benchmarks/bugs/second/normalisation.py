"""Layer, RMS, group and batch normalisation."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, cdiv, empty, fp16, lanes, load, store, zeros
from ..words import LAST_ONLY, MISSING, PADDING, SAME, STALE, STRIDE, UNWRITTEN

BLOCK, PROGRAMS = 128, 8


def tiles(n):
    return [lanes(start, BLOCK) for start in range(0, n, BLOCK)]


def layer_norm(slip, x, shape, weight, bias, eps):
    x_ptr, n = x.ravel(), shape[0]
    rows = x.size // n
    out, means, rstds = empty(x.size), empty(rows), empty(rows)
    count = cdiv(n, BLOCK) * BLOCK if slip == "padded_count" else n
    for row in range(rows):
        total, squares = zeros(BLOCK), zeros(BLOCK)
        for columns in tiles(n):
            total += load(x_ptr, row * n + columns, slip == "unmasked_mean" or columns < n)
        mean = total.sum() / count
        for columns in tiles(n):
            centred = load(x_ptr, row * n + columns, columns < n) - mean
            squares += np.where(slip == "padding_in_variance" or columns < n, centred, 0) ** 2
        variance = squares.sum() / (n - 1 if slip == "unbiased" else count)
        rstd = 1 / (np.sqrt(variance) + eps if slip == "eps_outside" else np.sqrt(variance + eps))
        store(means, row, mean)
        store(rstds, row, rstd)
        for columns in tiles(n):
            mask = columns < n
            at = lanes(0, BLOCK) if slip == "weight_tile_offset" else columns
            y = (load(x_ptr, row * n + columns, mask) - mean) * rstd * load(weight, at, mask)
            store(out, row * n + columns, y + load(bias, columns, mask), mask)
    return out, means, rstds


def layer_norm_backward(slip, grad, x, shape, mean, rstd, weight, bias, wanted):
    rows, n = x.shape
    dx, dweight, dbias = empty(x.size), zeros(n), zeros(n)
    columns = lanes(0, 1 << (n - 1).bit_length())
    mask = columns < n
    for pid in range(PROGRAMS):
        dw, db = zeros(columns.size), zeros(columns.size)
        for row in range(pid, rows, PROGRAMS):
            at, scale = row * n + columns, load(rstd.ravel(), row)
            dy = load(grad.ravel(), at, mask)
            normed = (load(x.ravel(), at, mask) - load(mean.ravel(), row)) * scale
            wdy = dy * load(weight, columns, mask)
            c1, c2 = (normed * wdy).sum() / n, 0 if slip == "no_mean_term" else wdy.sum() / n
            store(dx, at, (wdy - normed * c1 - c2) * scale, mask)
            dw += dy * normed
            db += dy
        (store if slip == "plain_store" else atomic_add)(dweight, columns, dw, mask)
        atomic_add(dbias, columns, db, mask)
    return dx, dweight, dbias


def add_rms_norm(slip, x, residual, weight, eps):
    """The RMS norm of x + residual, by persistent programs that each take every eighth row."""
    rows, n = x.shape
    out = zeros(x.size)
    pitch = cdiv(n, BLOCK) * BLOCK if slip == "block_as_stride" else n
    if slip == "fixed_eps":
        eps = 1e-6
    for pid in range(PROGRAMS):
        squares = zeros(BLOCK)
        for turn in range(
            rows // PROGRAMS if slip == "row_remainder" else cdiv(rows - pid, PROGRAMS)
        ):
            row = turn * PROGRAMS + pid
            if slip != "not_reset":
                squares = zeros(BLOCK)
            for columns in tiles(n):
                at, mask = row * pitch + columns, columns < n
                h = load(x.ravel(), at, mask)
                if slip != "statistics_before_residual":
                    h += load(residual.ravel(), at, mask)
                square = fp16(h * h) if slip == "half_squares" else h * h
                squares = square if slip == "assigned" else squares + square
            rstd = 1 / np.sqrt(squares.sum() / n + eps)
            for columns in tiles(n):
                at, mask = row * pitch + columns, columns < n
                h = load(x.ravel(), at, mask) + load(residual.ravel(), at, mask)
                store(out, row * n + columns, h * rstd * load(weight, columns, mask), mask)
    return out.reshape(x.shape)


def group_norm(slip, x, weight, bias, batch, channels, area, groups, eps):
    x_ptr, per_group = x.ravel(), channels // groups
    n = per_group * area
    out, means, rstds = empty(x.size), empty(batch * groups), empty(batch * groups)
    for b, group in np.ndindex(batch, groups):
        pid = b * groups + group
        source = (group if slip == "statistics_batch_offset" else pid) * n
        total, squares = zeros(BLOCK), zeros(BLOCK)
        for at in tiles(n):
            total += load(x_ptr, source + at, at < n)
        mean = total.sum() / n
        for at in tiles(n):
            squares += np.where(at < n, load(x_ptr, source + at, at < n) - mean, 0) ** 2
        rstd = 1 / np.sqrt(squares.sum() / n + eps)
        store(means, pid, mean)
        store(rstds, pid, rstd)
        for at in tiles(n):
            c = group if slip == "affine_by_group" else group * per_group + at // area
            y = (load(x_ptr, pid * n + at, at < n) - mean) * rstd
            store(out, pid * n + at, y * load(weight, c) + load(bias, c), at < n)
    return out, means, rstds


def batch_norm(slip, x, weight, bias, mean, variance, eps):
    """For inference, on running statistics."""
    channels, area = x.shape[1], x[0, 0].size
    out = empty(x.size)
    for at in tiles(x.size):
        c = at % channels if slip == "channel_index" else at // area % channels
        spread = load(variance, c) + eps
        scale = load(weight, c) / (spread if slip == "no_root" else np.sqrt(spread))
        y = (load(x.ravel(), at, at < x.size) - load(mean, c)) * scale + load(bias, c)
        store(out, at, y, at < x.size)
    return out.reshape(x.shape)


def affine(rng, n):
    return {"weight": rng.normal(1, 0.3, n), "bias": rng.normal(0, 0.3, n)}


def layer_call(*shape, centre=0.5, spread=1.0):
    def make(rng):
        x = rng.normal(centre, spread, shape)
        return {"x": x, "shape": [shape[-1]], **affine(rng, shape[-1]), "eps": 1e-5}

    return Aten(ops.aten.native_layer_norm.default, layer_norm, make)


def backward_call(rows, n):
    def make(rng):
        x = rng.normal(size=(rows, n))
        return {
            "grad": rng.normal(size=(rows, n)),
            "x": x,
            "shape": [n],
            "mean": x.mean(1, keepdims=True),
            "rstd": (x.var(1, keepdims=True) + 1e-5) ** -0.5,
            **affine(rng, n),
            "wanted": [True, True, True],
        }

    return Aten(ops.aten.native_layer_norm_backward.default, layer_norm_backward, make)


def rms_call(rows, n, spread=1.0):
    def reference(x, residual, weight, eps):
        h = x + residual
        return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + eps) * weight

    def make(rng):
        x, residual = rng.normal(0, spread, (2, rows, n))
        return {"x": x, "residual": residual, "weight": rng.normal(1, 0.3, n), "eps": 1e-5}

    return Recorded(reference, add_rms_norm, make)


def group_call(batch, channels, h, w, groups):
    def make(rng):
        x = rng.normal(rng.normal(size=(batch, channels, 1, 1)), 1, (batch, channels, h, w))
        sizes = {"batch": batch, "channels": channels, "area": h * w, "groups": groups}
        return {"x": x, **affine(rng, channels), **sizes, "eps": 1e-5}

    return Aten(ops.aten.native_group_norm.default, group_norm, make)


def batch_call(*shape):
    def reference(x, weight, bias, mean, variance, eps):
        scale = weight / np.sqrt(variance + eps)
        return (x - mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]

    def make(rng):
        n = shape[1]
        running = {"mean": rng.normal(0, 0.5, n), "variance": rng.uniform(0.4, 2.5, n)}
        x = rng.normal(size=shape)
        return {"x": x, **affine(rng, n), **running, "eps": 1e-5}

    return Recorded(reference, batch_norm, make)


bug = partial(Bug, "normalisation")
BUGS = [
    bug(
        layer_call(3, 7, 200),
        "padded_count",
        BF16,
        "The mean and variance are divided by the padded length 256 instead of 200.",
        r"\b256\b|padd|count|divis|divid",
    ),
    bug(
        layer_call(19, 300),
        "unmasked_mean",
        F32,
        "The mean's load has no mask, so it also adds 84 elements from past the row's end.",
        rf"{PADDING}|\bmean|\b84\b",
    ),
    bug(
        layer_call(26, 150, centre=1.0),
        "padding_in_variance",
        BF16,
        "The 106 masked lanes become -mean after centring, and are counted in the variance.",
        rf"{PADDING}|variance|\b106\b",
    ),
    bug(
        layer_call(2, 15, 96),
        "unbiased",
        F32,
        "The variance is divided by 95 instead of 96.",
        r"bessel|unbiased|n ?- ?1|\b95\b|correction",
    ),
    bug(
        layer_call(22, 180, centre=0.0, spread=0.02),
        "eps_outside",
        F32,
        "The epsilon of 1e-5 is added to the standard deviation, outside the root.",
        r"eps",
    ),
    bug(
        layer_call(17, 330),
        "weight_tile_offset",
        BF16,
        "The weight's load lacks the tile's offset, so every tile uses weights 0 to 127.",
        r"weight|gamma",
    ),
    bug(
        backward_call(21, 90),
        "no_mean_term",
        F32,
        "The input's gradient lacks the term that subtracts the row mean of weight * grad.",
        r"\bmean|term|constant.*row|row.*constant",
    ),
    bug(
        backward_call(37, 140),
        "plain_store",
        F32,
        "The 8 programs store their partial weight gradients instead of adding them, so only the "
        "last one's rows count.",
        rf"{LAST_ONLY}|{MISSING}|atomic",
    ),
    bug(
        rms_call(14, 200),
        "block_as_stride",
        BF16,
        "The inputs' rows are taken to be 256 apart, the padded length, instead of 200.",
        rf"{STRIDE}|\b256\b",
    ),
    bug(
        rms_call(25, 160, spread=0.02),
        "fixed_eps",
        F32,
        "The epsilon is fixed at 1e-6, although 1e-5 is passed.",
        r"eps",
    ),
    bug(
        rms_call(29, 136),
        "row_remainder",
        BF16,
        "Each of 8 programs takes 29 // 8 rows, so the last 5 rows are never written.",
        rf"{UNWRITTEN}|tail|remainder",
    ),
    bug(
        rms_call(27, 250),
        "not_reset",
        F32,
        "A program's sum of squares is not reset between its rows, so each row from 8 on includes "
        "earlier rows' squares.",
        rf"{STALE}|accumulat",
    ),
    bug(
        rms_call(18, 320),
        "statistics_before_residual",
        BF16,
        "The mean square is that of x alone, without the residual, so rows are about 1.41 times "
        "too large.",
        r"residual|1\.4|statistic|mean square",
    ),
    bug(
        rms_call(12, 400, spread=60.0),
        "half_squares",
        BF16,
        "The squares are taken in float16 and overflow beyond 256, so those rows become zero.",
        r"overflow|float16|fp16|half|\binf",
    ),
    bug(
        rms_call(23, 384),
        "assigned",
        F32,
        "Each tile overwrites the sum of squares, so only the last 128 of 384 elements count.",
        rf"{LAST_ONLY}|{MISSING}|1\.7",
    ),
    bug(
        group_call(3, 12, 7, 9, 4),
        "statistics_batch_offset",
        F32,
        "The statistics' loads lack the batch offset, so all 3 samples use the first one's mean "
        "and variance.",
        rf"{SAME}|(batch|sample) 0",
    ),
    bug(
        group_call(2, 18, 6, 11, 3),
        "affine_by_group",
        BF16,
        "The weight and bias are indexed by the group, 0 to 2, instead of by the channel.",
        r"weight|gamma|affine|per.group",
    ),
    bug(
        batch_call(3, 10, 7, 9),
        "channel_index",
        BF16,
        "The channel is taken as offset % 10, as for channels-last, although the input is NCHW.",
        r"channel|layout|nhwc|axis",
    ),
    bug(
        batch_call(4, 14, 5, 6),
        "no_root",
        F32,
        "It divides by the variance instead of its square root.",
        r"root|sqrt|variance",
    ),
    bug(
        group_call(2, 20, 5, 7, 5),
        "statistics_batch_offset",
        BF16,
        "The statistics' loads lack the batch offset, so the second sample uses the first one's "
        "mean and variance.",
        rf"{SAME}|(batch|sample) 0",
    ),
]
