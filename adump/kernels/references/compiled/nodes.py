"""What one node of a compiled graph should be, and where in the program it comes from."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from adump.builders.torch.compiled.graph import Node
from adump.kernels.bounds.allowance import SINGLE
from adump.kernels.bounds.sensitivity import Arrays, Nudge, Sensitivity
from adump.kernels.expected import Expected, Provenance, Unchecked
from adump.kernels.references.compiled.evaluation import Change, Evaluator, Values, loaded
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
_CAST_ROUNDINGS = 1.5  # over three times the RMS, for the few sums of a tensor that cancel


@dataclass(frozen=True, kw_only=True)
class _Steps(FunctionReference):
    """A function whose steps are known, and so is what rounding each of them can lose."""

    noise: Callable[[int], Arrays]

    def losses(self, op: Operator) -> Callable[[int], Arrays]:
        return self.noise


class NodeResult:
    """A recorded tensor beside the part of the graph that computes it from earlier ones."""

    def __init__(
        self, evaluator: Evaluator, name: str, actual: Tensor, without: Collection[str] = ()
    ) -> None:
        """Evaluation begins at the known nodes, but for those `without`."""
        self.evaluator, self._name, self.actual = evaluator, name, actual
        self.steps, self._starts = evaluator.cone(name, evaluator.known.keys() - {*without})
        self._given = {start: evaluator.known[start] for start in self._starts}

    def _values(self, given: Values, real: torch.dtype, change: Change | None = None) -> Array:
        self.evaluator.run(self.steps, given, real, change)
        value = torch_adapter.to_numpy(given[self._name])
        return value.reshape(self.actual.shape) if value.size == self.actual.size else value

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

        precision = self.evaluator.precision([*self.steps, *self._starts])
        inputs = (
            replace(t, type=TensorType.INPUT, index=at, name="", after=None)
            for at, t in enumerate(tensors)
        )
        call = Operator(
            op.index,
            op.type,
            op.name,
            inputs=tuple(inputs),
            outputs=(replace(self.actual, index=0, name=""),),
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
        note = provenance(told(self.evaluator, self.steps), tensors, "it computes")
        return replace(expected, notes=(*expected.notes, note))

    def _noise_of_steps(self, precision: Precision | None) -> Callable[[int], Arrays]:
        """What the result loses if each step is rounded, from so many samples.

        Nudging the inputs does not show that for `1 + tanh(x)`, which they hardly move in its tail.
        Generated kernels compute in float32 at the least, but may store what the graph casts.
        """
        usual = _STEP_ROUNDINGS * min(precision.unit if precision else 0, SINGLE.unit)
        casts = {
            name: _CAST_ROUNDINGS * torch.finfo(dtype).eps / 2
            for name in self.steps
            if name != self._name and "convert_element_type" in self.evaluator.nodes[name].target
            if (dtype := self.evaluator.described[name].dtype) in (torch.float16, torch.bfloat16)
        }
        unit, key = max([usual, *casts.values()]), (False, 0)

        def nudged(nudge: Nudge) -> Arrays:
            def change(node: Node, value: Any) -> Any:
                is_real = torch.is_tensor(value) and value.dtype == torch.float64
                if not is_real or _UNTOLD.fullmatch(node.target):
                    return value
                move = torch.from_numpy(nudge(value.numpy())) - value
                stored = self._as_typed(node, value) if node.name in casts else value.float()
                share = casts.get(node.name, usual) / unit if unit else 0
                return value.where(stored == value, value + share * move)

            return {key: self._recomputed(change=change)}

        sensitivity = cache(lambda: Sensitivity({key: self._recomputed()}, nudged))

        def noise(samples: int) -> Arrays:
            while sensitivity().rounds < samples // 2:
                sensitivity().refine(coherent=False)
            return {k: unit * a for k, a in sensitivity().scattered.items()}

        return noise

    def _across_jumps(self, expected: Expected) -> Expected:
        """Where a value lies on a step, rounding decides the side. Either is right, for the few
        elements that another rounding of the earlier nodes moves across."""
        nodes = [self.evaluator.nodes[name] for name in self.steps]
        if not any(_JUMPING.fullmatch(node.target) for node in nodes):
            return expected
        wrong = expected.outside(self.actual)
        if not wrong.any() or expected.values.shape != self.actual.shape:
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
                mended = wrong & ~expected.outside(self.actual, other)
                mended &= True if reach is None else ~(np.abs(other - values) <= reach)
                values[mended], wrong = other[mended], wrong & ~mended
            if not wrong.any():
                break
        return replace(
            expected, values=Tensor.of(values), finding=expected.finding if wrong.any() else ""
        )

    def _as_typed(self, node: Node, value: Any) -> Any:
        described = self.evaluator.described[node.name]
        return value.to(described.dtype).to(value.dtype) if torch.is_tensor(value) else value

    def _jittered(self, random: torch.Generator, node: Node, value: Any) -> Any:
        """Only a value that had to be rounded may move."""
        if not (torch.is_tensor(value) and value.dtype == torch.float64):
            return value
        precision = self.evaluator.precision([node.name])
        moves = (self._as_typed(node, value) != value) * (4 * precision.unit if precision else 0)
        noise = torch.rand(value.shape, generator=random, dtype=value.dtype) * 2 - 1
        return value * (1 + moves * noise)

    def with_step(self, changed: Node, compute: Callable[[Node, Values], Any]) -> Array:
        """The result, if one node's value is computed in another way from the earlier ones."""
        given = {name: loaded(known) for name, known in self._given.items()}

        def swap(node: Node, value: Any) -> Any:
            return compute(node, given) if node is changed else value

        return dtypes.widen(self._values(given, torch.float64, swap))


def told(evaluator: Evaluator, names: Iterable[str]) -> list[Node]:
    """Those of these nodes that are worth naming to a user."""
    nodes = (evaluator.nodes[name] for name in names)
    return [node for node in nodes if not _UNTOLD.fullmatch(node.target)]


def provenance(nodes: Sequence[Node], read: Iterable[Tensor], lead: str) -> Provenance:
    modules = [*dict.fromkeys(node.module for node in nodes if node.module)]
    sites = [*dict.fromkeys(node.site for node in nodes if node.site)]
    # A graph from a cache that was filled without adump knows no modules, but its weights do.
    owners = (tensor.variable.rpartition(".")[0] for tensor in read)
    modules = modules or [*dict.fromkeys(filter(None, owners))]
    parts = [f"{lead} {_listed([*dict.fromkeys(map(short, nodes))])}"]
    parts += [f"in the modules {_listed(modules)}"] if modules else []
    parts += [f"from {_listed(sites, '; ')}"] if sites else []
    return Provenance.of(", ".join(parts), _common(modules), sites[0] if sites else None)


def short(node: Node) -> str:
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
