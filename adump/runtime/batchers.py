"""Turning one input's messages into batches."""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adump.model import adapters, dtypes
from adump.model.errors import AdumpError
from adump.model.records import Batch
from adump.runtime.batching import Batching, CountBatch, TimeBatch
from adump.runtime.messages import EOS, Message

_NS_PER_MS = 1_000_000


@dataclass(frozen=True, slots=True)
class Delivery:
    """What one run of the graph gets on one input."""

    data: Any
    messages: tuple[int, ...]
    batch: Batch | None = None


class Batcher:
    """Passes each message on unbatched. After an error, `held` ends with the bad message."""

    def __init__(self) -> None:
        self.held: list[Message] = []
        self.ready: deque[Delivery] = deque()
        self.deadline: int | None = None  # of the timer, in the clock's nanoseconds
        self._ids = itertools.count()

    def push(self, message: Message, now: int) -> None:
        if message.data is None and not message.flags & EOS:
            raise AdumpError("a message has no data, which only one that carries EOS may lack")
        if message.data is not None:
            number = next(self._ids)
            # A copy, since a producer may fill the same buffer again while this one is held.
            data = adapters.to_numpy(message.data).copy()
            dtypes.name_of(data.dtype)  # raises unless it is numeric
            own = number if message.id is None else message.id
            self.held.append(replace(message, data=data, id=own))
            self._added(now)
        self._flagged(message.flags)

    def end(self) -> None:
        self._flagged(EOS)

    def tick(self, now: int) -> None:
        """Fire the timer, if it is due."""

    def _added(self, now: int) -> None:
        self.ready.append(Delivery(self.held[0].data, self._held_ids()))
        self.held.clear()

    def _flagged(self, flags: int) -> None:
        """Act on EOS and SEG."""

    def _held_ids(self) -> tuple[int, ...]:
        return tuple(message.id or 0 for message in self.held)

    def _check_alike(self, free_axis: int = -1) -> None:
        first, last = self.held[0], self.held[-1]

        def form(data: Any) -> list[Any]:
            return [data.dtype, *(0 if at == free_axis else n for at, n in enumerate(data.shape))]

        if form(first.data) != form(last.data):
            apart = f", apart from axis {free_axis}" if free_axis >= 0 else ""
            raise AdumpError(
                f"message {last.id} is {last.data.dtype} {list(last.data.shape)}, but message "
                f"{first.id} is {first.data.dtype} {list(first.data.shape)}; the messages of a "
                f"batch must agree in dtype and shape{apart}"
            )


class CountBatcher(Batcher):
    def __init__(self, batching: CountBatch) -> None:
        super().__init__()
        self._batching = batching
        self._undelivered = False

    def tick(self, now: int) -> None:
        if self.deadline is not None and now >= self.deadline:
            self._emit()

    def _added(self, now: int) -> None:
        self._check_alike()
        if self._batching.timeout and not self._undelivered:
            self.deadline = now + self._batching.timeout * _NS_PER_MS
        self._undelivered = True
        if len(self.held) == self._batching.batch_size:
            self._emit()

    def _flagged(self, flags: int) -> None:
        if flags & EOS:
            if self._undelivered and not self._batching.drop_remainder:
                self._emit()
            self.held.clear()
            self._undelivered, self.deadline = False, None

    def _emit(self) -> None:
        batching, first, ids = self._batching, self.held[0].data, self._held_ids()
        rows = batching.batch_size if batching.padding else len(ids)
        try:
            data = np.zeros((rows, *first.shape), first.dtype)
        except (MemoryError, ValueError) as error:
            raise AdumpError(f"{rows:,} rows do not fit in memory; lower batch_size") from error
        np.stack([message.data for message in self.held], out=data[: len(ids)])
        self.ready.append(Delivery(data, ids, Batch(ids)))
        del self.held[: batching.slide_stride or batching.batch_size]
        self._undelivered, self.deadline = False, None


class TimeBatcher(Batcher):
    def __init__(self, batching: TimeBatch) -> None:
        super().__init__()
        self._batching = batching
        self._previous_end = 0

    def _added(self, now: int) -> None:
        message, window, axis = self.held[-1], self._batching.time_window, self._batching.batch_dim
        span = message.end - self.held[0].start
        if fault := self._fault(message, span):
            raise AdumpError(f"message {message.id} {fault}")
        self._check_alike(axis)
        self._previous_end = message.end
        if span == window:
            self._emit()

    def _fault(self, message: Message, span: int) -> str:
        window, axis = self._batching.time_window, self._batching.batch_dim
        if message.start > message.end:
            return f"starts at {message.start}, after its end at {message.end}"
        if message.start < self._previous_end:
            return f"starts at {message.start}, before the previous end at {self._previous_end}"
        if 0 < window < span:
            return f"ends at {message.end}, which makes a span of {span}, past time_window={window}"
        if not message.data.size:
            return f"is an empty tensor, of shape {list(message.data.shape)}"
        if axis >= message.data.ndim:
            return f"has the shape {list(message.data.shape)}, and so no batch_dim={axis}"
        return ""

    def _flagged(self, flags: int) -> None:
        if flags and self.held:
            if self._batching.drop_remainder and self._batching.time_window > 0:
                self.held.clear()
            else:
                self._emit()
        if flags & EOS:
            self._previous_end = 0

    def _emit(self) -> None:
        axis, ids = self._batching.batch_dim, self._held_ids()
        parts = [message.data for message in self.held]
        if axis < 0:
            self.ready.append(Delivery(np.stack(parts), ids, Batch(ids)))
        else:
            rows = tuple(np.repeat(ids, [part.shape[axis] for part in parts]).tolist())
            self.ready.append(Delivery(np.concatenate(parts, axis), ids, Batch(rows, axis)))
        self.held.clear()


def batcher_for(batching: Batching | None) -> Batcher:
    if batching is None:
        return Batcher()
    return CountBatcher(batching) if isinstance(batching, CountBatch) else TimeBatcher(batching)
