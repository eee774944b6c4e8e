"""A graph's nodes, and the argument list of one."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from adump.model import adapters
from adump.model.codes import INPUT_MISMATCH
from adump.model.errors import AdumpError

SWITCH = "Switch"
MERGE = "Merge"
WATCHER = "watcher"


class Extra(IntEnum):
    """The four arguments that follow a node's tensors, by CANN's negative indices."""

    STREAM = -1
    ALLOCATOR = -2
    EVENTS = -3
    NOTIFIES = -4

    def position(self, total: int) -> int:
        """Where this extra sits among `total` arguments."""
        return (total - len(Extra)) + (-self - 1)


class Arguments(tuple[Any, ...]):
    """Inputs, outputs, the workspace if any, and the extras. A negative index is an `Extra`."""

    def __getitem__(self, index: Any) -> Any:
        if index < Extra.NOTIFIES:
            raise IndexError(f"no argument {index}: the extras are -1 to -4")
        return super().__getitem__(Extra(index).position(len(self)) if index < 0 else index)


class Node(NamedTuple):
    name: str
    kernel: Callable[..., Any]
    inputs: tuple[str, ...]
    priority: int | None
    stream: int = 0
    type: str | None = None
    attrs: Mapping[str, Any] = {}
    after: tuple[str, ...] = ()
    outputs: int = 1
    workspace: int | Callable[..., int] | None = None
    requests: tuple[str, ...] = ()
    batched: bool | None = None
    branches: tuple[tuple[str, ...], ...] = ()  # of a switch

    @property
    def output_names(self) -> list[str]:
        """What other nodes call its results."""
        if self.outputs == 1:
            return [self.name]
        return [f"{self.name}:{n}" for n in range(self.outputs)]


def switch(selector: Any, branches: int) -> int:
    """The branch to take. True is branch 0, and an index out of range takes the last."""
    value = adapters.to_numpy(selector)
    if type(selector) is int:
        index = selector
    elif value.size == 1 and value.dtype.kind in "biu":
        index = int(not value.item() if value.dtype == np.bool_ else value.item())
    else:
        raise AdumpError(
            f"the selector is {value.dtype} {list(value.shape)}, not one boolean or integer",
            INPUT_MISMATCH,
        )
    return index if 0 <= index < branches else branches - 1


def merge(value: Any) -> Any:
    return value
