"""One run of a graph: which node is next, and what its kernel is given."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

from adump.model.codes import OUTPUT_MISMATCH
from adump.model.errors import AdumpError, invalid
from adump.model.records import Status
from adump.model.validation import integer
from adump.runtime.nodes import WATCHER, Extra, Node, merge
from adump.runtime.plan import OUTSIDE, Plan
from adump.runtime.results import Result
from adump.runtime.subscribers import Call, Subscriber
from adump.runtime.timeouts import SyncTimeout, Watchdog
from adump.runtime.workspaces import Workspaces, guarded

_UNGUARDED = "the workspace's buffer has no room for guard bytes, so an overrun would go unseen"


@dataclass(eq=False)
class Execution:
    _plan: Plan
    _result: Result
    _subscribers: Sequence[Subscriber]
    _extras: tuple[Any, ...]  # all but the stream
    _workspaces: Workspaces
    _watchdog: Watchdog

    def __post_init__(self) -> None:
        self._values = self._result._values
        self._ready = list(self._plan.roots)
        self._woken_by = [OUTSIDE] * len(self._plan.nodes)
        self._readers = dict(self._plan.readers)

    def run(self) -> None:
        plan, result = self._plan, self._result
        with contextlib.ExitStack() as ends:
            for subscriber in self._subscribers:
                subscriber.model_start(plan.name)
                ends.callback(subscriber.model_end, result)
            ends.callback(self._finish)
            self._schedule()

    def _schedule(self) -> None:
        plan, values, ready, woken_by = self._plan, self._values, self._ready, self._woken_by
        nodes, watchers, pending = plan.nodes, plan.watchers, list(plan.pending)
        started, value_of, frees = self._result.order.append, values.__getitem__, bool(plan.readers)
        watched = bool(self._subscribers) or self._watchdog.active
        watcher: Sequence[int]
        while ready:
            number = heappop(ready)
            node = nodes[number]
            name, kernel, inputs, _, _, _, attrs, _, outputs, workspace, requests, _, branches = (
                node
            )
            started(name)
            if (
                watched
                or requests
                or branches
                or outputs > 1
                or workspace is not None
                or kernel is merge
            ):
                watcher = self._launch(number, node)
            else:
                try:
                    values[name] = kernel(*map(value_of, inputs), **attrs)
                    watcher = watchers[number]
                except BaseException as error:
                    watcher = self._fail(name, error)
            if frees:
                self._free(node)
            for successor in watcher:
                pending[successor] -= 1
                if not pending[successor]:
                    woken_by[successor] = number
                    heappush(ready, successor)

    def _launch(self, number: int, node: Node) -> Sequence[int]:
        """Run a node on the general path, and return the successors to notify."""
        sources = node.inputs
        if node.kernel is merge:
            producers, first = self._plan.producers, self._woken_by[number]
            sources = (next(name for name in sources if producers[name] == first),)
        inputs = [self._values[name] for name in sources]
        call = Call(node, sources, inputs, [None] * node.outputs, (node.stream, *self._extras))
        guard: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        try:
            if node.workspace is not None:
                guard = self._provide_workspace(call, node.workspace)
        except Exception as error:
            call.error = error
        with contextlib.ExitStack() as ends:
            for subscriber in self._subscribers:
                subscriber.node_start(call)
                ends.callback(subscriber.node_end, call)
            try:
                if call.error is None:
                    with guard:
                        watcher = self._run_kernel(call, self._plan.watchers[number])
            except BaseException as error:
                call.error = error
            call.status = Status.OK if call.error is None else Status.FAILED
        if call.error is not None:
            return self._fail(node.name, call.error)
        self._values[node.name] = tuple(call.outputs)
        self._values.update(zip(node.output_names, call.outputs, strict=True))
        return watcher

    def _provide_workspace(self, call: Call, size: Any) -> contextlib.AbstractContextManager[None]:
        if callable(size):
            size = integer("the workspace's size", size(*call.inputs), 0)
        call.workspace, guard = self._workspaces.take(call.name, call.node.stream, size)
        call.notes = () if guard.size else (_UNGUARDED,)
        return guarded(size, guard)

    def _run_kernel(self, call: Call, watcher: list[int]) -> Sequence[int]:
        node, nodes = call.node, self._plan.nodes
        keywords = dict(node.attrs)
        if call.workspace is not None:
            keywords["workspace"] = call.workspace
        for request in node.requests:
            if request == WATCHER:
                keywords[request] = [nodes[successor].name for successor in watcher]
            else:
                keywords[request] = call.arguments[Extra[request.upper()]]
        kernel = functools.partial(node.kernel, *call.inputs, **keywords)
        value = self._watchdog.run(kernel, node.stream)
        call.outputs = _outputs(node, value)
        if node.branches:
            closed = {name for branch in node.branches for name in branch} - {*node.branches[value]}
            return [successor for successor in watcher if nodes[successor].name not in closed]
        if WATCHER not in node.requests:
            return watcher
        successors = {nodes[successor].name: successor for successor in watcher}
        for name in set(keywords[WATCHER]) - successors.keys():
            raise invalid("an entry of the watcher", name, f"a successor: {', '.join(successors)}")
        return [successors[name] for name in dict.fromkeys(keywords[WATCHER])]

    def _fail(self, name: str, error: BaseException) -> Sequence[int]:
        self._result.failed[name] = error
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, SyncTimeout):  # the kernel may yet write to anything that it was given
            self._ready.clear()
        return ()

    def _free(self, node: Node) -> None:
        readers = self._readers
        for name in node.inputs:
            readers[name] -= 1
        for name in (*node.inputs, node.name, *node.output_names):
            if not readers.get(name):
                self._values.pop(name, None)

    def _finish(self) -> None:
        plan, result = self._plan, self._result
        if len(result.order) < len(plan.nodes):
            started = set(result.order)
            result.skipped += (node.name for node in plan.nodes if node.name not in started)
        if plan.outputs is not None:
            for name in self._values.keys() - set(plan.outputs):
                del self._values[name]


def _outputs(node: Node, value: Any) -> list[Any]:
    if node.outputs == 1:
        return [value]
    several = isinstance(value, tuple | list)
    if several and len(value) == node.outputs:
        return list(value)
    got = f"{len(value)} values" if several else f"one {type(value).__name__}"
    raise AdumpError(f"the kernel returned {got}, but outputs={node.outputs}", OUTPUT_MISMATCH)
