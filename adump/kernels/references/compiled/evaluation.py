"""Evaluating part of a compiled graph from the recorded tensors that stand for some nodes."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch

from adump.builders.torch.compiled.graph import CONSTANT, INPUT, Graph, Node
from adump.builders.torch.schema import schema_of
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.aten.calls import REFUSALS
from adump.kernels.references.aten.definitions import DEFINITIONS
from adump.kernels.references.aten.loading import CONSTANTS
from adump.kernels.references.aten.sandbox import Sandbox
from adump.kernels.references.aten.steps import Step, packet_of
from adump.kernels.references.compiled import primitives
from adump.model import dtypes, torch_adapter, values
from adump.model.dtypes import Precision
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import Opaque, TensorRef, leaves, map_leaves

Values = dict[str, Any]
Change = Callable[[Node, Any], Any]  # applied to each node's value
_ERRORS = (*REFUSALS, AttributeError, KeyError, ArithmeticError, Violation, AdumpError)
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_LARGEST_NUMBER = 2.0**1000
_BY_LAYOUT = ("as_strided", "as_strided_scatter", "as_strided_copy", "sym_stride")


class Evaluator:
    """`known` holds recorded tensors by node, and evaluation begins at those.

    `described` has each node's value without data. A node is missing from it while it depends on
    something that cannot be evaluated, such as a random number, and `why` then says what.
    """

    def __init__(
        self,
        op: Operator,
        inner: Collection[Operator] = (),
        graph: Graph | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """The graph and its arguments are those of `op`, unless others are given."""
        if not (op.workspaces and op.workspaces[0].has_data):
            raise Unchecked("the dump lacks its graph")
        self.graph = graph or decoded(op.workspaces[0])
        arguments = op.arguments if arguments is None else arguments
        self.nodes = {node.name: node for node in self.graph.nodes}
        self.order = {name: at for at, name in enumerate(self.nodes)}
        self.reads = {name: [*dict.fromkeys(node.reads())] for name, node in self.nodes.items()}
        earlier = (
            self.order.get(r, at) < at for n, at in self.order.items() for r in self.reads[n]
        )
        if not all(earlier) or not self.nodes.keys() >= set(self.graph.results.values()):
            raise Unchecked("its graph names a value that it does not compute")
        self.known: dict[str, Any] = {}
        self.described: Values = {}
        self.why: dict[str, str] = {}
        # No step may be far larger than all that was recorded.
        self._scale = replace(op, workspaces=tuple(t for each in inner for t in each.outputs))
        for node in self.graph.nodes:
            key = str(node.args[0]) if node.target == CONSTANT and node.args else node.name
            if node.target in (INPUT, CONSTANT) and key in arguments:
                given = arguments[key]
                if isinstance(given, TensorRef) and given.index < len(op.inputs):
                    given = op.inputs[given.index]
                if type(given) in (int, float, bool) or _has_values(given):
                    self.known[node.name] = given
        self.given = dict(self.known)  # the inputs and constants
        self.describe()

    def describe(self) -> None:
        """Find the shape and type of each node that has become possible to evaluate."""
        for name, node in self.nodes.items():
            if name in self.described:
                continue
            lacking = next((r for r in self.reads[name] if r not in self.described), None)
            try:
                if name in self.known:
                    self.described[name] = map_leaves(_without_data, self.known[name])
                elif lacking:
                    self.why[name] = self.why[lacking]
                else:
                    self.described[name] = self.step(node, self.described, None)
            except Unchecked as why:
                self.why[name] = str(why)

    def cone(self, name: str, known: Collection[str]) -> tuple[list[str], list[str]]:
        """The nodes to evaluate for `name`, in order, and the known ones that they begin at."""
        found, starts, todo = {name}, set(), [name]
        while todo:
            for other in self.reads[todo.pop()]:
                if other in known:
                    starts.add(other)
                elif other not in found:
                    found.add(other)
                    todo.append(other)
        return sorted(found, key=self.order.__getitem__), sorted(starts, key=self.order.__getitem__)

    def precision(self, names: Collection[str]) -> Precision | None:
        """The coarsest type among these nodes that arithmetic is done in."""
        tensors = (t for n in names for t in leaves(self.described.get(n)) if torch.is_tensor(t))
        kinds = {dtype_name(tensor) for tensor in tensors if _is_widened(tensor.dtype)}
        return max(map(dtypes.precision, kinds), key=lambda found: found.unit, default=None)

    def value(self, name: str, found: Values) -> Any:
        """A node's value in float64. `found` keeps those on the way, for the next call."""
        if name not in found:
            steps, starts = self.cone(name, self.known.keys() | found.keys())
            found |= {n: loaded(self.known[n]) for n in starts if n not in found}
            self.run(steps, found)
        return found[name]

    def values(self, names: Collection[str], change: Change | None = None) -> Values:
        """These nodes in float64, from the inputs. Each value on the way is dropped once used."""
        wanted = set(names)
        for name in reversed(self.nodes):
            if name in wanted and name not in self.given:
                wanted.update(self.reads[name])
        steps = [name for name in self.nodes if name in wanted and name not in self.given]
        last, found = {read: name for name in steps for read in self.reads[name]}, Values()
        for name in steps:
            found |= {n: loaded(self.given[n]) for n in self.reads[name] if n not in found}
            self.run([name], found, change=change)
            for read in self.reads[name]:
                if last[read] == name and read not in names:
                    del found[read]
        return {name: found[name] if name in found else loaded(self.given[name]) for name in names}

    def run(
        self,
        steps: Collection[str],
        found: Values,
        real: torch.dtype = torch.float64,
        change: Change | None = None,
    ) -> None:
        """Add the values of `steps` to `found`, with every wide enough floating type as `real`."""
        for name in steps:
            if name not in self.described:
                raise Unchecked(self.why[name])
            with Sandbox(self._scale).alone():
                value = self.step(self.nodes[name], found, real)
            found[name] = change(self.nodes[name], value) if change else value

    def step(self, node: Node, found: Mapping[str, Any], real: torch.dtype | None) -> Any:
        """Without `real`, only the shapes and types are found."""

        def argument(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(argument, value)]
            if isinstance(value, dict) and "node" in value:
                return found[value["node"]]
            if isinstance(value, dict) and "device" in value:
                return torch.device("cpu" if real else "meta")
            value = CONSTANTS.get(value, value) if isinstance(value, str) else values.decode(value)
            if isinstance(value, Opaque):
                raise Unchecked(f"an argument of its {node.target} was not stored")
            return _retyped(value, real) if isinstance(value, torch.dtype) and real else value

        try:
            args = argument(node.args)
            named = {key: argument(value) for key, value in node.kwargs.items()}
            function = self._function(node, args, named, real)
            return map_leaves(lambda leaf: _widened(leaf, real), function(*args, **named))
        except DamageError:
            raise
        except _ERRORS as error:
            cause = str(error).partition("\n")[0][:200]
            raise Unchecked(f"its {node.target} cannot be evaluated: {cause}") from error

    def _function(
        self, node: Node, args: list[Any], named: dict[str, Any], real: torch.dtype | None
    ) -> Callable[..., Any]:
        if node.target in primitives.TENSORS:
            return primitives.TENSORS[node.target]
        if node.target == "python.getitem" and isinstance(args[0], list | tuple):
            return lambda items, at: items[at]
        are_numbers = all(type(x) in (int, float, bool) and abs(x) < _LARGEST_NUMBER for x in args)
        if node.target in primitives.NUMBERS and are_numbers:
            return primitives.NUMBERS[node.target]
        if node.target in (INPUT, CONSTANT):
            raise Unchecked(f"the dump lacks the values of {node.name}")
        if "random" in node.target or "seed" in node.target:
            raise Unchecked(RANDOM)
        if not (function := aten_function(node.target)):
            raise Unchecked(f"it is made of {node.target}, which adump does not run")
        schema, base = schema_of(function), node.target.split(".")[1]
        step = Step(self._scale, function, schema, schema.bind(tuple(args), named))
        if schema.is_random(step.arguments):
            raise Unchecked(RANDOM)
        runs = step.listed or step.is_composite or schema.type in DEFINITIONS or schema.view
        reads_bits = node.target == "aten.view.dtype"  # which widening would change
        if not (runs or schema.uninitialised) or schema.mutated or reads_bits or base in _BY_LAYOUT:
            raise Unchecked(f"it is made of {node.target}, which adump does not run")
        if "device" in schema.defaults:
            named |= {"device": torch.device("cpu" if real else "meta"), "pin_memory": None}
        if real and "dtype" in schema.defaults and "dtype" not in named and not step.tensors():
            named["dtype"] = _retyped(self.described[node.name].dtype, real)
        if schema.uninitialised and real:
            return lambda *a, **k: function(*a, **k).zero_()
        return function  # type: ignore[no-any-return]


RANDOM = "it depends on random numbers that the dump does not hold"


def decoded(stored: Tensor) -> Graph:
    try:
        return msgspec.json.decode(stored.numpy().tobytes(), type=Graph)
    except msgspec.DecodeError as error:
        raise Unchecked(f"its graph cannot be read: {error}") from error


def aten_function(target: str) -> Any:
    """None unless it names an ATen operator."""
    namespace, base, overload = (*target.split("."), "", "")[:3]
    packet = packet_of(base) if namespace == "aten" else None
    return getattr(packet, overload) if packet and overload in packet.overloads() else None


def _has_values(given: Any) -> bool:
    return isinstance(given, Tensor) and (given.has_data or not given.size)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _without_data(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    with contextlib.suppress(KeyError, RuntimeError):
        return torch.empty(leaf.shape, dtype=CONSTANTS[f"torch.{leaf.dtype_name}"], device="meta")
    raise Unchecked(f"its {leaf.label} has a type that PyTorch lacks")


def loaded(known: Any, real: torch.dtype = torch.float64) -> Any:
    def load(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return _widened(torch_adapter.from_numpy(leaf.numpy()), real)

    return map_leaves(load, known)


def _is_widened(dtype: torch.dtype) -> bool:
    """A cast to a type of 8 bits is meant, and still rounds."""
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def _retyped(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    return dtype if not _is_widened(dtype) else _COMPLEX[real] if dtype.is_complex else real


def _widened(leaf: Any, real: torch.dtype | None) -> Any:
    if real and isinstance(leaf, torch.Tensor):
        return leaf.to(_retyped(leaf.dtype, real))
    return leaf
