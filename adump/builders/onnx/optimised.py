"""Running the model as an application would, and recording where it leaves the plain run."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs
from onnx import NodeProto

from adump.builders.launch import Launch
from adump.builders.onnx import passes
from adump.builders.onnx.model import OnnxModel, is_random, name_of
from adump.builders.onnx.plain_run import PlainRun, Recorded
from adump.builders.onnx.recording import Recording, tensors_of
from adump.builders.onnx.rewrites import FreeRun, HeldRun, distance
from adump.builders.onnx.session import (
    NodeRunner,
    open_session,
    outputs_of,
    reason,
    session_options,
)
from adump.builders.onnx.walk import Key, Values
from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError, warn
from adump.model.info import TensorDetails, TensorInfo, call_info
from adump.model.optimised import Rewrite
from adump.model.records import TensorType

_SUSPECT = 1e-4  # a relative distance from which it is worth looking for the pass
_MENDED = 30  # times nearer to the plain run
_MOST_PASSES, _MOST_NODES = 2, 4  # that are named


class OptimisedRun:
    def __init__(
        self, runner: NodeRunner, inputs: Mapping[str, Any], plain: PlainRun, recorder: Recorder
    ) -> None:
        self._runner, self._inputs, self._plain, self._recorder = runner, inputs, plain, recorder
        self._path = runner.model.path
        self._added: dict[Recorded, list[TensorInfo]] = defaultdict(list)

    def record(self, folder: Path, with_nodes: bool) -> None:
        """`folder` is for the optimised graph."""
        if (outputs := self._outputs()) is None:
            return
        runner, held, by_nodes = None, None, Values()
        try:
            runner = self._saved(folder / "optimised.onnx")
            free = FreeRun(runner, self._plain)
            results, boundaries = free.run(self._inputs), free.distances.keys() - free.reused
            if any(free.distances.values()):
                (held := HeldRun(runner, self._plain, boundaries)).run(self._inputs)
            # An output that the optimiser has made a constant is at no boundary.
            by_nodes = {name: x for name, x in results.items() if ((), name) in boundaries}
        except Exception as error:  # onnxruntime's exceptions have no other base
            runner = held = None
            warn(
                f"the optimised graph of {self._path} cannot be run node by node "
                f"({reason(error)}), so only its outputs are compared"
            )
        differences = held.differences if held else []
        outputs = {name: x for name, x in outputs.items() if ((), name) in self._plain.makers}
        explained = {n for n, x in by_nodes.items() if not distance(outputs[n], x)}
        suspect = outputs.keys() - explained or any(d.distance > _SUSPECT for d in differences)
        off = self._distance(outputs)
        culprits = self._culprits(off) if suspect and off > _SUSPECT else ()
        shared = Rewrite("", passes=culprits, outputs_off=off if math.isfinite(off) else 0)
        for found in differences:
            assert held
            fused = _described(found.nodes, held.model)
            narrows = any(map(_narrows, found.nodes))
            about = structs.replace(shared, fused=fused, narrows=narrows)
            self._add(found.key, found.value, about, partial(held.begins_at, found))
        for name, value in outputs.items():
            about = structs.replace(shared, by_parts=name in explained)
            self._add(((), name), value, about, lambda _: False)
        for maker, tensors in self._added.items():
            if maker.index is not None:
                self._recorder.attach(maker.index, tensors, maker.workspaces)
        if with_nodes and runner:
            Recording(runner, self._recorder, None, "optimised/").run(self._inputs)
        elif with_nodes:
            self._recorder.unrecorded("the nodes of the optimised graph")

    def _run(self, optimised: bool = True, **more: Any) -> Values:
        options, provider = session_options(optimised), self._runner.provider
        return outputs_of(open_session(str(self._path), options, provider, **more), self._inputs)

    def _outputs(self) -> Values | None:
        """A model that fails only with the optimiser on gets a failed operator for its session."""
        try:
            return self._run()
        except Exception as error:
            why = reason(error)
        if not self._runs(optimised=False):
            self._recorder.unrecorded(f"the optimised run, since the whole model fails: {why}")
            return None
        found = passes.culprits(lambda names: self._runs(disabled_optimizers=list(names)))
        way = "".join(f". It runs without the pass {name}" for name in itertools.islice(found, 1))
        message = f"{self._path} fails with the optimiser on: {why}{way}"
        warn(message)
        info = call_info("InferenceSession", "optimised", (), {})
        with contextlib.suppress(AdumpError), Launch(self._recorder, info, None):
            raise AdumpError(message)
        return None

    def _runs(self, **how: Any) -> bool:
        try:
            self._run(**how)
        except Exception:
            return False
        return True

    def _saved(self, path: Path) -> NodeRunner:
        provider = self._runner.provider
        open_session(str(self._path), session_options(True, path), provider)
        return NodeRunner(OnnxModel(path), provider, self._runner.seed)

    def _distance(self, outputs: Values) -> float:
        keys = {((), name): value for name, value in outputs.items()}
        found = (
            distance(x, self._plain.value(k)) for k, x in keys.items() if k in self._plain.makers
        )
        return max(found, default=0.0)

    def _culprits(self, off: float) -> tuple[str, ...]:
        """The passes without which the outputs are far nearer to the plain run's than `off`."""

        def is_right_without(names: Sequence[str]) -> bool:
            try:
                outputs = self._run(disabled_optimizers=list(names))
            except Exception:
                return False
            return self._distance(outputs) < min(off, 1) / _MENDED

        return tuple(itertools.islice(passes.culprits(is_right_without), _MOST_PASSES))

    def _add(self, key: Key, value: Any, about: Rewrite, is_start: Callable[[Key], bool]) -> None:
        maker = self._plain.makers[key]
        if is_random(maker.node) and about.fused:
            return
        if not about.by_parts:
            before = self._plain.before(key, is_start)
            random = any(is_random(each.node) for each in (*before, maker))
            replaced = () if random else tuple(each.name for each in before)
            about = structs.replace(about, replaced=replaced, random=random)
        for name, array in tensors_of(key[1], value):
            details = TensorDetails(attrs=structs.replace(about, output=name).stored())
            label = f"{name} {'fused' if about.fused else 'optimised'}"
            self._added[maker].append(
                TensorInfo(array, TensorType.WORKSPACE, label, details=details)
            )


def _narrows(node: NodeProto) -> bool:
    return any(a.name == "accuracy_level" and a.i > 1 for a in node.attribute)


def _described(nodes: Sequence[NodeProto], model: OnnxModel) -> str:
    """Such as "Gemm 'fused' (alpha=1.0, transA=1)". Of several, only their types and names."""
    nodes = [node for node in nodes if node.op_type != "Cast"] or nodes
    words = ", ".join(f"{node.op_type} {name_of(node)!r}" for node in nodes[:_MOST_NODES])
    if len(nodes) > 1:
        more = len(nodes) - _MOST_NODES
        return f"{words} and {more} more nodes" if more > 0 else words
    values = sorted((a.name, model.attribute(a)) for a in nodes[0].attribute if not a.HasField("g"))
    shown = [f"{n}={v:.6g}" if isinstance(v, float) else f"{n}={v}"[:40] for n, v in values]
    return f"{words} ({', '.join(shown)})" if shown else words
