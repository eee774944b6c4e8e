"""Convolution and pooling: operators that slide a window over an image."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from adump.kernels.references.onnx.definitions.activations import activated
from adump.kernels.references.onnx.definitions.table import ONNX, defines, plus, uncovered
from adump.model.dtypes import Array


class Window:
    """Where a window falls on an image of [batch, channel, *space], by ONNX's attributes."""

    def __init__(
        self,
        shape: Sequence[int],
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> None:
        sizes, rank = np.array(shape[2:]), len(shape) - 2
        self.kernel = tuple(kernel_shape)
        self._strides = np.array(strides or [1] * rank)
        self._dilations = np.array(dilations or [1] * rank)
        reach = (np.array(self.kernel) - 1) * self._dilations + 1
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            needed = np.maximum((-(-sizes // self._strides) - 1) * self._strides + reach - sizes, 0)
            before = (needed + (auto_pad == "SAME_LOWER")) // 2
            after = needed - before
        elif auto_pad not in ("NOTSET", "") and (auto_pad != "VALID" or any(pads)):
            raise uncovered(f"auto_pad={auto_pad!r} with pads={pads}")
        room = sizes + before + after - reach
        self.counts = room // self._strides + 1
        if ceil_mode:  # one more window may overhang, unless it would start in the padding
            self.counts = -(-room // self._strides) + 1
            self.counts -= (self.counts - 1) * self._strides >= sizes + before
            if auto_pad == "VALID" and (self.counts != room // self._strides + 1).any():
                raise uncovered("ceil_mode with auto_pad='VALID', which runtimes read differently")
        overhang = np.maximum((self.counts - 1) * self._strides - room, 0)
        self._pads = [(0, 0), (0, 0), *zip(before, after, strict=True)]
        self._overhang = [(0, 0), (0, 0), *((0, n) for n in overhang)]

    def taps(self, x: Array, padding: Any = 0, beyond: Any = 0) -> Iterator[Array]:
        """For each place in the window, what it sees at every position of the window."""
        x = np.pad(x, self._pads, constant_values=padding)
        x = np.pad(x, self._overhang, constant_values=beyond)
        for tap in np.ndindex(self.kernel):
            starts = tap * self._dilations
            stops = starts + self.counts * self._strides
            yield x[:, :, *map(slice, starts, stops, self._strides)]


@defines("FusedConv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    kernel_shape: Sequence[int] = (),
    **placement: Any,
) -> Array:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise uncovered("a kernel_shape that is not the weights'")
    window = Window(x.shape, kernel_shape=w.shape[2:], **placement)
    filters = np.moveaxis(w.reshape(group, len(w) // group, w.shape[1], -1), -1, 0)
    by_group = (len(x), group, w.shape[1], math.prod(window.counts))
    y = sum(
        np.ascontiguousarray(weights) @ seen.reshape(by_group)
        for weights, seen in zip(filters, window.taps(x), strict=True)
    )
    y = np.reshape(y, (len(x), len(w), *window.counts))
    bias = None if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))
    return activated(plus(y, bias, addend), activation, activation_params)


@defines("ConvTranspose", ONNX)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """Each input element adds a copy of the filter to the output, whose edges are then cut."""
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise uncovered("a kernel_shape that is not the weights'")
    sizes, rank = np.array(x.shape[2:]), x.ndim - 2
    steps, gaps = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
    whole = (sizes - 1) * steps + (np.array(w.shape[2:]) - 1) * gaps + 1 + (output_padding or 0)
    before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
    if output_shape or auto_pad.startswith("SAME"):
        cut = whole - (output_shape or sizes * steps)
        if (cut < 0).any() and not output_shape:
            raise uncovered(f"auto_pad={auto_pad!r} with strides longer than the filter")
        before = np.maximum(cut + (auto_pad != "SAME_UPPER"), 0) // 2
        after = cut - before
    y = np.zeros((len(x), group * w.shape[1], *(whole - np.minimum(after, 0))), x.dtype)
    by_group = x.reshape(len(x), group, len(w) // group, math.prod(sizes))
    for tap in np.ndindex(w.shape[2:]):
        weights = w[:, :, *tap].reshape(group, -1, w.shape[1]).swapaxes(1, 2)
        reached = y[:, :, *map(slice, tap * gaps, tap * gaps + sizes * steps, steps)]
        reached += (np.ascontiguousarray(weights) @ by_group).reshape(reached.shape)
    y = y[:, :, *map(slice, before, whole - after)]
    return plus(y, None if bias is None else bias.reshape(-1, *[1] * rank))


@defines("AveragePool", ONNX)
def average_pool(x: Array, *, count_include_pad: int = 0, **placement: Any) -> Array:
    window = Window(x.shape, **placement)
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    return np.asarray(sum(window.taps(x)) / sum(window.taps(ones, bool(count_include_pad))))


@defines("LpPool", ONNX)
def lp_pool(x: Array, *, p: float = 2, **placement: Any) -> Array:
    return np.asarray(sum(Window(x.shape, **placement).taps(np.abs(x) ** p)) ** (1 / p))


@defines("MaxPool", ONNX)
def max_pool(x: Array, *, storage_order: int = 0, **placement: Any) -> tuple[Array, Array]:
    """Each window's largest value, and its first place in the flattened input."""
    window = Window(x.shape, **placement)
    places = np.arange(x.size).reshape(x.shape)
    if storage_order:  # each image is counted by columns
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(
            0, 1, *range(x.ndim)[:1:-1]
        )
    taps = zip(window.taps(x), window.taps(places, -1, -1), strict=True)
    largest, found = next(taps)
    for seen, at in taps:
        # A NaN counts as the largest, and padding never does.
        better = (at >= 0) & ((found < 0) | ~(seen <= largest) & ~np.isnan(largest))
        largest, found = np.where(better, seen, largest), np.where(better, at, found)
    if (found < 0).any():
        raise uncovered("a window that sees only padding")
    return largest, found


@defines("NhwcMaxPool")
def max_pool_channels_last(x: Array, **placement: Any) -> Array:
    return np.moveaxis(max_pool(np.moveaxis(x, -1, 1), **placement)[0], 1, -1)
