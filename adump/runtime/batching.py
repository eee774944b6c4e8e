"""How an input's messages are to be batched."""

import warnings
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from adump.model.errors import AdumpError, AdumpWarning, invalid
from adump.model.limits import MAX_RANK
from adump.model.validation import integer
from adump.runtime.config import INT32_MAX
from adump.runtime.messages import INT64_MAX

_STORED_AS = {"batch_dim": "dim", "time_window": "window"}


@dataclass(frozen=True, slots=True)
class CountBatch:
    """Stack `batch_size` messages on a new first axis. `batch_dim` and `flag` are reserved."""

    batch_size: int
    slide_stride: int = 0
    timeout: int = 0  # in milliseconds; 0 waits for ever
    batch_dim: int = 0
    flag: int = 0
    padding: bool = False
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        _integer(self, "batch_size", 1)
        _integer(self, "slide_stride", 0, self.batch_size)
        _integer(self, "timeout", 0)
        _integer(self, "batch_dim", -INT64_MAX - 1)
        _integer(self, "flag", -INT32_MAX - 1, INT32_MAX)
        _booleans(self)
        _no_effect(self, "is reserved", "batch_dim", "flag")


@dataclass(frozen=True, slots=True)
class TimeBatch:
    """Gather messages until their stamps span `time_window` milliseconds, or with -1 until SEG or
    EOS. `time_interval`, `timeout`, `flag` and `padding` are reserved."""

    time_window: int
    time_interval: int = 0
    timeout: int = 0
    batch_dim: int = -1  # -1 stacks on a new first axis; any other is the axis to concatenate on
    flag: int = 0
    padding: bool = False
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        try:
            if not _integer(self, "time_window", -1):
                raise AdumpError("an empty window")
        except AdumpError:
            allowed = "whole milliseconds above 0, or -1 to cut only at SEG or EOS"
            raise invalid("TimeBatch.time_window", self.time_window, allowed) from None
        _integer(self, "time_interval", 0)
        _integer(self, "timeout", 0)
        _integer(self, "batch_dim", -1, MAX_RANK - 1)
        _integer(self, "flag", -INT32_MAX - 1, INT32_MAX)
        _booleans(self)
        _no_effect(self, "is reserved", "time_interval", "timeout", "flag", "padding")
        if self.time_window == -1:
            _no_effect(self, "needs a time_window above 0", "drop_remainder")


Batching = CountBatch | TimeBatch


def stored_fields(batching: Batching | None) -> dict[str, Any]:
    """All seven fields, under the names that CANN gives them on a tensor's description."""
    if batching is None:
        return {}
    prefix = "_count_batch_" if isinstance(batching, CountBatch) else "_time_batch_"
    return {
        prefix + _STORED_AS.get(field.name, field.name): getattr(batching, field.name)
        for field in fields(batching)
    }


def _integer(batching: Batching, name: str, low: int, high: int = INT64_MAX) -> int:
    number = integer(f"{type(batching).__name__}.{name}", getattr(batching, name), low, high)
    object.__setattr__(batching, name, number)
    return number


def _booleans(batching: Batching) -> None:
    for name in ("padding", "drop_remainder"):
        if not isinstance(value := getattr(batching, name), bool | np.bool_):
            raise invalid(f"{type(batching).__name__}.{name}", value, "True or False")
        object.__setattr__(batching, name, bool(value))


def _no_effect(batching: Batching, why: str, *names: str) -> None:
    for name in names:
        if value := getattr(batching, name):
            message = (
                f"{type(batching).__name__}.{name} {why}: {value} is stored, but has no effect"
            )
            warnings.warn(message, AdumpWarning, stacklevel=4)
