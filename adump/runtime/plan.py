"""A graph, checked and numbered for running."""

import graphlib
import warnings
from collections import Counter
from typing import NoReturn

from adump.model.codes import INVALID_PARAMETER
from adump.model.errors import AdumpError, AdumpWarning, suggestion
from adump.runtime.graph import Graph
from adump.runtime.messages import INT64_MAX
from adump.runtime.nodes import merge

OUTSIDE = -1  # the producer of a graph's inputs
_MOST_SEARCHED = 10_000  # names that are searched for a near match


class Plan:
    """Nodes are numbered by priority and then by insertion: the lowest ready number runs next."""

    def __init__(self, graph: Graph) -> None:
        self.name, self.inputs, self.outputs = graph.name, dict(graph.inputs), graph.outputs
        added = list(graph.nodes.values())
        priorities = [INT64_MAX if node.priority is None else node.priority for node in added]
        places = sorted(range(len(added)), key=priorities.__getitem__)
        self.nodes = [added[place] for place in places]
        self.numbers = {node.name: number for number, node in enumerate(self.nodes)}
        self.producers = {**self.numbers, **dict.fromkeys(graph.inputs, OUTSIDE)}
        self.watchers: list[list[int]] = [[] for _ in self.nodes]
        self.pending: list[int] = []
        self.switches: dict[str, list[str]] = {}  # for each node that begins a branch
        self._declare()
        if not self._link(places):
            self._refuse_cycle()
        self.roots = [number for number, count in enumerate(self.pending) if not count]
        self.readers: Counter[str] = Counter()
        if self.outputs is not None:
            for name in set(self.outputs) - self.producers.keys():
                self._missing("its outputs name", name)
            self.readers.update(name for node in self.nodes for name in node.inputs)
            self.readers.update(self.outputs)
        if unranked := [node.name for node in self.nodes if node.priority is None]:
            message = (
                f"graph {self.name!r}: {_some(unranked)} no priority, and will run after any other "
                "ready node; set priority="
            )
            warnings.warn(message, AdumpWarning, stacklevel=3)

    def _declare(self) -> None:
        """Enter the names of numbered outputs, and the edges from switches to their branches."""
        for number, node in enumerate(self.nodes):
            if node.outputs > 1:
                for name in node.output_names:
                    if self.producers.setdefault(name, number) != number:
                        self._refuse(
                            f"{name!r} is a name and an output of {node.name!r}; rename it"
                        )
            for branch in node.branches:
                for name in branch:
                    if name not in self.numbers:
                        self._missing(f"switch {node.name!r} leads to", name)
                    if self.nodes[self.numbers[name]].kernel is merge:
                        self._refuse(
                            f"merge {name!r} cannot begin a branch; name its inputs instead"
                        )
                    self.switches.setdefault(name, []).append(node.name)

    def _link(self, places: list[int]) -> bool:
        """Fill the watchers. Return True if every edge points forward, which rules out a cycle."""
        producers, watchers, switches, forward = self.producers, self.watchers, self.switches, True
        for number, node in enumerate(self.nodes):
            count, from_outside = 0, False
            for name in (*node.inputs, *node.after, *switches.get(node.name, ())):
                producer = producers.get(name)
                if producer is None:
                    self._missing(f"node {node.name!r} needs", name)
                if producer == OUTSIDE:
                    from_outside = True
                elif not (watcher := watchers[producer]) or watcher[-1] != number:
                    watcher.append(number)
                    count += 1
                    forward = forward and places[producer] < places[number]
            self.pending.append(int(not from_outside) if node.kernel is merge else count)
        return forward

    def _refuse_cycle(self) -> None:
        try:
            graphlib.TopologicalSorter(dict(enumerate(self.watchers))).prepare()
        except graphlib.CycleError as error:
            names = [self.nodes[number].name for number in reversed(error.args[1])]
            shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
            self._refuse(f"its nodes form a cycle, {' -> '.join(shown)}; remove one of these edges")

    def _missing(self, who: str, name: str) -> NoReturn:
        near = suggestion(name, list(self.producers)[-_MOST_SEARCHED:])
        hint = near or " Add it with input() or add()."
        self._refuse(f"{who} {name!r}, which the graph lacks.{hint}")

    def _refuse(self, why: str) -> NoReturn:
        raise AdumpError(f"graph {self.name!r}: {why}", INVALID_PARAMETER) from None


def _some(names: list[str]) -> str:
    if len(names) == 1:
        return f"node {names[0]!r} has"
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"nodes {', '.join(map(repr, names[:3]))}{more} have"
