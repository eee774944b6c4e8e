"""Reading the autograd graph: which module call made each node, and where gradients cross calls."""

import bisect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from adump.builders.torch.calls import Edge, LiveCall

next_node_number = torch._C._autograd._get_sequence_nr  # each thread counts its own
_LEAF = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def edges_of(named: Iterable[tuple[str, torch.Tensor]]) -> dict[Edge, str]:
    """Where the gradients of some tensors will go, each with its tensor's first name."""
    found: dict[Edge, str] = {}
    for name, tensor in named:
        if tensor.requires_grad:
            with suppress(RuntimeError):  # a view that autograd refuses, once it is used
                node = tensor.grad_fn
                edge = id(tensor) if node is None else (node._sequence_nr(), tensor.output_nr)
                found.setdefault(edge, name)
    return found


def tag(call: LiveCall, results: Iterable[torch.Tensor], key: object) -> None:
    """Attach a call to the nodes of its results, so that a backward pass finds it.

    A view loses its node when it is changed in place, so its base's node is tagged too.
    """
    for result in results:
        for tensor in (result, result._base):
            with suppress(RuntimeError):
                node: Any = None if tensor is None else tensor.grad_fn
                if node is not None and node._sequence_nr() in call.nodes:
                    node.metadata.setdefault(key, []).append(call)


def edge_to(node: Any, slot: int) -> Edge:
    return id(node.variable) if type(node) is _LEAF else (node._sequence_nr(), slot)


class Graph:
    """The nodes that a backward pass can reach."""

    def __init__(self, roots: Sequence[Any]) -> None:
        """A root is a tensor or a `GradientEdge`."""
        starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        self.roots = [(node, root.output_nr) for node, root in zip(starts, roots, strict=True)]
        self.leaves: dict[Any, torch.Tensor] = {}  # by the node that accumulates its gradient
        self.edges: dict[Any, tuple[tuple[Any, int], ...]] = {}  # of each node but the leaves'
        waiting: list[Any] = list(dict.fromkeys(node for node in starts if node is not None))
        seen = {None, *waiting}
        while waiting:
            node = waiting.pop()
            if type(node) is _LEAF:
                self.leaves[node] = node.variable
                continue
            self.edges[node] = node.next_functions
            for target, _ in self.edges[node]:
                if target not in seen:
                    seen.add(target)
                    waiting.append(target)

    def calls(self, key: object) -> dict[Any, tuple[LiveCall, ...]] | None:
        """For each node, in the order in which they run, its calls from the outermost inwards.

        None if the nodes come from several threads, whose numbers cannot be told apart.
        """
        found: set[LiveCall] = set()
        for node in self.edges:
            for call in node.metadata.get(key, ()):
                while call and call.ended and not call.forward and call not in found:
                    found.add(call)
                    call = call.parent
        if not found:
            return {}
        by_number = {node._sequence_nr(): node for node in self.edges}
        if len(by_number) < len(self.edges) or len({call.thread for call in found}) > 1:
            return None
        numbers = sorted(by_number)
        chains: list[tuple[LiveCall, ...]] = [()] * len(numbers)
        for call in sorted(found, key=lambda call: call.id):  # an outer call comes first
            first = bisect.bisect_left(numbers, call.nodes.start)
            stop = bisect.bisect_left(numbers, call.nodes.stop)
            if call.recorded and first < stop:
                chains[first:stop] = [(*chains[first], call)] * (stop - first)
        return {by_number[n]: chain for n, chain in zip(numbers[::-1], chains[::-1], strict=True)}
