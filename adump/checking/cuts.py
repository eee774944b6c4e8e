"""Cutting a recorded call down along the axes that belong together."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adump.kernels.expected import Reference, Unchecked, Violation
from adump.model.blocks import Box, Shape, c_strides, memory_order
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import leaves, map_leaves
from adump.runtime import rerun

Axis = tuple[TensorType, int, int]  # a tensor's role and index, and one of its axes
_MOST_SPLIT = 8  # axes of one length, whose subsets are all tried


@dataclass(frozen=True)
class Group:
    """Axes of one length that are cut alike."""

    length: int
    axes: frozenset[Axis]
    has_numbers: bool = False  # integer arguments that equal the length are cut with it


Windows = Mapping[Group, slice]


def tied_groups(op: Operator) -> list[Group]:
    """All the axes of each length that some input has, the longest first."""
    by_length: dict[int, set[Axis]] = defaultdict(set)
    for tensor in (*op.inputs, *op.outputs):
        for axis, length in enumerate(tensor.shape):
            by_length[length].add((tensor.type, tensor.index, axis))
    numbers = {leaf for leaf in leaves(list(op.arguments.values())) if type(leaf) is int}
    return [
        Group(length, frozenset(axes), length in numbers)
        for length, axes in sorted(by_length.items(), reverse=True)
        if length > 1 and any(role is TensorType.INPUT for role, *_ in axes)
    ]


def split_groups(op: Operator, reference: Reference) -> list[Group]:
    """The smallest sets of input axes that the reference lets be cut, with the output axes that
    follow them. Those already found stay cut while the next are tried, which keeps it quick."""
    found: list[Group] = []
    windows: dict[Group, slice] = {}
    shapes = [tensor.shape for tensor in op.outputs]
    for tied in tied_groups(op):
        left = sorted(axis for axis in tied.axes if axis[0] is TensorType.INPUT)
        # At length 1 anything broadcasts, so a length of 2 cannot be told apart.
        whole = tied.has_numbers or tied.length == 2 or len(left) > _MOST_SPLIT
        for chosen in [left] if whole else _subsets(left):
            if not set(chosen) <= set(left):
                continue
            group = tied if whole else replace(tied, axes=frozenset(chosen))
            for length in dict.fromkeys((2, tied.length // 2, tied.length - 1)):
                trial = {**windows, group: slice(0, length)}
                if length < tied.length and (small := fitted(cut(op, trial), reference)):
                    after = [tensor.shape for tensor in small.outputs]
                    following = _following(shapes, after, tied.length, length)
                    found.append(replace(group, axes=frozenset([*chosen, *following])))
                    windows[found[-1]], shapes = slice(0, length), after
                    left = [axis for axis in left if axis not in chosen]
                    break
    return found


def _subsets(axes: Sequence[Axis]) -> Iterator[Sequence[Axis]]:
    for count in range(1, len(axes) + 1):
        yield from itertools.combinations(axes, count)


def _following(before: Sequence[Shape], after: Sequence[Shape], old: int, new: int) -> list[Axis]:
    return [
        (TensorType.OUTPUT, index, axis)
        for index, (was, now) in enumerate(zip(before, after, strict=True))
        for axis, lengths in enumerate(zip(was, now, strict=False))
        if lengths == (old, new)
    ]


def box_of(tensor: Tensor, windows: Windows) -> Box:
    cuts = {axis: window for group, window in windows.items() for axis in group.axes}
    return tuple(
        cuts.get((tensor.type, tensor.index, axis), slice(0, length))
        for axis, length in enumerate(tensor.shape)
    )


def cut(op: Operator, windows: Windows) -> Operator:
    """`op` with its tensors cut, and with the integer arguments that gave their sizes."""
    inputs = tuple(_cut_tensor(tensor, box_of(tensor, windows)) for tensor in op.inputs)
    lengths = {n for tensor in op.inputs for n in tensor.shape}
    sizes = {old.size: new.size for old, new in zip(op.inputs, inputs, strict=True)}
    numbers = {old: new for old, new in sizes.items() if old not in lengths and old > 1}
    numbers |= {g.length: w.stop - w.start for g, w in windows.items() if g.has_numbers}

    def resized(leaf: Any) -> Any:
        return numbers.get(leaf, leaf) if type(leaf) is int else leaf

    return replace(
        op,
        inputs=inputs,
        outputs=tuple(_cut_tensor(tensor, box_of(tensor, windows)) for tensor in op.outputs),
        workspaces=tuple(rerun.emptied(t, "it was left out of this case") for t in op.workspaces),
        arguments={name: map_leaves(resized, value) for name, value in op.arguments.items()},
        device_infos=(),
    )


def _cut_tensor(tensor: Tensor, box: Box) -> Tensor:
    shape = tuple(part.stop - part.start for part in box)
    if shape == tensor.shape:
        return tensor
    values = tensor.read(box) if tensor.has_data else np.zeros(shape, tensor.dtype)
    return replace(
        rerun.holding(tensor, np.ascontiguousarray(values)),
        axes=tensor.axes,
        place=tensor.place,
        memory_strides=_strides(tensor, shape),
        poisoned=tensor.poisoned,
        after=tensor.after and _cut_tensor(tensor.after, box),
    )


def _strides(tensor: Tensor, shape: Shape) -> Shape | None:
    """A tensor without gaps has none after the cut either. Any other keeps its strides."""
    strides = tensor.memory_strides
    if not strides:
        return None
    order = memory_order(strides)

    def dense(lengths: Shape) -> Shape:
        steps = c_strides(tuple(lengths[axis] for axis in order))
        return tuple(steps[order.index(a)] * tensor.dtype.itemsize for a in range(len(order)))

    return dense(shape) if dense(tensor.shape) == tuple(strides) else strides


def computed(op: Operator, reference: Reference) -> Sequence[Tensor | None] | None:
    """The reference's results, or None if it does not take this call."""
    try:
        return reference.compute(op)
    except DamageError:
        raise
    except (AdumpError, Unchecked, Violation):
        return None


def fitted(op: Operator, reference: Reference) -> Operator | None:
    """`op` with outputs of the shapes that the reference gives; None if that refuses the call."""
    if (results := computed(op, reference)) is None:
        return None
    outputs = list(op.outputs)
    for at, (output, result) in enumerate(zip(op.outputs, results, strict=False)):
        if result and result.shape != output.shape:
            outputs[at] = rerun.holding(output, np.zeros(result.shape, output.dtype))
    return replace(op, outputs=tuple(outputs))
