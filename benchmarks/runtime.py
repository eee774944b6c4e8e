"""The executor's cost per node without capture, against a bare graphlib loop."""

import graphlib
import random
from statistics import median

from adump.runtime import Executor, Graph
from benchmarks.harness import figure, race

SMALL, LARGE = 10_000, 100_000


def kernel(first=0, second=0):
    return 0


def edges(count):
    """Each node reads two of the 50 before it."""
    choose = random.Random(0).sample
    return {
        f"n{n}": [f"n{m}" for m in choose(range(max(n - 50, 0), n), min(n, 2))]
        for n in range(count)
    }


def bare(sources):
    sorter = graphlib.TopologicalSorter(sources)
    sorter.prepare()
    while sorter.is_active():
        for name in sorter.get_ready():
            kernel()
            sorter.done(name)


def build(sources, priorities):
    graph = Graph()
    for (name, inputs), priority in zip(sources.items(), priorities, strict=True):
        graph.add(name, kernel, inputs, priority=priority)
    return graph


def contenders(count):
    sources = edges(count)
    priorities = random.Random(1).choices(range(10), k=count)
    graph = build(sources, priorities)
    checked = Executor(graph)
    return {
        (count, "bare"): lambda: bare(sources),
        (count, "run"): checked.run,
        (count, "check and run"): lambda: Executor(graph).run(),
        (count, "build, check and run"): lambda: Executor(build(sources, priorities)).run(),
    }


def main():
    # The sizes take turns but are never alive together, or the small one would pay for collecting
    # the large one's garbage.
    turns = [race(contenders(SMALL), 5) | race(contenders(LARGE), 1) for _ in range(5)]
    cost = {key: median(turn[key] for turn in turns) / key[0] * 1e6 for key in turns[0]}
    for (count, name), taken in cost.items():
        figure(f"{count:,} nodes, {name}: per node", taken, "us")
        if name != "bare":
            ratio = taken / cost[count, "bare"]
            figure(f"{count:,} nodes, {name}: against graphlib", ratio, "x", at_most=5)
    for name in ("bare", "run", "check and run"):
        growth = cost[LARGE, name] / cost[SMALL, name]
        figure(f"{name}: cost per node at {LARGE:,} against {SMALL:,}", growth, "x")


if __name__ == "__main__":
    main()
