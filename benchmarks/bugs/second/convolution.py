"""Convolutions and pools."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, cdiv, empty, full, lanes, load, memory, store, zeros
from ..words import LAST_ONLY, MISSING, PADDING, SHIFTED, STALE, STRIDE, TRANSPOSED, UNWRITTEN

PIXELS, CHANNELS, TIME = 64, 16, 32


def conv2d(slip, x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    """An implicit GEMM: each program takes a tile of output pixels, in one group of one image."""
    (batch, channels, h, w), (filters, depth, kh, kw) = x.shape, weight.shape
    oh = (h + 2 * padding[0] - dilation[0] * (kh - 1) - 1) // stride[0] + 1
    ow = (w + 2 * padding[1] - dilation[1] * (kw - 1) - 1) // stride[1] + 1
    x_ptr, s_n, s_c, s_h, s_w = memory(x)
    if slip == "assumes_nchw":
        s_n, s_c, s_h, s_w = channels * h * w, h * w, w, 1
    pad_w = padding[0] if slip == "height_padding" else padding[1]
    step_h, step_w = (1, 1) if slip == "dilation_ignored" else dilation
    out, per_group = zeros(batch * filters * oh * ow), filters // groups
    tiles = oh * ow // PIXELS if slip == "floor_grid" else cdiv(oh * ow, PIXELS)
    for n, group, pid in np.ndindex(batch, groups, tiles):
        pixels, fs = lanes(pid * PIXELS, PIXELS), lanes(group * per_group, per_group)[:, None]
        oy, ox = divmod(pixels, ow)
        first = 0 if slip == "no_group_offset" else group * depth
        acc = zeros((per_group, PIXELS))
        blocks = depth // CHANNELS if slip == "channel_tail" else cdiv(depth, CHANNELS)
        for r, s, block in np.ndindex(kh, kw, blocks):
            cs = lanes(block * CHANNELS, CHANNELS)
            iy, ix = oy * stride[0] - padding[0] + r * step_h, ox * stride[1] - pad_w + s * step_w
            in_y = (iy > 0 if slip == "strict_bound" else iy >= 0) & (iy < h)
            in_x = True if slip == "no_width_check" else (ix >= 0) & (ix < w)
            at = n * s_n + (first + cs[:, None]) * s_c + iy * s_h + ix * s_w
            patch = load(x_ptr, at, in_y & in_x & (cs[:, None] < depth))
            tap = s * kh + r if slip == "taps_transposed" else r * kw + s
            acc += load(weight.ravel(), (fs * depth + cs) * kh * kw + tap, cs < depth) @ patch
        acc += load(bias, fs - group * per_group if slip == "local_bias" else fs)
        store(out, (n * filters + fs) * oh * ow + pixels, acc, pixels < oh * ow)
    return out


def causal_conv1d(slip, x, weight, bias):
    """Depthwise. A tile of steps is staged with a halo of the steps before it."""
    (batch, channels, length), taps = x.shape, weight.shape[1]
    out, halo = empty(x.size), taps - 1
    for b, c in np.ndindex(batch, channels):
        base, acc = (b * channels + c) * length, zeros(TIME)
        for start in range(0, length, TIME):
            ts = lanes(start - halo, TIME + halo)
            lowest = start if slip == "no_halo" else 0
            mask = ts < length if slip == "no_left_mask" else (ts >= lowest) & (ts < length)
            staged = load(x.ravel(), base + ts, mask)
            if slip != "not_cleared":
                acc = zeros(TIME)
            for tap in range(taps):
                which = halo - tap if slip == "taps_flipped" else tap
                acc += load(weight.ravel(), c * taps + which) * staged[tap : tap + TIME]
            result = acc if slip == "no_bias" else acc + bias[c]
            store(out, base + ts[halo:], result, ts[halo:] < length)
    return out.reshape(x.shape)


def conv_transpose1d(slip, x, weight, stride):
    (channels, length), (_, filters, taps) = x.shape, weight.shape
    size = (length - 1) * stride + taps
    out, fs, cs = zeros(filters * size), lanes(0, filters)[:, None], lanes(0, channels)
    for pid in range(cdiv(length, TIME)):
        ts = lanes(pid * TIME, TIME)
        tile = load(x.ravel(), cs[:, None] * length + ts, ts < length)
        for tap in range(taps):
            pair = fs * channels + cs if slip == "weight_layout" else cs * filters + fs
            part = load(weight.ravel(), pair * taps + tap) @ tile
            write = store if slip == "plain_store" else atomic_add
            write(out, fs * size + ts * stride + tap, part, ts < length)
    return out.reshape(filters, size)


def max_pool(slip, x, size, stride, padding=(0, 0)):
    h, w = x.shape[2:]
    oh, ow = (
        (n + 2 * p - k) // s + 1 for n, p, k, s in zip((h, w), padding, size, stride, strict=True)
    )
    total = x.size // (h * w) * oh * ow
    out, indices = empty(total), np.zeros(total, np.int64)
    other = 0 if slip == "zero_padding" else -np.inf
    for pid in range(cdiv(total, 256)):
        at = lanes(pid * 256, 256)
        plane, oy, ox = at // (oh * ow), at // ow % oh, at % ow
        best, where = full(256, -np.inf), np.zeros(256, np.int64)
        for r, s in np.ndindex(size[0], size[1] - 1 if slip == "window_short" else size[1]):
            iy, ix = oy * stride[0] - padding[0] + r, ox * stride[1] - padding[1] + s
            inside = (iy >= 0) & (iy < h) & (ix >= 0) & (ix < w)
            value = load(x.ravel(), (plane * h + iy) * w + ix, inside, other)
            where = np.where(inside & (value > best), iy * w + ix, where)
            best = np.maximum(best, value)
        store(out, at, best, at < total)
        store(indices, at, where, at < total)
    return out, indices


def avg_pool(slip, x, size, stride, padding=(0, 0), ceil_mode=False, count_include_pad=True):
    h, w = x.shape[2:]
    oh, ow = (
        (n + 2 * p - k) // s + 1 for n, p, k, s in zip((h, w), padding, size, stride, strict=True)
    )
    total = x.size // (h * w) * oh * ow
    out = empty(total)
    top, left = (0, 0) if slip == "padding_not_subtracted" else padding
    for pid in range(cdiv(total, 256)):
        at = lanes(pid * 256, 256)
        plane, oy, ox = at // (oh * ow), at // ow % oh, at % ow
        acc, count = zeros(256), zeros(256)
        for r, s in np.ndindex(*size):
            iy, ix = oy * stride[0] - top + r, ox * stride[1] - left + s
            inside = (iy >= 0) & (iy < h) & (ix >= 0) & (ix < w)
            acc += load(x.ravel(), (plane * h + iy) * w + ix, inside)
            count += 1 if count_include_pad or slip == "counts_padding" else inside
        store(out, at, acc / count, at < total)
    return out


def conv_call(shape, filters, size, stride=(1, 1), pad=(1, 1), dilation=1, groups=1, nhwc=False):
    def make(rng):
        x = rng.normal(size=shape)
        if nhwc:
            x = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        weight = rng.normal(size=(filters, shape[1] // groups, *size))
        return {
            "x": x,
            "weight": weight / weight[0].size ** 0.5,
            "bias": rng.normal(size=filters),
            "stride": list(stride),
            "padding": list(pad),
            "dilation": [dilation, dilation],
            "transposed": False,
            "output_padding": [0, 0],
            "groups": groups,
        }

    return Aten(ops.aten.convolution.default, conv2d, make)


def causal_call(batch, channels, length, taps):
    def reference(x, weight, bias):
        padded = np.pad(x, ((0, 0), (0, 0), (taps - 1, 0)))
        terms = (weight[:, tap, None] * padded[..., tap : tap + length] for tap in range(taps))
        return sum(terms) + bias[:, None]

    def make(rng):
        return {
            "x": rng.normal(size=(batch, channels, length)),
            "weight": rng.normal(size=(channels, taps)) / 2,
            "bias": rng.normal(size=channels),
        }

    return Recorded(reference, causal_conv1d, make)


def transpose_call(channels, filters, length, taps, step):
    def reference(x, weight, stride):
        out = np.zeros((filters, (length - 1) * stride + taps))
        for tap in range(taps):
            out[:, tap::stride][:, :length] += weight[:, :, tap].T @ x
        return out

    def make(rng):
        x, weight = rng.normal(size=(channels, length)), rng.normal(size=(channels, filters, taps))
        return {"x": x, "weight": weight, "stride": step}

    return Recorded(reference, conv_transpose1d, make)


def pool_call(kernel, shape, size, stride, pad, **options):
    def make(rng):
        window = {"size": [size] * 2, "stride": [stride] * 2, "padding": [pad] * 2}
        return {"x": rng.normal(size=shape), **window, **options}

    operator = ops.aten.avg_pool2d if kernel is avg_pool else ops.aten.max_pool2d_with_indices
    return Aten(operator.default, kernel, make)


bug = partial(Bug, "convolution")
BUGS = [
    bug(
        conv_call((2, 6, 11, 13), 10, (3, 3), nhwc=True),
        "assumes_nchw",
        BF16,
        "The input is channels-last, but is read with the strides of NCHW.",
        rf"{STRIDE}|{TRANSPOSED}|channels.last|nhwc|contiguous",
    ),
    bug(
        conv_call((1, 8, 12, 17), 12, (3, 5), pad=(1, 2)),
        "height_padding",
        F32,
        "The height's padding of 1 is also used for the width, which needs 2, so the result is "
        "shifted by one column.",
        rf"padd|{SHIFTED}",
    ),
    bug(
        conv_call((2, 5, 14, 15), 7, (3, 3), pad=(2, 2), dilation=2),
        "dilation_ignored",
        F32,
        "The taps are 1 apart, although the dilation is 2.",
        r"dilat",
    ),
    bug(
        conv_call((2, 8, 25, 27), 6, (3, 3), stride=(2, 2)),
        "floor_grid",
        BF16,
        "The grid has 182 // 64 pixel tiles, so the last 54 pixels of each plane are never "
        "written.",
        rf"{UNWRITTEN}|tail|\b54\b",
    ),
    bug(
        conv_call((2, 12, 9, 10), 18, (3, 3), groups=3),
        "no_group_offset",
        BF16,
        "The input lacks its group offset, so all 3 groups read channels 0 to 3.",
        r"group",
    ),
    bug(
        conv_call((1, 20, 10, 13), 9, (3, 3)),
        "channel_tail",
        F32,
        "The channel loop runs 20 // 16 times, so input channels 16 to 19 are left out.",
        rf"{MISSING}|tail|\b16\b",
    ),
    bug(
        conv_call((2, 7, 12, 9), 8, (3, 3)),
        "strict_bound",
        BF16,
        "The bounds check is y > 0 instead of y >= 0, so the input's first row is taken for "
        "padding.",
        r"(first|top) row|row 0|border|edge|padd|bound|off.by.one",
    ),
    bug(
        conv_call((2, 4, 13, 14), 11, (3, 3)),
        "no_width_check",
        F32,
        "The column is not checked against the width, so the left and right padding read the "
        "neighbouring rows instead of zero.",
        rf"{PADDING}|wrap|border|edge",
    ),
    bug(
        conv_call((1, 9, 15, 11), 14, (3, 3)),
        "taps_transposed",
        F32,
        "The 3 by 3 filter is read with its height and width exchanged.",
        TRANSPOSED,
    ),
    bug(
        causal_call(2, 10, 100, 4),
        "no_halo",
        BF16,
        "The 3 steps before each tile of 32 are taken as zero, so each later tile's first 3 "
        "outputs lack terms.",
        rf"halo|{MISSING}|boundar|seam",
    ),
    bug(
        causal_call(3, 6, 75, 4),
        "no_left_mask",
        F32,
        "The 3 steps before the start are not masked, so they read the end of the previous "
        "channel instead of zero.",
        rf"{PADDING}|wrap|previous|leak",
    ),
    bug(
        causal_call(2, 7, 90, 3),
        "not_cleared",
        F32,
        "The accumulator is not cleared between tiles, so each output includes the sum from 32 "
        "steps before.",
        STALE,
    ),
    bug(
        causal_call(2, 12, 53, 4),
        "taps_flipped",
        BF16,
        "The 4 taps are applied in reverse order.",
        r"flip|revers|mirror|correlation",
    ),
    bug(
        causal_call(3, 9, 41, 3),
        "no_bias",
        BF16,
        "The bias is never added.",
        r"bias",
    ),
    bug(
        transpose_call(6, 10, 45, 4, 2),
        "weight_layout",
        F32,
        "The weight is [6 in, 10 out, 4], but is indexed as [out, in, 4].",
        TRANSPOSED,
    ),
    bug(
        transpose_call(8, 5, 50, 4, 2),
        "plain_store",
        BF16,
        "Overlapping taps are stored instead of added, so only the last of 2 contributions "
        "remains.",
        rf"{LAST_ONLY}|{MISSING}|atomic",
    ),
    bug(
        pool_call(max_pool, (2, 5, 17, 19), 3, 2, 1),
        "zero_padding",
        F32,
        "The padding is loaded as 0 instead of -inf, so border windows of negative values give 0.",
        r"padd|zero|clamp|relu|-inf",
    ),
    bug(
        pool_call(max_pool, (2, 6, 15, 21), 3, 2, 0),
        "window_short",
        BF16,
        "The window's loop covers 2 of its 3 columns.",
        rf"window|{MISSING}|kernel.size",
    ),
    bug(
        pool_call(avg_pool, (2, 7, 13, 10), 3, 1, 1, ceil_mode=False, count_include_pad=False),
        "counts_padding",
        BF16,
        "Border windows are divided by 9, although count_include_pad is false.",
        r"padd|count|divis|divid",
    ),
    bug(
        pool_call(avg_pool, (3, 4, 18, 15), 3, 2, 1),
        "padding_not_subtracted",
        F32,
        "The window's origin does not subtract the padding of 1, so each window lies one pixel "
        "down and right.",
        rf"padd|{SHIFTED}",
    ),
]
