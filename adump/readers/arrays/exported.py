"""The names that `adump export` gives to tensors, and pairing such arrays with operators again."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, Shape
from adump.model.dtypes import Array, DType
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.model.operator import ARRAY, Operator
from adump.model.records import Status
from adump.model.tensor import Tensor

_LONGEST_NAME = 80  # characters of an operator's name that go into a key
_SLOT = r"(input|output|workspace)[0-9]{1,9}(_after)?"
_KEY = rf"(.*/)?(?P<index>[0-9]{{1,18}})_(?P<name>[\w-]*)[./](?P<slot>{_SLOT})"
_ARRAY_NAME = re.compile(_KEY, re.ASCII)
# A raw file's stem: the key, the dtype and the shape.
DESCRIBED = re.compile(
    rf"(?P<key>{_KEY})\.(?P<dtype>{'|'.join(dtypes.ITEMSIZES)})"
    r"\.(scalar|(?P<shape>[0-9]{1,18}(x[0-9]{1,18}){0,31}))",
    re.ASCII,
)
# The fields that an array takes from the tensor that it stands for, the last only in its own form.
_ROLE = ("type", "index", "name", "batch", "variable")
_PLACE = ("place", "memory_strides")

Slots = dict[str, Operator]  # the arrays of one operator, by names such as `input0_after`
Exports = Mapping[str, Mapping[int, Slots]]  # by the operator's name and index in their keys
Placing = Callable[[Dump, Exports], Mapping[int, Slots]]  # gives each operator of a dump its arrays


def key_of(op: Operator, tensor: Tensor) -> str:
    """A tensor's name, which is safe as that of a file."""
    after = "_after" if tensor in op.changed_inputs else ""
    return f"{op.index}_{safe_name(op.name)}.{tensor.type.word}{tensor.index}{after}"


def widened(tensor: Tensor) -> DType:
    """The tensor's dtype or, if NumPy itself lacks it, one that holds its values exactly."""
    dtype = tensor.dtype.newbyteorder("=")
    if dtype.type.__module__ == "numpy":
        return dtype
    floating = "c8" if dtypes.is_complex(tensor.dtype_name) else "f4"
    return np.dtype(floating if dtypes.is_floating(tensor.dtype_name) else "i1")


def dtype_and_shape(described: re.Match[str]) -> tuple[str, Shape]:
    lengths = described["shape"].split("x") if described["shape"] else ()
    return described["dtype"], tuple(map(int, lengths))


def with_operators(dumps: Sequence[Dump], place: Placing) -> list[Dump]:
    """The two sides of a diff. Exported arrays take the form of the operators on the other side."""
    plain = [bool(dump.ops) and dump.ops[0].type == dump.ops[-1].type == ARRAY for dump in dumps]
    if len(dumps) != 2 or not any(plain):
        return list(dumps)
    sides = zip(dumps, reversed(dumps), plain, strict=True)
    return [_like(other, dump, place) if is_plain else dump for dump, other, is_plain in sides]


def safe_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-_LONGEST_NAME:]


def _like(source: Dump, arrays: Dump, place: Placing) -> Dump:
    """A dump with the operators of `source`, whose only data is that of `arrays`."""
    exports: dict[str, dict[int, Slots]] = defaultdict(lambda: defaultdict(dict))
    for array in arrays.ops:
        if match := _ARRAY_NAME.fullmatch(array.name):
            exports[match["name"]][int(match["index"])].setdefault(match["slot"], array)
    if not exports or not (found := place(source, exports)):
        return arrays
    ops, lacking, used = [], list[str](), set[int]()
    for op in source.ops:
        ops.append(twin := _twin(op, found.get(op.index, {}), used))
        lacking += (
            f"{theirs.label} of op {op.index} ({op.name})"
            for theirs, ours in zip(op.results, twin.results, strict=True)
            if theirs.has_data and not ours.has_data
        )
    rest = (array for array in arrays.ops if array.index not in used)
    rank = ops[0].rank  # arrays have none, and would stand as a second rank 0
    ops += (replace(array, index=index, rank=rank) for index, array in enumerate(rest, len(ops)))
    more = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
    return Dump(
        arrays.path,
        arrays.format,
        ops,
        metadata={key: source.metadata[key] for key in ("pid", "rank") if key in source.metadata},
        problems=arrays.problems,
        incomplete=f"it has no array for {lacking[0]}{more}" if lacking else "",
        left_out=arrays.left_out,
    )


def _twin(op: Operator, slots: Slots, used: set[int]) -> Operator:
    def filled(tensor: Tensor, suffix: str = "") -> Tensor:
        found = Tensor(tensor.dtype_name, tensor.shape, note="it was not exported")
        if array := slots.get(f"{tensor.type.word}{tensor.index}{suffix}"):
            used.add(array.index)
            found = _restored(array.outputs[0], tensor)
        kept = _ROLE + (_PLACE if found.signature == tensor.signature else ())
        after = tensor.after and filled(tensor.after, "_after")
        return replace(found, after=after, **{name: getattr(tensor, name) for name in kept})

    inputs, outputs, workspaces = (
        tuple(map(filled, tensors)) for tensors in (op.inputs, op.outputs, op.workspaces)
    )
    twin = replace(op, inputs=inputs, outputs=outputs, workspaces=workspaces)
    return replace(twin, status=Status.OK, exception=None, damage="", family=None)


def _restored(array: Tensor, original: Tensor) -> Tensor:
    """`array` in the original's type, if export had to change that and no value is lost by it."""

    def as_complex(box: Box) -> Array:
        pairs = np.ascontiguousarray(array.read((*box, slice(0, 2))))
        return pairs.view(np.complex128)[..., 0]

    def narrowed(block: Array) -> Array:
        with np.errstate(all="ignore"):
            return block.astype(dtypes.read_dtype(original.dtype_name))

    def fits(block: Array) -> bool:
        return np.array_equal(narrowed(block).astype(block.dtype), block, equal_nan=True)

    names = original.dtype_name, array.dtype_name
    if names == (dtypes.BYTES, "uint8"):
        return replace(array, dtype_name=dtypes.BYTES)
    if names == ("complex128", "float64") and array.shape == (*original.shape, 2):
        return Tensor("complex128", original.shape, as_complex)
    if array.has_data and original.dtype != array.dtype == widened(original):
        with contextlib.suppress(AdumpError):  # the diff reports an array that cannot be read
            if all(map(fits, array.blocks())):
                return Tensor(names[0], array.shape, lambda box: narrowed(array.read(box)))
    return array
