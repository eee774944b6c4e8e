"""What the user says of a source: --dtype, --shape, --axes and --follow-links."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.errors import AdumpError, invalid, suggestion
from adump.model.limits import MAX_RANK
from adump.model.validation import integer

T = TypeVar("T")

ANY = ""  # the key of a value that names no tensor
AXIS_ORDERS = ("NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC")
_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
}


@dataclass(frozen=True, slots=True)
class Overrides:
    """Each mapping is keyed by a tensor (such as `input0`, or a raw file's stem) or by `ANY`."""

    dtypes: Mapping[str, str]
    shapes: Mapping[str, Shape]
    axes: Mapping[str, tuple[str, ...]]
    follow_links: bool = False

    @classmethod
    def parse(
        cls, dtype: Any = None, shape: Any = None, axes: Any = None, follow_links: bool = False
    ) -> "Overrides":
        return cls(
            _by_key(dtype, _dtype), _by_key(shape, _shape), _by_key(axes, _axes), follow_links
        )

    def dtype(self, key: str) -> str | None:
        return self.dtypes.get(key, self.dtypes.get(ANY))

    def shape(self, key: str) -> Shape | None:
        return self.shapes.get(key, self.shapes.get(ANY))


def fit_shape(shape: Shape, count: int) -> Shape:
    """`shape`, with its -1 made as long as `count` elements allow."""
    known = math.prod(length for length in shape if length >= 0)
    return tuple(count // (known or 1) if length < 0 else length for length in shape)


def _by_key(given: Any, parse: Callable[[Any], T]) -> dict[str, T]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {str(key): parse(value) for key, value in given.items()}
    if not isinstance(given, str):
        return {ANY: parse(given)}
    items = (item.rpartition("=") for item in re.split(r",(?=[^,=]+=)", given))
    return {key.strip(): parse(value.strip()) for key, _, value in items}


def _dtype(given: Any) -> str:
    if isinstance(given, np.dtype | type):
        if (dtype := np.dtype(given)).byteorder == ">":
            raise invalid("dtype", given, "little-endian")
        return dtypes.name_of(dtype)
    name = str(given).lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in dtypes.ITEMSIZES:
        raise AdumpError(
            f"dtype is {given!r}, but must be a name such as float16, or several such as "
            f"input0=float16,output0=float32.{suggestion(name, dtypes.ITEMSIZES)}"
        )
    return name


def _shape(given: Any) -> Shape:
    allowed = f"up to {MAX_RANK} lengths such as 2,3 or 2x-1, or several such as input0=2x3"
    lengths = given if isinstance(given, Iterable) else [given]
    if isinstance(given, str):
        words = re.split(r"\s*[,xX]\s*|\s+", given.strip("()[], "))
        if words != [""] and not all(re.fullmatch(r"-1|[0-9]{1,18}", word) for word in words):
            raise invalid("shape", given, allowed)
        lengths = [int(word) for word in words if word]
    shape = tuple(integer("a length in shape", length, -1) for length in lengths)
    if len(shape) > MAX_RANK or shape.count(-1) > 1:
        raise invalid("shape", given, allowed)
    return shape


def _axes(given: Any) -> tuple[str, ...]:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    orders = tuple(word.strip().upper() for word in text.split(","))
    if not set(orders) <= set(AXIS_ORDERS):
        raise invalid("axes", given, f"among {', '.join(AXIS_ORDERS)}")
    return orders
