"""Running an unmodified script inside a capture, as Python itself would run it."""

import builtins
import importlib.util
import io
import pkgutil
import runpy
import shutil
import signal
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError

# What `python -m` calls. Unlike `run_module`, it runs the code in the lasting `__main__`.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
_MAIN_NAMES = "__main__", "__mp_main__"  # multiprocessing's children use the second


class Program:
    """A script or module that is known to exist.

    If it has the `whole_process`, it ends when Python does: after its threads and exit handlers.
    """

    def __init__(
        self, target: str, args: Sequence[str], is_module: bool, whole_process: bool
    ) -> None:
        self._is_module, self._whole_process = is_module, whole_process
        self._target = target if is_module else _script(target)
        self._path = Path(self._target).absolute()
        self._is_archive = not is_module and pkgutil.get_importer(str(self._path)) is not None
        sys.argv = ["-m" if is_module else self._target, *args]
        if whole_process and not sys.flags.safe_path:
            del sys.path[0]  # the folder that adump was started from
        first = self._path if self._is_archive else self._path.resolve().parent
        sys.path.insert(0, str(Path.cwd() if is_module else first))
        if is_module:
            # Only its top package is looked up, since importing that runs the program's code.
            package = target.partition(".")[0]
            if not package or not importlib.util.find_spec(package):
                raise AdumpError(f"there is no module named {target!r}; check the name")

    def run(self, recorder: Recorder) -> Any:
        """Run it, and return what to pass to `sys.exit`."""
        before = {name: sys.modules[name] for name in _MAIN_NAMES if name in sys.modules}
        try:
            self._execute()
        except SystemExit as leaving:
            return leaving.code
        except BaseException as error:
            recorder.ended_by(error)
            uncaught = error
        else:
            return 0
        finally:
            if not self._whole_process:
                sys.modules.update(before)
                recorder.close()
        _show(uncaught)
        return 128 + signal.SIGINT if isinstance(uncaught, KeyboardInterrupt) else 1

    def _execute(self) -> None:
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules.update({name: main for name in _MAIN_NAMES if name in sys.modules})
        if self._is_module:
            _run_as_main(self._target)
        elif self._is_archive:  # a folder or a zip file
            _run_as_main("__main__", alter_argv=False)
        else:
            file = str(self._path)
            with io.open_code(file) as stream:
                source = stream.read()
            compiled = pkgutil.read_code(io.BytesIO(source))
            loader = SourcelessFileLoader if compiled else SourceFileLoader
            vars(main).update(__file__=file, __cached__=None, __loader__=loader("__main__", file))
            exec(compiled or compile(source, file, "exec", dont_inherit=True), vars(main))


def _script(target: str) -> str:
    """The file itself, or else a Python script of that name on the PATH, such as `torchrun`."""
    if Path(target).exists():
        return target
    if command := shutil.which(target):
        with Path(command).open("rb") as file:
            start = file.read(512)
        if start.startswith(b"#!") and b"python" in start.partition(b"\n")[0]:
            return command
    hint = "leave it out: adump run -o DUMP script.py" if "python" in target else "check the path"
    raise AdumpError(f"{target} does not exist; {hint}")


def _show(error: BaseException) -> None:
    """Report an uncaught exception as Python does, without adump's frames."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        trace = trace.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    try:
        sys.excepthook(type(error), error.with_traceback(trace), trace)
    except Exception as second:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(second), second, second.__traceback__)
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, trace)
