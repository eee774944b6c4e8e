"""Choosing the reader for a file or a folder. Other tools' readers are imported on demand."""

import contextlib
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from adump.model import extensions
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.readers import folders, ranks
from adump.readers.cann.names import NANO
from adump.readers.formats import (
    ADUMP,
    ATB,
    ATB_TENSOR,
    RAW,
    READERS,
    by_content,
    by_name,
    formats,
    is_companion,
)
from adump.readers.native import NativeDump
from adump.readers.overrides import Overrides
from adump.readers.payloads import opened

_MOST_LISTED = 100  # files of other formats that a dump's metadata names


def open_dump(
    path: str | os.PathLike[str],
    *,
    salvage: bool = False,
    dtype: Any = None,
    shape: Any = None,
    axes: Any = None,
    follow_links: bool = False,
) -> Dump:
    """Open a dump: a file or a folder, of adump, CANN, ATB or msprobe, or of plain arrays.

    `salvage=True` reads what is left of a truncated adump file. `dtype` and `shape` describe raw
    data, and `axes` orders a device layout's logical axes, as "NHWC". Each is one value, or
    several as `"input0=float16,output0=float32"` or a mapping. A source that needs none of them
    ignores them. `follow_links=True` follows symbolic links out of a folder.
    """
    path = Path(path)
    options = {"salvage": salvage, "dtype": dtype, "shape": shape, "axes": axes}
    options |= {"follow_links": True} if follow_links else {}
    overrides = Overrides.parse(dtype, shape, axes, follow_links)
    try:
        is_folder, is_file, exists = path.is_dir(), path.is_file(), path.exists()
    except OSError as error:
        raise AdumpError(f"cannot read {path}: {error.strerror}") from error
    if not is_folder and not is_file:
        cause = "is not a regular file" if exists else "does not exist"
        raise AdumpError(f"{path} {cause}; check the path")
    dump = (_open_folder if is_folder else _open_file)(path, overrides, options)
    dump.options = options
    return dump


def _open_file(path: Path, overrides: Overrides, options: Mapping[str, Any]) -> Dump:
    kind = by_content(path)
    if kind == ADUMP:
        return NativeDump(path, options["salvage"], overrides)
    start = _start(path)
    kind = kind or by_name(path)
    if kind in ("", RAW) and start == NANO and not overrides.dtypes:
        kind = "CANN"
    if kind == ATB:  # one file of an operation is just a tensor
        kind = ATB_TENSOR
    return _open_foreign(path, {path: kind or RAW}, overrides, [])


def _open_folder(root: Path, overrides: Overrides, options: Mapping[str, Any]) -> Dump:
    """Read a folder as one run of adump files, or else with the first reader that has files in it.

    File names decide only if no file is recognised by its content.
    """

    def open_rank(path: Path) -> Dump:
        if _start(path) and by_content(path) != ADUMP:
            raise AdumpError(f"{path} is not an adump file, or its header is lost; copy it again")
        dump = NativeDump(path, options["salvage"], overrides, ranks.may_stay_open(len(native)))
        dump.options = options
        return dump

    def left_out(read: Container[Path]) -> list[str]:
        rest = (path for path in sure if path not in read and not is_companion(path))
        return [path.relative_to(root).as_posix() for path in rest]

    problems: list[str] = []
    paths = folders.walk(root, problems, ["dump_tensor_data"], overrides.follow_links)
    sure = dict.fromkeys(paths, "")
    for path in sure:
        with contextlib.suppress(AdumpError):  # if it is named like a dump, its reader reports it
            sure[path] = by_content(path)
    likely = {path: kind or by_name(path) for path, kind in sure.items()}
    present = set(sure.values()) - {""} or set(likely.values())
    families = ({n for n, f in formats().items() if f.reader == reader} for reader in READERS)
    family = next((family for family in families if present & family), set())
    native = [path for path, kind in sure.items() if kind == ADUMP]
    if native and (not family or any(path.parent == root for path in native)):
        damaged = [path for path in sure if likely[path] == "HDF5" and not sure[path]]
        run = ranks.open_ranks(root, [*native, *damaged], open_rank, problems)
        run.left_out = left_out({*native, *damaged})
        return run
    if not family:
        why = f": {problems[0]}" if problems else "; check the path"
        raise AdumpError(f"{root} holds no dump that adump can read{why}")
    files = {path: kind for path, kind in likely.items() if kind in family}
    dump = _open_foreign(root, files, overrides, problems)
    dump.left_out = [*dump.left_out, *left_out(files)]
    if others := [path for path, kind in sure.items() if kind and kind not in family]:
        names = [path.relative_to(root).as_posix() for path in others[:_MOST_LISTED]]
        dump.metadata = {**dump.metadata, "files_of_other_formats": names}
    return dump


def _open_foreign(
    root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
) -> Dump:
    read = extensions.load(formats()[next(iter(files.values()))].reader)
    dump: Dump = read(root, files, overrides, problems)
    if problems and not dump.ops:
        raise AdumpError(problems[0])
    dump.found_files = list(files)
    return dump


def _start(path: Path) -> bytes:
    with opened(path) as file:
        if not (start := file.read(0, len(NANO))):
            raise AdumpError(f"{path} is empty; capture it or copy it again")
    return start
