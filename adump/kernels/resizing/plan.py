"""What a resize is asked to do: ONNX's attributes, checked, and each axis's lengths and scale."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from adump.model.blocks import Shape
from adump.model.errors import AdumpError, invalid

MODES = ("nearest", "linear", "cubic")
CROP = "tf_crop_and_resize"
COORDINATES = (
    "half_pixel",
    "align_corners",
    "asymmetric",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
    CROP,
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_POLICIES = ("stretch", "not_larger", "not_smaller")
# An antialiased output reads every input under its filter at once.
MAX_SHRINK = 1 << 18
_MAX_LENGTH = 1 << 40


@dataclass(frozen=True, slots=True)
class Convention:
    """The attributes of ONNX's Resize that choose the arithmetic, with its defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == CROP


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis of a resize. `scale` is a fraction, so that ties in coordinates stay exact."""

    source: int
    target: int
    scale: tuple[float, float]
    roi: tuple[float, float] = (0.0, 1.0)

    @classmethod
    def between(cls, source: int, target: int) -> "Axis":
        return cls(source, target, (target or 1, source or 1))

    @property
    def step(self) -> float:
        """How many inputs lie between two outputs."""
        return self.scale[1] / self.scale[0]

    @property
    def moves(self) -> bool:
        return self.source != self.target or self.step != 1 or self.roi != (0, 1)


@dataclass(frozen=True, slots=True)
class ResizePlan:
    convention: Convention
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        for axis in self.axes:
            if axis.target and not axis.source:
                raise AdumpError(f"an empty axis cannot be resized to {axis.target}")
            if self.convention.antialias and axis.target and axis.step > MAX_SHRINK:
                limit = f"at most {MAX_SHRINK:,} with antialias"
                raise invalid("the factor by which an axis shrinks", axis.step, limit)

    @property
    def shape(self) -> Shape:
        return tuple(axis.target for axis in self.axes)


ATTRIBUTES = (
    *(field.name for field in fields(Convention)),
    *("sizes", "scales", "roi", "axes", "keep_aspect_ratio_policy"),
)


def make_plan(shape: Shape, given: Mapping[str, Any], recorded: Shape | None = None) -> ResizePlan:
    """The plan for an input of `shape`, from ONNX's attributes and inputs by name.

    `recorded` is the shape that a kernel made. It stands in for missing sizes, and decides where
    rounding leaves a length open.
    """
    given = {name: value for name, value in given.items() if value is not None}
    convention = _convention(given)
    rank = len(shape)
    if recorded is not None and len(recorded) != rank:
        recorded = None
    chosen = _numbers(given, "axes", whole=True) or list(range(rank))
    if not all(-rank <= at < rank for at in chosen) or len({at % rank for at in chosen}) < len(
        chosen
    ):
        raise invalid("axes", chosen, f"distinct axes of an input of rank {rank}")
    chosen = [at % rank for at in chosen]
    sizes, scales = _numbers(given, "sizes", whole=True), _numbers(given, "scales")
    policy = _choice(given, "keep_aspect_ratio_policy", _POLICIES)
    if sizes and scales:
        raise AdumpError("both sizes and scales are given; give one")
    if not (sizes or scales):
        if recorded is None:
            raise AdumpError("neither sizes nor scales is given")
        sizes, policy = [recorded[at] for at in chosen], "stretch"
    name = "sizes" if sizes else "scales"
    if len(sizes or scales) != len(chosen):
        raise invalid(name, sizes or scales, f"{len(chosen)} numbers, unless `axes` names fewer")
    if not all(0 <= size <= _MAX_LENGTH for size in sizes):
        raise invalid("sizes", sizes, "between 0 and 2^40")
    if not all(1 / _MAX_LENGTH <= scale <= _MAX_LENGTH for scale in scales):
        raise invalid("scales", scales, "between 2^-40 and 2^40")

    regions = _regions(given, len(chosen), convention)
    axes = [Axis.between(length, length) for length in shape]
    common = None
    if sizes and policy != "stretch" and all(sizes) and all(shape):
        ratios = [(size, shape[at]) for at, size in zip(chosen, sizes, strict=True)]
        common = (min if policy == "not_larger" else max)(ratios, key=lambda r: r[0] / r[1])
    for position, (at, roi) in enumerate(zip(chosen, regions, strict=True)):
        length = shape[at]
        if scales:
            scale = scales[position], 1.0
            exact = length * scale[0]
            # A product in float32 may reach the next whole number. ONNX's text scales the length
            # by the roi, and its own reference does not.
            lengths = [exact, np.float32(length) * np.float32(scale[0]), exact * (roi[1] - roi[0])]
        elif common:
            scale, exact = common, length * common[0] / common[1]
            lengths = [exact + 0.5, np.float32(common[0] / common[1]) * np.float32(length) + 0.5]
        else:
            scale, lengths = Axis.between(length, sizes[position]).scale, [sizes[position]]
        allowed = [math.floor(value) for value in lengths]
        target = recorded[at] if recorded and recorded[at] in allowed else allowed[0]
        axes[at] = Axis(length, target, scale, roi)
    return ResizePlan(convention, tuple(axes))


def _convention(given: Mapping[str, Any]) -> Convention:
    mode = _choice(given, "mode", MODES)
    coordinates = _choice(given, "coordinate_transformation_mode", COORDINATES)
    return Convention(
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=_choice(given, "nearest_mode", ROUNDINGS),
        antialias=bool(_number(given, "antialias", 0)),
        exclude_outside=bool(_number(given, "exclude_outside", 0)),
        cubic_coeff_a=_number(given, "cubic_coeff_a", -0.75),
        extrapolation_value=_number(given, "extrapolation_value", 0),
    )


def _regions(
    given: Mapping[str, Any], count: int, convention: Convention
) -> list[tuple[float, float]]:
    if not convention.crops:
        return [(0.0, 1.0)] * count
    roi = _numbers(given, "roi")
    if len(roi) != 2 * count or not all(abs(end) <= _MAX_LENGTH for end in roi):
        raise invalid("roi", roi, f"{count} finite starts and then {count} ends, for {CROP}")
    return list(zip(roi[:count], roi[count:], strict=True))


def _choice(given: Mapping[str, Any], name: str, allowed: Sequence[str]) -> str:
    value = given.get(name, allowed[0])
    if not isinstance(value, str) or value not in allowed:
        raise invalid(name, value, f"one of {', '.join(allowed)}")
    return value


def _number(given: Mapping[str, Any], name: str, default: float) -> float:
    try:
        return float(given.get(name, default))
    except (TypeError, ValueError, OverflowError):
        raise invalid(name, given[name], "a number") from None


def _numbers(given: Mapping[str, Any], name: str, whole: bool = False) -> list[Any]:
    try:
        values = np.ravel(given.get(name, ())).tolist()
        return [operator.index(value) if whole else float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        kind = "whole numbers" if whole else "numbers"
        raise invalid(name, given[name], f"a list of {kind}") from None
