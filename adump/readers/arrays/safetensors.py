""".safetensors files. Their own library can neither stream a tensor nor give NumPy a bfloat16."""

from pathlib import Path

import msgspec

from adump.model import dtypes
from adump.model.errors import DamageError, collecting
from adump.model.tensor import Tensor
from adump.readers import payloads

_KIND = "a .safetensors file"
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_safetensors(path: Path, problems: list[str]) -> dict[str, Tensor]:
    with payloads.opened(path) as file:
        header, size = payloads.prefixed_header(file, _KIND), file.size
    with payloads.parsing(path, _KIND):
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {key: msgspec.json.decode(text, type=_HeaderEntry) for key, text in raw.items()}
    spare = (
        size - 8 - len(header) - sum(b - a for a, b in (e.data_offsets for e in entries.values()))
    )
    if spare > 0:  # the format allows no gaps
        problems.append(f"{path} has {spare:,} bytes that belong to no tensor; copy it again")
    tensors = {}
    for key, entry in entries.items():
        with collecting(problems):
            tensors[key] = _tensor(path, f"{path}: {key}", entry, 8 + len(header), size)
    return tensors


def _tensor(path: Path, what: str, entry: _HeaderEntry, base: int, size: int) -> Tensor:
    start, stop = entry.data_offsets
    if not 0 <= start <= stop <= size - base:
        raise DamageError(f"{what} lies past the end of the file, which was cut short")
    read = payloads.FileBytes(path, base + start)
    shape = payloads.checked_shape(entry.shape, what)
    if entry.dtype not in DTYPES:
        note = f"adump cannot decode {entry.dtype} {list(shape)}, so these are its raw bytes"
        return payloads.dense_tensor(read, dtypes.BYTES, (stop - start,), note=note)
    if payloads.byte_count(DTYPES[entry.dtype], shape) != stop - start:
        raise DamageError(f"{what} has {stop - start:,} bytes, which do not fit {list(shape)}")
    return payloads.dense_tensor(read, DTYPES[entry.dtype], shape)
