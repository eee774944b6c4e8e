"""Recording each call of a compiled graph, with the generated kernels inside it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from msgspec import structs

from adump.builders.buffers import write
from adump.builders.children.lineage import when_imported
from adump.builders.launch import Launch
from adump.builders.recorder import Recorder
from adump.builders.torch import internals
from adump.builders.torch.compiled import graph, origins, sources
from adump.builders.torch.frames import user_line
from adump.builders.torch.patching import wrapped
from adump.builders.torch.program import Program
from adump.model import torch_adapter
from adump.model.info import Keep, OperatorDetails, TensorDetails, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.traits import Traits
from adump.model.values import TensorRef

_MAY_BE_NEW = TensorDetails(keep=Keep.SHAPE, note="the kernel may only write it")
# The graphs that a compiled function has called, each with the names of its inputs.
_Called = list[tuple[Launch, dict[Hashable, str]]]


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

        def follow_sources() -> None:
            with contextlib.suppress(AttributeError):  # a diff then says that the dump lacks them
                owner, name = internals.lowering()
                hooks.enter_context(wrapped(owner, name, sources.compiling, while_compiling=True))

        hooks.callback(when_imported(internals.GRAPH_MODULE, install))
        hooks.callback(when_imported(internals.LOWERING_MODULE, follow_sources))
        sources.FOLLOWERS.append(calls.function)
        hooks.callback(sources.FOLLOWERS.remove, calls.function)
        yield


class _Calls:
    def __init__(self, recorder: Recorder, program: Program) -> None:
        self._recorder, self._program = recorder, program
        self._known: dict[int, tuple[Any, internals.Compiled, graph.Graph, dict[str, bytes]]] = {}
        self._called: ContextVar[_Called | None] = ContextVar("adump.graphs", default=None)

    def function(self, source: sources.Source, call: Callable[..., Any], *given: Any) -> Any:
        """Call what Inductor made of `source`, and add that to the operator of its graph."""
        if self._program.is_idle() or not self._recorder.writes_markers:
            return call(*given)
        taken = [*given, *source.held]
        traced, keys = source.traced(taken), [*map(_memory_key, taken)]
        token = self._called.set(called := _Called())
        try:
            returned = call(*given)
        finally:
            self._called.reset(token)
        if called and (index := called[0][0].index) is not None:
            names = {name: called[0][1].get(keys[at]) for name, at in traced.inputs.items()}
            self._recorder.attach(index, self._of_source(traced, names, taken, returned), 1)
        elif not called and traced.graph.results:
            self._recorder.unrecorded("a compiled function of which Inductor's passes left nothing")
        return returned

    def _of_source(
        self, traced: sources.Traced, names: dict[str, str | None], given: Any, returned: Any
    ) -> list[TensorInfo]:
        """The program's own graph, what only that takes, and the results that its caller got."""
        inputs = {name: given[at] for name, at in traced.inputs.items()}
        results = inputs | {f"result{at}": value for at, value in enumerate(returned)}
        labels = traced.graph.results
        own = {name: value for name, value in inputs.items() if not (names[name] or name in labels)}
        tensors = {graph.SOURCE_INPUT + name: t for name, t in (own | traced.constants).items()}
        tensors |= {graph.SOURCE_RESULT + label: results[label] for label in labels}
        prefix, classes = self._program.variables.paths.members(self._program.innermost_path())
        source = origins.located(traced.graph, traced.modules, prefix, classes)
        source.arguments = {name: other for name, other in names.items() if other}
        if _changes_shared_memory(inputs, labels):
            source = structs.replace(source, missing="it changes inputs that share memory")
        stored = (self._stored(name, t) for name, t in tensors.items() if torch.is_tensor(t))
        return [_workspace(graph.SOURCE, source.encoded()), *stored]

    def _stored(self, name: str, tensor: torch.Tensor) -> TensorInfo:
        spot = self._program.tensors.spot(tensor)
        details = TensorDetails(attrs={graph.BUFFER: spot.buffer.number}) if spot else None
        return TensorInfo(tensor, TensorType.WORKSPACE, name, details=details)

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
        except (AttributeError, SyntaxError, KeyError) as error:
            why = f"PyTorch {torch.__version__} does not describe as adump expects ({error!r})"
            self._recorder.unrecorded(f"the generated kernels of a compiled graph, which {why}")
            return call(compiled, given)
        names = [node.name for node in parsed.nodes if node.target == graph.INPUT]
        named = dict(zip(names, given, strict=False))
        changed = {name: named[name] for name in parsed.results if name in named}
        part = "backward/graph" if found.backward else "graph"
        launch = self._launch(graph.TYPE, part, named | dict(found.constants), found, True)
        if (called := self._called.get()) is not None:
            called.append((launch, {_memory_key(value): name for name, value in named.items()}))
        del named  # the graph frees each input after its last use
        with launch, internals.intercepting(found, functools.partial(self._kernel, found)):
            returned = call(compiled, given)
            results = {f"result{at}": value for at, value in enumerate(returned)} | changed
            self._add_outputs(launch, {name: results[name] for name in parsed.results})
            launch.add(_workspace("graph", encoded))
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


def _workspace(name: str, encoded: bytes) -> TensorInfo:
    return TensorInfo(np.frombuffer(encoded, np.uint8), TensorType.WORKSPACE, name)


def _memory_key(value: Any) -> Hashable:
    """Equal for a tensor and its detached form."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not torch_adapter.locate(value):
        return id(value)
    return value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj()


def _changes_shared_memory(inputs: dict[str, torch.Tensor], changed: Collection[str]) -> bool:
    """A trace takes its inputs to be apart, so it does not show one changing another."""
    owners = {n: id(found[0]) for n, t in inputs.items() if (found := torch_adapter.locate(t))}
    return any([*owners.values()].count(owners[name]) > 1 for name in changed if name in owners)
