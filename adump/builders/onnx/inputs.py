"""A model's inputs: from a file, or made from a seed."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from adump.builders.onnx.model import OnnxModel
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, suggestion, warn
from adump.model.validation import integer

_MAX_SEEDED_ELEMENTS = 1 << 30


def model_inputs(
    model: OnnxModel, path: Path | None, seed: int, dims: Mapping[str, int]
) -> dict[str, Array]:
    declared = {value.name: value for value in model.graph.inputs}
    required = [name for name in declared if name not in model.graph.constants]
    symbols = {dim for value in declared.values() for dim in _dims(value) if isinstance(dim, str)}
    for name in dims.keys() - symbols:
        known = (
            f"its own are {', '.join(sorted(symbols))}" if symbols else "all its shapes are fixed"
        )
        raise AdumpError(f"{model.path} has no dimension {name!r}: {known}")
    lengths = {name: integer(f"the dimension {name}", size, 0) for name, size in dims.items()}

    arrays = {}
    for name, array in (_load(path, required) if path else {}).items():
        if name not in declared:
            hint = suggestion(name, declared) or f" Its inputs are: {', '.join(required) or 'none'}"
            raise AdumpError(f"{path} holds {name!r}, which is no input of {model.path}.{hint}")
        arrays[name] = _fitted(array, declared[name], dims, f"{name!r} in {path}")
        for dim, length in zip(_dims(declared[name]), array.shape, strict=False):
            if isinstance(dim, str):
                lengths.setdefault(dim, length)

    missing = [declared[name] for name in required if name not in arrays]
    free = {dim for value in missing for dim in _dims(value) if isinstance(dim, str)} - {*lengths}
    generator = np.random.default_rng(integer("the seed", seed, 0))
    for value in missing:
        shape = [lengths.get(dim, 1) if isinstance(dim, str) else dim for dim in _dims(value)]
        arrays[value.name] = _seeded(generator, value, shape)
    if path and missing:
        warn(f"{path} lacks {', '.join(value.name for value in missing)}; seeded values are used")
    if free:
        warn(f"length 1 is used for {', '.join(sorted(free))}; set each with --dim NAME=SIZE")
    return arrays


def _dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """Each dimension's length or symbolic name. An unnamed one is called `<input>.<axis>`."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"{value.name}.{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


def _dtype(value: onnx.ValueInfoProto) -> dtypes.DType:
    if not value.type.HasField("tensor_type"):
        kind = (value.type.WhichOneof("value") or "unknown").removesuffix("_type")
        raise AdumpError(
            f"the model's input {value.name!r} is of {kind} type; adump feeds only tensors"
        )
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def _load(path: Path, required: list[str]) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray):
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except OSError as error:
        raise AdumpError(f"{path} cannot be read: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise AdumpError(
            f"{path} is not a whole .npz file of plain arrays; write one with numpy.savez"
        ) from error
    if len(required) != 1:
        raise AdumpError(
            f"{path} holds one array, but the model has {len(required)} inputs; "
            "save them by name with numpy.savez"
        )
    return {required[0]: loaded}


def _fitted(array: Array, value: onnx.ValueInfoProto, dims: Mapping[str, int], what: str) -> Array:
    dtype = _dtype(value)
    wanted = [dims.get(dim, dim) if isinstance(dim, str) else dim for dim in _dims(value)]
    if value.type.tensor_type.HasField("shape") and (
        len(wanted) != array.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(wanted, array.shape, strict=True))
    ):
        shape = ", ".join(map(str, wanted))
        raise AdumpError(f"{what} has the shape {list(array.shape)}, but must have [{shape}]")
    # A .npz file cannot store bfloat16 and similar types, so those are converted from any numbers.
    converts = (dtype.isbuiltin == 2 and array.dtype.kind in "fiu") or (
        dtype.kind == "O" and array.dtype.kind == "U"
    )
    if array.dtype.newbyteorder("=") != dtype and not converts:
        saved = "float32" if dtype.isbuiltin == 2 else "str" if dtype.kind == "O" else dtype.name
        raise AdumpError(f"{what} is {array.dtype.name}, but must be saved as {saved}")
    return np.asarray(array, dtype, order="C")


def _seeded(generator: np.random.Generator, value: onnx.ValueInfoProto, shape: list[int]) -> Array:
    dtype = _dtype(value)
    if dtype.kind == "O" or not value.type.tensor_type.HasField("shape"):
        why = "is text" if dtype.kind == "O" else "has no shape in the model"
        raise AdumpError(f"the input {value.name!r} {why}, so give it with --inputs")
    if math.prod(length or 1 for length in shape) > _MAX_SEEDED_ELEMENTS:
        raise AdumpError(
            f"the input {value.name!r} would have the shape {shape}; "
            "a seeded input has at most 2^30 elements"
        )
    if dtypes.is_floating(dtypes.name_of(dtype)):
        return np.asarray(generator.standard_normal(shape, np.float32), dtype)
    # 0 and 1 are valid as token ids, masks and segment ids alike. uint8 is assumed to be an image.
    values = generator.integers(0, 256 if dtype == np.uint8 else 2, shape, np.uint8)
    return np.asarray(values, dtype)
