"""From a source of messages to the inputs of successive runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Empty, Queue, SimpleQueue
from threading import TIMEOUT_MAX
from typing import Any

from adump.model.codes import INVALID_PARAMETER
from adump.model.errors import AdumpError, invalid
from adump.runtime.batchers import Delivery, batcher_for
from adump.runtime.batching import Batching
from adump.runtime.dumper import record_batching_error
from adump.runtime.messages import EOS, Message


class Feed:
    """Yields a batch for every streamed input, whenever each of them has one."""

    def __init__(
        self,
        graph: str,
        inputs: Mapping[str, Batching | None],
        source: Any,
        clock: Callable[[], float],
    ) -> None:
        if not inputs:
            raise invalid("the number of inputs left to stream", 0, "at least 1; or use run()")
        queued = isinstance(source, Queue | SimpleQueue)
        if not queued and (not isinstance(source, Iterable) or isinstance(source, Mapping | str)):
            raise invalid("messages", type(source).__name__, "a list, an iterator or a queue")
        if not callable(clock):
            raise invalid("clock", clock, "a function that returns seconds")
        self._graph = graph
        self._inputs = inputs
        self._batchers = {name: batcher_for(batching) for name, batching in inputs.items()}
        self._open = set(inputs)  # those that have not had EOS
        self._items = self._drain(source) if queued else source
        self._clock = clock

    def __iter__(self) -> Iterator[dict[str, Delivery]]:
        for item in self._items:
            now = self._now()
            for name, batcher in self._batchers.items():
                with self._recording(name):
                    batcher.tick(now)
            if item is not None:
                try:
                    self._push(item if isinstance(item, Message) else Message(item), now)
                except AdumpError:
                    yield from self._complete()  # what the timer sent out before this message
                    raise
            yield from self._complete()
        for name, batcher in self._batchers.items():
            with self._recording(name):
                batcher.end()
        yield from self._complete()
        for name, batcher in self._batchers.items():
            if batcher.ready:
                with self._recording(name):
                    short = next(other for other, its in self._batchers.items() if not its.ready)
                    raise AdumpError(
                        f"{len(batcher.ready)} of its batches never ran, since the stream ended "
                        f"with none for input {short!r}"
                    )

    def _now(self) -> int:
        return round(self._clock() * 1e9)  # whole numbers, so that 0.3 - 0.1 is a full 200 ms

    def _drain(self, queue: Queue[Any] | SimpleQueue[Any]) -> Iterator[Any]:
        """A queue's items until every input has had EOS, and None whenever a timer is due."""
        while self._open:
            due = [b.deadline for b in self._batchers.values() if b.deadline is not None]
            wait = min(max(min(due) - self._now(), 0) / 1e9, TIMEOUT_MAX) if due else None
            try:
                yield queue.get(timeout=wait)
            except Empty:
                yield None

    def _push(self, message: Message, now: int) -> None:
        names = list(self._batchers) if message.input is None else [message.input]
        ends_all = message.data is None and message.flags & EOS
        if names[0] not in self._batchers or (len(names) > 1 and not ends_all):
            allowed = f"the name of a streamed input: {', '.join(self._batchers)}"
            with self._recording(next(iter(self._batchers)), named=False):
                raise invalid("a message's input", message.input, allowed)
        for name in names:
            with self._recording(name):
                self._batchers[name].push(message, now)
            (self._open.discard if message.flags & EOS else self._open.add)(name)

    def _complete(self) -> Iterator[dict[str, Delivery]]:
        while all(batcher.ready for batcher in self._batchers.values()):
            yield {name: batcher.ready.popleft() for name, batcher in self._batchers.items()}

    @contextlib.contextmanager
    def _recording(self, name: str, named: bool = True) -> Iterator[None]:
        """Put a batching error in the dump, with the messages that no run will now get."""
        try:
            yield
        except AdumpError as cause:
            text = f"input {name!r}: {cause}" if named else str(cause)
            error = AdumpError(text, cause.code or INVALID_PARAMETER)
            record_batching_error(self._graph, name, self._inputs, self._batchers, error)
            raise error from None
