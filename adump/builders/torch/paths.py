"""Naming modules by their path in the model."""

import gc
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from adump.builders.torch import frames
from adump.builders.torch.internals import plain_path, uncompiled


class Named(NamedTuple):
    path: str
    prefix: str  # of its members' names: the path, but nothing for the model itself


class Running(threading.local):
    """The innermost module whose forward call is running in this thread."""

    module: Any = None
    path = ""
    awaited: Any = None  # the module whose compiled wrapper has begun its call


class ModulePaths:
    """The model is the outermost module that is running, and goes by the name of its class."""

    def __init__(self, found_model: Callable[[Any], None]) -> None:
        self.running = Running()
        self.models: Any = WeakIdKeyDictionary()  # used as a set
        self._named: Any = WeakIdKeyDictionary()
        self._shared: Any = WeakIdKeyDictionary()  # used as a set; see `called`
        self._found_model = found_model

    def of(self, module: Any) -> Named:
        found: Named | None = self._named.get(module)
        return found or self._discover(module)

    def called(self, module: Any) -> Named:
        """A module that is no member and has no parameters is named anew after each caller."""
        if module in self._shared and self.running.module not in (None, module):
            del self._named[module]
        return self.of(module)

    def members(self, path: str) -> tuple[str, dict[str, str]]:
        """The prefix of a module's members, and the class of each by its path."""
        prefix, classes = "", dict[str, str]()
        for module, named in list(self._named.items()):
            if named.path == path:
                prefix, members = named.prefix, module.named_modules(prefix=named.prefix)
                classes |= {plain_path(at): type(uncompiled(m)).__name__ for at, m in members}
        return prefix, classes

    def _discover(self, module: Any) -> Named:
        outer = self.running.module
        if outer is None:
            # A method such as `generate` calls a model's parts without calling the model.
            owners = (m for m in frames.running_models() if any(module is p for p in m.modules()))
            self._add_model(next(owners, module))
        else:
            self._add_members(outer, self.of(outer).prefix)  # it may have gained one
            if module not in self._named:
                self._add_members(module, f"{self.running.path}.{type(module).__name__}")
                if next(module.parameters(), None) is None and not any(module.children()):
                    self._shared[module] = True
        found: Named = self._named[module]
        return found

    def _add_members(self, module: Any, prefix: str) -> None:
        for path, member in module.named_modules(prefix=prefix):
            self._named.setdefault(member, Named(plain_path(path), plain_path(path)))

    def _add_model(self, model: Any) -> None:
        model = uncompiled(model)
        for written, member in model.named_modules():
            path = plain_path(written)
            self._named[member] = Named(path or type(model).__name__, path)
            self.models.pop(member, None)
        self.models[model] = None
        self._found_model(model)

    def search(self, parameters: set[int]) -> None:
        """Find the models that have these parameters, by `id`, although they were never called."""
        modules = list(filter(frames.is_built_module, gc.get_objects()))
        members = {id(child) for module in modules for child in module._modules.values()}
        for module in modules:
            unknown = id(module) not in members and module not in self._named
            if unknown and not parameters.isdisjoint(map(id, module.parameters())):
                self._add_model(module)
