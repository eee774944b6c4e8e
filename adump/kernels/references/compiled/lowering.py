"""Whether the graph that Inductor compiled still computes what the program's own graph does.

Passes and decompositions lie between the two. Both are evaluated in float64, so that rounding in
the kernels can neither hide a difference nor pass for one.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from adump.builders.torch.compiled import graph
from adump.kernels.expected import Expected, Unchecked, Violation
from adump.kernels.references.compiled import effects
from adump.kernels.references.compiled.evaluation import Evaluator, decoded
from adump.kernels.references.compiled.matching import Matching, buffer_of, relative_errors
from adump.kernels.references.compiled.nodes import NodeResult, provenance, told
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import leaves

_SAME = 2.0**-23  # a relative difference; a pass may fold a constant in float32
_SAME_SIZE = 1e-6  # between the norms of two nodes that hold the same values
CHANGED = "a pass or a decomposition changed what the program's graph computes"


class Lowering:
    """Raises `Unchecked` if the dump lacks the program's graph."""

    def __init__(self, op: Operator, found: Matching) -> None:
        stored = {tensor.name: tensor for tensor in op.workspaces if tensor.has_data}
        if graph.SOURCE not in stored:
            raise Unchecked("the dump lacks it")
        source = decoded(stored[graph.SOURCE])
        if source.missing:
            raise Unchecked(source.missing)
        given = {name: op.arguments.get(other) for name, other in source.arguments.items()}
        given |= _after(graph.SOURCE_INPUT, stored)
        self._op, self._lowered = op, Evaluator(op, found.inner)
        self._source = Evaluator(op, found.inner, source, given)
        results = _after(graph.SOURCE_RESULT, stored).items()
        self._results = {label: tensor for label, tensor in results if label in source.results}

    def clobbered(self) -> list[Expected]:
        return [*effects.clobbered(self._source, is_backward=False)]

    def differences(self) -> tuple[dict[int, Expected], str]:
        """What the outputs that differ should be, by slot, and why any result was not compared."""
        source, lowered = self._source, self._lowered
        effects.check_results(source, self._results, is_backward=False)
        ours = {label: source.graph.results[label] for label in self._results}
        why = next((source.why[name] for name in ours.values() if name not in source.described), "")
        ours = {label: name for label, name in ours.items() if name in source.described}
        outputs = {label: self._outputs_holding(self._results[label]) for label in ours}
        theirs = {t: lowered.graph.results[t.name] for found in outputs.values() for t in found}
        due, given = source.values(ours.values()), lowered.values(theirs.values())
        wrong = {}
        for label, name in ours.items():
            for output in outputs[label]:
                exact = torch_adapter.to_numpy(given[theirs[output]])
                narrowed = _unit(lowered, theirs[output]) > _unit(source, name)
                if not narrowed and _is_same(exact, due[name], output):
                    continue
                expected = NodeResult(source, name, output).expected(self._op)
                if narrowed or not expected.admits(Tensor.of(exact.astype(output.dtype))):
                    wrong[output.index] = replace(expected, notes=self._notes(name))
            result = self._results[label]  # if it is no output, a pass has left only a view
            if outputs[label] or _is_same(result.numpy(), due[name], result):
                continue
            if not NodeResult(source, name, result).expected(self._op).admits(result):
                what = f"changed {source.given[label].title}" if label in source.given else label
                raise Violation(f"its {what} is wrong: {'; '.join(self._notes(name))}")
        return wrong, why

    def _outputs_holding(self, result: Tensor) -> list[Tensor]:
        def key(tensor: Tensor) -> tuple[Any, ...]:
            return tensor.digest, tensor.shape, tensor.strides, tensor.dtype_name, buffer_of(tensor)

        known = (t for t in self._op.outputs if t.name in self._lowered.graph.results)
        outputs = [t for t in known if key(t)[:-1] == key(result)[:-1]]
        # An input that is changed may get its values only after the graph has returned them.
        return [t for t in outputs if key(t) == key(result)] or outputs[:1]

    def _notes(self, name: str) -> tuple[str, ...]:
        """Name the earliest operators on the way to this node whose values were lost."""
        source, lowered = self._source, self._lowered
        ours, theirs = dict[str, float](), dict[str, float]()
        source.values([name], _noting_norms(ours))
        wanted = (n for n in lowered.graph.results.values() if n in lowered.described)
        lowered.values([*wanted], _noting_norms(theirs))
        norms = np.array([*theirs.values()])
        kept = {n for n, norm in ours.items() if np.isclose(norms, norm, _SAME_SIZE, 0).any()}
        steps, _ = source.cone(name, kept - {name} | source.given.keys())
        lost = told(source, steps) or [source.nodes[name]]
        return CHANGED, provenance(lost[:1], [], "the first value that is lost is that of")


def _noting_norms(norms: dict[str, float]) -> Callable[[graph.Node, Any], Any]:
    """A norm tells the same values in any layout."""

    def note(node: graph.Node, value: Any) -> Any:
        if tensors := [leaf for leaf in leaves(value) if torch.is_tensor(leaf)]:
            first = tensors[0] if tensors[0].is_complex() else tensors[0].double()
            norms[node.name] = float((first.nan_to_num(0, 1, -1) + 1).abs().square().sum())
        return value

    return note


def _after(prefix: str, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name.removeprefix(prefix): t for name, t in stored.items() if name.startswith(prefix)}


def _unit(evaluator: Evaluator, name: str) -> float:
    steps, starts = evaluator.cone(name, evaluator.given)
    precision = evaluator.precision([*steps, *starts])
    return precision.unit if precision else 0


def _is_same(given: Array, due: torch.Tensor, result: Tensor) -> bool:
    """Whether they differ by no more than the result's last rounding, which needs no bound."""
    name = result.dtype_name
    limit = max(_SAME, dtypes.precision(name).unit if dtypes.is_floating(name) else 0)
    if given.shape != due.shape:
        return False
    return bool(relative_errors(given, torch_adapter.to_numpy(due)).max(initial=0) <= limit)
