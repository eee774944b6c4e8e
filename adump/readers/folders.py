"""Listing a folder's files. Links that lead out of it are followed only if the user asks."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from adump.model.errors import AdumpError

_WAY_OUT = "if you trust the link, pass --follow-links (follow_links=True)"


def natural(text: str) -> list[str | int]:
    """A sort key under which step2 comes before step10."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def has_file(folder: Path, path: Path, follow_links: bool) -> bool:
    """Whether `path` is a regular file in or below `folder`. Raises if it needs `follow_links`."""
    try:
        named, top = (Path(os.path.abspath(name)) for name in (path, folder))  # noqa: PTH100
        if not (named.is_relative_to(top) and path.is_file()):
            return False
    except (OSError, ValueError):
        return False
    if follow_links or _real(path).is_relative_to(_real(folder)):
        return True
    raise AdumpError(f"{path} is not in {folder}, since a link leads out of it; {_WAY_OUT}")


def walk(
    root: Path, problems: list[str], skip: Collection[str] = (), follow_links: bool = False
) -> list[Path]:
    """The regular files below `root` in natural order, except hidden ones and those in `skip`."""
    files, pending, top = [], [root], _real(root)
    entered = {top}
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: (natural(entry.name), entry.name))
        except OSError as error:
            problems.append(f"cannot read {folder}: {error.strerror}")
            continue
        below = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in skip:
                continue
            path = folder / entry.name
            if entry.is_dir(follow_symlinks=False):
                below.append(path)
            elif entry.is_file(follow_symlinks=False):
                files.append(path)
            elif entry.is_symlink():
                target = _real(path)
                inside, is_file = target.is_relative_to(top), os.path.isfile(path)  # noqa: PTH113
                if not is_file and not os.path.isdir(path):  # noqa: PTH112
                    problems.append(f"{path} is a link that leads to no file; mend or remove it")
                elif not inside and not follow_links:
                    problems.append(f"{path} is a link out of {root}: not followed; {_WAY_OUT}")
                elif is_file:
                    files.append(path)
                elif inside:
                    pass  # such as `latest`: the folder is walked under its real name
                elif target in entered or top.is_relative_to(target):
                    problems.append(f"{path} is a link to a folder that is read already; remove it")
                else:
                    entered.add(target)
                    below.append(path)
        pending += reversed(below)
    return files


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
