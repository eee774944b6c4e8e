"""Small graphs and kernels for the runtime's tests."""

import numpy as np

import adump
from adump.runtime import Executor, Graph, Subscriber


def double(x):
    return x * 2


def plus(a, b):
    return a + b


def boom(x):
    raise ValueError("boom")


def single(kernel=double, batch=None, **options):
    """The input x, and the node y on it."""
    graph = Graph()
    graph.input("x", batch)
    graph.add("y", kernel, "x", priority=0, **options)
    return graph


def batches(batch, messages, **options):
    """The batches that a node gets, as lists."""
    results = Executor(single(lambda x: x, batch)).stream(messages, **options)
    return [result["y"].tolist() for result in results]


def captured(graph, inputs=None, path="run.h5", config=None, **capture):
    """Run once under capture, failing or not, and open the dump."""
    with adump.capture(path, **capture):
        inputs = {"x": np.arange(3.0)} if inputs is None else inputs
        Executor(graph, config).run(inputs, check=False)
    return adump.open(path)


class Log(Subscriber):
    def __init__(self):
        self.lines = []

    def model_start(self, graph):
        self.lines.append(f"start {graph}")

    def node_start(self, call):
        self.lines.append(f"+{call.name}")

    def node_end(self, call):
        self.lines.append(f"-{call.name} {call.status}")

    def model_end(self, result):
        self.lines.append(f"end {list(result.failed)}")
