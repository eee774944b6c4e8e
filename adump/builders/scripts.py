"""Running an unmodified script inside a capture, as Python itself would run it."""

import importlib.util
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError


class Program:
    """A script or module that is known to exist."""

    def __init__(self, target: str, args: Sequence[str], is_module: bool) -> None:
        self._target, self._is_module = target, is_module
        sys.argv = [target, *args]
        sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
        if is_module:
            # Only its top package is looked up, since importing that runs the program's code.
            package = target.partition(".")[0]
            if not package or not importlib.util.find_spec(package):
                raise AdumpError(f"there is no module named {target!r}; check the name")
        elif not Path(target).exists():
            hint = (
                "leave it out: adump run -o DUMP script.py"
                if "python" in target
                else "check the path"
            )
            raise AdumpError(f"{target} does not exist; {hint}")

    def run(self, recorder: Recorder) -> Any:
        """Run it and close `recorder`. Return what to pass to `sys.exit`."""
        status: Any = 0
        try:
            if self._is_module:
                runpy.run_module(self._target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(Path(self._target).absolute()), run_name="__main__")
        except SystemExit as leaving:
            status = leaving.code
        except BaseException as error:
            recorder.ended_by(error)
            trace = error.__traceback__ and error.__traceback__.tb_next
            while trace and trace.tb_frame.f_globals is vars(runpy):
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        if all(thread.daemon for thread in others):  # otherwise atexit closes it, after they end
            recorder.close()
        return status
