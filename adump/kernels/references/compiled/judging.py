"""What a compiled graph's results, and those of its generated kernels, should be."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from adump.kernels.expected import Alternative, Expected, Unchecked, targets
from adump.kernels.references.aten.calls import quietly
from adump.kernels.references.compiled import effects, library_calls, masks, mistakes
from adump.kernels.references.compiled.evaluation import RANDOM, Evaluator, Values, loaded
from adump.kernels.references.compiled.lowering import CHANGED, Lowering
from adump.kernels.references.compiled.matching import Matching
from adump.kernels.references.compiled.nodes import NodeResult
from adump.model import dtypes, torch_adapter
from adump.model.errors import Caveat
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_BACKWARD = Caveat("a backward graph is judged as it is after Inductor's early passes")
_NO_NODE = "its outputs equal no value of its graph, and are judged only through later results"
_NOT_HELD = "the compiled graph was not held against the program's own: {}"

# A graph's operators come one after another. The key is the loaded operator itself, since an equal
# one may belong to a dump that has been closed.
_latest: dict[Operator, Matching] = {}


def _matching(op: Operator) -> tuple[Operator, Matching]:
    graph, *inner = op.family() if op.family else [op]
    if not graph.traits.with_children:
        raise Unchecked("the dump lacks the compiled graph that it is part of")
    if (found := _latest.get(graph)) is None:
        _latest.clear()
        found = _latest[graph] = Matching(graph, inner)
    return graph, found


def _result(found: Matching, name: str, tensor: Tensor, base: str = "") -> NodeResult:
    return NodeResult(found.evaluator, name, tensor, found.written_with(name) | {base})


def expectations(op: Operator) -> list[Expected | None]:
    with quietly():
        graph, found = _matching(op)
        if op.traits.with_children:
            return _of_graph(graph, found)
        names = [found.nodes.get((_own_index(op), tensor.index)) for tensor in op.outputs]
        for name, tensor in zip(names, op.outputs, strict=True):
            if name in found.taken_as_given:
                masks.check_rate(found.evaluator, name, tensor)
        judged = [
            _result(found, name, tensor).expected(op)
            if name and name not in found.taken_as_given
            else _as_copy(found, op, tensor)
            for name, tensor in zip(names, op.outputs, strict=True)
        ]
    if not any(judged):
        reasons = (found.evaluator.why[name] for name in names if name in found.taken_as_given)
        raise Unchecked(next(reasons, _NO_NODE))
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
    """The first check that finds something wrong decides."""
    evaluator, is_backward = found.evaluator, bool(op.context.get("backward"))
    results = {t.name: t for t in op.outputs if t.name in evaluator.graph.results}
    effects.check_results(evaluator, results, is_backward)
    library_calls.check(op, found)
    judged, reasons = _outputs(op, found)
    clobbered = [*effects.clobbered(evaluator, is_backward)]
    if clobbered or _any_wrong(op, judged):
        return [*judged, *clobbered]
    caveat = _BACKWARD if is_backward else ""
    try:
        if not is_backward:
            lowering = Lowering(op, found)
            if clobbered := lowering.clobbered():
                return [*judged, *clobbered]
            differences, why = lowering.differences()
            judged = [differences.get(at, expected) for at, expected in enumerate(judged)]
            caveat = why and Caveat(_NOT_HELD.format(why))
    except Unchecked as why:
        caveat = Caveat(_NOT_HELD.format(why))
    if _any_wrong(op, judged):
        return judged
    if reasons or not any(judged):
        raise Unchecked(reasons[0] if reasons else RANDOM)
    return [e and replace(e, notes=(*e.notes, caveat)) if caveat else e for e in judged]


def _any_wrong(op: Operator, judged: Sequence[Expected | None]) -> bool:
    return any(e and not e.admits(t) for t, e in zip(op.outputs, judged, strict=True))


def _outputs(op: Operator, found: Matching) -> tuple[list[Expected | None], list[str]]:
    """What each should be by the compiled graph, and why any could not be judged.

    A result that a kernel wrote, and was judged on, need only be that kernel's output.
    """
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
            if evaluator.nodes[base].target.startswith("aten.empty"):  # any values are right
                judged.append(Expected(Tensor.of(tensor.numpy()), _zeros(tensor)))
            elif base in found.confirmed or (writer and writer.traits.with_parent):
                value = loaded(evaluator.known[name]) if name == base else evaluator.value(name, {})
                values = torch_adapter.to_numpy(value).astype(tensor.dtype)
                judged.append(Expected(Tensor.of(values), _zeros(tensor)))
            else:
                judged.append(_result(found, name, tensor, base).expected(op))
        except Unchecked as why:
            judged.append(None)
            is_mask = str(why) == RANDOM and tensor.dtype_name == "bool"
            reasons += [] if is_mask or not tensor.size else [f"{tensor.label}: {why}"]
    return judged, reasons


def _zeros(tensor: Tensor) -> Tensor | None:
    floating = dtypes.is_floating(tensor.dtype_name)
    return Tensor.of(np.broadcast_to(0.0, tensor.shape)) if floating else None


def alternatives(op: Operator, result: int) -> Iterator[Alternative]:
    with quietly():
        if op.traits.with_children:
            return _known_cause(op, result)
        found, tensor = _matching(op)[1], op.outputs[result]
        if not (name := found.nodes.get((_own_index(op), tensor.index))):
            return iter(())
        about = _result(found, name, tensor)
        return iter(mistakes.likely(about, about.expected(op)))


def _known_cause(graph: Operator, result: int) -> Iterator[Alternative]:
    """The check that failed has shown the cause, so none is guessed from the values."""
    judged = expectations(graph)
    expected, actual = judged[result], targets(graph, judged)[result]
    if expected and actual and expected.input is not None:
        yield Alternative("overwritten", "the input is overwritten", Expected(actual))
    elif expected and actual and CHANGED in expected.notes:
        text = "the kernels are right for the graph that they were made from"
        yield Alternative("changed graph", text, Expected(actual))


def evaluated(op: Operator, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The whole graph in float64, from these inputs."""
    with quietly():
        evaluator, values = Evaluator(replace(op, inputs=tuple(inputs))), Values()
        names = [evaluator.graph.results.get(tensor.name) for tensor in op.outputs]
        return [Tensor.of(evaluator.value(name, values)) if name else None for name in names]
