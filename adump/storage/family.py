"""How the dumps of a process and of its children name each other, in their metadata."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adump.storage import header
from adump.storage.files import InputFile

PARENT = "parent"  # in a child's dump: pid, created_ns, has_dump, and whether it is its own_rank
CHILDREN = "children"  # in the first process's dump: the pid and created_ns of each child's

Key = tuple[int, int]


def key_of(facts: object) -> Key | None:
    """What tells one process's dump from every other."""
    if not isinstance(facts, Mapping):
        return None
    return _key([facts.get("pid"), facts.get("created_ns")])


def run_of(metadata: Mapping[str, Any]) -> Key | None:
    """The key of the process that opened the capture."""
    return key_of(metadata.get(PARENT)) or key_of(metadata)


def says(metadata: Mapping[str, Any], fact: str) -> bool:
    """Whether this is a child's dump, with that fact set."""
    parent = metadata.get(PARENT)
    return isinstance(parent, Mapping) and parent.get(fact) is True


def children_of(metadata: Mapping[str, Any]) -> list[Key | None]:
    listed = metadata.get(CHILDREN)
    return [*map(_key, listed)] if isinstance(listed, list | tuple) else []


def mark_terminated(path: Path) -> None:
    """Say in a live dump's header that the program is about to end its process on purpose."""
    with contextlib.closing(InputFile(path)) as file, path.open("r+b", buffering=0) as output:
        found, _ = header.read(file)
        if file.has_writer() and not found.closed:
            found.terminated = True
            output.write(header.encode(found))


def _key(pair: object) -> Key | None:
    match pair:
        case [int(pid), int(created_ns)]:
            return pid, created_ns
    return None
