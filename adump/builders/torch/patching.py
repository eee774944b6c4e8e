"""Wrapping a function of PyTorch's, or of Python's, while a capture is open."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Turn each call of `owner.name` into `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    active = True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not active:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    # Without `__wrapped__`, by which TorchScript and Dynamo would take it for the original.
    del functools.update_wrapper(wrapper, original).__wrapped__
    try:
        setattr(owner, name, wrapper)
        yield
    finally:
        active = False
        if getattr(owner, name) is wrapper:  # else a later patch still calls this one
            setattr(owner, name, original)
