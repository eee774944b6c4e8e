"""How a child's dump ends. Children seldom leave by the way that runs exit handlers."""

import functools
import glob
import os
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from adump.builders import active
from adump.builders.children.lineage import with_pid
from adump.builders.harmless import ignoring
from adump.model.errors import AdumpError
from adump.storage import family

_plain_exit, _plain_terminate = os._exit, BaseProcess.terminate
_patterns: set[str] = set()  # of the children's files. A child may outlive its capture


def close_on_leaving() -> None:
    """In a child: close its dumps even if it leaves by `os._exit`, as forked ones do."""
    from multiprocessing.util import Finalize

    os._exit = _exit
    Finalize(None, _note_exception, exitpriority=0)


def _exit(status: int) -> NoReturn:
    try:
        if status == 0:  # else the dump stays unclosed, and so reads as incomplete
            for recorder in active.OPEN[::-1]:
                recorder.close()
    finally:
        _plain_exit(status)


def _note_exception() -> None:
    """multiprocessing catches its child's exception, and calls this as it passes."""
    error = sys.exception()
    if error is not None and not isinstance(error, SystemExit):
        for recorder in active.OPEN:
            recorder.ended_by(error)


def mark_on_terminating(pattern: str) -> None:
    """In a parent: mark a child's dump when the program terminates it, as a pool does its workers.

    The child could close its dump in a signal handler, but one that hung would then never die.
    """
    path = Path(glob.escape(pattern).replace("{rank}", "[0-9]*"))
    _patterns.add(str(path if "{pid}" in pattern else with_pid(path, "{pid}")))
    if BaseProcess.terminate is _plain_terminate:
        BaseProcess.terminate = _terminate  # type: ignore[method-assign]


@functools.wraps(_plain_terminate)
def _terminate(self: BaseProcess) -> None:
    for pattern in list(_patterns):
        for file in glob.glob(pattern.replace("{pid}", str(self.pid))):  # noqa: PTH207
            with ignoring(OSError, AdumpError):
                family.mark_terminated(Path(file))
    _plain_terminate(self)
