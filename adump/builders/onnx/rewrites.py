"""Holding the optimised graph against the model's own, one rewritten stretch at a time.

Most values keep their names in the optimised graph. Those are the *boundaries*. Its nodes run from
the plain run's values at the boundaries before them, so no difference is carried on, and one that
shows at a boundary was made by the nodes since the last ones.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from adump.builders.onnx.model import Graph, needs
from adump.builders.onnx.plain_run import PlainRun
from adump.builders.onnx.recording import tensors_of
from adump.builders.onnx.session import NodeRunner
from adump.builders.onnx.walk import Key, Scope, Step, Values, Walk
from adump.model import dtypes

_LEAST_NOISE = 2.0**-22  # a relative distance that one float32 kernel's rounding can make
_JUMP = 4  # times the distance of a node's inputs
_DIES_OUT = 1000  # times smaller; a wrong value that a later sum dilutes seldom shrinks so much


def distance(ours: Any, theirs: Any) -> float:
    """The relative L2 distance of two values. It is infinite if they differ in form or in NaN."""
    left, right = ([array for _, array in tensors_of("", side)] for side in (ours, theirs))
    if [(a.shape, a.dtype) for a in left] != [(a.shape, a.dtype) for a in right]:
        return math.inf
    return max(map(_distance, left, right), default=0.0)


def _distance(ours: Any, theirs: Any) -> float:
    if ours.tobytes() == theirs.tobytes():
        return 0.0
    with np.errstate(all="ignore"):
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        a, b = (dtypes.widen(side).astype(wide) for side in (ours, theirs))
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        error = np.linalg.norm(np.where(same, 0, a - b))
        found = float(error and error / np.linalg.norm(np.where(np.isfinite(b), b, 0)))
    return math.inf if math.isnan(found) else found


class FreeRun(Walk):
    """The optimised graph on its own values, which shows the names that have changed meaning.

    A pass may keep a name for another value, as when it folds a later scale into an earlier node.
    Such a value is suddenly far from the plain run's, and the difference dies out again.
    """

    def __init__(self, runner: NodeRunner, plain: PlainRun) -> None:
        super().__init__(runner)
        self._plain = plain
        self.distances: dict[Key, float] = {}
        self.reused: set[Key] = set()
        self._quantised: set[Key] = set()

    def step(self, step: Step) -> Values:
        made = super().step(step)
        for name, value in made.items():
            if (key := (step.scope, name)) in self._plain.makers:
                self.distances[key] = distance(value, self._plain.value(key))
                if getattr(value, "itemsize", 4) <= 2 and "int" in value.dtype.name:
                    self._quantised.add(key)
        return made

    def graph(
        self, graph: Graph, scope: Scope, given: Mapping[str, Any], constant: Collection[str]
    ) -> list[Any]:
        outputs = super().graph(graph, scope, given, constant)
        # How much of a value's difference lasts: the least on a path to an output, at the most.
        lasting = defaultdict(float, dict.fromkeys(graph.outputs, math.inf))
        for node in reversed(graph.nodes):
            passed_on = max(
                min(lasting[name], self.distances.get((scope, name), math.inf))
                for name in node.output
            )
            for name in needs(node):
                lasting[name] = max(lasting[name], passed_on)
        noise: dict[str, float] = {}
        for node in graph.nodes:
            before = max([_LEAST_NOISE, *(noise.get(name, 0) for name in needs(node))])
            for name in node.output:
                found = self.distances.get(key := (scope, name), before)
                # A new scale for quantised values does round them differently.
                shrunk = found / (_JUMP if key in self._quantised else _DIES_OUT)
                if found > _JUMP * before and lasting[name] < max(_JUMP * before, shrunk):
                    self.reused.add(key)
                noise[name] = before if key in self.reused else found
        return outputs


@dataclass(frozen=True)
class Difference:
    """A boundary at which the optimised graph gives other bits from the same inputs."""

    key: Key
    value: Any
    nodes: Sequence[NodeProto]  # those of the optimised graph that made it, in order
    distance: float


class HeldRun(Walk):
    """The optimised graph, with the plain run's value put in at each boundary."""

    def __init__(self, runner: NodeRunner, plain: PlainRun, boundaries: Collection[Key]) -> None:
        super().__init__(runner)
        self._plain, self._boundaries = plain, boundaries
        self._since: dict[Key, dict[int, NodeProto]] = {}  # the nodes since the last boundaries
        self.differences: list[Difference] = []

    def step(self, step: Step) -> Values:
        made, nodes = super().step(step), dict[int, NodeProto]()
        for name in step.values:
            if (key := (step.scope, name)) not in self._boundaries:
                nodes |= self._since.get(key, {})
        nodes[id(step.node)] = step.node
        for name, value in made.items():
            self._since[key := (step.scope, name)] = nodes
            if key not in self._boundaries:
                continue
            made[name] = self._plain.value(key)
            found = distance(value, made[name])
            if found and distance(value, self._plain.value(key, unrolled=True)):
                self.differences.append(Difference(key, value, [*nodes.values()], found))
        return made

    def begins_at(self, difference: Difference, key: Key) -> bool:
        """Whether the stretch that made a difference begins at a value of the plain run.

        It runs on past a boundary that only branches off it, such as a float16 copy of a value
        that it keeps in float32.
        """
        if key not in self._since or key not in self._boundaries:
            return False
        if any(key[1] in needs(node) for node in difference.nodes):
            return True
        return self._since[key].keys().isdisjoint(map(id, difference.nodes))
