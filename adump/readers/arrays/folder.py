"""Plain arrays, in one file or a folder, each as an operator with that one output."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from adump.model import dtypes
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.model.operator import ARRAY, Operator
from adump.model.sources import Source
from adump.model.tensor import Tensor
from adump.model.traits import Traits
from adump.readers import payloads
from adump.readers.arrays import exported, npy
from adump.readers.atb import tensors as atb
from adump.readers.formats import ATB_TENSOR, RAW
from adump.readers.overrides import Overrides, fit_shape

# msaccucmp's name for a reference file: operator, output index, microseconds since the epoch.
_REFERENCE = re.compile(r"(.+)\.([0-9]{1,9})\.([0-9]{16})")


class _Arrays(Dump):
    def close(self) -> None:
        npy.forget_inflated()


def open_arrays(
    root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
) -> Dump:
    named: list[tuple[str, list[Tensor]]] = []
    references = []
    shapeless: set[Source | None] = set()
    for path, kind in files.items():
        place = path.name if path == root else path.relative_to(root).as_posix()
        name = place.removesuffix(path.suffix)
        try:
            if kind not in ("npy", RAW, ATB_TENSOR):
                prefix = "" if path == root else f"{name}/"
                members = _members(path, kind, overrides, problems)
                named += ((prefix + key, [tensor]) for key, tensor in members.items())
                continue
            if kind == ATB_TENSOR:
                tensor = atb.read_tensor(
                    path, root if path != root else None, overrides.follow_links
                )
            elif (
                kind == RAW
                and (described := exported.DESCRIBED.fullmatch(name))
                and name not in overrides.dtypes
            ):
                name, tensor = described["key"], _raw(path, *exported.dtype_and_shape(described))
            elif kind == RAW:
                tensor = _raw(path, overrides.dtype(name), overrides.shape(name))
                if overrides.shape(name) is None:
                    shapeless.add(tensor.source)
            else:
                tensor = npy.read_npy(path, overrides.dtype(name))
        except AdumpError as error:
            if path == root:
                raise
            problems.append(str(error))
            continue
        if match := _REFERENCE.fullmatch(path.stem):
            references.append((int(match[3]), match[1], replace(tensor, index=int(match[2]))))
        else:
            named.append((name, [tensor]))
    ops = []
    for index, (name, tensors) in enumerate([*_grouped(references), *named]):
        context = Traits(shapeless=all(t.source in shapeless for t in tensors)).stored()
        ops.append(Operator(index, ARRAY, name, outputs=tuple(tensors), context=context))
    return _Arrays(root, files.get(root, "folder of arrays"), ops, problems=problems)


def _grouped(references: list[tuple[int, str, Tensor]]) -> list[tuple[str, list[Tensor]]]:
    """The operators that msaccucmp's reference files make up, in order of time."""
    by_time = sorted(references, key=lambda reference: reference[0])
    return payloads.group_calls((name, name, tensor) for _, name, tensor in by_time)


def _members(path: Path, kind: str, overrides: Overrides, problems: list[str]) -> dict[str, Tensor]:
    if kind == "npz":
        return npy.read_npz(path, overrides, problems)
    if kind == "HDF5":
        from adump.readers.arrays.hdf5 import read_hdf5

        return read_hdf5(path, overrides, problems)
    from adump.readers.arrays.safetensors import read_safetensors

    return read_safetensors(path, problems)


def _raw(path: Path, dtype: str | None, shape: tuple[int, ...] | None) -> Tensor:
    if dtype is None:
        raise AdumpError(
            f"{path} is not a dump that adump can read; if it holds raw values, give their type "
            "with --dtype (dtype=), and maybe --shape"
        )
    with payloads.opened(path) as file:
        size = file.size
    count, rest = divmod(size, dtypes.ITEMSIZES[dtype])
    if rest:
        raise AdumpError(f"{path} has {size:,} bytes, no whole number of {dtype}; check --dtype")
    fitted = (count,) if shape is None else fit_shape(shape, count)
    if payloads.byte_count(dtype, fitted) != size or not payloads.is_possible(fitted):
        raise AdumpError(
            f"{path} holds {count:,} {dtype} values, which do not make the shape "
            f"{list(shape or ())}; check --dtype and --shape"
        )
    return payloads.dense_tensor(payloads.FileBytes(path), dtype, fitted)
