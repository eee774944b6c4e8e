"""What a compiled graph's results, and those of its generated kernels, should be."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from adump.builders.torch.compiled.graph import Node
from adump.kernels.bounds.allowance import SINGLE
from adump.kernels.bounds.sensitivity import Arrays, Nudge, Sensitivity
from adump.kernels.expected import Alternative, Expected, Provenance, Unchecked
from adump.kernels.references.aten.calls import quietly
from adump.kernels.references.compiled.evaluation import RANDOM, Change, Evaluator, Values, loaded
from adump.kernels.references.compiled.matching import Matching
from adump.kernels.references.function import FunctionReference
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array, Precision
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import leaves, map_leaves

# Operators whose result jumps, so that a rounding before them can change it outright.
_JUMPING = re.compile(
    r"\w+\.(g[te]|l[te]|eq|ne|floor\w*|ceil|round|trunc|sign|remainder|fmod|arg\w+|m(ax|in)"
    r"|\w*max_pool\w+|threshold\w*|\w+_backward|convert_element_type|div(?=\.\w+_mode))\.\w+"
)
_UNTOLD = re.compile(r"python\..*|aten\.(view|_unsafe_view|reshape|alias|sym_\w+)\..*")
_RUNS_ACROSS_JUMPS = 24
_MOST_AT_JUMPS = 0.02  # of the elements
_MOST_NAMED = 8
_STEP_ROUNDINGS = 2  # units of roundoff by which one step errs, as a library's `tanh` does

_latest: dict[Any, Matching] = {}  # a graph's operators come one after another


def _matching(op: Operator) -> tuple[Operator, Matching]:
    graph, *inner = op.family() if op.family else [op]
    if not graph.traits.with_children:
        raise Unchecked("the dump lacks the compiled graph that it is part of")
    key = graph.start_ns, graph.index, len(inner), *(tensor.digest for tensor in graph.tensors)
    if key not in _latest:
        _latest.clear()
        _latest[key] = Matching(graph, inner)
    return graph, _latest[key]


def expectations(op: Operator) -> list[Expected | None]:
    with quietly():
        graph, found = _matching(op)
        if op.traits.with_children:
            return _of_graph(graph, found)
        names = [found.nodes.get((_own_index(op), tensor.index)) for tensor in op.outputs]
        judged = [
            _Result(found, name, tensor).expected(op)
            if name and name not in found.taken_as_given
            else _as_copy(found, op, tensor)
            for name, tensor in zip(names, op.outputs, strict=True)
        ]
    if not any(judged):
        raise Unchecked("its outputs are no values of its graph, and show only in later results")
    return judged


def _as_copy(found: Matching, op: Operator, tensor: Tensor) -> Expected | None:
    if (name := found.copies.get((_own_index(op), tensor.index))) is None:
        return None
    note = f"it copies the graph's {name} into another layout"
    return Expected(
        Tensor.of(found.recorded(name).reshape(tensor.shape)), _zeros(tensor), notes=(note,)
    )


def _own_index(op: Operator) -> int:
    """Its index in its own file, which differs from that in a run of several ranks."""
    family = op.family() if op.family else ()
    return next(o.index for o in family if (o.start_ns, o.type) == (op.start_ns, op.type))


def _of_graph(op: Operator, found: Matching) -> list[Expected | None]:
    """A result that a kernel wrote, and was judged on, need only be that kernel's output."""
    evaluator, judged, reasons = found.evaluator, list[Expected | None](), []
    for tensor in op.outputs:
        name = evaluator.graph.results.get(tensor.name, "")
        base = found.base_of(name) if name else ""
        writer = found.writers.get(base)
        try:
            if not name:
                raise Unchecked(f"its graph does not give {tensor.label}")
            if base in found.taken_as_given:
                raise Unchecked(evaluator.why[base])
            if base in found.confirmed or (writer and writer.traits.with_parent):
                value = loaded(evaluator.known[name]) if name == base else evaluator.value(name, {})
                values = torch_adapter.to_numpy(value).astype(tensor.dtype)
                judged.append(Expected(Tensor.of(values), _zeros(tensor)))
            else:
                judged.append(_Result(found, name, tensor, without=base).expected(op))
        except Unchecked as why:
            judged.append(None)
            is_mask = str(why) == RANDOM and tensor.dtype_name == "bool"
            reasons += [] if is_mask or not tensor.size else [f"{tensor.label}: {why}"]
    wrong = (e and e.outside(t).any() for t, e in zip(op.outputs, judged, strict=True))
    if (reasons or not any(judged)) and not any(wrong):
        raise Unchecked(reasons[0] if reasons else RANDOM)
    return judged


def _zeros(tensor: Tensor) -> Tensor | None:
    floating = dtypes.is_floating(tensor.dtype_name)
    return Tensor.of(np.broadcast_to(0.0, tensor.shape)) if floating else None


@dataclass(frozen=True, kw_only=True)
class _Steps(FunctionReference):
    """A function whose steps are known, and so is what rounding each of them can lose."""

    noise: Callable[[int], Arrays]

    def losses(self, op: Operator) -> Callable[[int], Arrays]:
        return self.noise


class _Result:
    """A recorded tensor beside the part of the graph that computes it from earlier ones."""

    def __init__(self, found: Matching, name: str, actual: Tensor, without: str = "") -> None:
        self._evaluator = evaluator = found.evaluator
        self._name, self._actual = name, actual
        # A kernel may use its other outputs before it rounds them, so they are no starting points.
        writer = found.writers.get(name)
        own = {n for n, op in found.writers.items() if op is writer} - found.taken_as_given
        self._steps, self._starts = evaluator.cone(name, evaluator.known.keys() - own - {without})
        self._given = {start: evaluator.known[start] for start in self._starts}

    def _values(self, given: Values, real: torch.dtype, change: Change | None = None) -> Array:
        self._evaluator.run(self._steps, given, real, change)
        value = torch_adapter.to_numpy(given[self._name])
        return value.reshape(self._actual.shape) if value.size == self._actual.size else value

    def _recomputed(self, real: torch.dtype = torch.float64, change: Change | None = None) -> Array:
        given = {name: loaded(known, real) for name, known in self._given.items()}
        return dtypes.widen(self._values(given, real, change))

    def expected(self, op: Operator) -> Expected:
        """It is judged as a user's kernel would be, with this part of the graph as its function."""
        tensors = [leaf for leaf in leaves(self._given) if isinstance(leaf, Tensor)]

        def function(*arrays: Array) -> Array:
            pairs = list(zip(tensors, arrays, strict=True))
            if any(a.dtype.kind == "f" and not dtypes.is_floating(t.dtype_name) for t, a in pairs):
                raise Unchecked("its integers are exact")
            single = any(a.dtype in (np.float32, np.complex64) for a in arrays)
            real, rest = torch.float32 if single else torch.float64, iter(pairs)

            def take(leaf: Any) -> Any:
                if not isinstance(leaf, Tensor):
                    return leaf
                tensor, array = next(rest)
                wide = dtypes.is_floating(tensor.dtype_name) and tensor.dtype.itemsize > 1
                return torch_adapter.from_numpy(array if wide else array.astype(tensor.dtype))

            return self._values(map_leaves(take, self._given), real)

        precision = self._evaluator.precision([*self._steps, *self._starts])
        inputs = (
            replace(t, type=TensorType.INPUT, index=at, name="", after=None)
            for at, t in enumerate(tensors)
        )
        call = Operator(
            op.index,
            op.type,
            op.name,
            inputs=tuple(inputs),
            outputs=(replace(self._actual, index=0, name=""),),
            precision=precision.name if precision else "",
        )
        try:
            expected = _Steps(function, noise=self._noise_of_steps(precision)).expect(call)[0]
        except DamageError:
            raise
        except AdumpError as error:
            raise Unchecked(str(error.__cause__ or error)) from error
        assert expected
        expected = self._across_jumps(expected)
        return replace(expected, notes=(*expected.notes, self._provenance()))

    def _noise_of_steps(self, precision: Precision | None) -> Callable[[int], Arrays]:
        """What the result loses if each step is rounded, from so many samples.

        Nudging the inputs does not show that for `1 + tanh(x)`, which they hardly move in its tail.
        Generated kernels compute in float32 at the least.
        """
        unit, key = min(precision.unit if precision else 0, SINGLE.unit), (False, 0)

        def nudged(nudge: Nudge) -> Arrays:
            def change(node: Node, value: Any) -> Any:
                is_real = torch.is_tensor(value) and value.dtype == torch.float64
                if not is_real or _UNTOLD.fullmatch(node.target):
                    return value
                moved = torch.from_numpy(nudge(value.numpy()))
                return value.where(value.float() == value, moved)

            return {key: self._recomputed(change=change)}

        sensitivity = cache(lambda: Sensitivity({key: self._recomputed()}, nudged))

        def noise(samples: int) -> Arrays:
            while sensitivity().rounds < samples // 2:
                sensitivity().refine(coherent=False)
            return {k: _STEP_ROUNDINGS * unit * a for k, a in sensitivity().scattered.items()}

        return noise

    def _across_jumps(self, expected: Expected) -> Expected:
        """Where a value lies on a step, rounding decides the side. Either is right, for the few
        elements that another rounding of the earlier nodes moves across."""
        nodes = [self._evaluator.nodes[name] for name in self._steps]
        if not any(_JUMPING.fullmatch(node.target) for node in nodes):
            return expected
        wrong = expected.outside(self._actual)
        if not wrong.any() or expected.values.shape != self._actual.shape:
            return expected
        values, random = np.array(expected.values.numpy()), torch.Generator().manual_seed(0)
        runs = [partial(self._recomputed, torch.float32)]
        runs += [partial(self._recomputed, change=self._as_typed)]
        if wrong.sum() <= max(_MOST_AT_JUMPS * wrong.size, 1):
            jitter = partial(self._recomputed, change=partial(self._jittered, random))
            runs += [jitter] * _RUNS_ACROSS_JUMPS
        reach = 4 * expected.bound.numpy() if expected.bound else None
        for run in runs:
            with contextlib.suppress(Unchecked):
                other = run()
                mended = wrong & ~expected.outside(self._actual, other)
                mended &= True if reach is None else ~(np.abs(other - values) <= reach)
                values[mended], wrong = other[mended], wrong & ~mended
            if not wrong.any():
                break
        return replace(
            expected, values=Tensor.of(values), finding=expected.finding if wrong.any() else ""
        )

    def _as_typed(self, node: Node, value: Any) -> Any:
        described = self._evaluator.described[node.name]
        return value.to(described.dtype).to(value.dtype) if torch.is_tensor(value) else value

    def _jittered(self, random: torch.Generator, node: Node, value: Any) -> Any:
        """Only a value that had to be rounded may move."""
        if not (torch.is_tensor(value) and value.dtype == torch.float64):
            return value
        precision = self._evaluator.precision([node.name])
        moves = (self._as_typed(node, value) != value) * (4 * precision.unit if precision else 0)
        noise = torch.rand(value.shape, generator=random, dtype=value.dtype) * 2 - 1
        return value * (1 + moves * noise)

    def _told(self) -> list[Node]:
        nodes = (self._evaluator.nodes[name] for name in self._steps)
        return [node for node in nodes if not _UNTOLD.fullmatch(node.target)]

    def _provenance(self) -> Provenance:
        nodes = self._told()
        modules = [*dict.fromkeys(node.module for node in nodes if node.module)]
        sites = [*dict.fromkeys(node.site for node in nodes if node.site)]
        # A graph from a cache that was filled without adump knows no modules, but its weights do.
        named = (leaf.variable for leaf in leaves(self._given) if isinstance(leaf, Tensor))
        owners = (name.rpartition(".")[0] for name in named)
        modules = modules or [*dict.fromkeys(filter(None, owners))]
        parts = [f"it computes {_listed([*dict.fromkeys(map(_short, nodes))])}"]
        parts += [f"in the modules {_listed(modules)}"] if modules else []
        parts += [f"from {_listed(sites, '; ')}"] if sites else []
        return Provenance.of(", ".join(parts), _common(modules), sites[0] if sites else None)

    def alternatives(self, expected: Expected) -> Iterator[Alternative]:
        """The same, with one operator left out or off by one."""
        for node in self._told()[: _MOST_NAMED * 4]:
            for kind, words, change in (
                ("missing step", "is left out", lambda x: x),
                ("wrong step", "gives its input plus 1", lambda x: x + 1),
            ):
                with contextlib.suppress(Unchecked), quietly():
                    values = self._with_step(node, change)
                    where = f" in {node.module}" if node.module else ""
                    text = f"{_short(node)}{where} {words}"
                    yield Alternative(kind, text, replace(expected, values=Tensor.of(values)))

    def _with_step(self, changed: Node, change: Any) -> Array:
        given = {name: loaded(known) for name, known in self._given.items()}

        def swap(node: Node, value: Any) -> Any:
            if node is not changed:
                return value
            first = next((given[n] for n in self._evaluator.reads[node.name]), None)
            if not (torch.is_tensor(first) and torch.is_tensor(value)) or (
                (first.shape, first.dtype) != (value.shape, value.dtype)
            ):
                raise Unchecked("it cannot be left out")
            return change(first)

        return dtypes.widen(self._values(given, torch.float64, swap))


def alternatives(op: Operator, result: int) -> Iterator[Alternative]:
    with quietly():
        found = _matching(op)[1]
        tensor = op.outputs[result]
        name = None if op.traits.with_children else found.nodes.get((_own_index(op), tensor.index))
        if not name:
            return iter(())
        about = _Result(found, name, tensor)
        return iter([*about.alternatives(about.expected(op))])


def evaluated(op: Operator, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The whole graph in float64, from these inputs."""
    with quietly():
        evaluator, values = Evaluator(replace(op, inputs=tuple(inputs))), Values()
        names = [evaluator.graph.results.get(tensor.name) for tensor in op.outputs]
        return [Tensor.of(evaluator.value(name, values)) if name else None for name in names]


def _short(node: Node) -> str:
    return ".".join(node.target.split(".")[:2])


def _listed(items: Sequence[object], between: str = ", ") -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return between.join(map(str, items[:_MOST_NAMED])) + more


def _common(modules: Sequence[str]) -> str:
    """The innermost module that holds all of these."""
    paths = zip(*(module.split(".") for module in modules), strict=False)
    shared = []
    for names in paths:
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)
