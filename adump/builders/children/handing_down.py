"""Telling new processes of the open captures. A forked one needs none of this."""

import functools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adump.builders import active
from adump.builders.children import lineage
from adump.builders.children.lineage import Parent

_STARTUP = str(Path(__file__).with_name("startup"))
_NAMES = lineage.VARIABLE, "PYTHONPATH"
_LONGEST_OPTIONS = 16 << 10  # Linux starts no program that has a variable of over 128 KiB
_PYTHON = re.compile(r"python[\d.]*|torchrun")
_SKIPS_STARTUP = re.compile(r"-[bBdiOPqsuvx]*[EIS]\w*")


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
        if active.OPEN and subprocess.Popen.__init__ is _plain_popen:
            subprocess.Popen.__init__ = _popen  # type: ignore[method-assign]
        elif not active.OPEN and subprocess.Popen.__init__ is _popen:
            subprocess.Popen.__init__ = _plain_popen  # type: ignore[method-assign]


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
    folders = [folder for folder in folders if folder != _STARTUP]
    if any(parent.packages for parent in parents):
        # An empty PYTHONPATH adds nothing, but an empty entry in it adds the current folder.
        folders = [_STARTUP] if folders == [""] else [_STARTUP, *folders]
    return env | {"PYTHONPATH": os.pathsep.join(folders)} if folders else env


_plain_popen = subprocess.Popen.__init__


@functools.wraps(_plain_popen)
def _popen(self: Any, args: Any, *rest: Any, **options: Any) -> None:
    """Reach a Python child that is given an environment of its own, too."""
    if active.OPEN:
        update()
        is_list = isinstance(args, list | tuple)
        program, *words = [str(word) for word in args or [""]] if is_list else [str(args)]
        if program == sys.executable or _PYTHON.fullmatch(Path(program).name):
            if options.get("env") is not None:
                options["env"] = _with_parents(options["env"])
            _report_isolation(words)
    _plain_popen(self, args, *rest, **options)


def _report_isolation(words: list[str]) -> None:
    for word in words:
        if not word.startswith("-") or word in ("-c", "-m"):
            break
        if _SKIPS_STARTUP.fullmatch(word):
            for recorder in list(active.OPEN):
                if recorder.settings.frameworks:
                    recorder.unrecorded(
                        f"a child process started as `python {word}`, without hooks"
                    )


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
os.register_at_fork(after_in_child=_new_lock)
