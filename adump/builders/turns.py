"""One piece of work at a time, among threads and signal handlers."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from adump.builders.harmless import is_interrupt
from adump.builders.holding import snapshot
from adump.model.info import TensorInfo

Work = Callable[[Any, Sequence[TensorInfo]], None]


class Turns:
    """Guards some state that a signal handler may find, or leave, half changed.

    Another thread waits for the lock. A handler cannot wait for the code that it interrupted, so
    its work is queued, with copies of its tensors. If a handler raises, `repair` runs before any
    other work. Work must be safe to repeat after that.
    """

    def __init__(self, repair: Callable[[], None], lock: "threading.RLock") -> None:
        self.lock = lock
        self._repair = repair
        self._busy = False  # work is under way, or was cut short
        self._taken_over = False
        self._waiting: deque[tuple[Work, Any, Sequence[TensorInfo]]] = deque()

    def take(self, work: Work, subject: Any = None, tensors: Sequence[TensorInfo] = ()) -> None:
        """Call `work(subject, tensors)`: now, or as soon as the interrupted work is done."""
        try:
            with self.lock:
                if self._busy:
                    if self in _turns_around(sys._getframe().f_back):
                        self._waiting.append((work, subject, [snapshot(t) for t in tensors]))
                        return
                    self._settle()
                self._busy = True
                work(subject, tensors)
                self._busy = False
                if self._waiting:
                    self._settle()
        except BaseException as error:
            around = _turns_around(sys._getframe().f_back)
            if not around:  # an exception between the block and its exit leaves the lock held
                with contextlib.suppress(RuntimeError):
                    self.lock.release()
            if self not in around:
                with self.lock:
                    self._settle()
            if not self._taken_over or is_interrupt(error):
                raise

    def take_over(self) -> bool:
        """Before closing: do all that is waiting, and say whether this has interrupted some work.

        That work goes on later with what has been closed, so its errors are ignored.
        """
        self._taken_over |= self in _turns_around(sys._getframe().f_back)
        with self.lock:
            self._settle()
        return self._taken_over

    def _settle(self) -> None:
        while self._busy or self._waiting:
            if self._busy:
                self._repair()
            self._busy = True
            while self._waiting:
                work, subject, tensors = item = self._waiting[0]
                work(subject, tensors)
                if self._waiting and self._waiting[0] is item:
                    self._waiting.popleft()
            self._busy = False


def _turns_around(frame: FrameType | None) -> list[Turns]:
    """The turns that `frame` runs inside. No flag could say, as clearing it can be interrupted."""
    found = []
    while frame is not None:
        if frame.f_code in (Turns.take.__code__, Turns.take_over.__code__):
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found
