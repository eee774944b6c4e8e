"""Choosing a child's file, and clearing away the files of the run that `overwrite` replaces."""

import glob
import itertools
import os
from pathlib import Path

from adump.builders.children.lineage import Parent, with_pid
from adump.builders.harmless import ignoring
from adump.model.errors import AdumpError
from adump.storage import family, files
from adump.storage.reader import StoredDump


def free_path(path: Path, parent: Parent, takes_name: bool) -> Path:
    """The file for a child whose pattern gives `path`. If it `takes_name`, it may have `path`."""
    if takes_name and str(path) == parent.file:
        with ignoring(OSError, AdumpError), files.folder_locked(path.parent):
            if _is_written_by(path, parent):  # a launcher, which is rank 0 only by default
                path.rename(with_pid(path, parent.pid))
    pid = os.getpid()
    others = (with_pid(path, f"{pid}-{n}" if n > 1 else pid) for n in itertools.count(1))
    choices = itertools.chain([path] if takes_name else [], others)
    return next(choice for choice in choices if not os.path.lexists(choice))


def remove_earlier_run(path: Path, parent: Parent, with_itself: bool) -> None:
    """Delete the dumps that other runs' processes have left under the name `path`, or beside it."""
    pattern = with_pid(Path(glob.escape(path.name)), "[0-9]*").name
    for file in [*path.parent.glob(pattern), *([path] if with_itself else [])]:
        with (
            ignoring(OSError, AdumpError),
            files.folder_locked(path.parent),
            StoredDump(file, salvage=True) as dump,
        ):
            if not dump.file.has_writer() and family.run_of(dump.metadata) != parent.key:
                file.unlink()


def _is_written_by(path: Path, parent: Parent) -> bool:
    with StoredDump(path) as dump:
        return family.key_of(dump.metadata) == parent.key
