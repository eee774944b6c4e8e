"""Checks of the settings that users pass in. Each fails with CANN's code 100000."""

import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeVar

from adump.model.errors import invalid

E = TypeVar("E", bound=Enum)


def integer(field: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int within low..high. NumPy's integers count; booleans do not."""
    try:
        number = operator.index(value)
        if not isinstance(value, bool) and low <= number and (high is None or number <= high):
            return number
    except TypeError:
        pass
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise invalid(field, value, f"an integer {span}")


def uint32(field: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= 0xFFFFFFFF:  # on the capture path
        return value
    return integer(field, value, 0, 0xFFFFFFFF)


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(field, value, "a string")
    return value


def member(field: str, value: Any, kind: type[E]) -> E:
    """The member of the enum `kind` that is `value`, or has it as its value."""
    try:
        return kind(value)
    except ValueError:
        names = (item if isinstance(item, str) else f"{kind.__name__}.{item.name}" for item in kind)
        raise invalid(field, value, f"one of {', '.join(names)}") from None


def as_list(value: Any) -> list[Any]:
    """The items of a setting that may be one item or several. A string is one item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
