"""Which node of a graph each kernel's output holds. Nothing records that, so the values must tell.

The kernels are taken in their order. An output is held against the nodes of its size and type that
could have been computed by then, each evaluated from the outputs found so far. One that equals a
node to within rounding is that node. Any other is either wrong or a partial sum: it is taken for
a node only if a later kernel's output follows from that, better than without it. The same goes
for an output that only copies a value which its kernel read, into another layout.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from adump.builders.torch.compiled.graph import BUFFER, INPUT, PERMUTING, RESHAPING
from adump.kernels.expected import Unchecked
from adump.kernels.references.compiled.evaluation import Evaluator, Values, dtype_name
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_MOST_CANDIDATES = 64
_MOST_GUESSES = 12  # of what one doubtful output may be
_MOST_TRIALS = 300  # of guesses in a graph, which matters only after a fault that none explains
_SAMPLED = 2048
_NEAR = 0.5  # a mean relative error; unrelated tensors are near 1
_NEAR_UNITS, _LEAST_TOLERANCE = 2, 2.0**-17
_FAR_OFF = 64  # times the tolerance, for any one element
_NUMBERS = (bool, int, float)

Key = tuple[int, int]  # an operator's index, and the slot of its output


@dataclass(frozen=True)
class Fit:
    node: str
    error: float
    tolerance: float

    @property
    def is_tight(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True, eq=False)
class _Doubt:
    key: Key
    tensor: Tensor
    fits: Sequence[Fit]
    sources: Sequence[str] = ()  # the known nodes that it may be a copy of


class Matching:
    """`nodes` has the node of each output that was found; `evaluator.known` has the reverse."""

    def __init__(self, graph: Operator, inner: Sequence[Operator]) -> None:
        self.evaluator = found = Evaluator(graph, inner)
        self.inner = inner
        self.nodes: dict[Key, str] = {}
        self.copies: dict[Key, str] = {}  # outputs that hold a node which was known before
        self.writers: dict[str, Operator] = {}
        self.taken_as_given: set[str] = set()  # nodes that could not be evaluated
        self.confirmed: set[str] = set()  # nodes that an operator with its own reference wrote
        self._ops = {op.index: op for op in inner}
        self._values: Values = {}  # the nodes that the latest search evaluated
        self._trials = 0
        self._held: dict[int | None, str] = {}  # the known node that each buffer holds
        self._doubts: dict[int | None, list[_Doubt]] = {}  # by the buffers that depend on them
        inputs = (item for item in found.known.items() if found.nodes[item[0]].target == INPUT)
        self._unread = {name: tensor for name, tensor in inputs if isinstance(tensor, Tensor)}
        self._held |= {
            buffer_of(t): name for name, t in found.known.items() if isinstance(t, Tensor)
        }
        self._returned: dict[Key, str] = {}  # the results of the graph, which may be views
        self._results: dict[Key, str] = {}  # the nodes that hold their elements in the same order
        self._find_results(graph, inner)
        for op in inner:
            if op.traits.computes and all(tensor.has_data for tensor in op.outputs):
                self._match(op)

    def _find_results(self, graph: Operator, inner: Sequence[Operator]) -> None:
        """The outputs of kernels that the graph returns, whose nodes need no search."""
        last = {buffer_of(t): (op, t) for op in inner if op.traits.computes for t in op.outputs}
        for result in graph.outputs:
            name, ours = self.evaluator.graph.results.get(result.name), buffer_of(result)
            if name and ours is not None and ours in last:
                op, tensor = last[ours]
                if tensor.size == result.size and tensor.digest == result.digest:
                    self._returned[key := (op.index, tensor.index)] = name
                    # A kernel may write a transposed result itself, and not the node behind it.
                    is_result = (tensor.shape, tensor.strides) == (result.shape, result.strides)
                    self._results[key] = self.base_of(name, through_permutes=not is_result)

    def base_of(self, name: str, through_permutes: bool = True) -> str:
        """The node that `name` is a view of, or itself."""
        while self._is_view(name) and self.evaluator.reads[name]:
            if not through_permutes and PERMUTING.fullmatch(self.evaluator.nodes[name].target):
                break
            name = self.evaluator.reads[name][0]
        return name

    def written_with(self, name: str) -> set[str]:
        """The nodes that its kernel wrote, which that may have used before it rounded them."""
        writer = self.writers.get(name)
        return {n for n, op in self.writers.items() if op is writer} - self.taken_as_given

    def _is_view(self, name: str) -> bool:
        target = self.evaluator.nodes[name].target
        return bool(RESHAPING.fullmatch(target) or PERMUTING.fullmatch(target))

    def _match(self, op: Operator) -> None:
        read = {buffer_of(tensor) for tensor in op.inputs}
        self._unread = {n: t for n, t in self._unread.items() if buffer_of(t) not in read}
        self._take_unknown(op)
        outputs = [t for t in op.outputs if t.size and (op.index, t.index) not in self.nodes]
        doubts = [*dict.fromkeys(d for buffer in read for d in self._doubts.get(buffer, ()))]
        fits = self._fits(op, outputs)
        for doubt in list(doubts):
            if better := self._resolve(doubt, op, outputs, fits):
                fits = better
            if any(found and found[0].is_tight for found in fits):
                doubts.remove(doubt)
        held = {self._held.get(buffer, "") for buffer in read - {None}}
        for tensor, found in zip(outputs, fits, strict=True):
            key, left = (op.index, tensor.index), []
            if self._results.get(key) in held - self.taken_as_given and op.traits.with_parent:
                if self._suits(tensor, self._returned[key]):
                    self.copies[key] = self._returned[key]
            elif found and (found[0].is_tight or key in self._results):
                self._assign(op, tensor, found[0].node)
                if op.traits.with_parent and key not in self._results:
                    left = [_Doubt(key, tensor, found[1:])]
                elif not op.traits.with_parent and self._agrees_throughout(tensor, found[0]):
                    self.confirmed.add(found[0].node)
            elif op.traits.with_parent:
                left = [*doubts, _Doubt(key, tensor, found, self._copied(key, tensor, held))]
            else:  # a library's operator may have been called with a wrong argument
                left = [*doubts, _Doubt(key, tensor, found)]
            if (buffer := buffer_of(tensor)) is not None:
                self._doubts[buffer] = left
                copied = self.copies.get(key, "")
                self._held[buffer] = self.nodes.get(key) or (copied and self.base_of(copied))

    def _copied(self, key: Key, tensor: Tensor, held: Collection[str]) -> list[str]:
        """Note it if `tensor` equals one of the nodes `held`, or a view of one.

        Otherwise return those that it may be a wrong copy of, since they lie in another layout.
        """
        known = self.evaluator.known
        suitable = (name for name in self.evaluator.described if self._suits(tensor, name))
        bases = {name: self.base_of(name) for name in suitable}
        sources = [name for name, base in bases.items() if base in held and base in known]
        for name in sources:
            if self._equals(tensor, name):
                self.copies[key] = name
                return []
        alike = (name for name in sources if name in known and known[name].shape == tensor.shape)
        return [name for name in alike if known[name].strides != tensor.strides]

    def _equals(self, tensor: Tensor, name: str) -> bool:
        return tensor.numpy().tobytes() == self.recorded(name).tobytes()

    def recorded(self, name: str) -> Array:
        """A known node, or a view of one, in its own type."""
        found = self.evaluator
        if name in found.known:
            return np.asarray(found.known[name].numpy())
        values = torch_adapter.to_numpy(found.value(name, {}))
        return values.astype(found.known[self.base_of(name)].dtype)

    def _assign(self, op: Operator, tensor: Tensor, name: str) -> None:
        self.nodes[op.index, tensor.index], self.writers[name] = name, op
        self.evaluator.known[name] = self._shaped(tensor, name)

    def _shaped(self, tensor: Tensor, name: str) -> Tensor:
        shape = tuple(getattr(self.evaluator.described.get(name), "shape", tensor.shape))
        if shape == tensor.shape:
            return tensor
        return Tensor.of(tensor.numpy().reshape(shape))

    def _take_unknown(self, op: Operator) -> None:
        """What cannot be evaluated is taken as recorded: a dropout's mask, or a custom operator."""
        found = self.evaluator
        if not op.traits.with_parent and (call := self._call_of(op)):
            found.known[call] = op.outputs[0] if len(op.outputs) == 1 else op.outputs
            self.nodes |= {(op.index, tensor.index): call for tensor in op.outputs}
            self.confirmed.add(call)  # the operator has a verdict of its own
            self.writers[call] = op
            found.describe()
        named = {self._results.get((op.index, tensor.index)): tensor for tensor in op.outputs}
        for name in sorted(filter(None, named), key=found.order.__getitem__):
            if name not in found.described:
                self._assign(op, named[name], name)
                self.taken_as_given.add(name)
                found.describe()

    def _call_of(self, op: Operator) -> str | None:
        """The node that cannot be evaluated, and that `op` is a call of.

        If no such node reads what `op` was given, a kernel before it may be wrong. Its output is
        then taken for what the node reads, and judged as that.
        """
        found = self.evaluator
        names = [n for n, node in found.nodes.items() if node.target == op.type]
        names = [name for name in names if name not in found.described]
        exact = next((name for name in names if not self._not_given(op, name)), None)
        doubts = [d for t in op.inputs for d in self._doubts.get(buffer_of(t), ())[-1:]]
        doubts = [doubt for doubt in doubts if doubt.key not in self.nodes]
        if exact:  # its inputs may be views that their kernels wrote out
            for doubt, read in itertools.product(doubts, found.reads[exact]):
                is_open = read not in found.known and doubt.key not in {*self.nodes, *self.copies}
                if (
                    is_open
                    and self._suits(doubt.tensor, read)
                    and self._fit(doubt.tensor, read, {}, op).is_tight
                ):
                    self._assign(self._ops[doubt.key[0]], doubt.tensor, read)
            return exact
        for name, doubt in itertools.product(names, doubts):
            lacking = self._not_given(op, name)
            for read in dict.fromkeys([*map(self.base_of, lacking), *lacking]):
                if read not in found.known and self._suits(doubt.tensor, read):
                    found.known[read] = self._shaped(doubt.tensor, read)
                    if not self._not_given(op, name):
                        self.copies.pop(doubt.key, None)
                        self._assign(self._ops[doubt.key[0]], doubt.tensor, read)
                        return name
                    del found.known[read]
        return None

    def _not_given(self, op: Operator, name: str) -> list[str]:
        """The tensors that the node reads, and that are not among the inputs of `op`."""
        found, values = self.evaluator, Values()

        def is_given(read: str) -> bool:
            suitable = (tensor for tensor in op.inputs if self._suits(tensor, read))
            with contextlib.suppress(Unchecked):
                return any(self._fit(tensor, read, values, op).is_tight for tensor in suitable)
            return False

        tensors = (n for n in found.reads[name] if type(found.described.get(n)) not in _NUMBERS)
        return [read for read in tensors if not is_given(read)]

    def _suits(self, tensor: Tensor, name: str) -> bool:
        value = self.evaluator.described.get(name)
        if not (isinstance(value, torch.Tensor) and tensor.has_data):
            return False
        return value.numel() == tensor.size and dtype_name(value) == tensor.dtype_name

    def _open_nodes(self) -> list[str]:
        """Those that the graph's results still wait for, and whose inputs some kernel has read."""
        found = self.evaluator
        wanted = set(found.graph.results.values())
        for name in reversed(found.nodes):
            if name in wanted and name not in found.known:
                wanted.update(found.reads[name])
        waiting = {name for name, tensor in self._unread.items() if buffer_of(tensor) is not None}
        for name in found.nodes:
            is_size = isinstance(found.described.get(name), int)  # known before any kernel reads
            if not (name in found.known or is_size or waiting.isdisjoint(found.reads[name])):
                waiting.add(name)
        wanted -= waiting | found.known.keys()
        return [name for name in found.nodes if name in wanted and not self._is_view(name)]

    def _fits(self, op: Operator, outputs: Sequence[Tensor]) -> list[list[Fit]]:
        """For each output, the nodes that it may be, the nearest first."""
        names, values, found = self._open_nodes(), Values(), []
        for tensor in outputs:
            own = self._results.get((op.index, tensor.index))
            fresh = [own] if own and own not in self.evaluator.known else names
            suitable = [name for name in fresh if self._suits(tensor, name)]
            fits = [*self._measured(op, tensor, suitable[:_MOST_CANDIDATES], values)]
            tight = [fit.node for fit in sorted(fits, key=lambda fit: fit.error) if fit.is_tight]
            if len(tight) > 1:  # a sample cannot tell them apart
                whole = {n: self._fit(tensor, n, values, op, sampled=False) for n in tight[:4]}
                fits = [whole.get(fit.node, fit) for fit in fits if fit.node not in tight[4:]]
            found.append(sorted(fits, key=lambda fit: (not fit.is_tight, fit.error)))
        self._values = values
        return found

    def _measured(
        self, op: Operator, tensor: Tensor, names: Sequence[str], values: Values
    ) -> Iterator[Fit]:
        tensor = Tensor.of(tensor.numpy()) if names else tensor  # read it once
        for name in names:
            with contextlib.suppress(Unchecked):
                yield self._fit(tensor, name, values, op)

    def _fit(
        self, tensor: Tensor, name: str, values: Values, op: Operator, sampled: bool = True
    ) -> Fit:
        found = self.evaluator
        if name in found.known:
            steps, starts = [name], list[str]()
            value = torch_adapter.from_numpy(dtypes.widen(found.known[name].numpy()))
        else:
            steps, starts = found.cone(name, found.known)
            value = found.value(name, values)
        given = tensor.numpy()
        if sampled and tensor.size > _SAMPLED:
            at = np.random.default_rng(0).integers(tensor.size, size=_SAMPLED)
            value, given = (
                value.take(torch.from_numpy(at)),
                given[np.unravel_index(at, given.shape)],
            )
        precisions = (
            found.precision([*steps, *starts]),
            op.precision and dtypes.precision(op.precision),
        )
        unit = max((precision.unit for precision in precisions if precision), default=0)
        error = float(relative_errors(given, torch_adapter.to_numpy(value)).mean())
        return Fit(name, error, max(_NEAR_UNITS * unit, _LEAST_TOLERANCE))

    def _agrees_throughout(self, tensor: Tensor, fit: Fit) -> bool:
        if not fit.is_tight or fit.node not in self._values:
            return False
        errors = relative_errors(tensor.numpy(), torch_adapter.to_numpy(self._values[fit.node]))
        return bool(errors.max() <= min(_FAR_OFF * fit.tolerance, _NEAR))

    def _resolve(
        self, doubt: _Doubt, op: Operator, outputs: Sequence[Tensor], fits: list[list[Fit]]
    ) -> list[list[Fit]] | None:
        """Take a doubtful output for the node that makes `op` fit best; return how it fits then."""
        found, taken = self.evaluator, self.nodes.get(doubt.key)
        explained = any(each and each[0].is_tight for each in fits)
        # An output that equals one node may have been meant as a later one, with a step left out.
        if (taken and op.traits.with_parent) or (explained and (taken or doubt.key in self.copies)):
            return None
        if explained and not self._ops[doubt.key[0]].traits.with_parent:
            return None
        guesses = [f.node for f in doubt.fits if not explained or f.error < _NEAR]
        guesses = [name for name in guesses if name not in found.known]
        latest = sorted(guesses[_MOST_GUESSES // 2 :], key=found.order.__getitem__, reverse=True)
        best, chosen, values = fits, None, self._values
        copied = () if explained else doubt.sources
        for name in [*guesses[: _MOST_GUESSES // 2], *latest[: _MOST_GUESSES // 2], *copied]:
            if (trials := self._trials + 1) > _MOST_TRIALS or (chosen and name in copied):
                break
            self._trials, before = trials, dict(found.known)
            found.known.pop(taken or "", None)
            found.known[name] = self._shaped(doubt.tensor, name)
            if _score(then := self._fits(op, outputs)) < _score(best):
                best, chosen, values = then, name, self._values
            found.known = before
        self._values = values
        if chosen is None:
            return None
        if chosen in copied:
            self.copies[doubt.key] = chosen
            return best
        found.known.pop(taken or "", None)
        self.copies.pop(doubt.key, None)
        self._assign(self._ops[doubt.key[0]], doubt.tensor, chosen)
        return best


def _score(fits: Sequence[Sequence[Fit]]) -> float:
    """Lower is better. Each output that fits no node counts as 1."""
    return sum(each[0].error if each and each[0].is_tight else 1 for each in fits)


def buffer_of(tensor: Tensor) -> int | None:
    number = tensor.place.buffer if tensor.place else tensor.attrs.get(BUFFER)
    return number if isinstance(number, int) else None


def relative_errors(given: Array, due: Array) -> Array:
    """Each element's error, relative to its size or the typical one, and at most 1."""
    given, due = (dtypes.widen(np.asarray(a)).reshape(-1) for a in (given, due))
    same = (given == due) | ((given != given) & (due != due))
    if due.dtype.kind not in "fc":
        return np.asarray(~same, float)
    size = np.abs(due)
    some = size[:: size.size // _SAMPLED + 1]
    some = some[np.isfinite(some) & (some > 0)]
    errors = np.abs(given - due) / (size + (np.median(some) if some.size else 0))
    return np.where(same, 0, np.fmin(errors, 1))
