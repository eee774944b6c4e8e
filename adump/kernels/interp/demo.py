"""The demo: a fading 5G channel, interpolated by a good kernel and by a faulty one."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from adump.builders.capturing import capture
from adump.builders.info_builder import OperatorInfoBuilder
from adump.kernels.interp import shapes
from adump.kernels.interp.coefficients import SYMBOL_SECONDS, wiener_coefficients
from adump.model.dtypes import Array
from adump.model.records import TensorType

SUBCARRIERS = 273 * 12
FAULTY_SLOT = 2
DESCRIPTION = (
    "Four slots of a fading 5G channel (273 resource blocks) are interpolated from their reference "
    "symbols, once by a good kernel and once by one that only handles a batch per core."
)

_SLOTS = [(8, (2, 11)), (16, (2, 5, 8, 11)), (64, (2, 11)), (4, (2, 3, 10, 11))]
_DOPPLER_HZ, _NOISE_VARIANCE, _DELAY_SPREAD, _SPACING_HZ = 300.0, 0.01, 300e-9, 30e3
_PATHS = 24
_CORES = 40

Kernel = Callable[[Array, Array, Array], object]


def fading_channel(rng: np.random.Generator, batch: int, symbols: tuple[int, ...]) -> Array:
    """Noisy estimates [batch, symbol, subcarrier] of unit-power channels of scattered paths."""
    size = (batch, _PATHS)
    gains = (rng.normal(size=size) + 1j * rng.normal(size=size)) / np.sqrt(2 * _PATHS)
    shifts = _DOPPLER_HZ * np.cos(rng.uniform(0, 2 * np.pi, size))
    delays = rng.exponential(_DELAY_SPREAD, size)
    times = np.array(symbols)[:, None] * SYMBOL_SECONDS
    over_time = gains[:, None] * np.exp(2j * np.pi * shifts[:, None] * times)
    over_band = np.exp(-2j * np.pi * delays[..., None] * np.arange(SUBCARRIERS) * _SPACING_HZ)
    channel = over_time @ over_band
    noise = rng.normal(0, np.sqrt(_NOISE_VARIANCE / 2), (2, *channel.shape))
    return np.asarray(channel + noise[0] + 1j * noise[1], np.complex64)


def good_kernel(x: Array, coefficient: Array, out: Array) -> None:
    """Each core takes a batch, and then moves on to the next round."""
    for offset in range(0, len(x), _CORES):
        rows = slice(offset, offset + _CORES)
        np.matmul(coefficient[rows], x[rows], out=out[rows])


def faulty_kernel(x: Array, coefficient: Array, out: Array) -> None:
    """The offset never advances, which shows only with more batches than cores."""
    for _ in range(0, len(x), _CORES):
        rows = slice(0, _CORES)
        np.matmul(coefficient[rows], x[rows], out=out[rows])


def capture_slots(path: Path, kernel: Kernel) -> None:
    rng = np.random.default_rng(0)
    with capture(path, overwrite=True) as recorder:
        recorder.annotate({"demo": True})
        for slot, (batch, positions) in enumerate(_SLOTS):
            x = fading_channel(rng, batch, positions)
            coefficient = wiener_coefficients(positions, _DOPPLER_HZ, _NOISE_VARIANCE, batch)
            out = np.zeros(shapes.output_shape(x.shape, coefficient.shape), np.complex64)
            builder = (
                OperatorInfoBuilder(shapes.OP_TYPE, f"slot{slot}/interp")
                .task(device_id=0, task_id=slot, stream_id=1)
                .tensor(x, TensorType.INPUT, name="x", axes=shapes.X_AXES)
                .tensor(coefficient, TensorType.INPUT, args_offset=1, name="coefficient")
                .tensor(out, TensorType.OUTPUT, args_offset=2, name="out", axes=shapes.OUTPUT_AXES)
                .additional_info("block_dim", str(_CORES))
            )
            with recorder.op(builder.build()):
                kernel(x, coefficient, out)
