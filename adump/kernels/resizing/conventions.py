"""Explaining a wrong resize by finding the convention that the kernel really followed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from adump.kernels.expected import Alternative
from adump.kernels.resizing.bound import Resizing
from adump.kernels.resizing.plan import (
    COORDINATES,
    CROP,
    MAX_SHRINK,
    MODES,
    ROUNDINGS,
    Axis,
    Convention,
    ResizePlan,
)
from adump.model.blocks import Box, box_shape, window

_PROBE_ELEMENTS, _PROBE_INPUTS = 1 << 12, 1 << 16
_FEW = 64  # so few values often fit several conventions
_LIBRARIES = {
    Convention("nearest", "asymmetric", "floor"): "OpenCV's and PyTorch's nearest",
    Convention("nearest", nearest_mode="round_prefer_ceil"): "Pillow's nearest",
    Convention("linear", antialias=True, exclude_outside=True): "Pillow's bilinear",
    Convention("cubic", antialias=True, exclude_outside=True, cubic_coeff_a=-0.5): (
        "Pillow's bicubic"
    ),
}


def search(resizing: Resizing, at: tuple[int, ...]) -> Iterator[Alternative]:
    """The conventions that fit the outputs around `at`, the least different first."""
    said = resizing.plan
    if resizing.actual.shape != said.shape:
        return
    probe = _around(at, said)
    plans = sorted(
        _plans(said),
        key=lambda plan: (
            plan.convention.mode != said.convention.mode,
            len(_differences(plan, said)),
        ),
    )

    def fitting() -> Iterator[ResizePlan]:
        changed = (plan for plan in plans if _differences(plan, said))
        return (plan for plan in changed if replace(resizing, plan=plan).fits(probe))

    for plan in fitting():
        found, stated = map(_listed, zip(*_differences(plan, said), strict=True))
        text = f"matches {found}, but the operator says {stated}"
        if plan.convention in _LIBRARIES:
            text += f"; that is {_LIBRARIES[plan.convention]}"
        elif math.prod(said.shape) <= _FEW and box_shape(probe) == said.shape:
            text += _library_that_fits(fitting(), said)
        yield Alternative("convention", text, replace(resizing, plan=plan).expected())


def _library_that_fits(fitting: Iterator[ResizePlan], said: ResizePlan) -> str:
    for plan in fitting:
        both_nearest = plan.convention.mode == said.convention.mode == "nearest"
        if both_nearest and plan.convention in _LIBRARIES:
            words = _listed(tuple(word for word, _ in _differences(plan, said)))
            return f"; {_LIBRARIES[plan.convention]} ({words}) fits too"
    return ""


def _plans(said: ResizePlan) -> Iterator[ResizePlan]:
    stated = said.convention
    transforms = [CROP] if stated.crops else COORDINATES[:-1]
    by_lengths = tuple(replace(Axis.between(a.source, a.target), roi=a.roi) for a in said.axes)
    for axes in dict.fromkeys((said.axes, by_lengths, _copying(said))):
        filters = [False, True] if all(axis.step <= MAX_SHRINK for axis in axes) else [False]
        for coordinates, mode in itertools.product(transforms, MODES):
            base = Convention(mode, coordinates, extrapolation_value=stated.extrapolation_value)
            if mode == "nearest":
                yield from (ResizePlan(replace(base, nearest_mode=way), axes) for way in ROUNDINGS)
                continue
            slopes = dict.fromkeys(
                (-0.75, -0.5, stated.cubic_coeff_a) if mode == "cubic" else [-0.75]
            )
            for antialias, exclude, a in itertools.product(filters, (False, True), slopes):
                convention = replace(base, antialias=antialias, exclude_outside=exclude)
                yield ResizePlan(replace(convention, cubic_coeff_a=a), axes)


def _copying(said: ResizePlan) -> tuple[Axis, ...]:
    return tuple(
        Axis.between(axis.source, axis.source)
        if axis.source == axis.target and axis.moves
        else axis
        for axis in said.axes
    )


def _differences(plan: ResizePlan, said: ResizePlan) -> list[tuple[str, str]]:
    """Each setting that matters to `plan` and differs, in words: its own, and the operator's."""
    found, stated = plan.convention, said.convention
    pairs = [
        (found.mode, stated.mode),
        (found.coordinate_transformation_mode, stated.coordinate_transformation_mode),
    ]
    if found.mode == "nearest":
        pairs.append((found.nearest_mode, stated.nearest_mode))
    else:
        cubic = ["cubic_coeff_a"] if found.mode == "cubic" else []
        for name in ("antialias", "exclude_outside", *cubic):
            pairs.append((f"{name}={getattr(found, name):g}", f"{name}={getattr(stated, name):g}"))
    if plan.axes != said.axes and plan.axes == _copying(said):
        pairs.append(("a plain copy along an axis whose length stays", "to scale or crop it"))
    elif [axis.step for axis in plan.axes] != [axis.step for axis in said.axes]:
        scales = ", ".join(f"{1 / a.step:g}" for a in said.axes if a.moves and a.step)
        pairs.append(("a scale taken from the lengths", f"scales {scales}"))
    return [(ours, theirs) for ours, theirs in pairs if ours != theirs]


def _listed(words: tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _around(at: tuple[int, ...], plan: ResizePlan) -> Box:
    """A small box that holds `at`, and is long in the axes that are resized."""
    footprint = math.prod(max(axis.source // axis.target, 1) for axis in plan.axes)
    sides, room = [1] * len(at), min(max(_PROBE_INPUTS // footprint, 4), _PROBE_ELEMENTS)
    moving = [number for number, axis in enumerate(plan.axes) if axis.moves]
    for left, number in zip(range(len(moving), 0, -1), moving, strict=True):
        sides[number] = min(plan.shape[number], max(int(room ** (1 / left)), 1))
        room //= sides[number]
    return window(plan.shape, at, sides)
