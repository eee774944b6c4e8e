"""Naming parameters, buffers, gradients and optimizer state.

A name belongs to a range of bytes, so every view of a variable has it. Memory often gets its name
after it was recorded, as a gradient does; a marker then names it for the earlier records.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from adump.builders.buffers import update_variable
from adump.builders.recorder import Recorder
from adump.builders.torch.internals import plain_path
from adump.builders.torch.paths import ModulePaths
from adump.model import torch_adapter
from adump.model.location import Spot
from adump.storage.records import Variables


class VariableNames:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.paths = ModulePaths(lambda model: self._name(_of_module(model, ""), again=True))
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._strays: set[int] = set()  # the ids of parameters that were used without a name

    def of_module(self, module: Any) -> None:
        """Name what a module and its members have now, and that has no name yet."""
        self._name(_of_module(module, self.paths.of(module).prefix))

    def of_parameter(self, parameter: torch.Tensor, spot: Spot) -> None:
        """Look for the name of a parameter that is in use. FSDP, for one, swaps them in late."""
        if spot.buffer.searched:
            return
        spot.buffer.searched = True
        if (module := self.paths.running.module) is not None:
            self.of_module(module)
            update_variable(spot)
        if not spot.variable:
            self._strays.add(id(parameter))

    def of_gradient(self, leaf: torch.Tensor) -> None:
        self.of_gradients([(leaf, leaf.grad)])

    def of_gradients(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Name each gradient after the tensor that it is paired with."""
        named = ((self._known(tensor), gradient) for tensor, gradient in pairs)
        self._name((f"{name}.grad", gradient) for name, gradient in named if name)

    def of_optimizer(self, optimizer: Any) -> None:
        """Name its state. A parameter of no module goes by its place among the optimizer's."""
        parameters = parameters_of(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if unknown := {id(p) for p in parameters if p.numel() and not self._known(p)}:
                self.paths.search(unknown)
        found = []
        for position, parameter in enumerate(parameters):
            name = self._known(parameter) or f"params[{position}]"
            found += [(name, parameter), (f"{name}.grad", gradient_of(parameter))]
            state = optimizer.state.get(parameter)
            if isinstance(state, dict):
                found += [(f"{name}.{key}", value) for key, value in state.items()]
        self._name(found)

    def finish(self) -> None:
        """Name what the models gained after their last call, and models that were never called."""
        if self._strays:
            self.paths.search(self._strays)
        for model in list(self.paths.models):
            self.of_module(model)

    def _spots(self, value: Any) -> Iterator[Spot]:
        for tensor in torch_adapter.inner_tensors(value):
            if found := torch_adapter.locate(tensor):
                yield self._recorder.buffers.spot_at(*found)

    def _known(self, tensor: Any) -> str:
        return next((spot.variable for spot in self._spots(tensor)), "")

    def _name(self, variables: Iterable[tuple[str, Any]], again: bool = False) -> None:
        """The first name of some memory stays, unless a larger model names it `again`."""
        late, renamed = [], set()
        for name, value in variables:
            for spot in self._spots(value):
                buffer, start, stop = spot.buffer, spot.location.start, spot.location.stop
                if again and buffer not in renamed:
                    renamed.add(buffer)
                    buffer.names = ()
                elif spot.variable:
                    continue
                buffer.names += ((start, stop, name),)
                if buffer.recorded:
                    late.append((buffer.number, start, stop, name))
        if late:
            self._recorder.mark(Variables(late))


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None  # PyTorch warns about the others


def _of_module(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters(prefix):
        yield plain_path(name), parameter
        if not torch.nn.parameter.is_lazy(parameter):
            yield f"{plain_path(name)}.grad", gradient_of(parameter)
    yield from ((plain_path(name), buffer) for name, buffer in module.named_buffers(prefix))
