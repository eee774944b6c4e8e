"""Running a kernel that may never return."""

import contextvars
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from typing import Any

from adump.model import codes
from adump.model.errors import AdumpError
from adump.model.threads import current_frames
from adump.runtime.config import FOR_EVER


class SyncTimeout(AdumpError):
    """A kernel timed out. It may still be running in its thread."""


class Watchdog:
    """The event timeout bounds each kernel, and the stream timeout all the kernels of a stream."""

    def __init__(self, stream_timeout: int, event_timeout: int) -> None:
        self._stream_timeout = stream_timeout
        self._event_timeout = event_timeout
        self._spent: defaultdict[int, float] = defaultdict(float)  # milliseconds, by stream
        self.active = stream_timeout != FOR_EVER or event_timeout != FOR_EVER

    def run(self, kernel: Callable[[], Any], stream: int) -> Any:
        if not self.active:
            return kernel()
        limits = []
        if self._stream_timeout != FOR_EVER:
            limits.append((self._stream_timeout - self._spent[stream], codes.STREAM_SYNC_TIMEOUT))
        if self._event_timeout != FOR_EVER:
            limits.append((self._event_timeout, codes.EVENT_SYNC_TIMEOUT))
        limit, code = min(limits)
        future: futures.Future[Any] = futures.Future()

        def work() -> None:
            start = time.perf_counter()
            try:
                future.set_result((kernel(), time.perf_counter() - start))
            except BaseException as error:
                future.set_exception(error)

        # Not a ThreadPoolExecutor: the interpreter would wait for its hung thread on exit.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[work], name="adump kernel", daemon=True)
        thread.start()
        if not futures.wait([future], max(limit, 0) / 1000).done:
            raise SyncTimeout(self._explain(code, stream) + _whereabouts(thread), code)
        value, seconds = future.result()
        self._spent[stream] += seconds * 1000
        return value

    def _explain(self, code: int, stream: int) -> str:
        if code == codes.EVENT_SYNC_TIMEOUT:
            return f"the kernel did not return within event_sync_timeout={self._event_timeout} ms"
        return (
            f"stream {stream} did not finish within stream_sync_timeout={self._stream_timeout} ms, "
            f"of which its earlier kernels took {self._spent[stream]:.0f} ms"
        )


def _whereabouts(thread: threading.Thread) -> str:
    frame = current_frames().get(thread.ident or 0)
    while (
        frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
    ):
        frame = frame.f_back
    return f"; it was at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
