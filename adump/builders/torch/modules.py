"""Recording each call of a PyTorch module, and its backward pass, as one operator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from adump.builders.calls import add_results, split_arguments
from adump.builders.launch import Launch
from adump.builders.recorder import Recorder
from adump.builders.torch.calls import MODULE_TYPE, LiveCall, failure
from adump.builders.torch.frames import user_line
from adump.builders.torch.internals import uncompiled
from adump.builders.torch.program import Program
from adump.builders.torch.unseen import IN_DEVICE_GRAPH
from adump.model import adapters, torch_adapter
from adump.model.info import OperatorDetails, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.traits import Traits

# An encoder-decoder's cache holds two caches, each with a list of layers that hold the tensors.
_DEEPEST = 5
_PLAIN = (str, bytes, int, float, type, torch.nn.Module)


def recording(recorder: Recorder) -> AbstractContextManager[None]:
    return Program(recorder, sees_operators=False).following(ModuleOperators(recorder))


class ModuleOperators:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def wants(self, name: str) -> bool:
        return self._recorder.wants(MODULE_TYPE, name)

    def forward(
        self, call: LiveCall, module: Any, given: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if uncompiled(module) is not module:
            module = uncompiled(module)
            self._recorder.unrecorded("the modules inside one that torch.compile has compiled")
        state = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        own = {f"self.{name}": value for name, value in state}
        tensors, arguments = split_arguments(given | own, {})
        caches = {name: value for name, value in given.items() if _is_object(value)}
        before = {name: held for item in caches.items() for name, held in _held(*item)}
        tensors += tuple(TensorInfo(held, TensorType.INPUT, name) for name, held in before.items())
        call.site = user_line()
        devices = {info.tensor.device for info in tensors if isinstance(info.tensor, torch.Tensor)}
        if any(map(torch_adapter.is_capturing_graph, devices)):
            self._recorder.unrecorded(IN_DEVICE_GRAPH)
        stopped = None
        with self._launch(call, _local(tensors), arguments) as launch:
            try:
                result = run()
            except Exception as error:
                if failure(error):
                    raise
                stopped = error
            else:
                _add_outputs(launch, result, caches, before)
        if stopped:
            try:
                raise stopped
            finally:
                stopped = None  # or its traceback and this frame would keep each other alive
        return result

    def backward_began(self, call: LiveCall, gradients: Sequence[TensorInfo]) -> None:
        call.state = self._launch(call, gradients, {})
        call.state.__enter__()

    def backward_ended(
        self, call: LiveCall, gradients: Sequence[TensorInfo], error: BaseException | None
    ) -> None:
        launch, call.state = call.state, None
        if launch:
            launch.tensors += tuple(gradients)
            launch.__exit__(type(error), error, None)

    def _launch(
        self, call: LiveCall, tensors: Sequence[TensorInfo], arguments: dict[str, Any]
    ) -> Launch:
        context: dict[str, Any] = {"class": call.type}
        if call.forward:  # it also reads what its forward call saved
            context |= {"backward": True} | Traits(unseen_inputs=True).stored()
        site = (call.forward or call).site
        details = OperatorDetails(module=call.path, call_site=site, context=context)
        # A single type lets a diff pair two implementations of a module.
        launch = self._recorder.op(call_info(MODULE_TYPE, call.name, tensors, arguments, details))
        if call.forward:  # its gradients are copies, and come with the spots of the originals
            launch.followed = launch.placed = True
        return launch


def _add_outputs(
    launch: Launch, result: Any, caches: dict[str, Any], before: dict[str, torch.Tensor]
) -> None:
    """Add the result, and then what the call put in the objects that it was given or returns."""
    caches = dict(caches)
    for name, part in adapters.named_parts(result):
        if any(part is cache for cache in caches.values()):
            continue
        if _is_object(part) and any(_held(name, part)):
            caches[name if name and name not in caches else f"result {len(caches)}"] = part
        else:
            add_results(launch, {name: part} if name else part)
    for item in caches.items():
        for name, held in _held(*item):
            if held is not before.get(name):
                launch.output(held, name)
    launch.tensors = _local(launch.tensors)


def _local(tensors: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(info.but(tensor=torch_adapter.local(info.tensor)) for info in tensors)


def _is_object(value: Any) -> bool:
    """Whether it may hold tensors in its attributes, as a cache of keys and values does."""
    plain = isinstance(value, (*_PLAIN, dict, list, tuple)) or adapters.is_tensor(value)
    return not (plain or callable(value)) and hasattr(value, "__dict__")


def _held(
    name: str, value: Any, depth: int = 0, seen: set[int] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in an object's attributes, each named as the program would write it."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth < _DEEPEST and id(value) not in seen:
        if isinstance(value, list | tuple):
            parts = [(f"{name}[{at}]", item) for at, item in enumerate(value)]
        elif isinstance(value, dict) or _is_object(value):
            items = (value if isinstance(value, dict) else vars(value)).items()
            parts = [(f"{name}.{key}", item) for key, item in items if isinstance(key, str | int)]
        else:
            return
        seen.add(id(value))
        for part in parts:
            yield from _held(*part, depth + 1, seen)
