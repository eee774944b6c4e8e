"""What a reference has settled about an operator."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from adump.model.operator import Operator

T = TypeVar("T")

_MOST_KEPT = 1000


class Choices(Generic[T]):
    """A diagnosis runs a call again with other inputs, and each run must be read the same way."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, ()

    def get(self, op: Operator) -> T | None:
        return self._kept.get(_identity(op))

    def keep(self, op: Operator, choice: T) -> None:
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[_identity(op)] = choice


def _identity(op: Operator) -> Hashable:
    return op.type, op.name, op.index, op.start_ns
