"""One call's record in msprobe's dump.json, and the files that hold its tensors."""

import contextlib
import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from adump.model import adapters, digests, dtypes
from adump.model.blocks import Box, Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError
from adump.model.limits import MAX_NESTING
from adump.model.operator import Operator
from adump.model.records import Statistics, TensorType
from adump.model.sources import Source
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves
from adump.readers import folders, payloads
from adump.readers.arrays import npy
from adump.readers.cann import types as cann_types
from adump.readers.payloads import MOST_DAMAGE

_CALL_KEYS = {"input_args", "input_kwargs", "input", "output"}
_UNMEASURED = ("float8", "float4", "hifloat8")


def read_record(op: Operator, record: Any, folder: Path, follow_links: bool) -> Operator:
    """`op` with the record's tensors and arguments."""
    if not isinstance(record, dict):
        raise DamageError("it is not a JSON object")
    reader = _Reader(folder, follow_links)
    if op.type.endswith(".parameters_grad") or not _CALL_KEYS.intersection(record):
        # Gradients are listed as they arrive, which differs from run to run.
        for name, value in sorted(record.items()):
            reader.value(value, TensorType.OUTPUT, name)
        return reader.finish(op)
    positional = record.get("input_args", record.get("input")) or []
    positional = positional if isinstance(positional, list) else [positional]
    arguments = {
        str(at): reader.value(value, TensorType.INPUT, "") for at, value in enumerate(positional)
    }
    for group in (record.get("input_kwargs") or {}, record.get("parameters") or {}):
        if not isinstance(group, dict):
            raise DamageError("its keyword arguments or parameters have no names")
        for name, value in sorted(group.items()):
            key = f"parameters.{name}" if name in arguments else name
            arguments[key] = reader.value(value, TensorType.INPUT, name)
    returned = list(leaves(reader.value(record.get("output"), TensorType.OUTPUT, "")))
    # Storing returned integers as an argument lets a diff see that a branch went the other way.
    # Numbers that are returned with tensors are left out: they are random seeds and the like.
    if returned and all(isinstance(value, int) for value in returned):
        arguments["returned"] = returned[0] if len(returned) == 1 else returned
    plain = [value for value in returned if value is not None and not isinstance(value, TensorRef)]
    info = {"returned": ", ".join(map(repr, plain))} if plain else {}
    return reader.finish(replace(op, arguments=arguments, additional_info=info))


class _Reader:
    def __init__(self, folder: Path, follow_links: bool) -> None:
        self._folder = folder
        self._follow_links = follow_links
        self._tensors: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._damage: list[str] = []

    def finish(self, op: Operator) -> Operator:
        inputs, outputs = map(tuple, self._tensors)
        return replace(
            op, inputs=inputs, outputs=outputs, damage="; ".join(self._damage[:MOST_DAMAGE])
        )

    def value(self, entry: Any, role: TensorType, name: str, depth: int = 0) -> Any:
        """The plain value that `entry` describes, with a reference in place of each tensor."""
        if depth >= MAX_NESTING:
            raise DamageError(f"it is nested more than {MAX_NESTING} deep")
        match entry:
            case {"type": str(), "dtype": str(), "shape": list()}:
                tensors = self._tensors[role]
                tensors.append(self._tensor(entry, role, len(tensors), name))
                return TensorRef(role, len(tensors) - 1)
            case {"type": str(kind)} if (
                kind.endswith(("Tensor", "Parameter")) and "value" not in entry
            ):
                raise DamageError("a tensor lacks its dtype or shape")
            case {"type": str(), "value": value}:
                return self.value(value, role, name, depth + 1)
            case dict():
                return {
                    key: self.value(item, role, f"{name}.{key}".lstrip("."), depth + 1)
                    for key, item in entry.items()
                }
            case list():
                named = name and len(entry) > 1
                return [
                    self.value(item, role, f"{name}.{at}" if named else name, depth + 1)
                    for at, item in enumerate(entry)
                ]
        return entry

    def _tensor(self, entry: dict[str, Any], role: TensorType, index: int, name: str) -> Tensor:
        dtype = cann_types.dtype_named(entry["dtype"])
        tensor = Tensor(
            dtype or dtypes.BYTES,
            payloads.checked_shape(entry["shape"], "a tensor"),
            type=role,
            index=index,
            name=name,
            digest=digest_of(entry),
            recorded_statistics=statistics_of(entry),
            note="" if dtype else f"adump cannot decode its type, {entry['dtype']}",
        )
        if not dtype or (file := entry.get("data_name")) in (None, "", "-1"):
            return tensor
        # The record's own dump_data_dir is stale once the folder has moved, and could be anywhere.
        path = self._folder / "dump_tensor_data" / str(file)
        try:
            if folders.has_file(self._folder, path, self._follow_links):
                return replace(tensor, source=_source(path, tensor), digest="")
            if path.name == file and path.suffix in (".pt", ".npy") and _may_be_fractal(tensor):
                note = "it has no file and no statistics, as msprobe leaves a tensor in FRACTAL_NZ"
                return replace(tensor, note=note)
            raise DamageError(
                f"its file {file!r} is not in {self._folder / 'dump_tensor_data'}; copy it there"
            )
        except AdumpError as error:
            self._damage.append(f"{tensor.label}: {error}")
            return replace(tensor, note=str(error))


def _source(path: Path, tensor: Tensor) -> Source:
    if path.suffix == ".npy":
        return _NpyFile(path, tensor.dtype_name, tensor.shape)
    if payloads.byte_count(tensor.dtype_name, tensor.shape) > path.stat().st_size:
        raise DamageError(f"{path} is too short for {tensor.signature}")
    return _TorchFile(path, tensor.dtype_name, tensor.shape)


def _may_be_fractal(tensor: Tensor) -> bool:
    """msprobe neither saves nor measures such a tensor. It does not measure 8-bit floats either."""
    return tensor.recorded_statistics is None and not tensor.dtype_name.startswith(_UNMEASURED)


def digest_of(entry: dict[str, Any]) -> str:
    """`md5` holds a CRC-32 or, in xor mode, `0x` and the XOR of the words, or a scalar itself."""
    checksum = entry.get("md5")
    if isinstance(checksum, float):
        checksum = f"0x{struct.pack('>d', checksum).hex()}"
    if not isinstance(checksum, str) or not checksum:
        return ""
    checksum = checksum.lower()
    if not checksum.startswith("0x"):
        return f"crc32:{checksum}"
    return f"{digests.XOR}{checksum[2:]:0>16}"


def statistics_of(entry: dict[str, Any]) -> Statistics | None:
    """msprobe's statistics include NaN and infinities, and have no counts of them."""
    low, high, mean, norm = (_number(entry.get(key)) for key in ("Min", "Max", "Mean", "Norm"))
    if (low, high, mean, norm) == (None,) * 4:
        return None
    if low is None or high is None or math.isnan(low) or math.isnan(high):
        return Statistics(low, high, mean, norm)
    posinf, neginf = (None if high == math.inf else 0), (None if low == -math.inf else 0)
    return Statistics(low, high, mean, norm, nan=0, posinf=posinf, neginf=neginf)


def _number(value: Any) -> int | float | None:
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


@dataclass(frozen=True, slots=True)
class _File:
    path: Path
    dtype_name: str
    shape: Shape

    def check(self, dtype_name: str, shape: Shape) -> None:
        if (dtype_name, shape) != (self.dtype_name, self.shape):
            raise DamageError(
                f"{self.path} holds {dtype_name} {list(shape)}, but dump.json says "
                f"{self.dtype_name} {list(self.shape)}"
            )


class _NpyFile(_File):
    def __call__(self, box: Box, /) -> Array:
        tensor = npy.read_npy(self.path, self.dtype_name)
        # NumPy has no bfloat16, so MindSpore saves it as float32.
        widened = (self.dtype_name, tensor.dtype_name) == ("bfloat16", "float32")
        self.check(self.dtype_name if widened else tensor.dtype_name, tensor.shape)
        with np.errstate(all="ignore"):
            return tensor.read(box).astype(dtypes.read_dtype(self.dtype_name), copy=False)


class _TorchFile(_File):
    def __call__(self, box: Box, /) -> Array:
        try:
            import torch
        except ImportError:
            raise AdumpError(f"reading {self.path} needs torch: install adump[torch]") from None
        # The file is mapped anew for each box, so that its pages do not pile up in this process.
        with payloads.parsing(self.path, "a plain tensor saved by torch"):
            with payloads.quietly():
                loaded = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
            if not isinstance(loaded, torch.Tensor):
                raise TypeError(f"it holds a {type(loaded).__name__}")
            self.check(*adapters.adapter_for(loaded).describe(loaded)[:2])
            return np.array(adapters.to_numpy(loaded)[box or ...])
