"""Finds a launch by its ids, because a device reports an exception late and gives only those."""

import threading
import weakref
from collections import deque

from msgspec import Struct

from adump.builders.holding import described, held_bytes
from adump.builders.launch import Launch
from adump.builders.weak import hidden_reference
from adump.model.info import TensorInfo
from adump.model.records import Task, TensorType

AGING_CAPACITY = 209_715

_RELEASED = "not stored: it was freed before the exception was reported"


class Entry(Struct, gc=False):
    """A registered launch, or only its index if the dump already holds all of it."""

    launch: Launch | None
    order: int
    index: int | None
    others: int = 0  # earlier launches of its kind with the same ids
    reported: bool = False
    weak: list[weakref.ref[object] | None] | None = None

    def tensors(self) -> tuple[TensorInfo, ...]:
        """The launch's tensors. One that has been freed is only described."""
        tensors = self.launch.tensors if self.launch else ()
        if self.weak is None:
            return tensors
        alive = (ref and ref() for ref in self.weak)
        return tuple(
            info if tensor is None else info.but(tensor=tensor)
            for info, tensor in zip(tensors, alive, strict=True)
        )


class ExceptionRegistry:
    """Aging entries leave oldest first; resident ones stay until their stream is cleared.

    The newest `memory` bytes of tensors are kept alive. Older ones are held by weak references, so
    they can be dumped only if the program still has them.
    """

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._lock = threading.RLock()  # a signal handler may launch too
        self._aging: dict[int, Entry] = {}
        self._resident: dict[int, Entry] = {}
        self._queue: deque[int] = deque()
        self._holding: deque[tuple[Entry, int]] = deque()
        self._held_bytes = 0

    def add(self, launch: Launch, task: Task) -> Entry | None:
        """Register a launch. If an entry is returned, `settle` it once the launch has ended."""
        info, kept = launch.info, launch.index is None or launch.has_scratch
        key = _key(task)
        entry, aging = Entry(launch if kept else None, launch.order, launch.index), info.aging
        entries = self._aging if aging else self._resident
        with self._lock:
            if earlier := entries.get(key):
                entry.others = earlier.others + 1
            entries[key] = entry
            if aging:
                self._queue.append(key)
                if len(self._queue) > AGING_CAPACITY:
                    oldest = self._queue.popleft()
                    entries[oldest].others -= 1
                    if entries[oldest].others < 0:
                        del entries[oldest]
        return entry if kept else None

    def settle(self, entry: Entry, launch: Launch) -> None:
        """After a launch has ended, keep only the tensors that an exception report would write."""
        if launch.index is not None:
            launch.tensors = tuple(t for t in launch.tensors if t.type is TensorType.WORKSPACE)
        launch.info = launch.info.but(tensors=())
        size = sum(map(held_bytes, launch.tensors))
        with self._lock:
            self._holding.append((entry, size))
            self._held_bytes += size
            while self._held_bytes > self._memory and len(self._holding) > 1:
                oldest, size = self._holding.popleft()
                self._held_bytes -= size
                _let_go(oldest)

    def find(self, task: Task) -> tuple[Entry | None, int]:
        """The newest launch with these ids, since ids are reused, and how many others had them."""
        key = _key(task)
        with self._lock:
            found = [entries[key] for entries in (self._aging, self._resident) if key in entries]
        newest = max(found, key=lambda entry: entry.order, default=None)
        return newest, sum(entry.others + 1 for entry in found) - 1

    def clear(self, device_id: int, stream_id: int) -> None:
        """Drop the resident entries of one stream."""
        with self._lock:
            for key in [key for key in self._resident if key >> 64 == device_id << 32 | stream_id]:
                _let_go(self._resident.pop(key))


def _key(task: Task) -> int:
    """One integer takes less than half the memory of four. Each id has 32 bits."""
    return ((task.device_id << 32 | task.stream_id) << 32 | task.task_id) << 32 | task.context_id


def _let_go(entry: Entry) -> None:
    if entry.launch is None or entry.weak is not None:
        return
    tensors = entry.launch.tensors
    entry.weak = [
        hidden_reference(info.tensor) if type(info.tensor).__weakrefoffset__ else None
        for info in tensors
    ]
    entry.launch.tensors = tuple(described(info, _RELEASED) for info in tensors)
