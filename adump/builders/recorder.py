"""An open capture."""

import atexit
import contextlib
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from threading import get_ident
from typing import Any, Self

from adump.builders import active, environment, tracing
from adump.builders.buffers import Buffers
from adump.builders.children import ending, handing_down, naming
from adump.builders.children.child import Child
from adump.builders.children.gathering import Children, any_still_running
from adump.builders.children.lineage import Parent, with_pid
from adump.builders.exception_registry import ExceptionRegistry
from adump.builders.flight import FlightRecorder
from adump.builders.following import Follower
from adump.builders.harmless import is_interrupt, pass_on_interrupt, warn
from adump.builders.launch import READ_LATE, Launch, call_site, exception_info
from adump.builders.settings import Mode, Settings
from adump.builders.sink import Sink
from adump.model import adapters, poison
from adump.model.errors import AdumpError, invalid
from adump.model.frameworks import frameworks
from adump.model.info import OperatorInfo, TensorInfo
from adump.model.records import NO_ID, DeviceInfo, ExceptionInfo, TensorType
from adump.model.validation import integer, text
from adump.storage.records import Marker
from adump.storage.writer import Writer

_CUT_SHORT = ExceptionInfo(type="Interrupted", message="an interrupt came as it began or ended")


class Recorder:
    """Records operators into one dump, from any thread. `adump.capture` makes one."""

    def __init__(
        self, settings: Settings, parent: Parent | None = None, *, waits: bool = False
    ) -> None:
        self.settings = settings
        self.hooks = contextlib.ExitStack()  # frameworks' hooks, removed on closing
        self.follower: Follower | None = None
        self.buffers = Buffers()
        self.path = settings.filled_path()
        self._direct = settings.mode in (Mode.FULL, Mode.STATISTICS)
        self._step = 0
        self._closed = self._finished = False
        self._reset()
        if parent is None:
            self._open()
        else:
            self.follow(parent)
            if not waits:  # for its first operator
                self._settle()
        self._outer = active.OWN.get()
        active.OWN.set(self)
        active.OPEN.append(self)
        self._last_error: Any = getattr(sys, "last_value", None)
        if self.settings.has_file_for_each:
            ending.mark_on_terminating(self._pattern)
        handing_down.update()

    def _reset(self) -> None:
        self._sink: Sink | None = None
        self._flight: FlightRecorder | None = None
        self._registry = ExceptionRegistry(self.settings.memory)
        self._innermost: ContextVar[Launch | None] = ContextVar("adump.launch", default=None)
        self._orders = itertools.count()
        self._excluded: Counter[tuple[str, ...]] = Counter()
        self._recorded = False
        self._filtered = bool(self.settings.filters())
        self._paused: set[int] = set()  # threads
        self._child: Child | None = None
        self._children: Children | None = None
        self._settling = False  # it is a child, and may yet make its file or take a rank
        self._left_out = False  # it is a child that can have no file

    def _open(self) -> None:
        settings, facts = self.settings, environment.describe(self.settings)
        packages = [frameworks()[name].package for name in settings.frameworks]
        self._pattern = str(Path(settings.path).absolute())
        self._origin = Parent(facts["pid"], facts["created_ns"], "", {}, packages)
        if settings.ranks is None or settings.rank in settings.ranks:
            try:
                self._create(facts)
            except OSError as error:
                self._recorded = True  # one warning is enough
                why = error.strerror
                warn(f"{self.path} cannot be written: {why}. The program goes on uncaptured")
        if self._sink:
            self._origin = self._origin._replace(file=str(self.path.absolute()))
            self._sink.paths.append(with_pid(self.path.absolute(), os.getpid()))
            self._children = Children(self._origin)
            if settings.overwrite and "{rank}" in settings.path:
                naming.remove_earlier_run(self.path, self._origin, with_itself=False)

    def _create(self, facts: Mapping[str, Any]) -> None:
        settings = self.settings
        overwrite = settings.overwrite and not self._child  # never another child's
        writer = Writer(
            self.path, overwrite=overwrite, max_bytes=settings.max_bytes, sync=settings.sync
        )
        sink = Sink(writer, settings)
        sink.annotate(facts)
        if settings.mode is Mode.FLIGHT:
            self._flight = FlightRecorder(sink, settings.last, settings.memory)
        self._sink = sink

    @property
    def parent(self) -> Parent | None:
        """The capture of another process that this one continues."""
        return self._child.parent if self._child else None

    def as_parent(self) -> Parent:
        """This capture, for a process that starts now."""
        self._find_rank()
        options = self.settings.options() | {"path": self._pattern}
        rank = environment.found_rank()
        return self._origin._replace(options=options, step=self._step, launcher_rank=rank)

    def follow(self, parent: Parent) -> None:
        """Continue `parent` in this process, which has no file yet."""
        self._origin, self._child, self._step = parent, Child(parent), parent.step
        self._pattern = parent.options["path"]
        self.settings = replace(self.settings, path=self._pattern, rank=parent.options["rank"])
        self._settling = self._recorded = True

    def _find_rank(self) -> None:
        """A child may take a rank at any time, also after its first operators."""
        if not (self._settling and (child := self._child)):
            return
        settings = child.with_rank(self.settings)
        if settings is not self.settings:
            self.settings = settings
            if sink := self._sink:
                sink.annotate(child.facts(settings))
                self.path = child.renamed(self.path, settings)
                sink.paths.append(self.path)

    def _settle(self) -> None:
        """A child has something to record: make its file, or tell the parent that it cannot."""
        if self._closed or not (child := self._child):
            return
        with child.lock:
            self._find_rank()
            settings = self.settings
            if not child.has_begun and (settings.ranks is None or settings.rank in settings.ranks):
                child.has_begun = True
                try:
                    self.path = child.path(settings)
                    self._create(facts := environment.describe(settings) | child.facts(settings))
                    child.opened(facts)
                except BaseException as error:
                    child.unrecorded(error)
                    self._left_out = self._sink is None
                    self._filtered |= self._left_out
                    if not isinstance(error, AdumpError | OSError) or is_interrupt(error):
                        raise
            elif child.has_begun and not (self._sink or self._left_out):
                child.missed("what a signal handler ran while a child process made its file")
            self._settling = not (self._left_out or (child.has_begun and child.own_rank))

    def op(self, info: OperatorInfo) -> Launch:
        """A context manager around one kernel run: it saves the inputs on entry, and the outputs,
        or the exception, on exit."""
        if type(info) is not OperatorInfo:
            raise invalid("the operator", type(info).__name__, "what a builder's build() returns")
        site = (info.details and info.details.call_site) or call_site(sys._getframe(1))
        return Launch(self, info, site)

    def step(self, number: int | None = None) -> None:
        """Go on to the next step, or to step `number`. A capture starts at step 0."""
        self._step = self._step + 1 if number is None else integer("step", number, 0, 2**63 - 1)

    def wants(self, op_type: str, name: str, step: int | None = None) -> bool:
        """Whether the filters accept this operator. Rejections are counted for a later warning."""
        if self._paused and get_ident() in self._paused:
            return False
        if not self._filtered:
            return True
        if excluding := self.excluding(op_type, name, step):
            self._excluded[excluding] += 1
        return not excluding

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record none of this thread's operators meanwhile, such as those that references run."""
        self._paused.add(get_ident())
        try:
            yield
        finally:
            self._paused.discard(get_ident())

    def excluding(self, op_type: str, name: str, step: int | None = None) -> tuple[str, ...]:
        """The filters that exclude such an operator, if it runs now."""
        if self._left_out:
            return ("path",)
        if self._settling and self.settings.ranks is not None:
            self._find_rank()
        own = self.settings.excluding(op_type, name, self._step if step is None else step)
        return (*own, *(self.follower.excluding() if self.follower else ()))

    @property
    def position(self) -> int:
        """How many operators the dump has so far."""
        return self._sink.writer.count if self._sink else 0

    @property
    def writes_markers(self) -> bool:
        """Whether `mark` does anything."""
        return self._direct

    @property
    def in_operator(self) -> bool:
        """Whether the caller runs inside an operator that is being recorded."""
        return self._innermost.get() is not None

    def mark(self, marker: Marker, tensors: Iterable[tuple[TensorInfo, int]] = ()) -> None:
        """Write a record between the operators, in the modes that write them as they run."""
        if self._direct:
            if self._settling:
                self._settle()
            if self._sink:
                self._sink.mark(marker, tensors)

    def attach(self, index: int, tensors: Sequence[TensorInfo], first_slot: int) -> None:
        """Add workspaces to an operator of the dump, once. It has `first_slot` of them so far."""
        if self._sink:
            self._sink.attach(index, tensors, first_slot)

    def annotate(self, facts: Mapping[str, Any]) -> None:
        """Add to the dump's metadata."""
        if self._sink:
            self._sink.annotate(facts)

    def unrecorded(self, what: str) -> None:
        """Say in the dump that `what`, such as "operators inside a CUDA graph", was not recorded.

        A diff shows it, and fails under `strict`. A repeated text is written once.
        """
        what = text("what was not recorded", what)
        if self._sink:
            self._sink.unrecorded(what)
        elif self._child and not self._closed:
            self._child.missed(what)

    def flush(self) -> None:
        """Write what the flight recorder holds. In other modes this does nothing."""
        if flight := self._flight:
            flight.write()

    def register(self, info: OperatorInfo) -> None:
        """Add a launch to the exception registry. It is written only if it is reported."""
        launch = self.op(info)
        if info.task is None:
            raise invalid("the operator's task", None, "set with .task() for it to be found again")
        self._start(launch)
        launch.start, self._recorded = time.time_ns(), True
        if entry := self._registry.add(launch, info.task):
            self._registry.settle(entry, launch)

    def clear(self, device_id: int, stream_id: int) -> None:
        """Drop one stream's resident (non-aging) operators from the exception registry."""
        self._registry.clear(device_id, stream_id)

    def report_exception(
        self,
        device_id: int,
        task_id: int,
        stream_id: int,
        return_code: int = 0,
        *,
        context_id: int = NO_ID,
        thread_id: int = NO_ID,
        message: str = "",
        args_after: bytes | None = None,
        error: BaseException | None = None,
    ) -> bool:
        """Record a device's exception, and say whether a launch with these ids was found.

        `args_after` is the argument block as read back from the device. `error` adds a Python
        exception's type and traceback.
        """
        python = exception_info(error, None) if error else ExceptionInfo()
        exception = replace(
            python,
            device_id=device_id,
            task_id=task_id,
            stream_id=stream_id,
            return_code=return_code,
            context_id=context_id,
            thread_id=thread_id,
            message=message or python.message,
        )
        if self._closed:
            warn(f"{self.path} is closed, so this was not recorded: {exception}")
        entry, others = self._registry.find(exception.task)
        self._settle()
        if self._closed or not (sink := self._sink):
            return entry is not None
        self.flush()
        reused = f"{others} earlier launch(es) had the same ids; this is the newest"
        notes = [reused] if others else []
        if entry is None or entry.reported:
            again = "an exception with these ids was reported before"
            notes = [again if entry else "no registered operator has these ids"]
            task = exception.task
            unknown = OperatorInfo("DeviceException", str(task), aging=True, task=task, tensors=())
            launch: Launch | None = Launch(self, unknown, None)
            index, tensors = None, tuple[TensorInfo, ...]()
        else:
            entry.reported = True
            launch, tensors = entry.launch, entry.tensors()
            index = launch.index if launch else entry.index
        if launch and index is None:
            launch.start, launch.step = launch.start or time.time_ns(), launch.step or self._step
            sink.begin(launch, tensors)
            sink.end(launch, tensors)
            if tensors:
                notes.append(READ_LATE)
        after = launch.buffers_after() if launch else ()
        if args_after is not None:
            after += (DeviceInfo("args after execute", 0, len(data := bytes(args_after)), data),)
        if (operator := launch or index) is not None:
            self._recorded = True
            sink.report(operator, exception, tensors, after, tuple(notes))
        return entry is not None

    def _start(self, launch: Launch) -> None:
        details = launch.info.details
        launch.step = self._step if details is None or details.step is None else details.step
        launch.order = next(self._orders)
        launch.thread = get_ident()
        if details and details.buffers:
            launch.device_infos, launch.has_scratch = launch.read_buffers(), True

    def _entered(self, launch: Launch) -> None:
        self._start(launch)
        if self.follower:
            self.follower.entered(launch)
        self.buffers.entered(launch)
        info = launch.info
        takes_all = not (self._paused or self._filtered)  # which spares most launches a call
        wanted = takes_all or self.wants(info.type, info.name, launch.step)
        if self._settling and (wanted or info.task is not None):
            self._settle()
        sink = self._sink
        if sink is None or sink.stopped or self._closed:
            return
        if wanted:
            self._recorded = True
            launch.parent = self._innermost.get()
            launch.token = self._innermost.set(launch)
            if self.settings.poison:
                launch.poisoned = _poison(launch.tensors)
            launch.start = time.time_ns()
            if self._direct:
                sink.begin(launch, launch.tensors)
            elif flight := self._flight:
                flight.begin(launch)
        if info.task is not None:
            launch.entry = self._registry.add(launch, info.task)

    def _left(
        self, launch: Launch, kind: object, error: BaseException | None, trace: object
    ) -> None:
        if error is not None and launch.token is not None:
            launch.exception = exception_info(error, launch.info.task)
        launch.end = time.time_ns()
        if launch.followed:
            self.buffers.left(launch)
        if self.follower:
            self.follower.left(launch)
        self._record_end(launch)
        launch.watch = None

    def _dropped(self, launch: Launch) -> None:
        """An interrupt has cut short `_entered` or `_left`, or has kept one from being called."""
        if not launch.thread:
            return
        if self._innermost.get() is launch:
            self._innermost.set(launch.parent)
        if launch.end is None:  # the kernel may not have run, or may have raised
            launch.exception = launch.exception or _CUT_SHORT
            self._left(launch, None, None, None)
        else:
            self.buffers.left(launch)
            self._record_end(launch)

    def _record_end(self, launch: Launch) -> None:
        token = launch.token
        # A launch that began before a fork belongs to the parent.
        if token is not None and token.var is self._innermost and (sink := self._sink):
            try:  # noqa: SIM105, since `suppress` is slow
                self._innermost.reset(token)
            except (ValueError, RuntimeError):  # entered in another thread, or reset already
                pass
            if flight := self._flight:
                flight.end(launch)
            else:
                if launch.exception and launch.index is None and not self._direct:
                    launch.notes += () if READ_LATE in launch.notes else (READ_LATE,)
                    sink.begin(launch, launch.tensors)
                sink.end(launch, launch.tensors)
            launch.token = None
        if entry := launch.entry:
            launch.entry = None
            self._registry.settle(entry, launch)
        elif self._flight:  # it has copies, and must not keep the program's tensors alive too
            launch.tensors, launch.info = (), launch.info.but(tensors=())

    def _after_fork(self) -> None:
        if self._sink:
            self._sink.writer.disown()
        self._reset()
        self.follow(self.as_parent())

    def close(self) -> None:
        """Finish the dump. Leaving the `with` block does this, and so does a normal exit."""
        try:
            if not self._closed:
                tracing.settle(self)
            self._close()
        finally:
            self._close()  # again, in case an interrupt has cut it short

    def _close(self) -> None:
        if self._finished:
            return
        self._closed = True
        if active.OWN.get() is self:
            active.OWN.set(self._outer)
        self.hooks.close()
        if sink := self._sink:
            sink.turns.take_over()
            if flight := self._flight:
                flight.turns.take_over()
            sink.annotate({"versions": environment.versions()})
            if self._children:
                self._recorded |= self._children.write_into(sink)
            sink.close()
            if self._children:
                self._children.remove_idle_launcher()
        self._registry = ExceptionRegistry(0)
        self._flight = None
        with contextlib.suppress(ValueError):  # a signal handler may have closed it meanwhile
            active.OPEN.remove(self)
        handing_down.update()
        self._finished = True
        # A rank that the filter excludes may be the launcher of those that it includes.
        launcher = self.settings.has_file_for_each and not (sink or self._excluded)
        if not (self._recorded or launcher or (sink and sink.stopped)):
            warn(f"{self.path} recorded nothing: {self._why_nothing()}")

    def _why_nothing(self) -> str:
        if not self._excluded:
            return "no operator ran. Use @adump.record, recorder.op, or --torch (torch=True)"
        always = set.intersection(*map(set, self._excluded))
        culprits = always or {name for names in self._excluded for name in names}
        filters = self.settings.filters()
        named = " and ".join(f"{name}={filters[name]!r}" for name in filters if name in culprits)
        return f"the filter {named} excluded all {self._excluded.total():,} operators"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self.ended_by(error)
        self.close()

    def ended_by(self, error: BaseException) -> None:
        """The program is ending in an exception, so the dump lacks the rest of its run."""
        self.flush()
        if self._sink and not self._closed:
            self._sink.mark_incomplete(f"its run ended in {type(error).__name__[:100]}")

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # where Python keeps an uncaught exception
        trace = getattr(sys, "last_traceback", None)  # pytest sets both too, for debuggers
        uncaught = error is not self._last_error and trace and trace.tb_frame.f_back is None
        if error is not None and uncaught and not hasattr(sys, "ps1"):
            self.ended_by(error)
        if not self.settings.has_file_for_each and any_still_running():
            self.unrecorded("child processes that were still running at exit")
        self.close()


def _poison(tensors: tuple[TensorInfo, ...]) -> tuple[int, ...]:
    """Poison the outputs and workspaces that overlap no input, and return their positions."""
    inputs = [info.tensor for info in tensors if info.type is TensorType.INPUT]
    filled = []
    for position, info in enumerate(tensors):
        try:
            tensor = info.tensor
            if info.type and not any(adapters.overlaps(tensor, other) for other in inputs):
                adapter = adapters.adapter_for(tensor)
                dtype, scratch = adapter.describe(tensor)[0], info.type is TensorType.WORKSPACE
                adapter.fill(tensor, poison.pattern(dtype, workspace=scratch))
                filled.append(position)
        except Exception as error:  # a read-only or unsupported tensor stays as it is
            pass_on_interrupt(error)
    return tuple(filled)


# Registered on import, so that it runs after the handlers of the program and of its frameworks.
@atexit.register
def _close_all() -> None:
    for recorder in active.OPEN[::-1]:
        recorder._at_exit()


def _after_fork() -> None:
    for recorder in active.OPEN:
        recorder._after_fork()


os.register_at_fork(after_in_child=_after_fork)
