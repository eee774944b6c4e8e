"""Telling new processes of the open captures. A forked one needs none of this."""

import functools
import json
import multiprocessing
import os
import subprocess
import threading
from collections.abc import Callable, Mapping
from typing import Any

from adump.builders import active
from adump.builders.children import lineage
from adump.builders.children.commands import STARTUP, Command
from adump.builders.children.lineage import Parent
from adump.builders.harmless import ignoring

_NAMES = lineage.VARIABLE, "PYTHONPATH"
_LONGEST_OPTIONS = 16 << 10  # Linux starts no program that has a variable of over 128 KiB


def update() -> None:
    """Put the open captures in the environment, and where multiprocessing and subprocess look."""
    with _lock:
        wanted = _with_parents({name: os.environ[name] for name in _NAMES if name in os.environ})
        for name in _NAMES:
            if name in wanted:
                os.environ[name] = wanted[name]
            else:
                os.environ.pop(name, None)
        # Each `Process` has a copy of this dict, and is pickled with it as it starts.
        multiprocessing.current_process()._config["adump"] = _Parents()  # type: ignore[attr-defined]
        for starter in _STARTERS:
            starter.update()


class _Parents:
    def __reduce__(self) -> tuple[Any, ...]:
        return lineage.replace_parents, (json.dumps(_parents()),)


def _parents() -> list[Parent]:
    return [_short(recorder.as_parent()) for recorder in list(active.OPEN)]


def _short(parent: Parent) -> Parent:
    if len(json.dumps(parent.options)) <= _LONGEST_OPTIONS:
        return parent
    unfiltered = {name: v for name, v in parent.options.items() if len(str(v)) < 1000}
    return parent._replace(options=unfiltered | {"path": ""})  # the children then go unrecorded


def _with_parents(given: Mapping[Any, Any]) -> dict[str, str]:
    """An environment that names the captures which are open now."""
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    env.pop(lineage.VARIABLE, None)
    if parents := _parents():
        env[lineage.VARIABLE] = json.dumps(parents)
    folders = env.pop("PYTHONPATH").split(os.pathsep) if "PYTHONPATH" in env else []
    folders = [folder for folder in folders if folder != STARTUP]
    if any(parent.packages for parent in parents):
        # An empty PYTHONPATH adds nothing, but an empty entry in it adds the current folder.
        folders = [STARTUP] if folders == [""] else [STARTUP, *folders]
    return env | {"PYTHONPATH": os.pathsep.join(folders)} if folders else env


def _prepared(command: Command, env: Any) -> Any:
    """The environment for a child that is about to start. It says what the hooks will miss."""
    update()
    for recorder in list(active.OPEN):
        for how in command.without_hooks() if recorder.settings.frameworks else ():
            recorder.unrecorded(f"a child process started {how}, without hooks")
        if command.starts_python and command.is_detached:
            recorder.unrecorded("a child process that a shell has started in the background")
    return _with_parents(env) if command.starts_python and isinstance(env, Mapping) else env


def _started(command: Command, pid: int) -> None:
    if command.starts_python and not command.is_helper:
        for recorder in list(active.OPEN):
            recorder.hooks.callback(_report_running, recorder, pid)


def _report_running(recorder: Any, pid: int) -> None:
    """A capture is closing. Its dump would pass without what this child has yet to run."""
    with ignoring(OSError):  # the program has waited for it
        if hasattr(os, "waitid"):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return
        else:
            os.kill(pid, 0)
        recorder.unrecorded("a child process that still ran when the capture closed; wait for it")


def _popen(plain: Callable[..., None], /, self: Any, args: Any, *rest: Any, **options: Any) -> None:
    command = Command.of(args, shell=bool(options.get("shell")))
    if (env := _prepared(command, options.get("env"))) is not None:
        options["env"] = env
    plain(self, args, *rest, **options)
    _started(command, self.pid)


def _system(plain: Callable[..., int], /, command: Any) -> int:
    _prepared(Command.of(command, shell=True), None)
    return plain(command)


def _spawn(plain: Callable[..., int], /, path: Any, argv: Any, env: Any, **options: Any) -> int:
    command = Command.of([path, *argv[1:]] if isinstance(argv, list | tuple) else path)
    pid = plain(path, argv, _prepared(command, env), **options)
    _started(command, pid)
    return pid


class _Starter:
    """A function that starts a process, and the wrapper that stands for it during a capture."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapper(*args: Any, **options: Any) -> Any:
            return around(plain, *args, **options) if active.OPEN else plain(*args, **options)

        self._owner, self._name, self._plain, self._wrapper = owner, name, plain, wrapper

    def update(self) -> None:
        """Another library's wrapper is left in its place."""
        if getattr(self._owner, self._name) in (self._plain, self._wrapper):
            setattr(self._owner, self._name, self._wrapper if active.OPEN else self._plain)


_STARTERS = (
    _Starter(subprocess.Popen, "__init__", _popen),
    _Starter(os, "system", _system),
    *(_Starter(os, name, _spawn) for name in ("posix_spawn", "posix_spawnp", "execve")),
)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
os.register_at_fork(after_in_child=_new_lock)
