"""Calling a user's function with a recorded operator's arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from adump.model import adapters
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.values import TensorRef, leaves, map_leaves


def call_with(
    function: Callable[..., Any],
    op: Operator,
    inputs: Sequence[Any],
    extras: Mapping[str, Any] | None = None,
) -> Any:
    """Call `function` on `inputs`, which stand for `op.inputs`, and on the other arguments.

    A parameter gets the argument of its name. Those left take the remaining arguments in order.
    `extras`, and attributes, are passed only to a function that has a place for them.
    """
    positional, optional = _arguments(op, inputs)
    optional.update(extras or {})
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # compiled code often has no signature
        return function(*(value for _, value, _ in positional))
    names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    by_name = {name: value for name, value in optional.items() if name in names}
    rest = []
    for name, value, holds_tensor in positional:
        if name in names and name not in by_name:
            by_name[name] = value
        else:
            rest.append((name, value, holds_tensor))
    args, kwargs = [], {}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += [value for name, value, tensor in rest if tensor or not name.isidentifier()]
            rest = [item for item in rest if not item[2] and item[0].isidentifier()]
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs.update({name: value for name, value in optional.items() if name not in names})
            kwargs.update({name: value for name, value, _ in rest if name})
        elif parameter.kind is parameter.KEYWORD_ONLY:
            if parameter.name in by_name:
                kwargs[parameter.name] = by_name[parameter.name]
        elif parameter.name in by_name:
            args.append(by_name[parameter.name])
        elif rest and (parameter.default is parameter.empty or _fills_default(parameter, rest[0])):
            args.append(rest.pop(0)[1])
        elif parameter.default is not parameter.empty:
            args.append(parameter.default)
        else:
            have = ", ".join(name or "a tensor" for name, _, _ in positional) or "nothing"
            raise AdumpError(f"it needs {parameter.name!r}, but the operator has only {have}")
    return function(*args, **kwargs)


def _fills_default(parameter: inspect.Parameter, argument: tuple[str, Any, bool]) -> bool:
    name, _, holds_tensor = argument
    return (holds_tensor or not name.isidentifier()) and parameter.name not in ("out", "workspace")


def _arguments(
    op: Operator, inputs: Sequence[Any]
) -> tuple[list[tuple[str, Any, bool]], dict[str, Any]]:
    """The call's arguments in order, as (name, value, holds a tensor), and those by name only."""
    refs = {
        name: [leaf for leaf in leaves(value) if isinstance(leaf, TensorRef)]
        for name, value in op.arguments.items()
    }
    if not any(refs.values()):
        named = [(t.name, value, True) for t, value in zip(op.inputs, inputs, strict=True)]
        return named, dict(op.arguments)

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, TensorRef) and not 0 <= leaf.index < len(inputs):
            raise AdumpError(f"its arguments name input {leaf.index}, which it does not have")
        return inputs[leaf.index] if isinstance(leaf, TensorRef) else leaf

    return [
        (name, map_leaves(fill, value), bool(refs[name]))
        for name, value in op.arguments.items()
        if all(ref.type is TensorType.INPUT for ref in refs[name])
    ], {}


def result_arrays(result: Any) -> list[Array]:
    """The arrays and numbers in what a function returned, in order."""
    return [
        adapters.to_numpy(leaf)
        for leaf in leaves(result)
        if adapters.is_tensor(leaf) or isinstance(leaf, int | float | complex | np.generic)
    ]
