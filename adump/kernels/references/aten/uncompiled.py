"""Running PyTorch's decompositions without importing its compiler, which takes seconds.

Many of them switch the compiler off while they run, and import it to do so. If it has not been
imported, there is nothing to switch off. Should PyTorch rename what this sets, only time is lost.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

from torch import _compile, _refs
from torch._decomp import decomposition_table

_SWITCHED_OFF = "__dynamo_disable"  # where PyTorch keeps a function's form without the compiler


@contextmanager
def without_compiler() -> Iterator[None]:
    functions = () if "torch._dynamo" in sys.modules else _switching_off()
    for function in functions:
        vars(function)[_SWITCHED_OFF] = function
    try:
        yield
    finally:
        for function in functions:
            vars(function).pop(_SWITCHED_OFF, None)


@cache
def _switching_off() -> tuple[Any, ...]:
    found = []
    for outer in (*decomposition_table.values(), *vars(_refs).values()):
        while isinstance(outer, FunctionType) and (inner := vars(outer).get("__wrapped__")):
            if outer.__code__.co_filename == _compile.__file__:
                found.append(inner)
            outer = inner
    return tuple(dict.fromkeys(found))
