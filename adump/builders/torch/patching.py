"""Wrapping a function of PyTorch's, or of Python's, while a capture is open."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from adump.builders.torch import internals

_hidden_from_dynamo: list[tuple[Any, str, Any, Any]] = []  # owner, name, original and wrapper


@contextmanager
def wrapped(
    owner: Any, name: str, around: Callable[..., Any], *, while_compiling: bool = False
) -> Iterator[None]:
    """Turn each call of `owner.name` into `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    active = True
    shielded = internals.untraced(lambda resume, *a, **k: around(resume(original), *a, **k))

    @internals.never_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not active:
            return original(*args, **kwargs)
        return shielded(*args, **kwargs)

    # Without `__wrapped__`, by which TorchScript and Dynamo would take it for the original.
    del functools.update_wrapper(wrapper, original).__wrapped__
    entries = [] if while_compiling else [(owner, name, original, wrapper)]
    try:
        setattr(owner, name, wrapper)
        _hidden_from_dynamo.extend(entries)
        yield
    finally:
        active = False
        _hidden_from_dynamo[:] = [entry for entry in _hidden_from_dynamo if entry[3] is not wrapper]
        if getattr(owner, name) is wrapper:  # else a later patch still calls this one
            setattr(owner, name, original)


def unwrapped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the original functions in their places, so that Dynamo sees those."""
    removed = []
    try:
        for owner, name, original, wrapper in _hidden_from_dynamo[::-1]:
            if getattr(owner, name) is wrapper:
                removed.append((owner, name, wrapper))
                setattr(owner, name, original)
        return function(*args, **kwargs)
    finally:
        for owner, name, wrapper in removed[::-1]:
            setattr(owner, name, wrapper)
