"""`@adump.record`: the short way to record a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from adump.builders.active import OPEN

P = ParamSpec("P")
R = TypeVar("R")


@overload
def record(op_type: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def record(
    op_type: str | None = None,
    *,
    name: str | None = None,
    outputs: str | Sequence[str] | None = None,
    workspaces: str | Sequence[str] | None = None,
    precision: str = "",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def record(
    op_type: Any = None,
    *,
    name: str | None = None,
    outputs: str | Sequence[str] | None = None,
    workspaces: str | Sequence[str] | None = None,
    precision: str = "",
) -> Any:
    """Record each call of a function as an operator; outside a capture, just call it.

    Array arguments are inputs, and returned arrays are outputs. `outputs` and `workspaces` name
    the parameters that the kernel only writes: by default `out` and `workspace`. The type and the
    name default to the function's name.
    """
    if callable(op_type):
        return record()(op_type)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        from adump.builders.calls import RecordedFunction
        from adump.builders.capturing import join_parents

        join_parents()
        recorded = RecordedFunction(function, op_type, name, outputs, workspaces, precision)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            if not OPEN:
                return function(*args, **kwargs)
            return recorded.call(args, kwargs)

        wrapper.__dict__["adump_recorded"] = recorded  # for a graph that runs it as a node
        return wrapper

    return decorate
