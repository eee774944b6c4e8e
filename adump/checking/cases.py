"""The inputs of one trial: what describes them, and their values and strides."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array
from adump.model.errors import invalid
from adump.model.records import Place
from adump.model.tensor import Tensor

NORMAL, CONTIGUOUS = "normal", "contiguous"
PARTLY_ZERO, ZERO_ROWS, EXTREME = "partly zero", "zero in rows", "extreme"
WITH_ZEROS = (PARTLY_ZERO, ZERO_ROWS)
EDGE_VALUES = (*WITH_ZEROS, EXTREME)  # for which a reference may have no one right answer
VALUES = (NORMAL, "positive", "large", "tiny", "far above zero", "far below zero", *EDGE_VALUES)
LAYOUTS = (CONTIGUOUS, "transposed", "strided", "padded", "unaligned")
BROADCAST = "broadcast"  # along the last axis, as the gradient of a sum is
_FORM = 'axes for each input, as in "m k, k n", "n 3 -> n" or "n, m:int32"'
_ROW_PADDING = 3
_LARGEST_INTEGER = {NORMAL: 8, "tiny": 1}
_ZEROS_SHARE, _LIMITS_SHARE = 0.25, 0.2  # of the elements that are zero, or an end of their range


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, int]
    dtype: str
    values: str
    layouts: Mapping[str, str]  # by the tensors' names
    seed: int

    def resized(self, **sizes: int) -> "Case":
        return replace(self, sizes={**self.sizes, **sizes})

    @property
    def key(self) -> tuple[Any, ...]:
        return (*self.sizes.values(), self.dtype, self.values, *self.layouts.values(), self.seed)

    def __str__(self) -> str:
        parts = [f"{axis} = {size}" for axis, size in self.sizes.items()] + [self.dtype]
        if self.values != NORMAL:
            parts.append(f"values {self.values}")
        parts += [
            f"{name} {layout}" for name, layout in self.layouts.items() if layout != CONTIGUOUS
        ]
        return ", ".join(parts)


@dataclass(frozen=True)
class Operand:
    """One tensor of a signature such as "m k, k n -> m n"."""

    axes: tuple[str, ...]  # names, or numbers for fixed lengths
    dtype: str = ""  # if it is not the trial's

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in self.axes)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()

    @classmethod
    def parse(cls, text: Any) -> "Signature":
        if not isinstance(text, str) or text.count("->") > 1 or not text.strip():
            raise invalid("shapes", text, _FORM)
        inputs, arrow, outputs = text.partition("->")
        return cls(_operands(inputs, text), _operands(outputs, text) if arrow else ())

    @property
    def axes(self) -> list[str]:
        named = (axis for operand in (*self.inputs, *self.outputs) for axis in operand.axes)
        return [axis for axis in dict.fromkeys(named) if not axis.isdigit()]

    def has_floats(self, dtype: str) -> bool:
        """Whether any input is floating in a trial of this dtype."""
        names = [operand.dtype or dtype for operand in self.inputs] or [dtype]
        return any(map(dtypes.is_floating, names))

    def largest(self, sizes: Mapping[str, int]) -> int:
        """How many elements its largest tensor has."""
        return max((math.prod(t.shape(sizes)) for t in (*self.inputs, *self.outputs)), default=0)


def _operands(side: str, whole: str) -> tuple[Operand, ...]:
    found = []
    for part in side.split(","):
        axes, _, dtype = part.partition(":")
        if not all(re.fullmatch(r"[0-9]+|[^\W\d]\w*", axis) for axis in axes.split()):
            raise invalid("shapes", whole, _FORM)
        found.append(Operand(tuple(axes.split()), dtype_name(dtype.strip()) if dtype else ""))
    return tuple(found)


def dtype_name(dtype: Any) -> str:
    """The name of a dtype that is given as text, or as NumPy's, JAX's or PyTorch's object."""
    try:
        return dtypes.name_of(np.dtype(dtype))
    except TypeError:
        name = str(dtype).removeprefix("torch.")
    if name not in dtypes.ITEMSIZES:
        raise invalid("a dtype", dtype, 'a name such as "float32", "bfloat16" or "int32"')
    return name


def draw(random: np.random.Generator, shape: Shape, dtype: str, values: str) -> Array:
    """Random values of one of the kinds in VALUES."""
    if values in WITH_ZEROS:
        drawn = draw(random, shape, dtype, NORMAL)
        drawn[_zeros(random, shape, values)] = 0
        return drawn
    stored = dtypes.read_dtype(dtype)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    if not dtypes.is_floating(dtype):
        return _integers(random, shape, stored, values)
    # In narrow types these are as far as the sum of a row can go, and a step stays below 1.
    narrow = dtypes.precision(dtype).bits < 32
    large, tiny, far = (1e2, 1e-3, 30) if narrow else (1e4, 1e-5, 1e3)

    def part() -> Array:
        x = np.asarray(random.standard_normal(shape))
        kinds = (x, np.abs(x), x * large, x * tiny, x + far, x - far)
        return np.asarray(dict(zip(VALUES, kinds, strict=False)).get(values, x))

    drawn = part() + 1j * part() if dtypes.is_complex(dtype) else part()
    return np.asarray(drawn).astype(stored)


def _zeros(random: np.random.Generator, shape: Shape, values: str) -> Array:
    """Where the zeros go: one and some more by chance, or one whole line along each axis."""
    chosen = np.asarray(random.random(shape) < (_ZEROS_SHARE if values == PARTLY_ZERO else 0))
    if chosen.size:
        at: tuple[Any, ...] = tuple(random.integers(length) for length in shape)
        chosen[at] = True
        for axis in range(len(shape)) if values == ZERO_ROWS else ():
            chosen[(*at[:axis], slice(None), *at[axis + 1 :])] = True
    return chosen


def _integers(random: np.random.Generator, shape: Shape, dtype: dtypes.DType, values: str) -> Array:
    info = np.iinfo(dtype if dtype.kind in "iu" else np.int8)
    if values == EXTREME and dtype.kind in "iu":
        anywhere = random.integers(info.min, info.max, shape, dtype, endpoint=True)
        limits = random.choice(np.array([info.min, info.max], dtype), shape)
        return np.asarray(np.where(random.random(shape) < _LIMITS_SHARE, limits, anywhere), dtype)
    high = min(_LARGEST_INTEGER.get(values, 1 << 12), info.max)
    low = {"positive": 1, "far above zero": high // 2}.get(values, max(-high, info.min))
    if values == "far below zero" and low:
        high = low // 2
    return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)


def laid_out(tensor: Tensor, layout: str, buffer: int) -> Tensor:
    """`tensor` as it would lie in a buffer of its own, which has this number."""
    if layout == CONTIGUOUS:
        return tensor
    start, steps = _placement(layout, tensor.shape)
    size = tensor.dtype.itemsize
    place = Place(buffer, start * size) if start else None
    return replace(tensor, memory_strides=tuple(step * size for step in steps), place=place)


def _placement(layout: str, shape: Shape) -> tuple[int, Shape]:
    """The offset and the strides, in elements, of a tensor in one of the LAYOUTS."""
    if layout == BROADCAST and shape:
        return 0, (*c_strides(shape[:-1]), 0)
    if layout == "transposed" and len(shape) > 1:
        *outer, rows, columns = c_strides((*shape[:-2], shape[-1], shape[-2]))
        return 0, (*outer, columns, rows)
    if layout == "strided":
        return 0, tuple(2 * step for step in c_strides(shape))
    if layout == "padded" and shape:
        return 0, c_strides((*shape[:-1], shape[-1] + _ROW_PADDING))
    return int(layout == "unaligned"), c_strides(shape)
