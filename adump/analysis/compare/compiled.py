"""The sums of `sums.py` in one vectorised pass, compiled by Numba for each pair of types.

Only `fast.py` imports this. Each element is judged in float64, by the same operations as in
`ElementCheck.judge`. The compiler may reorder the sums, and nothing else.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from adump.analysis.compare.sums import Sums
from adump.analysis.compare.tolerance import Tolerance
from adump.model.dtypes import Array, DType

_TILE = 2048  # elements, which stay in the first cache while they are looked at again
# A modulus here is the root of two squares. That is a few roundings from NumPy's, as long as the
# squares do not vanish.
_MODULUS_DOUBT, _SMALLEST_PART = 1e-14, 1e-140
_NO_BOUND = np.empty(0)

_jit: Any = numba.njit
_helper: Any = numba.extending.register_jitable  # it stays a function, so a cache can name it
_compiling = threading.Lock()


def add_run(actual: Array, expected: Array, limit: Tolerance | Array) -> Sums | None:
    """As `sums.add_run`, and for bfloat16 too. The ULP are those of the narrower side."""
    if isinstance(limit, Tolerance):
        bound, rtol, atol = _NO_BOUND, limit.rtol, limit.atol
    else:
        bound, rtol, atol = limit, 0.0, 0.0
    with _compiling:
        kernel = _kernel(actual.dtype, expected.dtype, isinstance(limit, Tolerance))
    doubtful, *figures = kernel(_parts(actual), _parts(expected), bound, rtol, atol)
    found = Sums(*figures)
    return found if not doubtful and found.are_reliable(actual, expected, 8) else None


def _parts(values: Array) -> Array:
    """Real and imaginary parts in turn; bfloat16 as its bits, since Numba has no such type."""
    return values.view(np.uint16 if values.itemsize == 2 else values.real.dtype)


@_jit(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _plus(total: float, value: float) -> float:
    return total + value


@_jit(fastmath={"reassoc", "contract"})  # type: ignore[untyped-decorator]
def _plus_product(total: float, first: float, second: float) -> float:
    return total + first * second


# A NaN here would give any result, but it also reaches the sums, and the run is then dropped.
@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _larger(context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *values, flags=flags), *values, flags=flags)

    return numba.float64(numba.float64, numba.float64), generate


@_helper  # type: ignore[untyped-decorator]
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@_helper  # type: ignore[untyped-decorator]
def _as_it_is(value: Any) -> Any:
    return value


@_helper  # type: ignore[untyped-decorator]
def _double_ordinal(value: Any) -> Any:
    bits = np.float64(value).view(np.int64)
    return -(bits & 0x7FFF_FFFF_FFFF_FFFF) if bits < 0 else bits


@_helper  # type: ignore[untyped-decorator]
def _single_ordinal(value: Any) -> Any:
    bits = np.float32(value).view(np.int32)
    return np.int32(-(bits & 0x7FFF_FFFF)) if bits < 0 else bits


@_helper  # type: ignore[untyped-decorator]
def _bfloat16_ordinal(value: Any) -> Any:
    bits = np.float32(value).view(np.int32)
    size = np.int32(np.int32((bits & 0x7FFF_FFFF) + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return np.int32(-size) if bits < 0 else size


@cache
def _kernel(actual_type: DType, expected_type: DType, by_tolerance: bool) -> Callable[..., Any]:
    sides = [_parts(np.empty(0, dtype)).dtype for dtype in (actual_type, expected_type)]
    load_actual, load_expected = (
        _from_bfloat16 if side.itemsize == 2 else _as_it_is for side in sides
    )
    narrower = min(side.itemsize for side in sides)
    ordinal = {2: _bfloat16_ordinal, 4: _single_ordinal, 8: _double_ordinal}[narrower]
    unsigned = np.uint64 if narrower == 8 else np.uint32
    is_complex = actual_type.kind == "c"
    parts = 2 if is_complex else 1

    def kernel(actual: Array, expected: Array, bound: Array, rtol: float, atol: float) -> Any:
        doubtful: Any = 0
        mismatched: Any = 0
        worst = 0
        max_error = total = offset = offset_imag = aa = ee = dd = ae = largest = 0.0
        worst_ratio = worst_error = 0.0
        ulp = unsigned(0)
        ratios, errors = np.empty(_TILE), np.empty(_TILE)
        for start in range(0, actual.size // parts, _TILE):
            got = actual[parts * start : parts * (start + _TILE)]
            due = expected[parts * start : parts * (start + _TILE)]
            limits = bound[start : start + _TILE]
            tile_ratio = tile_error = 0.0
            for i in range(got.size // parts):
                a = np.float64(load_actual(got[parts * i]))
                e = np.float64(load_expected(due[parts * i]))
                d = a - e
                error, size = abs(d), abs(e)
                offset = _plus(offset, d)
                aa, ee = _plus_product(aa, a, a), _plus_product(ee, e, e)
                dd, ae = _plus_product(dd, d, d), _plus_product(ae, a, e)
                if is_complex:
                    a_imag, e_imag = np.float64(got[2 * i + 1]), np.float64(due[2 * i + 1])
                    d_imag = a_imag - e_imag
                    offset_imag = _plus(offset_imag, d_imag)
                    aa, ee = _plus_product(aa, a_imag, a_imag), _plus_product(ee, e_imag, e_imag)
                    dd, ae = _plus_product(dd, d_imag, d_imag), _plus_product(ae, a_imag, e_imag)
                    error, size = error + abs(d_imag), size + abs(e_imag)
                    doubtful += (error > 0) & (error < _SMALLEST_PART)
                    doubtful += (size > 0) & (size < _SMALLEST_PART)
                    error = np.float64(math.sqrt(d * d + d_imag * d_imag))
                    size = np.float64(math.sqrt(e * e + e_imag * e_imag))
                if by_tolerance:
                    allowed = rtol * size + atol
                    largest = _larger(largest, size)
                else:
                    allowed = limits[i]
                mismatched += error > allowed
                ratio = error / allowed
                ratio = ratio if ratio > 0 else np.float64(0)  # also for 0 / 0, or a bound of NaN
                if is_complex:
                    doubtful += abs(ratio - 1) < _MODULUS_DOUBT
                total = _plus(total, error)
                ratios[i], errors[i] = ratio, error
                tile_ratio, tile_error = _larger(tile_ratio, ratio), _larger(tile_error, error)
            if not aa + ee < np.inf:
                doubtful = 1
                break
            max_error = _larger(max_error, tile_error)
            if tile_ratio > worst_ratio or (tile_ratio == np.inf and tile_error > worst_error):
                for i in range(got.size // parts):
                    larger = ratios[i] == np.inf and errors[i] > worst_error
                    if ratios[i] > worst_ratio or larger:
                        worst, worst_ratio, worst_error = start + i, ratios[i], errors[i]
            if by_tolerance:
                for i in range(got.size):
                    first, second = ordinal(load_actual(got[i])), ordinal(load_expected(due[i]))
                    steps = unsigned(unsigned(max(first, second)) - unsigned(min(first, second)))
                    ulp = steps if steps > ulp else ulp
        signed = complex(offset, offset_imag)
        return doubtful, mismatched, worst, max_error, total, signed, aa, ee, dd, ae, largest, ulp

    types: Any = numba.types
    arrays = [
        types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)
        for dtype in (*sides, _NO_BOUND.dtype)
    ]
    signature = (*arrays, types.float64, types.float64)
    # Numba's cache has a file for each name. Processes that shared one could mix up their entries.
    kernel.__qualname__ = f"kernel_{actual_type.name}_{expected_type.name}_{by_tolerance}"
    compiled = _jit(nogil=True, error_model="numpy")(kernel)
    with contextlib.suppress(RuntimeError):  # no folder can be written to
        compiled.enable_caching()
    function: Callable[..., Any] = compiled.compile(signature)
    return function
