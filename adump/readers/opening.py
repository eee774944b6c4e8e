"""Telling sources apart by their content."""

import os
from pathlib import Path
from typing import Any

from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.storage import header
from adump.storage.files import InputFile
from adump.storage.reader import StoredDump


def open_dump(path: str | os.PathLike[str], *, salvage: bool = False) -> Dump:
    """Open a dump. `salvage=True` reads what is left of a truncated one."""
    path = Path(path)
    options: dict[str, Any] = {"salvage": salvage}
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise AdumpError(f"{path} {cause}; check the path")
    start = InputFile(path).read(0, header.USER_BLOCK_BYTES)
    if not start:
        raise AdumpError(f"{path} is empty; capture it or copy it again")
    if not header.is_header(start):
        raise AdumpError(f"{path} is not a dump that adump can read; check the path")
    dump = StoredDump(path, salvage)
    dump.options = options
    return dump
