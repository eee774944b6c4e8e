"""Running PyTorch's decompositions and shape rules without its compiler, which is slow to import.

Many of them switch the compiler off while they run, and import it to do so. If it has not been
imported, there is nothing to switch off. Should PyTorch rename what this sets, only time is lost.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

from torch import _compile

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
    wrappers = (
        found
        for found in gc.get_objects()  # they are scattered over tables and closures
        if type(found) is FunctionType and found.__code__.co_filename == _compile.__file__
    )
    inner = (vars(wrapper).get("__wrapped__") for wrapper in wrappers)
    return tuple({found for found in inner if type(found) is FunctionType})
