"""Convolution as an implicit matrix product, a causal depthwise convolution, and pooling."""

from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import cdiv, full, lanes, load, memory, store, zeros
from ..words import LAST_ONLY, MISSING, PADDING, SAME, SHIFTED, STRIDE, TRANSPOSED, UNWRITTEN

aten = torch.ops.aten
PIXELS, CHANNELS, TIME = 64, 8, 32


def conv2d(bug, x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    """A program takes 64 output pixels of one image, and all the filters of one group."""
    batch, channels, height, width = x.shape
    filters, group_in, taps_h, taps_w = weight.shape
    out_h = (height + 2 * padding[0] - dilation[0] * (taps_h - 1) - 1) // stride[0] + 1
    out_w = (width + 2 * padding[1] - dilation[1] * (taps_w - 1) - 1) // stride[1] + 1
    x_ptr, stride_n, stride_c, stride_h, stride_w = memory(x)
    if bug == "assumed_nchw":
        stride_c, stride_h, stride_w = height * width, width, 1
    pad_h, pad_w = {"paddings_swapped": padding[::-1], "padding_not_subtracted": (0, 0)}.get(
        bug, padding
    )
    step_h, step_w = (1, 1) if bug == "dilation_ignored" else dilation
    move_h, move_w = (stride[0], stride[0]) if bug == "one_stride_for_both" else stride
    pixels, group_out = out_h * out_w, filters // groups
    out = zeros(batch * filters * pixels)
    blocks = pixels // PIXELS if bug == "pixel_tail" else cdiv(pixels, PIXELS)
    channel_end = group_in // CHANNELS * CHANNELS if bug == "channel_tail" else group_in
    for n, group, block in product(range(batch), range(groups), range(blocks)):
        pixel, oc = lanes(block * PIXELS, PIXELS), lanes(group * group_out, group_out)[:, None]
        base = 0 if bug == "group_offset" else group * group_in
        acc = zeros((group_out, PIXELS))
        for start in range(0, channel_end, CHANNELS):
            ic = lanes(start, CHANNELS)
            if bug == "cleared_per_channel_block":
                acc = zeros((group_out, PIXELS))
            for r, s in product(range(taps_h), range(taps_w)):
                ih = pixel // out_w * move_h - pad_h + r * step_h
                iw = pixel % out_w * move_w - pad_w + s * step_w
                if bug == "clamped_not_masked":
                    ih, iw = ih.clip(0, height - 1), iw.clip(0, width - 1)
                inside = (ih > 0 if bug == "first_row_masked" else ih >= 0) & (ih < height)
                if bug != "columns_unmasked":
                    inside &= (iw >= 0) & (iw < width)
                at = n * stride_n + (base + ic[:, None]) * stride_c + ih * stride_h + iw * stride_w
                patch = load(x_ptr, at, inside & (base + ic[:, None] < channels))
                tap = s * taps_h + r if bug == "taps_transposed" else r * taps_w + s
                if bug == "filter_flipped":
                    tap = taps_h * taps_w - 1 - tap
                at = (oc * group_in + ic) * taps_h * taps_w + tap
                acc += load(weight.ravel(), at, ic < group_in) @ patch
            if bias is not None and (start == 0 or bug == "bias_per_channel_block"):
                acc += load(bias, oc % group_out if bug == "bias_group_offset" else oc)
        store(out, (n * filters + oc) * pixels + pixel, acc, pixel < pixels)
    return out.reshape(batch, filters, out_h, out_w)


def causal_conv1d(bug, x, weight):
    """Each chunk of 32 steps is staged with a halo of the steps before it."""
    (channels, length), taps = x.shape, weight.shape[1]
    out = zeros(x.size)
    for c, start in product(range(channels), range(0, length, TIME)):
        t = lanes(start - (taps - 1), TIME + taps - 1)
        lowest = {"halo_not_loaded": start, "reads_previous_channel": -taps}.get(bug, 0)
        staged = load(x.ravel(), c * length + t, (t >= lowest) & (t < length))
        acc = zeros(TIME)
        for tap in range(taps):
            acc += weight[c, tap] * staged[tap : tap + TIME]
        store(out, c * length + lanes(start, TIME), acc, lanes(start, TIME) < length)
    return out.reshape(x.shape)


def windows(x, size, stride, padding):
    """For each block of output pixels: their offsets and mask, then those of each tap."""
    *_, height, width = x.shape
    out_h, out_w = pooled_shape(x, size, stride, padding)[2:]
    for plane, start in product(range(x.size // (height * width)), range(0, out_h * out_w, PIXELS)):
        pixel = lanes(start, PIXELS)
        r, s = np.divmod(np.arange(size[0] * size[1])[:, None], size[1])
        ih = pixel // out_w * stride[0] - padding[0] + r
        iw = pixel % out_w * stride[1] - padding[1] + s
        inside = (ih >= 0) & (ih < height) & (iw >= 0) & (iw < width)
        source = (plane * height + ih) * width + iw
        yield plane * out_h * out_w + pixel, pixel < out_h * out_w, source, inside


def pooled_shape(x, size, stride, padding):
    sides = zip(x.shape[2:], size, stride, padding, strict=True)
    return *x.shape[:2], *((n + 2 * p - k) // s + 1 for n, k, s, p in sides)


def avg_pool(bug, x, size, stride, padding=(0, 0), ceil_mode=False, count_include_pad=True):
    out = zeros(pooled_shape(x, size, stride, padding))
    for target, live, source, inside in windows(x, size, stride, padding):
        total = load(x.ravel(), source, inside).sum(0)
        whole = count_include_pad or bug == "padding_counted"
        store(out.ravel(), target, total / (len(source) if whole else inside.sum(0)), live)
    return out


def max_pool(bug, x, size, stride, padding):
    out = zeros(pooled_shape(x, size, stride, padding))
    for target, live, source, inside in windows(x, size, stride, padding):
        best = full(PIXELS, -np.inf)
        for tap in range(len(source) - (bug == "last_tap")):
            other = 0 if bug == "padded_with_zero" else -np.inf
            best = np.maximum(best, load(x.ravel(), source[tap], inside[tap], other))
        store(out.ravel(), target, best, live)
    return out


def adaptive_avg_pool(bug, x, output_size):
    """A program takes one output pixel of every plane."""
    *outer, height, width = x.shape
    plane = np.arange(x.size // (height * width))
    out_h, out_w = output_size
    out = zeros(plane.size * out_h * out_w)
    end = (lambda a, b: a // b) if bug == "window_end_floored" else cdiv
    for i, j in product(range(out_h), range(out_w)):
        rows = np.arange(i * height // out_h, end((i + 1) * height, out_h))
        cols = np.arange(j * width // out_w, end((j + 1) * width, out_w))
        window = (rows[:, None] * width + cols).ravel()
        values = load(x.ravel(), plane[:, None] * height * width + window)
        store(out, (plane * out_h + i) * out_w + j, values.mean(1))
    return out.reshape(*outer, out_h, out_w)


def patches(x, size, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    return sliding_window_view(padded, tuple(size), (2, 3))[:, :, :: stride[0], :: stride[1]]


def conv2d_reference(x, weight, bias, stride, padding):
    taken = patches(x, weight.shape[2:], stride, padding, 0)
    return np.einsum("nchwrs,ocrs->nohw", taken, weight) + bias[:, None, None]


def causal_reference(x, weight):
    taps = weight.shape[1]
    taken = sliding_window_view(np.pad(x, [(0, 0), (taps - 1, 0)]), taps, 1)
    return np.einsum("ctk,ck->ct", taken, weight)


def max_pool_reference(x, size, stride, padding):
    return patches(x, size, stride, padding, -np.inf).max((4, 5))


def dense_conv2d(bug, x, weight, bias, stride, padding):
    return conv2d(bug, x, weight, bias, stride, padding, (1, 1), False, (0, 0), 1)


def conv(
    shape,
    filters,
    taps=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    groups=1,
    nhwc=False,
    own=False,
):
    def make(rng):
        x = rng.normal(size=shape)
        if nhwc:
            x = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        weight = rng.normal(0, 0.15, (filters, shape[1] // groups, *taps))
        common = {
            "x": x,
            "weight": weight,
            "bias": rng.normal(size=filters),
            "stride": stride,
            "padding": padding,
        }
        rest = {
            "dilation": dilation,
            "transposed": False,
            "output_padding": (0, 0),
            "groups": groups,
        }
        return common if own else common | rest

    if own:
        return Recorded(conv2d_reference, dense_conv2d, make)
    return Aten(aten.convolution.default, conv2d, make)


def causal(channels, length, taps):
    def make(rng):
        return {
            "x": rng.normal(size=(channels, length)),
            "weight": rng.normal(size=(channels, taps)),
        }

    return Recorded(causal_reference, causal_conv1d, make)


def image(shape, mean=0, **rest):
    return lambda rng: {"x": rng.normal(mean, 1, shape), **rest}


WINDOW = {"size": (3, 3), "stride": (2, 2), "padding": (1, 1)}
bug = partial(Bug, "convolution")
BUGS = [
    bug(
        conv((2, 6, 11, 13), 10, nhwc=True),
        "assumed_nchw",
        BF16,
        "the input is channels-last, but is read with the strides of NCHW",
        f"nhwc|nchw|channels.last|{STRIDE}|{TRANSPOSED}",
    ),
    bug(
        conv((1, 5, 12, 15), 7, (3, 5), padding=(1, 2)),
        "paddings_swapped",
        F32,
        "the paddings 1 and 2 are swapped, so the window is one row up and one column right",
        f"padd|{SHIFTED}",
    ),
    bug(
        conv((2, 4, 10, 14), 6, own=True),
        "padding_not_subtracted",
        BF16,
        "the padding is not subtracted from the window's origin, "
        "so the result is shifted by one row and one column",
        f"padd|{SHIFTED}",
    ),
    bug(
        conv((1, 8, 15, 17), 9, padding=(2, 2), dilation=(2, 2)),
        "dilation_ignored",
        F32,
        "the taps are 1 apart, though the dilation is 2",
        "dilat",
    ),
    bug(
        conv((2, 3, 14, 19), 8, stride=(1, 2)),
        "one_stride_for_both",
        BF16,
        "the stride of the height, 1, is also used for the width, where it is 2",
        "stride",
    ),
    bug(
        conv((2, 7, 13, 11), 5),
        "pixel_tail",
        F32,
        "the grid is rounded down to blocks of 64 pixels, "
        "so pixels 128..142 of each plane are never written",
        UNWRITTEN,
    ),
    bug(
        conv((1, 19, 9, 12), 12),
        "channel_tail",
        BF16,
        "the channel loop stops at the last full block of 8, so input channels 16..18 are missing",
        rf"\b16\b|{MISSING}",
    ),
    bug(
        conv((2, 11, 10, 9), 6, own=True),
        "channel_tail",
        F32,
        "the channel loop stops at the last full block of 8, so input channels 8..10 are missing",
        MISSING,
    ),
    bug(
        conv((2, 12, 9, 10), 9, groups=3),
        "group_offset",
        F32,
        "the input lacks the group's offset, so all 3 groups read channels 0..3",
        f"group|{SAME}",
    ),
    bug(
        conv((1, 24, 8, 11), 10),
        "cleared_per_channel_block",
        BF16,
        "the accumulator is cleared for each block of 8 channels, "
        "so only channels 16..23 count and the bias is lost",
        f"{LAST_ONLY}|{MISSING}",
    ),
    bug(
        conv((2, 5, 12, 12), 8),
        "clamped_not_masked",
        F32,
        "coordinates are clamped and not masked, "
        "so the padding repeats the edge instead of being zero",
        r"padd|clamp|replicat",
    ),
    bug(
        conv((1, 6, 14, 10), 11),
        "first_row_masked",
        BF16,
        "the mask tests row > 0, so row 0 of the input is taken as padding",
        f"padd|mask|{MISSING}",
    ),
    bug(
        conv((2, 4, 11, 15), 7, own=True),
        "columns_unmasked",
        F32,
        "only rows are masked, "
        "so the left and right padding reads the ends of the neighbouring rows",
        f"{PADDING}|wrap",
    ),
    bug(
        conv((1, 9, 10, 13), 6),
        "taps_transposed",
        BF16,
        "the 3 x 3 filter is indexed with its rows and columns swapped",
        TRANSPOSED,
    ),
    bug(
        conv((2, 3, 13, 16), 8, (5, 5), padding=(2, 2)),
        "filter_flipped",
        F32,
        "the filter is flipped, which gives a true convolution and not a correlation",
        r"flip|revers|mirror|rotat|correlat",
    ),
    bug(
        conv((1, 16, 9, 14), 13),
        "bias_per_channel_block",
        BF16,
        "the bias is added for each of the 2 blocks of input channels, so it counts twice",
        "bias",
    ),
    bug(
        conv((2, 8, 10, 11), 12, groups=2),
        "bias_group_offset",
        F32,
        "the bias lacks the group's offset, so filters 6..11 get the bias of filters 0..5",
        "bias",
    ),
    bug(
        causal(12, 110, 4),
        "halo_not_loaded",
        BF16,
        "a chunk of 32 steps does not load its halo, "
        "so its first 3 outputs lack the terms from the chunk before",
        f"halo|boundar|{MISSING}",
    ),
    bug(
        causal(20, 75, 4),
        "reads_previous_channel",
        F32,
        "steps before 0 are not masked, so the first 3 outputs read the end of the channel before",
        f"{PADDING}|wrap|previous",
    ),
    bug(
        Aten(
            aten.avg_pool2d.default,
            avg_pool,
            image((2, 5, 15, 17), **WINDOW, ceil_mode=False, count_include_pad=False),
        ),
        "padding_counted",
        BF16,
        "border windows are divided by 9, though count_include_pad is false",
        r"pad|divi[ds]|count",
    ),
    bug(
        Recorded(max_pool_reference, max_pool, image((2, 4, 17, 13), -1, **WINDOW)),
        "padded_with_zero",
        F32,
        "the padding is 0 and not -inf, so border windows of negative values give 0",
        r"padd|\binf|clamp|clip|negative|relu",
    ),
    bug(
        Recorded(max_pool_reference, max_pool, image((1, 6, 20, 22), **WINDOW)),
        "last_tap",
        BF16,
        "the loop over the 3 x 3 window ends one early, "
        "so its bottom right element is never compared",
        f"window|{MISSING}",
    ),
    bug(
        Aten(
            aten._adaptive_avg_pool2d.default,
            adaptive_avg_pool,
            image((2, 9, 17, 23), output_size=(5, 7)),
        ),
        "window_end_floored",
        F32,
        "the end of each window is rounded down and not up, so most lack their last row and column",
        f"floor|ceil|window|{MISSING}",
    ),
]
