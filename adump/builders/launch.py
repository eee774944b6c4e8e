"""One run of a kernel, while it is being recorded."""

import linecache
import os
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextvars import Token
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self

from adump.model.errors import return_code
from adump.model.info import OperatorInfo, TensorInfo
from adump.model.records import CallSite, DeviceInfo, ExceptionInfo, Task, TensorType
from adump.storage.records import TensorRecord

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_COMMANDS = f"{_PACKAGE}cli{os.sep}"
READ_LATE = "its inputs were read after the kernel ran, so it may have changed them"
_LONGEST_TEXT = 1 << 20  # characters kept of an exception's message, and of its traceback
_LONGEST_LINE = 200  # characters kept of a call site's source line
_call_sites: dict[tuple[str, int], CallSite] = {}


class Observer(Protocol):
    def _entered(self, launch: "Launch") -> None: ...
    def _left(
        self, launch: "Launch", kind: object, error: BaseException | None, trace: object
    ) -> None: ...
    def _dropped(self, launch: "Launch") -> None: ...


class _WatchedExit:
    """`Launch.__exit__`. An interrupt can come as a function begins, before any `try` in it.

    But only the `with` statement holds this callable. If it lets go while the launch is still
    watched, the launch was cut short, and the observer hears of it at once.
    """

    def __get__(self, launch: "Launch | None", owner: object = None) -> Callable[..., None]:
        if launch is None:  # as `ExitStack` looks it up
            return lambda launch, *exception: launch._observer._left(launch, *exception)
        leave = partial(launch._observer._left, launch)
        launch.watch = weakref.ref(leave, launch._dropped)
        return leave


class Launch:
    """The context manager that `recorder.op` returns."""

    # Class-level defaults, since most launches leave most of these alone.
    index: int | None = None  # in the dump, once written
    parent: "Launch | None" = None
    token: "Token[Launch | None] | None" = None
    watch: object = None  # see `_WatchedExit`
    ended = False  # in the dump
    has_scratch = False  # workspaces or buffers, which an exception report reads again
    step = start = thread = order = 0
    end: int | None = None
    exception: ExceptionInfo | None = None
    entry: Any = None  # in the exception registry, until the launch has ended
    notes: tuple[str, ...] = ()
    unstored: tuple[str, ...] = ()
    poisoned: tuple[int, ...] = ()  # the positions of the tensors that were filled
    train_step: int | None = None  # these two are set only where no marker says them
    token_number: int | None = None
    followed = False  # its tensors get their spots, even if they are plain and share no memory
    placed = False  # a framework's hooks have given them their spots
    saved: Sequence[TensorRecord] = ()  # the inputs as they were written

    def __init__(self, observer: Observer, info: OperatorInfo, site: CallSite | None) -> None:
        self._observer = observer
        self.info = info
        self.tensors = info.tensors
        self.device_infos = info.device_infos
        self.call_site = site

    def output(self, tensor: Any, name: str = "") -> None:
        """Add an output that did not exist before the kernel ran."""
        self.add(TensorInfo(tensor, TensorType.OUTPUT, name))

    def add(self, info: TensorInfo) -> None:
        """Like `output`, but takes a full `TensorInfo`."""
        self.tensors += (info,)

    def __enter__(self) -> Self:
        self._observer._entered(self)
        return self

    if TYPE_CHECKING:

        def __exit__(
            self, kind: object, error: BaseException | None, trace: TracebackType | None
        ) -> None: ...

    else:
        __exit__ = _WatchedExit()

    def _dropped(self, watch: object) -> None:
        self.watch = None
        self._observer._dropped(self)

    def read_buffers(self) -> tuple[DeviceInfo, ...]:
        """The device infos, with what their buffers hold now."""
        buffers = (self.info.details and self.info.details.buffers) or {}
        return tuple(
            replace(info, data=bytes(buffers[info.name])) if info.name in buffers else info
            for info in self.device_infos
        )

    def buffers_after(self) -> tuple[DeviceInfo, ...]:
        """A second reading of each buffer, such as `args after execute`."""
        buffers = (self.info.details and self.info.details.buffers) or {}
        return tuple(
            replace(info, name=_after_name(info.name))
            for info in self.read_buffers()
            if info.name in buffers
        )


def _after_name(name: str) -> str:
    return name.replace("before", "after") if "before" in name else f"{name} after"


def call_site(frame: FrameType | None, outside: tuple[str, ...] = ()) -> CallSite | None:
    """The innermost line, from `frame` outwards, that is neither adump's nor these packages'."""
    while outside and frame and _package_of(frame) in ("adump", *outside):
        frame = frame.f_back
    while frame is not None:
        code = frame.f_code
        key = code.co_filename, frame.f_lineno
        if site := _call_sites.get(key):
            return site
        if code.co_filename.startswith(_COMMANDS):  # adump's CLI made the call, not user code
            break
        if not code.co_filename.startswith(_PACKAGE):
            line = linecache.getline(*key).strip()[:_LONGEST_LINE]
            return _call_sites.setdefault(key, CallSite(*key, code.co_name, line))
        frame = frame.f_back
    return None


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def exception_info(error: BaseException, task: Task | None) -> ExceptionInfo:
    try:
        message = str(error)
    except Exception:
        message = "(its message could not be read)"
    return ExceptionInfo(
        **(asdict(task) if task else {}),
        return_code=return_code(error),
        type=type(error).__name__,
        message=message[:_LONGEST_TEXT],
        traceback="".join(traceback.format_exception(error))[-_LONGEST_TEXT:],
    )
