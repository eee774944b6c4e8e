"""What a child process knows of the captures that were open when it was started.

Every Python child may load this, so it needs only the standard library, of Python 3.8 or later.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

VARIABLE = "ADUMP_PARENTS"


class Parent(NamedTuple):
    """A capture, as its children and their children see it."""

    pid: int
    created_ns: int
    file: str  # its dump's absolute path, or nothing if it writes none
    options: dict[str, Any]  # from `Settings.options`
    packages: list[str]  # those that its hooks need
    step: int = 0
    launcher_rank: int | None = None  # what a child finds as its rank, unless it is given another

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.created_ns

    @property
    def mailbox(self) -> Path:
        """Where children leave lines of JSON, which the capture takes in when it closes."""
        return Path(self.file).with_name(f".adump-{self.pid}-{self.created_ns}")

    def tell(self, **news: object) -> bool:
        """Leave a line in the mailbox, and say whether the capture is still there to read it."""
        path = Path(self.file)
        if self.file and any(map(_is_locked, (path, with_pid(path, self.pid)))):
            with contextlib.suppress(OSError), self.mailbox.open("a") as mailbox:
                mailbox.write(json.dumps(news) + "\n")
                return True
        return False


def with_pid(path: Path, pid: int | str) -> Path:
    """The file of a process whose rank's name, `path`, belongs to another."""
    return path.with_name(f"{path.stem}.pid{pid}{path.suffix}")


def _is_locked(path: Path) -> bool:
    """Whether a capture holds the file. Where there are no locks, it is taken to."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _read(text: str) -> list[Parent]:
    try:
        return [Parent(*fields) for fields in json.loads(text or "[]")]
    except (ValueError, TypeError):
        print(f"adump: warning: {VARIABLE} is ignored, as adump did not set it", file=sys.stderr)
        return []


# The captures that this process has not joined yet. Joining loads NumPy and HDF5, so it waits until
# the process uses adump, or imports a framework that a capture has hooks for.
WAITING = _read(os.environ.get(VARIABLE, ""))


def replace_parents(text: str) -> None:
    """Take these captures in place of the environment's, which a fork server has had for long."""
    os.environ[VARIABLE] = text
    WAITING[:] = _read(text)
    if "adump.builders.capturing" in sys.modules:
        join(only=True)
    else:
        join_on_import()


def join_on_import() -> None:
    for package in {package for parent in WAITING for package in parent.packages}:
        when_imported(package, join)


def join(only: bool = False) -> None:
    parents = list(WAITING)
    try:
        importlib.import_module("adump.builders.capturing").join_parents(only)
    except Exception as error:  # another Python, without adump's dependencies
        WAITING.clear()
        for parent in parents:
            parent.tell(unrecorded=f"a child process, in which adump failed to start: {error!r}")


def when_imported(package: str, then: Callable[[], None]) -> Callable[[], None]:
    """Call `then` now, or once the module has been imported. The result cancels that."""
    watcher = _ImportWatcher(package, then)
    if package in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _ImportWatcher:
    """A finder that leaves the search to the others, and a loader that stands in for theirs."""

    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package, self._then = package, then
        self._searching = False
        self._loader: Any = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._package or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self in sys.meta_path:
            self.cancel()
            self._then()

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
