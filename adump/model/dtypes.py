"""Element types by name: NumPy's own, those of ml_dtypes, and two that only dumps have.

`hifloat8` is Ascend's 8-bit float, which is read as float32. `bytes` stands for data of a type
that adump cannot decode, and is read as uint8.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from adump.model.codes import UNSUPPORTED_DTYPE
from adump.model.errors import AdumpError, suggestion

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

HIFLOAT8 = "hifloat8"
BYTES = "bytes"

# "float128" means x87's padded 80 bits on x86 and IEEE's 128 on aarch64, so each has a name.
_LONG = {
    63: {"float80": "longdouble", "complex160": "clongdouble"},
    112: {"float128": "longdouble", "complex256": "clongdouble"},
}.get(np.finfo(np.longdouble).nmant, {})

_NUMPY = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"complex{bits}": bits // 8 for bits in (64, 128)},
}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e5m3fnu")
_ML_DTYPES = {
    "bfloat16": 2,
    "complex32": 4,
    "bcomplex32": 4,
    **{f"float8_{kind}": 1 for kind in (*_FLOAT8, "e8m0fnu")},
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"), 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in (1, 2, 4)},
}
_EXTENDED = {"float80": 16, "float128": 16, "complex160": 32, "complex256": 32}
_PARTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
    "complex160": "float80",
    "complex256": "float128",
}
ITEMSIZES = {**_NUMPY, **_ML_DTYPES, **_EXTENDED, HIFLOAT8: 1, BYTES: 1}


@dataclass(frozen=True, slots=True)
class Precision:
    """A floating type's precision: `unit` is its unit roundoff, `tiny` its smallest subnormal."""

    name: str
    bits: int
    unit: float
    tiny: float
    largest: float


_PRECISIONS = {
    "tf32": Precision("tf32", 19, 2.0**-11, 2.0**-136, 3.4011621342146535e38),
    HIFLOAT8: Precision(HIFLOAT8, 8, 2.0**-4, 2.0**-22, 2.0**15),
}


@cache
def name_of(dtype: DType) -> str:
    """adump's name for a NumPy dtype, whatever its byte order."""
    name = next((ours for ours, theirs in _LONG.items() if dtype.type is np.dtype(theirs).type), "")
    name = name or dtype.name
    if name not in ITEMSIZES:
        raise AdumpError(f"{dtype} is not a numeric dtype", UNSUPPORTED_DTYPE)
    return name


@cache
def stored_dtype(name: str) -> DType:
    """The dtype that views a tensor's stored bytes."""
    if name in (HIFLOAT8, BYTES):
        return np.dtype(np.uint8)
    if name in _NUMPY or name in _LONG:
        return np.dtype(_LONG.get(name, name))
    if name in _ML_DTYPES:
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            dtype: DType = np.dtype(getattr(ml_dtypes, name))
            return dtype
    if name in ITEMSIZES:
        raise AdumpError(f"this platform's NumPy and ml_dtypes have no {name}", UNSUPPORTED_DTYPE)
    raise AdumpError(f"{name!r} is not a dtype.{suggestion(name, ITEMSIZES)}", UNSUPPORTED_DTYPE)


def hdf5_dtype(name: str, big_endian: bool = False) -> DType:
    """The dtype in an HDF5 file: the type itself, or an unsigned integer if HDF5 lacks it."""
    known = name in _NUMPY or name in _LONG
    dtype = stored_dtype(name) if known else np.dtype(f"u{min(ITEMSIZES[name], 8)}")
    return dtype.newbyteorder(">" if big_endian else "<")


def read_dtype(name: str) -> DType:
    """The dtype of the arrays that reading returns."""
    return np.dtype(np.float32) if name == HIFLOAT8 else stored_dtype(name)


def decode(stored: Array, name: str) -> Array:
    """Turn an array of `stored_dtype(name)` into one of `read_dtype(name)`."""
    return np.asarray(hifloat8_values()[stored]) if name == HIFLOAT8 else stored


def is_complex(name: str) -> bool:
    return name in _PARTS


def is_floating(name: str) -> bool:
    """Whether this is a floating-point type, real or complex."""
    return "float" in name or name in _PARTS


def part_name(name: str) -> str:
    """The type of a complex type's real part. Any other type is returned unchanged."""
    return _PARTS.get(name, name)


@cache
def precision(name: str) -> Precision:
    """The precision of a floating type, or of "tf32"."""
    name = part_name(name)
    if name in _PRECISIONS:
        return _PRECISIONS[name]
    if not is_floating(name):
        known = [*_PRECISIONS, *filter(is_floating, ITEMSIZES)]
        raise AdumpError(
            f"{name!r} is not a floating type.{suggestion(name, known)}", UNSUPPORTED_DTYPE
        )
    dtype = stored_dtype(name)
    if name in _ML_DTYPES:
        import ml_dtypes

        info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        limits = float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    return Precision(name, info.bits, *limits)


def wide_dtype(*names: str) -> DType:
    """float64, or the complex or extended type that these types need."""
    extended = any(name in _EXTENDED for name in names)
    if any(map(is_complex, names)):
        return np.dtype(np.clongdouble if extended else np.complex128)
    return np.dtype(np.longdouble if extended else np.float64)


def widen(array: Array) -> Array:
    """A floating array in float64 or complex128; any other array as it is."""
    name = name_of(array.dtype)
    with np.errstate(invalid="ignore"):  # a signalling NaN is data here
        return array.astype(wide_dtype(name), copy=False) if is_floating(name) else array


def fits_float32(name: str) -> bool:
    """Whether float32 holds every value of this type, or of its parts."""
    return ITEMSIZES[part_name(name)] <= 2 or part_name(name) == "float32"


def converted(flat: Array, dtype: DType) -> Array:
    """A flat array in `dtype`, contiguous and aligned. It is copied only if it must be."""
    if flat.dtype == np.float16 or (flat.itemsize == 1 and name_of(flat.dtype) in _ML_DTYPES):
        # These types' own casts are slower than a table.
        return _every_value(flat.dtype, dtype).take(flat.view(f"u{flat.itemsize}"))
    return flat.astype(dtype, order="C", copy=not flat.flags.aligned)


@cache
def _every_value(stored: DType, dtype: DType) -> Array:
    codes = np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}")
    with np.errstate(invalid="ignore"):  # some codes are signalling NaNs
        return codes.view(stored).astype(dtype)


def round_to(array: Array, name: str) -> Array:
    """A floating array rounded to the precision `name`, and widened again."""
    wide = widen(array)
    if wide.dtype.kind == "c":
        rounded = np.empty_like(wide)
        rounded.real, rounded.imag = round_to(wide.real, name), round_to(wide.imag, name)
        return rounded
    with np.errstate(all="ignore"):
        if name == "tf32":
            fraction, exponent = np.frexp(wide)
            return np.asarray(np.ldexp(np.rint(fraction * 2048) / 2048, exponent))
        return wide.astype(stored_dtype(part_name(name))).astype(wide.dtype)


def truncate_to(array: Array, name: str) -> Array:
    """Like `round_to`, but with the low bits of the mantissa dropped, as from float32."""
    if array.dtype.kind == "c":
        return np.asarray(truncate_to(array.real, name) + 1j * truncate_to(array.imag, name))
    fraction, exponent = np.frexp(round_to(array, "float32"))
    unit = precision(name).unit
    return np.asarray(np.ldexp(np.trunc(fraction / unit) * unit, exponent))


@cache
def hifloat8_values() -> Array:
    """The float32 value of each of HiFloat8's 256 codes."""
    widths = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}

    def magnitude(bits: str) -> float:
        prefix = next((prefix for prefix in widths if bits.startswith(prefix)), None)
        if prefix is None:
            return 2.0 ** (int(bits, 2) - 23)
        end = len(prefix) + widths[prefix]
        field, fraction = bits[len(prefix) : end], bits[end:]
        exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
        return math.ldexp(1 + int(fraction, 2) / 2 ** len(fraction), exponent)

    positive = [magnitude(f"{code:07b}") for code in range(128)]
    values = np.array(positive + [-value for value in positive], np.float32)
    values[[0x00, 0x80, 0x6F, 0xEF]] = 0, np.nan, np.inf, -np.inf
    return values
