"""FFTS+ runs an operator as slices, and dumps each to a file. This joins them again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, Shape, box_shape, whole
from adump.model.dtypes import Array, DType
from adump.model.errors import DamageError
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.readers import payloads

ATTRIBUTE = "_sgt_json_info"  # the header's attribute that says how the operator was cut
_MOST_CELLS = 1 << 20  # of the grid on which the slices' edges are checked for gaps


class _Span(msgspec.Struct):
    lower: int
    higher: int


class Cuts(msgspec.Struct):
    """That attribute. Spans go by thread, tensor and axis; a cut list counts each axis's parts."""

    slice_instance_num: int = 0
    automatic: int = msgspec.field(default=0, name="threadMode")
    input_tensor_slice: list[list[list[_Span]]] = []
    output_tensor_slice: list[list[list[_Span]]] = []
    input_cuts: list[list[int]] = msgspec.field(default=[], name="inputCutList")
    output_cuts: list[list[int]] = msgspec.field(default=[], name="outputCutList")

    @classmethod
    def of(cls, path: Path, header: Any) -> "Cuts":
        for item in header.attributes:
            if item.name == ATTRIBUTE.encode() or b'"slice_instance_num"' in item.value:
                with payloads.parsing(f"{path}: its attribute {ATTRIBUTE}", "as CANN writes it"):
                    found = msgspec.json.decode(item.value, type=dict[str, Any])
                    given = {key: value for key, value in found.items() if value is not None}
                    given["threadMode"] = int(given.get("threadMode", 0))
                    return msgspec.convert(given, cls)
        return cls()

    def box(self, role: TensorType, index: int, fields: Any, thread: int) -> Box | None:
        """The part of the whole tensor that a slice holds, if its header says so."""
        if role is TensorType.OUTPUT and fields.dim_range:
            box = tuple(slice(side.dim_start, side.dim_end) for side in fields.dim_range)
            closed = tuple(slice(side.start, side.stop + 1) for side in box)
            return closed if box_shape(closed) == tuple(fields.shape.dim) else box
        spans = self.output_tensor_slice if role else self.input_tensor_slice
        if self.automatic and role is not TensorType.WORKSPACE and thread < len(spans):
            for found in filter(None, spans[thread][index : index + 1]):
                return tuple(slice(side.lower, side.higher) for side in found)
        return None

    def axes(self, role: TensorType, index: int) -> list[int] | None:
        """The axes along which a tensor was cut, if the header says so."""
        for parts in (self.output_cuts if role else self.input_cuts)[index : index + 1]:
            return [axis for axis, count in enumerate(parts) if count > 1]
        return None


@dataclass(frozen=True, slots=True)
class Piece:
    """What one slice holds of a tensor, in its device layout."""

    tensor: Tensor
    box: Box | None
    stated: Shape  # the header's shape, which may be that of the whole tensor


def join(pieces: Sequence[Piece], axes: list[int] | None, output: Sequence[Piece]) -> Tensor | None:
    """The whole tensor, or None if the pieces make up none. Raises if some are missing.

    The pieces' boxes place them. Without boxes they follow one another along an axis, which is
    guessed if `axes` does not name it; `output` has the pieces of the operator's first output.
    """
    first, shapes = pieces[0].tensor, [piece.tensor.shape for piece in pieces]
    if len({(piece.tensor.dtype_name, len(piece.tensor.shape)) for piece in pieces}) > 1:
        return None
    boxes = [piece.box for piece in pieces if piece.box is not None]
    if [box_shape(box) for box in boxes] == shapes:
        shape = tuple(max(side.stop for side in sides) for sides in zip(*boxes, strict=True))
        if len(stated := pieces[0].stated) == len(shape):
            shape = tuple(map(max, shape, stated))
        return _assembled(pieces, boxes, shape)
    like_output = bool(first.shape) and shapes == [piece.tensor.shape for piece in output]
    if len(pieces) == 1 or (not axes and (axes == [] or not like_output) and _all_equal(pieces)):
        return first
    uneven = [
        axis for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1
    ]
    found = axes or uneven or _cut_axes(output, len(first.shape)) or [0]
    if len(found) > 1 or found[0] >= len(first.shape) or set(uneven) - set(found):
        return None
    (axis,), boxes, at = found, [], 0
    for box in map(whole, shapes):
        boxes.append((*box[:axis], slice(at, at := at + box[axis].stop), *box[axis + 1 :]))
    joined = _assembled(pieces, boxes, tuple(side.stop for side in boxes[-1]))
    if axes:
        return joined
    return payloads.with_note(joined, f"assumed that its FFTS+ slices follow along axis {axis}")


def _all_equal(pieces: Sequence[Piece]) -> bool:
    return len({(piece.tensor.shape, piece.tensor.content_digest()) for piece in pieces}) == 1


def _cut_axes(output: Sequence[Piece], rank: int) -> list[int]:
    """The axes along which an output of this rank was cut."""
    boxes = [piece.box for piece in output if piece.box and len(piece.box) == rank]
    sides = enumerate(zip(*boxes, strict=True))
    return [axis for axis, found in sides if len({side.start for side in found}) > 1]


def _assembled(pieces: Sequence[Piece], boxes: Sequence[Box], shape: Shape) -> Tensor:
    if not payloads.is_possible(shape) or not _covers(boxes, shape):
        raise DamageError(f"its FFTS+ slices do not fill {list(shape)}; copy the missing files")
    tensors = [piece.tensor for piece in pieces]
    if lacking := [tensor for tensor in tensors if not tensor.has_data]:
        return replace(lacking[0], shape=shape)
    dtype = dtypes.read_dtype(tensors[0].dtype_name)
    return replace(tensors[0], shape=shape, source=_Joined(tensors, boxes, dtype))


def _covers(boxes: Sequence[Box], shape: Shape) -> bool:
    edges = [
        sorted({0, length, *(at for box in boxes for at in (box[axis].start, box[axis].stop))})
        for axis, length in enumerate(shape)
    ]
    cells = [len(found) - 1 for found in edges]
    if math.prod(cells) > _MOST_CELLS or any(found[0] < 0 for found in edges):
        return False
    covered = np.zeros(cells, bool)
    for box in boxes:
        sides = zip(box, edges, strict=True)
        covered[tuple(slice(at.index(s.start), at.index(s.stop)) for s, at in sides)] = True
    return bool(covered.all())


@dataclass(frozen=True, slots=True, eq=False)
class _Joined:
    tensors: Sequence[Tensor]
    boxes: Sequence[Box]
    dtype: DType

    def __call__(self, box: Box, /) -> Array:
        result = np.empty(box_shape(box), self.dtype)
        for tensor, held in zip(self.tensors, self.boxes, strict=True):
            both = [
                slice(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(box, held, strict=True)
            ]
            if all(side.start < side.stop for side in both):
                result[_within(both, box)] = tensor.read(_within(both, held))
        return result


def _within(part: Sequence[slice], box: Box) -> Box:
    sides = zip(part, box, strict=True)
    return tuple(slice(side.start - of.start, side.stop - of.start) for side, of in sides)
