"""Recording PyTorch in other threads. A dispatch mode holds only in the thread that set it.

A thread that Python starts during the capture sets the mode itself. An older one, or one that C
code starts, cannot be reached from outside. It sets the mode whenever it calls a module or takes a
task from a pool.
"""

import _thread
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import thread as pool
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils.data._utils import pin_memory

from adump.builders.recorder import Recorder
from adump.builders.torch import frames
from adump.builders.torch.patching import wrapped
from adump.model.threads import current_frames

# A pool's thread may outlive the capture, so each of its tasks sets the mode instead. The thread
# that pins a DataLoader's batches only moves them, at times that differ from run to run.
_LEFT_ALONE = (pool._worker, pin_memory._pin_memory_loop)
_IN_FOREIGN_THREAD = "operators outside of modules in a thread that `threading` did not start"


class _Thread(threading.local):
    has_set_mode = False
    mode: Any = None


class Threads:
    def __init__(self, recorder: Recorder, new_mode: Callable[[], Any]) -> None:
        self._recorder = recorder
        self._new_mode = new_mode
        self._thread = _Thread()
        self._thread.has_set_mode = True

    def has_mode(self) -> bool:
        """Whether operators would be recorded now. Inside an operator they are not."""
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        return any(getattr(mode, "recorder", None) is self._recorder for mode in modes)

    def recording(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the mode set. Autograd's threads inherit it."""
        thread = self._thread
        if thread.has_set_mode or torch._C._current_autograd_node() is not None:
            return function(*args, **kwargs)
        thread.mode = thread.mode or self._new_mode()
        try:
            thread.has_set_mode = True
            return under(thread.mode, function, *args, **kwargs)
        finally:
            thread.has_set_mode = False

    def _started(self, run: Callable[[Any], None], thread: threading.Thread) -> None:
        if getattr(thread, "_target", None) in _LEFT_ALONE:
            run(thread)
        else:
            self.recording(run, thread)

    def _starting_raw(self, start: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        """`threading` has its own name for `start_new_thread`, and does not come here."""
        if args and callable(args[0]):
            args = functools.partial(self.recording, args[0]), *args[1:]
        return start(*args, **kwargs)

    def _module_called(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.has_set_mode:
            return call(*args, **kwargs)
        if torch._C._current_autograd_node() is None and threading.get_ident() not in _known():
            self._recorder.unrecorded(_IN_FOREIGN_THREAD)
        return self.recording(call, *args, **kwargs)

    @contextmanager
    def following(self) -> Iterator[None]:
        older = _using_torch()
        with (
            wrapped(threading.Thread, "_bootstrap_inner", self._started),
            wrapped(_thread, "start_new_thread", self._starting_raw),
            wrapped(pool._WorkItem, "run", self.recording),
            wrapped(torch.nn.Module, "_call_impl", self._module_called),
        ):
            yield
        now = current_frames()
        for ident in now.keys() - {threading.get_ident(), *_known()}:
            stack = list(frames.outwards(now[ident]))
            if _is_foreign(stack) and any(map(_knows_torch, stack)):
                self._recorder.unrecorded(_IN_FOREIGN_THREAD)
        for thread, (frame, instruction) in older.items():
            # One that still waits inside the same call has run nothing.
            waited = now.get(thread.ident or 0) is frame and frame.f_lasti == instruction
            if not waited or _knows_torch(frame):
                self._recorder.unrecorded(
                    f"operators outside of modules in thread {thread.name!r}, which began before "
                    "the capture; open the capture first"
                )


def under(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `with mode:`, which also changes flags that all threads share."""
    depth = torch._C._len_torch_dispatch_stack()
    try:
        _python_dispatch._push_mode(mode)
        return function(*args, **kwargs)
    finally:
        pushed = torch._C._len_torch_dispatch_stack() > depth
        if pushed and _python_dispatch._get_current_dispatch_mode() is mode:
            _python_dispatch._pop_mode()


def _known() -> set[int | None]:
    """The threads that `threading` has started, and the main one."""
    return {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}


def _is_foreign(stack: list[FrameType]) -> bool:
    """Whether a thread began neither in `threading` nor with the mode."""
    return stack[-1].f_globals.get("__name__") not in (__name__, threading.__name__)


def _using_torch() -> dict[threading.Thread, tuple[FrameType, int]]:
    """The other threads that are in code which has imported PyTorch, and where each is now."""
    found, running = {}, current_frames()
    for thread in threading.enumerate():
        frame = running.get(thread.ident or 0)
        if frame and thread is not threading.current_thread():
            stack = list(frames.outwards(frame))
            if any(map(_knows_torch, stack)) and getattr(thread, "_target", None) is not (
                pin_memory._pin_memory_loop
            ):
                found[thread] = frame, frame.f_lasti
    return found


def _knows_torch(frame: FrameType) -> bool:
    packages = (
        vars(value).get("__name__", "") if type(value) is type(sys) else type(value).__module__
        for value in list(frame.f_globals.values())
    )
    return any(str(package).partition(".")[0] == "torch" for package in packages)
