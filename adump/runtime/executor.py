"""Running a graph, once or over a stream of messages."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Queue, SimpleQueue
from typing import Any

from adump.builders import capturing
from adump.model.errors import invalid
from adump.model.validation import uint32
from adump.runtime.batchers import Delivery
from adump.runtime.config import ExecConfig
from adump.runtime.dumper import Dumper
from adump.runtime.execution import Execution
from adump.runtime.graph import Graph
from adump.runtime.plan import Plan
from adump.runtime.results import NodeError, Result
from adump.runtime.streaming import Feed
from adump.runtime.subscribers import Subscriber
from adump.runtime.timeouts import Watchdog
from adump.runtime.workspaces import Workspaces


class Executor:
    """Validates a snapshot of a graph, and runs it. Inside a capture, every node is recorded.

    `allocator(size)` provides the streams' workspaces. It, `events` and `notifies` are also
    passed, untouched, to the kernels that request them.
    """

    def __init__(
        self,
        graph: Graph,
        config: ExecConfig | None = None,
        *,
        subscribers: Iterable[Subscriber] = (),
        device_id: int = 0,
        allocator: Callable[[int], Any] | None = None,
        events: Any = (),
        notifies: Any = (),
    ) -> None:
        if not isinstance(graph, Graph):
            raise invalid("graph", graph, "a Graph")
        if not isinstance(config, ExecConfig | None):
            raise invalid("config", config, "an ExecConfig")
        if allocator is not None and not callable(allocator):
            raise invalid("allocator", allocator, "a function from a size to a buffer")
        given = tuple(subscribers) if isinstance(subscribers, Iterable) else None
        if given is None or not all(isinstance(item, Subscriber) for item in given):
            raise invalid("subscribers", subscribers, "a list of Subscriber instances")
        self.config = config or ExecConfig()
        self._subscribers = given
        self._device_id = uint32("device_id", device_id)
        self._allocator = allocator
        self._extras = allocator, events, notifies
        self._plan = Plan(graph)
        sizes = [(n.workspace, n.name) for n in self._plan.nodes if isinstance(n.workspace, int)]
        self._largest_workspace = max(sizes, default=(0, ""))

    def run(self, inputs: Mapping[str, Any] | None = None, *, check: bool = True) -> Result:
        """Run once. If a node fails, the nodes that do not depend on it still run, and then
        `NodeError` is raised, unless `check` is false."""
        values = self._known(inputs)
        for name in self._plan.inputs:
            if name not in values:
                raise invalid(f"input {name!r}", None, f"given, as in run({{{name!r}: ...}})")
        return self._run(values, {}, check)

    def stream(
        self,
        messages: Iterable[Any] | Queue[Any] | SimpleQueue[Any],
        inputs: Mapping[str, Any] | None = None,
        *,
        clock: Callable[[], float] = time.monotonic,
        check: bool = True,
    ) -> Iterator[Result]:
        """Run once for each batch, as the results are asked for. Messages feed whichever inputs
        `inputs` does not fix. `clock` gives the seconds that a CountBatch's timer goes by."""
        fixed = self._known(inputs)
        self._workspaces()
        streamed = {name: how for name, how in self._plan.inputs.items() if name not in fixed}
        batches = Feed(self._plan.name, streamed, messages, clock)

        def results() -> Iterator[Result]:
            for deliveries in batches:
                values = {name: delivery.data for name, delivery in deliveries.items()}
                result = self._run({**fixed, **values}, deliveries, check)
                capturing.step()
                yield result

        return results()

    def _known(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(inputs, Mapping | None):
            raise invalid("inputs", type(inputs).__name__, "a mapping from names to values")
        for name in (inputs or {}).keys() - self._plan.inputs.keys():
            declared = ", ".join(self._plan.inputs) or "it has none"
            raise invalid("an input's name", name, f"one that the graph declares: {declared}")
        return dict(inputs or {})

    def _workspaces(self) -> Workspaces:
        workspaces = Workspaces(self.config, self._allocator)
        size, name = self._largest_workspace
        workspaces.check(name, size)
        return workspaces

    def _run(
        self, values: dict[str, Any], deliveries: Mapping[str, Delivery], check: bool
    ) -> Result:
        config, subscribers, workspaces = self.config, self._subscribers, self._workspaces()
        if recorder := capturing.current_recorder():
            dumper = Dumper(recorder, self._plan, config.to_dict(), self._device_id, deliveries)
            subscribers += (dumper,)  # last, so that it sees exactly what the kernel sees
        result = Result(values, {name: given.messages for name, given in deliveries.items()})
        watchdog = Watchdog(config.stream_sync_timeout, config.event_sync_timeout)
        Execution(self._plan, result, subscribers, self._extras, workspaces, watchdog).run()
        if check and result.failed:
            raise NodeError(result) from next(iter(result.failed.values()))
        return result
