"""Recording each call of a compiled graph, with the generated kernels inside it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from adump.builders.buffers import write
from adump.builders.children.lineage import when_imported
from adump.builders.launch import Launch
from adump.builders.recorder import Recorder
from adump.builders.torch import internals
from adump.builders.torch.compiled import graph, origins
from adump.builders.torch.frames import user_line
from adump.builders.torch.patching import wrapped
from adump.builders.torch.program import Program
from adump.model import torch_adapter
from adump.model.info import Keep, OperatorDetails, TensorDetails, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.traits import Traits
from adump.model.values import TensorRef

_MAY_BE_NEW = TensorDetails(keep=Keep.SHAPE, note="the kernel may only write it")


@contextlib.contextmanager
def recording(recorder: Recorder, program: Program) -> Iterator[None]:
    calls = _Calls(recorder, program)
    with contextlib.ExitStack() as hooks:

        def install() -> None:
            try:
                owner = internals.graph_class()
            except AttributeError:
                recorder.unrecorded(f"compiled graphs, which PyTorch {torch.__version__} hides")
                return
            hooks.enter_context(wrapped(owner, "__call__", calls.graph, while_compiling=True))
            hooks.enter_context(wrapped(owner, "__init__", internals.created, while_compiling=True))

        hooks.callback(when_imported(internals.GRAPH_MODULE, install))
        yield


class _Calls:
    def __init__(self, recorder: Recorder, program: Program) -> None:
        self._recorder, self._program = recorder, program
        self._known: dict[int, tuple[Any, internals.Compiled, graph.Graph, dict[str, bytes]]] = {}

    def _described(self, compiled: Any) -> tuple[internals.Compiled, graph.Graph, bytes]:
        if (key := id(compiled)) not in self._known:
            found = internals.inspect(compiled)
            alive = weakref.ref(compiled, functools.partial(self._known.pop, key))
            self._known[key] = alive, found, graph.parse(found.code, found.annotated), {}
        _, found, parsed, encoded = self._known[key]
        if (path := self._program.innermost_path()) not in encoded:  # equal blocks share a graph
            prefix, classes = self._program.variables.paths.members(path)
            encoded[path] = origins.located(parsed, found.modules, prefix, classes).encoded()
        return found, parsed, encoded[path]

    def graph(self, call: Callable[..., Any], compiled: Any, given: Sequence[Any]) -> Any:
        if self._program.is_idle():
            return call(compiled, given)
        try:
            found, parsed, encoded = self._described(compiled)
        except (AttributeError, SyntaxError, StopIteration, KeyError) as error:
            why = f"PyTorch {torch.__version__} does not describe as adump expects ({error!r})"
            self._recorder.unrecorded(f"the generated kernels of a compiled graph, which {why}")
            return call(compiled, given)
        names = [node.name for node in parsed.nodes if node.target == graph.INPUT]
        named = dict(zip(names, given, strict=False))
        changed = {name: named[name] for name in parsed.results if name in named}
        part = "backward/graph" if found.backward else "graph"
        launch = self._launch(graph.TYPE, part, named | dict(found.constants), found, True)
        del named  # the graph frees each input after its last use
        with launch, internals.intercepting(found, functools.partial(self._kernel, found)):
            returned = call(compiled, given)
            results = {f"result{at}": value for at, value in enumerate(returned)} | changed
            self._add_outputs(launch, {name: results[name] for name in parsed.results})
            launch.add(TensorInfo(np.frombuffer(encoded, np.uint8), TensorType.WORKSPACE, "graph"))
        return returned

    def _kernel(
        self, found: internals.Compiled, name: str, run: Callable[..., Any], *args: Any, **more: Any
    ) -> Any:
        named = dict(zip(found.kernels[name], args, strict=False))
        written = {key: value for key, value in named.items() if internals.is_written(key)}
        read = {key: value for key, value in named.items() if key[:2] == "in" or key not in written}
        part = f"backward/{name}" if found.backward else name
        launch = self._launch(f"inductor.{name}", part, read, found, False)
        with launch:
            returned = run(*args, **more)
            self._add_outputs(launch, written)
        return returned

    def _launch(
        self, kind: str, part: str, given: dict[str, Any], found: internals.Compiled, outer: bool
    ) -> Launch:
        tensors, arguments = list[TensorInfo](), dict(given)
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = TensorRef(TensorType.INPUT, len(tensors))
                details = _MAY_BE_NEW if not outer and internals.is_written(name) else None
                spot = self._program.tensors.spot(value)
                tensors.append(
                    TensorInfo(value, TensorType.INPUT, name, details=details, spot=spot)
                )
        module = self._program.innermost_path()
        context = Traits(with_children=outer, with_parent=not outer).stored()
        context |= {"backward": True} if found.backward else {}
        about = OperatorDetails(module=module, call_site=user_line(), context=context)
        name = "/".join(filter(None, (module, part)))
        launch = self._recorder.op(call_info(kind, name, tensors, arguments, about))
        launch.followed = launch.placed = True
        return launch

    def _add_outputs(self, launch: Launch, outputs: dict[str, Any]) -> None:
        for name, value in outputs.items():
            if isinstance(value, torch.Tensor):
                torch_adapter.synchronize(value.device)
                if spot := self._program.tensors.spot(value):
                    write(spot, launch.order)
                launch.add(TensorInfo(value, TensorType.OUTPUT, name, spot=spot))
