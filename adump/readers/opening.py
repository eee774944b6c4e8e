"""Choosing the reader for a file or a folder. A reader is imported only once it is chosen."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adump.model import extensions
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.readers import folders, ranks
from adump.readers.cann.names import NANO
from adump.readers.formats import ADUMP, RAW, READERS, by_content, by_name, formats
from adump.readers.native import NativeDump
from adump.readers.overrides import Overrides
from adump.readers.payloads import opened


def open_dump(
    path: str | os.PathLike[str],
    *,
    salvage: bool = False,
    dtype: Any = None,
    shape: Any = None,
    axes: Any = None,
) -> Dump:
    """Open a dump: a file or a folder, of adump, CANN or msprobe, or of plain arrays.

    `salvage=True` reads what is left of a truncated adump file. `dtype` and `shape` describe raw
    data, and `axes` orders a device layout's logical axes, as "NHWC". Each is one value, or
    several as `"input0=float16,output0=float32"` or a mapping. A source that needs none of them
    ignores them.
    """
    path = Path(path)
    options = {"salvage": salvage, "dtype": dtype, "shape": shape, "axes": axes}
    opener = _Opener(salvage, Overrides.parse(dtype, shape, axes), options)
    try:
        is_folder, is_file, exists = path.is_dir(), path.is_file(), path.exists()
    except OSError as error:
        raise AdumpError(f"cannot read {path}: {error.strerror}") from error
    if not is_folder and not is_file:
        cause = "is not a regular file" if exists else "does not exist"
        raise AdumpError(f"{path} {cause}; check the path")
    dump = opener.folder(path) if is_folder else opener.file(path)
    dump.options = options
    return dump


@dataclass(frozen=True, slots=True)
class _Opener:
    salvage: bool
    overrides: Overrides
    options: Mapping[str, Any]

    def file(self, path: Path) -> Dump:
        kind = by_content(path)
        if kind == ADUMP:
            return self._native(path)
        start = _start(path)
        kind = kind or by_name(path)
        if kind in ("", RAW) and start == NANO and not self.overrides.dtypes:
            kind = "CANN"
        return self._foreign(path, {path: kind or RAW}, [])

    def _native(self, path: Path) -> Dump:
        if _start(path) and by_content(path) != ADUMP:
            raise AdumpError(f"{path} is not an adump file, or its header is lost; copy it again")
        dump = NativeDump(path, self.salvage, self.overrides)
        dump.options = self.options
        return dump

    def folder(self, root: Path) -> Dump:
        problems: list[str] = []
        sure: dict[Path, str] = {}
        for path in folders.walk(root, problems, skip=["dump_tensor_data"]):
            try:
                sure[path] = by_content(path)
            except AdumpError:
                sure[path] = ""  # its reader reports it, if it has a dump's name
        likely = {path: kind or by_name(path) for path, kind in sure.items()}
        held = set(sure.values()) - {""} or set(likely.values())
        families = ({n for n, f in formats().items() if f.reader == reader} for reader in READERS)
        family = next((family for family in families if held & family), set())
        native = [path for path, kind in sure.items() if kind == ADUMP]
        if native and (not family or any(path.parent == root for path in native)):
            lost = [path for path in sure if likely[path] == "HDF5" and not sure[path]]
            run = ranks.open_ranks(root, [*native, *lost], self._native)
            run.problems = [*problems, *run.problems]
            return run
        if not family:
            why = f": {problems[0]}" if problems else "; check the path"
            raise AdumpError(f"{root} holds no dump that adump can read{why}")
        files = {path: kind for path, kind in likely.items() if kind and kind in family}
        dump = self._foreign(root, files, problems)
        others = [path for path, kind in sure.items() if kind and kind not in family]
        if others:
            names = [path.relative_to(root).as_posix() for path in others[:100]]
            dump.metadata = {**dump.metadata, "files_of_other_formats": names}
        return dump

    def _foreign(self, root: Path, files: Mapping[Path, str], problems: list[str]) -> Dump:
        read = extensions.load(formats()[next(iter(files.values()))].reader)
        dump: Dump = read(root, files, self.overrides, problems)
        if problems and not dump.ops:
            raise AdumpError(problems[0])
        return dump


def _start(path: Path) -> bytes:
    with opened(path) as file:
        if not (start := file.read(0, len(NANO))):
            raise AdumpError(f"{path} is empty; capture it or copy it again")
    return start
