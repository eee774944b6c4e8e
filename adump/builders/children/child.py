"""A capture's side in a child process: its rank, its file, and its word to the parent."""

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from adump.builders import environment
from adump.builders.children import ending, naming
from adump.builders.children.lineage import Parent
from adump.builders.harmless import ignoring, warn
from adump.builders.settings import Settings
from adump.model.errors import AdumpError
from adump.storage import family


class Child:
    """A child makes no file until it has something to record, as most children have nothing."""

    def __init__(self, parent: Parent) -> None:
        self.parent = parent
        self.lock = threading.RLock()
        self.has_begun = False
        self.own_rank = False  # else it helps a process of its rank, as a loader's worker does
        self._told: set[str] = set()

    def with_rank(self, settings: Settings) -> Settings:
        """`settings`, with this process's own rank if it has just got one."""
        if self.own_rank or (rank := environment.found_rank()) in (None, self.parent.launcher_rank):
            return settings
        assert rank is not None
        self.own_rank = True
        return replace(settings, rank=rank)

    def path(self, settings: Settings) -> Path:
        if not settings.has_file_for_each:
            raise AdumpError("put {pid} in the path")
        path, takes_name = settings.filled_path(), self.own_rank or "{pid}" in settings.path
        if settings.overwrite and takes_name:
            naming.remove_earlier_run(path, self.parent, with_itself=True)
        return naming.free_path(path, self.parent, takes_name)

    def facts(self, settings: Settings) -> dict[str, Any]:
        parent = self.parent
        about = {"pid": parent.pid, "created_ns": parent.created_ns, "has_dump": bool(parent.file)}
        facts = {"rank": settings.rank, family.PARENT: about | {"own_rank": self.own_rank}}
        return facts | ({"world_size": environment.world_size()} if self.own_rank else {})

    def opened(self, facts: Mapping[str, Any]) -> None:
        ending.close_on_leaving()
        self.parent.tell(recorded=family.key_of(facts))

    def renamed(self, old: Path, settings: Settings) -> Path:
        """Give a file that began before its process had a rank the name of that rank."""
        if "{rank}" in settings.path:
            with ignoring(OSError):
                new = self.path(settings)
                new.parent.mkdir(parents=True, exist_ok=True)
                os.link(old, new)  # unlike a rename, it never replaces a file
                old.unlink()
                return new
        return old

    def missed(self, what: str) -> None:
        if what not in self._told:
            self._told.add(what)
            self.parent.tell(unrecorded=what)

    def unrecorded(self, error: BaseException) -> None:
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if not self.parent.tell(unrecorded=f"the operators of child processes: {why}"):
            warn(f"child process {os.getpid()} is not captured: {why}")
