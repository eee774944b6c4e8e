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
_BEYOND_A_TIE = 1 + 1e-15  # so that an element as bad as the worst does not look worse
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
def _real_at(values: Any, index: int) -> Any:
    return np.float64(values[index]), 0.0


@_helper  # type: ignore[untyped-decorator]
def _bfloat16_at(bits: Any, index: int) -> Any:
    return np.float64(np.uint32(bits[index] << 16).view(np.float32)), 0.0


@_helper  # type: ignore[untyped-decorator]
def _complex_at(parts: Any, index: int) -> Any:
    return np.float64(parts[2 * index]), np.float64(parts[2 * index + 1])


@_helper  # type: ignore[untyped-decorator]
def _magnitude(real: float, zero: float) -> float:
    return abs(real)


@_helper  # type: ignore[untyped-decorator]
def _modulus(real: float, imag: float) -> float:
    return math.sqrt(real * real + imag * imag)


@_helper  # type: ignore[untyped-decorator]
def _is_tiny(real: float, imag: float) -> bool:
    size = abs(real) + abs(imag)
    return (size > 0) & (size < _SMALLEST_PART)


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


@_helper  # type: ignore[untyped-decorator]
def _apart(first: Any, second: Any) -> Any:
    """Unsigned, so that it wraps around to exactly the right value."""
    return np.uint64(max(first, second)) - np.uint64(min(first, second))


@cache
def _kernel(actual_type: DType, expected_type: DType, by_tolerance: bool) -> Callable[..., Any]:
    sides = [_parts(np.empty(0, dtype)).dtype for dtype in (actual_type, expected_type)]
    narrower = min(side.itemsize for side in sides)
    ordinal = {2: _bfloat16_ordinal, 4: _single_ordinal, 8: _double_ordinal}[narrower]
    unsigned = np.uint64 if narrower == 8 else np.uint32
    is_complex = actual_type.kind == "c"
    parts, modulus = (2, _modulus) if is_complex else (1, _magnitude)
    squares_can_vanish = is_complex and any(side.itemsize == 8 for side in sides)
    actual_part, expected_part = (_bfloat16_at if s.itemsize == 2 else _real_at for s in sides)
    actual_at, expected_at = (_complex_at,) * 2 if is_complex else (actual_part, expected_part)

    def kernel(actual: Array, expected: Array, bound: Array, rtol: float, atol: float) -> Any:
        doubtful: Any = False
        mismatched: Any = 0
        worst = 0
        max_error = total = offset = offset_imag = aa = ee = dd = ae = largest = 0.0
        worst_ratio = worst_error = 0.0
        ulp = unsigned(0)
        for start in range(0, actual.size // parts, _TILE):
            got = actual[parts * start : parts * (start + _TILE)]
            due = expected[parts * start : parts * (start + _TILE)]
            limits = bound[start : start + _TILE]
            tile_error, to_beat = 0.0, worst_ratio * _BEYOND_A_TIE
            has_worse: Any = False
            # Three loops, since one would need more vector registers than AVX2 has.
            for i in range(got.size):
                a, e = actual_part(got, i)[0], expected_part(due, i)[0]
                aa, ee = _plus_product(aa, a, a), _plus_product(ee, e, e)
                dd, ae = _plus_product(dd, a - e, a - e), _plus_product(ae, a, e)
            for i in range(got.size if by_tolerance else 0):
                a, e = actual_part(got, i)[0], expected_part(due, i)[0]
                ulp = max(ulp, unsigned(_apart(ordinal(a), ordinal(e))))
            for i in range(got.size // parts):
                a, a_imag = actual_at(got, i)
                e, e_imag = expected_at(due, i)
                d, d_imag = a - e, a_imag - e_imag
                error, size = modulus(d, d_imag), modulus(e, e_imag)
                allowed = rtol * size + atol if by_tolerance else limits[i]
                mismatched += error > allowed
                has_worse |= error > to_beat * allowed
                total, offset = _plus(total, error), _plus(offset, d)
                tile_error = _larger(tile_error, error)
                if by_tolerance:
                    largest = _larger(largest, size)
                if is_complex:
                    offset_imag = _plus(offset_imag, d_imag)
                    doubtful |= abs(error - allowed) < _MODULUS_DOUBT * error
                if squares_can_vanish:
                    doubtful |= _is_tiny(d, d_imag) | (by_tolerance & _is_tiny(e, e_imag))
            if not aa + ee < np.inf:
                doubtful = True
                break
            max_error = _larger(max_error, tile_error)
            # Dividing is slow, so only a tile that holds a worse element is searched for it.
            if has_worse or (worst_ratio == np.inf and tile_error > worst_error):
                for i in range(got.size // parts):
                    a, a_imag = actual_at(got, i)
                    e, e_imag = expected_at(due, i)
                    error, size = modulus(a - e, a_imag - e_imag), modulus(e, e_imag)
                    ratio = error / (rtol * size + atol if by_tolerance else limits[i])
                    if ratio > worst_ratio or (ratio == np.inf and error > worst_error):
                        worst, worst_ratio, worst_error = start + i, ratio, error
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
