"""Coefficients that interpolate a channel from its reference symbols to the rest of a slot.

Each maker returns complex64 [batch, L, R] for R reference symbols at `positions`. The L target
symbols are all the others of a 14-symbol slot, unless `symbols` names them.
"""

import math
from collections.abc import Sequence

import numpy as np

from adump.kernels.interp.shapes import SLOT_SYMBOLS
from adump.model.dtypes import Array
from adump.model.errors import invalid
from adump.model.validation import integer

SYMBOL_SECONDS = 0.5e-3 / SLOT_SYMBOLS  # at a subcarrier spacing of 30 kHz
_BESSEL_POINTS = 256


def nearest_coefficients(
    positions: Sequence[int], batch: int = 1, *, symbols: Sequence[int] | None = None
) -> Array:
    """Copy the nearest reference symbol, and the earlier one in a tie."""
    known, targets = _grid(positions, symbols)
    nearest = np.abs(targets[:, None] - known).argmin(axis=1)
    return _batched(np.eye(known.size)[nearest], batch)


def linear_coefficients(
    positions: Sequence[int],
    batch: int = 1,
    *,
    symbols: Sequence[int] | None = None,
    extrapolate: bool = True,
) -> Array:
    """Join neighbouring reference symbols by lines. Past the outer ones the lines go on, or with
    `extrapolate=False` the edge value is held."""
    known, targets = _grid(positions, symbols, least=2)
    left = (np.searchsorted(known, targets) - 1).clip(0, known.size - 2)
    share = (targets - known[left]) / (known[left + 1] - known[left])
    share = (share if extrapolate else share.clip(0, 1))[:, None]
    unit = np.eye(known.size)
    return _batched((1 - share) * unit[left] + share * unit[left + 1], batch)


def wiener_coefficients(
    positions: Sequence[int],
    doppler_hz: float,
    noise_variance: float,
    batch: int = 1,
    *,
    symbols: Sequence[int] | None = None,
    symbol_seconds: float = SYMBOL_SECONDS,
) -> Array:
    """The linear estimate with the least mean square error, for a Jakes channel of unit power."""
    known, targets = _grid(positions, symbols)
    settings = {
        "doppler_hz": doppler_hz,
        "noise_variance": noise_variance,
        "symbol_seconds": symbol_seconds,
    }
    for name, value in settings.items():
        if not 0 <= value < math.inf:
            raise invalid(name, value, "finite and not negative")
    if doppler_hz * symbol_seconds > 1:
        raise invalid("doppler_hz", doppler_hz, "at most one cycle per symbol")

    def correlation(rows: Array) -> Array:
        return _bessel_j0(2 * np.pi * doppler_hz * symbol_seconds * (rows[:, None] - known))

    observed = correlation(known) + noise_variance * np.eye(known.size)
    return _batched(correlation(targets) @ np.linalg.pinv(observed, hermitian=True), batch)


def _bessel_j0(z: Array) -> Array:
    """Bessel's integral. Its integrand is periodic, so the midpoint rule is exact to rounding."""
    angles = (np.arange(_BESSEL_POINTS) + 0.5) * np.pi / _BESSEL_POINTS
    values: Array = np.cos(z[..., None] * np.sin(angles)).mean(axis=-1)
    return values


def _grid(
    positions: Sequence[int], symbols: Sequence[int] | None, least: int = 1
) -> tuple[Array, Array]:
    positions = sorted(positions) if isinstance(positions, set | frozenset) else positions
    known = [integer("a position", item, 0, SLOT_SYMBOLS - 1) for item in positions]
    if len(known) < least or known != sorted(set(known)):
        raise invalid("positions", known, f"at least {least}, and rising")
    if symbols is None:
        symbols = [symbol for symbol in range(SLOT_SYMBOLS) if symbol not in known]
    targets = [integer("a symbol", item, 0, SLOT_SYMBOLS - 1) for item in symbols]
    return np.array(known), np.array(targets, int)


def _batched(weights: Array, batch: int) -> Array:
    return np.repeat(weights.astype(np.complex64)[None], integer("batch", batch, 1), axis=0)
