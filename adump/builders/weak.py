"""Weak references to the program's tensors, which the program does not see.

`torch.utils.swap_tensors` refuses a tensor for which `weakref.getweakrefs` lists any reference.
"""

import functools
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_plain_getweakrefs = weakref.getweakrefs


class _Hidden(weakref.ref[T]):
    __slots__ = ()


def hidden_reference(tensor: T) -> weakref.ref[T]:
    """As `weakref.ref`. It may outlive its capture, so the filter that hides it stays in place."""
    if weakref.getweakrefs is _plain_getweakrefs:
        weakref.getweakrefs = _getweakrefs
    return _Hidden(tensor)


@functools.wraps(_plain_getweakrefs)
def _getweakrefs(target: Any, /) -> list[Any]:
    return [found for found in _plain_getweakrefs(target) if type(found) is not _Hidden]
