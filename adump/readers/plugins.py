"""Files in the formats that other packages add."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from adump.model import extensions
from adump.model.dump import Dump
from adump.model.errors import collecting
from adump.model.operator import Operator
from adump.readers import payloads


def open_files(root: Path, files: Mapping[Path, str], _: object, problems: list[str]) -> Dump:
    ops: list[Operator] = []
    for path, name in files.items():
        with collecting(problems), payloads.parsing(path, f"a valid {name} file"):
            found = list(extensions.load(extensions.installed("formats")[name]).read(path))
            start = len(ops)
            for at, op in enumerate(found, start):
                parent = None if op.parent is None else start + op.parent
                ops.append(replace(op, index=at, parent=parent))
    return Dump(root, ", ".join(dict.fromkeys(files.values())), ops, problems=problems)
