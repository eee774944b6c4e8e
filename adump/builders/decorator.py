"""`@adump.record`: the short way to record a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast, overload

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
        from adump.builders import tracing
        from adump.builders.calls import RecordedFunction
        from adump.builders.capturing import join_parents
        from adump.model import extensions
        from adump.model.frameworks import BUILT_IN

        join_parents()

        def describe(plain: Callable[P, R]) -> RecordedFunction[R]:
            return RecordedFunction(plain, op_type, name, outputs, workspaces, precision)

        owner = BUILT_IN.get(type(function).__module__.partition(".")[0])
        if owner and owner.kernels:
            return cast(Callable[P, R], extensions.load(owner.kernels)(function, describe))
        recorded = describe(function)
        wrapper = functools.update_wrapper(tracing.wrap(recorded), function)
        wrapper.__dict__["adump_recorded"] = recorded  # for a graph that runs it as a node
        return wrapper

    return decorate
