"""Recorded functions under a compiler, which traces them once and then runs them without Python."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from adump.builders import active
from adump.builders.children.lineage import when_imported
from adump.model import extensions
from adump.model.frameworks import BUILT_IN


class Tracer(Protocol):
    """The module that a framework names as its `tracer`."""

    __name__: str

    def inlines(self, op_type: str) -> bool:
        """Whether this call is being compiled into code that cannot record it."""

    def call(
        self, proceed: Callable[..., Any], recorded: Any, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """Make a call in a capture. `proceed` takes the other arguments, and records as usual."""

    def settle(self, recorder: Any) -> None:
        """A capture has opened, or is about to close."""


_TRACERS: list[Tracer] = []  # of the frameworks that the program has imported
LISTENERS: list[Callable[[], object]] = []  # these hear of each call outside a capture


@functools.cache
def _watch_imports() -> None:
    def load(module: str) -> None:
        _TRACERS.append(extensions.load(module))
        _TRACERS.sort(key=lambda tracer: order.index(tracer.__name__))

    order = [framework.tracer for framework in BUILT_IN.values()]
    for framework in BUILT_IN.values():
        if framework.tracer:
            when_imported(framework.package, functools.partial(load, framework.tracer))


def wrap(recorded: Any) -> Callable[..., Any]:
    """The function that takes a recorded one's place."""
    function, op_type, captures = recorded.function, recorded.type, active.OPEN

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if captures:
            if not _TRACERS:
                return recorded.call(function, args, kwargs)
            if not is_inlined(op_type):
                return call(recorded, args, kwargs)
        elif LISTENERS:
            tell_listeners()
        return function(*args, **kwargs)

    _watch_imports()
    return wrapper


def tell_listeners() -> None:
    for listener in LISTENERS:
        listener()


def is_inlined(op_type: str) -> bool:
    return any(tracer.inlines(op_type) for tracer in _TRACERS)


def call(recorded: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    proceed = type(recorded).call
    for tracer in reversed(_TRACERS):  # the table's first is outermost, and shields the others
        proceed = functools.partial(tracer.call, proceed)
    return proceed(recorded, recorded.function, args, kwargs)


def settle(recorder: Any) -> None:
    for tracer in _TRACERS:
        tracer.settle(recorder)
