"""The narrower types that a value may have passed through."""

from collections.abc import Callable, Iterator
from functools import partial

from adump.model import dtypes
from adump.model.dtypes import Array

Convert = Callable[[Array], Array]

KIND = "lower precision"
PREFIX = "computed in lower precision: "
ALIKE = "float16 or TF32"  # they round alike within float16's range
_NAMES = ("bfloat16", "float16", "tf32", "float8_e4m3fn", "float8_e5m2", "float32")


def narrower(unit: float) -> list[str]:
    """The types that round more coarsely than `unit`."""
    return [name for name in _NAMES if 0 < unit < dtypes.precision(name).unit]


def rounded(name: str, values: Array) -> Array:
    return dtypes.round_to(values, name)


def truncated(name: str, values: Array) -> Array:
    return dtypes.truncate_to(values, name)


def conversions(unit: float, *, outputs: bool = False) -> Iterator[tuple[str, Convert]]:
    """Each way through a narrower type, and the words for it."""
    names = narrower(unit)
    for name in names:
        shown = {"tf32": "TF32", "float16": name if outputs else ALIKE}.get(name, name)
        yield f"rounded to {shown}", partial(rounded, name)
    for name, shown in (("tf32", "TF32"), ("bfloat16", "bfloat16")):
        if name in names:
            yield f"truncated to {shown}", partial(truncated, name)
    if unit > dtypes.precision("float16").unit:
        yield "held in float16, where it overflows or underflows", partial(rounded, "float16")
