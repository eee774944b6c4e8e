"""Following a backward pass through the module calls that built its graph.

Autograd runs the newest node first, so the nodes of one forward call run one after another: they
are its backward call. Hooks on the nodes show when it begins and ends. PyTorch's own module hooks
would add nodes and operators, and so change the run. So would holding on to a gradient, which
autograd then could not reuse; what is needed later is copied.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from adump.builders.buffers import update_variable
from adump.builders.holding import described
from adump.builders.torch.calls import CallStack, CallWriter, Edge, LiveCall
from adump.builders.torch.graph import Graph, edge_to
from adump.model import torch_adapter
from adump.model.info import TensorInfo
from adump.model.records import TensorType

Chain = tuple[LiveCall, ...]
Describe = Callable[[str, torch.Tensor, TensorType], TensorInfo]


@dataclass(slots=True)
class _Gradient:
    """A gradient that enters or leaves a call. It has a term for each use of its tensor."""

    expected: int = 0
    terms: list[TensorInfo | None] = field(default_factory=list)


@dataclass(slots=True)
class _Boundary:
    first: Any  # the node that runs first
    entering: dict[Edge, _Gradient] = field(default_factory=dict)
    leaving: dict[Edge, _Gradient] = field(default_factory=dict)


class BackwardPass:
    def __init__(self, stack: CallStack, writer: CallWriter, describe: Describe) -> None:
        self._stack = stack
        self._writer = writer
        self._describe = describe
        self._lock = threading.RLock()  # each device has an autograd thread of its own
        self._boundaries: dict[LiveCall, _Boundary] = {}  # of the calls that have not begun
        self._open: list[tuple[LiveCall, LiveCall, _Boundary]] = []  # forward, then backward
        self._chain: Chain | None = None
        self._hooks: list[Any] = []

    def attach(self, graph: Graph, chains: dict[Any, Chain], seeds: Sequence[Any]) -> None:
        """Put hooks on the nodes. `seeds` are the gradients that the roots start with."""
        for node, chain in chains.items():
            for call in chain:
                if call not in self._boundaries:
                    self._boundaries[call] = _Boundary(node)
        for (root, slot), seed in zip(graph.roots, seeds, strict=False):
            if root in chains:
                self._collect({0: self._crossed((), chains[root], root, slot)}, [seed])
        for node, chain in chains.items():
            crossing = {}
            for position, (target, slot) in enumerate(graph.edges[node]):
                if target is None or (inner := chains.get(target, ())) is chain:
                    continue
                if gradients := self._crossed(chain, inner, target, slot):
                    crossing[position] = gradients
            reached = functools.partial(self._reached, chain, node._sequence_nr())
            self._hooks.append(node.register_prehook(reached))
            if crossing:
                self._hooks.append(node.register_hook(functools.partial(self._collect, crossing)))

    def after_accumulating(self, graph: Graph, tell: Callable[[torch.Tensor], None]) -> None:
        """Tell of each leaf once it has its gradient. FSDP takes that away within the pass."""
        for node, leaf in graph.leaves.items():
            self._hooks.append(node.register_hook(lambda *_, leaf=leaf: tell(leaf)))

    def _crossed(self, source: Chain, inner: Chain, target: Any, slot: int) -> list[_Gradient]:
        """The gradients that an edge, from a node in `source` to one in `inner`, is a term of."""
        edge, found = edge_to(target, slot), []
        for call in source:
            # Of the leaves, only a call's arguments and its own parameters count.
            if call not in inner and (isinstance(edge, tuple) or edge in call.inputs):
                found.append(self._boundaries[call].leaving.setdefault(edge, _Gradient()))
        for call in inner:
            if call not in source and target is not self._boundaries[call].first:
                found.append(self._boundaries[call].entering.setdefault(edge, _Gradient()))
        for gradient in found:
            gradient.expected += 1
        return found

    def _collect(self, crossing: dict[int, list[_Gradient]], made: Any, _: Any = None) -> None:
        for position, gradients in crossing.items():
            if gradients:
                term = None if made[position] is None else self._copy(made[position])
                for gradient in gradients:
                    gradient.terms.append(term)

    def _copy(self, gradient: torch.Tensor) -> TensorInfo:
        info = self._describe("", gradient, TensorType.OUTPUT)
        if info.spot:
            info.spot.past = True
        copy = torch_adapter.snapshot(info.tensor)
        return (
            described(info, "its values cannot be read") if copy is None else info.but(tensor=copy)
        )

    def _reached(self, chain: Chain, number: int, received: Sequence[Any]) -> None:
        """A node is about to run: end the calls that it is outside of, and begin its own."""
        if chain is self._chain:
            return
        with self._lock:
            if self._chain is None:  # so that the last call ends in the thread that it ran in
                torch.autograd.Variable._execution_engine.queue_callback(self._end_all)
            self._chain = chain
            while self._open and self._open[-1][0] not in chain:
                self._end(None)
            for forward in chain:
                if boundary := self._boundaries.pop(forward, None):
                    self._begin(forward, boundary, number, received)

    def _begin(
        self, forward: LiveCall, boundary: _Boundary, number: int, received: Sequence[Any]
    ) -> None:
        inputs = _sums(boundary.entering)
        for slot, gradient in enumerate(received):
            if gradient is not None:
                inputs[number, slot] = self._describe("", gradient, TensorType.INPUT)
        call = self._stack.push(forward.path, forward.type, forward)
        self._open.append((forward, call, boundary))
        call.recorded = self._writer.wants(call.name)
        if call.recorded:
            self._writer.backward_began(call, _named(inputs, forward.outputs, TensorType.INPUT))

    def _end(self, error: BaseException | None) -> None:
        forward, call, boundary = self._open[-1]
        call.ended = True
        if call.recorded:
            outputs = _named(_sums(boundary.leaving), forward.inputs, TensorType.OUTPUT)
            self._writer.backward_ended(call, outputs, error)
        self._open.pop()

    def _end_all(self, error: BaseException | None = None) -> None:
        with self._lock:
            while self._open:
                self._end(error)

    def detach(self, error: BaseException | None) -> None:
        """The pass is over. A graph that is kept may be run again, with new hooks."""
        try:
            self._end_all(error)
        finally:
            self._boundaries.clear()
            while self._hooks:
                self._hooks.pop().remove()


def _sums(gradients: dict[Edge, _Gradient]) -> dict[Edge, TensorInfo]:
    """The gradients whose terms have all come, added in autograd's order. It frees the terms."""
    found = {}
    for edge, gradient in gradients.items():
        terms = [term for term in gradient.terms if term is not None]
        if terms and len(gradient.terms) == gradient.expected:
            found[edge] = functools.reduce(_added, terms)
        gradient.terms.clear()
    return found


def _added(total: TensorInfo, term: TensorInfo) -> TensorInfo:
    for info in (total, term):
        if not isinstance(info.tensor, torch.Tensor):  # only its description was kept
            return info
    if total.tensor.shape != term.tensor.shape:  # two shardings of a DTensor
        return described(total.but(spot=None), "its terms differ in shape")
    with torch_adapter.unobserved():
        return total.but(tensor=total.tensor + term.tensor, spot=None)


def _named(
    gradients: dict[Edge, TensorInfo], names: dict[Edge, str], role: TensorType
) -> list[TensorInfo]:
    """In the order of the forward call's tensors. Those of tensors that it did not name follow."""
    edges = [edge for edge in names if edge in gradients]
    edges += [edge for edge in gradients if edge not in names]
    for info in gradients.values():
        if spot := info.spot:  # it may have become a parameter's since it was copied
            update_variable(spot)
    return [
        gradients[edge].but(type=role, name=f"{names[edge]}.grad" if edge in names else "")
        for edge in edges
    ]
