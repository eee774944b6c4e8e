"""Tracking which PyTorch module is running, and recording module calls as operators."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from adump.builders.calls import add_results, split_arguments
from adump.builders.launch import call_site
from adump.builders.recorder import Recorder
from adump.model.info import OperatorDetails, call_info
from adump.model.records import CallSite

MODULE_TYPE = "Module"

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")

# Gets the module, its path, its arguments, and a function that makes the call.
Around = Callable[[Any, str, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def user_line() -> CallSite | None:
    """The innermost line that is neither PyTorch's nor adump's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return call_site(frame)


def in_loader_worker() -> bool:
    """A DataLoader's workers inherit the hooks by forking, but are no part of the model's run."""
    return torch.utils.data.get_worker_info() is not None


class ModulePaths:
    """Names modules by their path in the outermost module, which is named after its class."""

    def __init__(self) -> None:
        self._paths: Any = WeakIdKeyDictionary()
        self._running = threading.local()

    @property
    def current(self) -> str:
        return getattr(self._running, "path", "")

    def _path(self, module: Any) -> str:
        if module not in self._paths:
            outer, own = self.current, type(module).__name__
            prefix = f"{outer}.{own}" if outer else ""
            for path, member in module.named_modules(prefix=prefix):
                if not outer or member not in self._paths:
                    self._paths[member] = path or own
        return str(self._paths[module])

    @contextmanager
    def following(self, around: Around | None = None) -> Iterator[None]:
        """Follow every module call. PyTorch's global hooks would not see keyword arguments."""
        original: Callable[..., Any] = torch.nn.Module._call_impl
        following = True

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not following:
                return original(module, *args, **kwargs)
            outer, path = self.current, self._path(module)
            self._running.path = path
            try:
                if around is None:
                    return original(module, *args, **kwargs)
                return around(module, path, args, kwargs, lambda: original(module, *args, **kwargs))
            finally:
                self._running.path = outer

        torch.nn.Module._call_impl = call  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            following = False
            if torch.nn.Module._call_impl is call:  # else a later patch still calls this one
                torch.nn.Module._call_impl = original  # type: ignore[method-assign]


def recording(recorder: Recorder) -> AbstractContextManager[None]:
    """Record each module's forward call as one operator, until the capture closes."""

    def around(
        module: Any,
        path: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        if in_loader_worker() or not recorder.wants(MODULE_TYPE, path):
            return run()
        # Positional names and a single type let a diff pair two implementations of a module.
        given = {f"args[{position}]": value for position, value in enumerate(args)} | kwargs
        state = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        given |= {f"self.{name}": value for name, value in state}
        tensors, arguments = split_arguments(given, {})
        context = {"class": type(module).__qualname__}
        details = OperatorDetails(module=path, call_site=user_line(), context=context)
        with recorder.op(call_info(MODULE_TYPE, path, tensors, arguments, details)) as launch:
            add_results(launch, result := run())
        return result

    return ModulePaths().following(around)
