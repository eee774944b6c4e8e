"""What a definition is, and the table of them.

A definition is a function. Its positional parameters are the node's inputs, its keyword-only ones
are the attributes, and it returns the outputs. So its signature says what it covers, and a node
with anything more is refused. It computes in the type of its floating inputs.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from adump.kernels.expected import Unchecked
from adump.model.dtypes import Array

ONNX, MICROSOFT, BLOCKED = "", "com.microsoft", "com.microsoft.nchwc"

# The attributes that place a sliding window. A definition takes them together, as `**placement`.
_PLACEMENT = {"auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides"}

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Loose:
    """An output with more than one right value: any from `low` to `high`, before rounding."""

    values: Array
    low: Array
    high: Array
    caveat: str = ""  # for a reader of the verdict, if the range is wide

    @classmethod
    def around(cls, values: Array, slack: Array, caveat: str = "") -> "Loose":
        """An infinite `slack` leaves an element unspecified."""
        free = np.isinf(slack)
        low, high = np.where(free, -np.inf, values - slack), np.where(free, np.inf, values + slack)
        return cls(values, low, high, caveat)

    def nearest(self, actual: Array) -> Array:
        """The right values that are nearest to `actual`."""
        if actual.shape != self.values.shape:
            return self.values
        free = np.isneginf(self.low) & np.isposinf(self.high)
        ranged = (self.low < self.high) & ~np.isnan(actual)
        nearest = np.where(ranged, np.clip(actual, self.low, self.high), self.values)
        return np.where(free, actual, nearest).astype(self.values.dtype)


Output = Array | Loose


def values_of(output: Output) -> Array:
    return output.values if isinstance(output, Loose) else output


@dataclass(frozen=True, slots=True)
class Definition:
    function: Callable[..., Any]
    ignored: Mapping[str, Collection[Any]]  # attributes, with the values at which they do nothing

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], wanted: Sequence[bool]
    ) -> list[Output]:
        parameters = inspect.signature(self.function).parameters.values()
        kinds = [p.kind for p in parameters]
        names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            names |= _PLACEMENT
        for name, value in attributes.items():
            if name not in names and value not in self.ignored.get(name, ()):
                raise uncovered(f"{name}={value!r}")
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            count = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for at in range(count, len(inputs)):
                if inputs[at] is not None:
                    raise uncovered(f"input {at}")
            inputs = inputs[:count]
        made = self.function(*inputs, **{k: v for k, v in attributes.items() if k in names})
        made = made if isinstance(made, tuple) else (made,)
        chosen = [at for at, asked in enumerate(wanted) if asked]
        for at in chosen:
            if at >= len(made) or made[at] is None:
                raise uncovered(f"output {at}")
        return [made[at] if isinstance(made[at], Loose) else np.asarray(made[at]) for at in chosen]


DEFINITIONS: dict[tuple[str, str], Definition] = {}  # by domain and operator type


def defines(op_type: str, domain: str = MICROSOFT, **ignored: Collection[Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        DEFINITIONS[domain, op_type] = Definition(function, ignored)
        return function

    return register


def uncovered(what: str) -> Unchecked:
    return Unchecked(f"adump's definition of it does not cover {what[:100]}")


def plus(x: Array, *others: Array | None) -> Array:
    """`x` plus those of the optional inputs that are given."""
    return np.asarray(sum((other for other in others if other is not None), x))
