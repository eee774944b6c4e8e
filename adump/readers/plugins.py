"""Files in the formats that other packages add."""

from collections.abc import Mapping
from pathlib import Path

from adump.model import extensions
from adump.model.dump import Dump, numbered
from adump.model.errors import collecting
from adump.model.operator import Operator
from adump.readers import payloads


def open_files(root: Path, files: Mapping[Path, str], _: object, problems: list[str]) -> Dump:
    ops: list[Operator] = []
    for path, name in files.items():
        module = extensions.installed("formats")[name]
        read = extensions.load(f"{module}:read")
        with collecting(problems), payloads.parsing(path, f"a valid {name} file to {module}"):
            ops += numbered(list(read(path)), len(ops))
    return Dump(root, ", ".join(dict.fromkeys(files.values())), ops, problems=problems)
