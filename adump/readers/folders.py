"""Listing a folder's files without following links that lead out of it."""

import os
import re
from collections.abc import Collection
from pathlib import Path


def natural(text: str) -> list[str | int]:
    """A sort key under which step2 comes before step10."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` is a regular file in or below `folder`, once links are followed."""
    try:
        return Path(os.path.realpath(path)).is_relative_to(folder.resolve()) and path.is_file()
    except (OSError, ValueError):
        return False


def walk(root: Path, problems: list[str], skip: Collection[str] = ()) -> list[Path]:
    """The regular files below `root` in natural order, except hidden ones and those in `skip`."""
    files, pending = [], [root]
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
            elif entry.is_file(follow_symlinks=False) or is_inside(path, root):
                files.append(path)
            elif entry.is_symlink() and not _leads_to_folder_in(path, root):
                problems.append(f"{path} is a link that leads to no file in {root}: not followed")
        pending += reversed(below)
    return files


def _leads_to_folder_in(link: Path, root: Path) -> bool:
    """Whether a link, such as `latest`, leads to a folder that is walked under its real name."""
    target = Path(os.path.realpath(link))
    return target.is_relative_to(root.resolve()) and target.is_dir()
