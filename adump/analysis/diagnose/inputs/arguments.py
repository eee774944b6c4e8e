"""An argument that the kernel takes wrongly, or not at all."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from adump.analysis.diagnose import solving
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.model.dtypes import Array

KIND = "wrong argument"
_MOST_ARGUMENTS = 16
_LONGEST_LIST = 8
_GELUS = {"none": "the erf form", "tanh": "the tanh approximation"}
# Words that stand for each other as the value of one argument.
_CHOICES = (
    ("sum", "mean", "amax", "amin", "prod", "none"),
    ("add", "mul", "multiply", "max", "min", "none"),
    ("constant", "reflect", "edge", "wrap", "replicate", "circular", "zeros"),
    ("floor", "trunc"),
    ("left", "right"),
)
# Where these are 0, a reference may divide by them.
_COUNTS = ("stride", "group", "size", "dilation", "step", "block", "tile")


def _run(changes: dict[str, Any], call: Call) -> Array:
    """The kernel's output has the right shape whatever it computes, so compare what overlaps."""
    result = call.run(arguments=changes)
    if result.shape == call.shape:
        return result
    if result.size == call.actual.size:
        return result.reshape(call.shape)
    if result.ndim != len(call.shape):
        raise NoPrediction
    shared = tuple(slice(0, min(pair)) for pair in zip(result.shape, call.shape, strict=True))
    values, gaps = np.zeros(call.shape, result.dtype), np.ones(call.shape, bool)
    values[shared], gaps[shared] = result[shared], False
    return np.ma.masked_array(values, gaps)


def _changed(call: Call, changes: dict[str, Any], freedom: float = 0) -> Hypothesis[Call]:
    def listed(values: dict[str, Any]) -> str:
        return " and ".join(
            f"{name}={values[name]:g}" if type(values[name]) is float else f"{name}={values[name]}"
            for name in changes
        )

    given, (name, value) = dict(call.op.arguments), next(iter(changes.items()))
    kind, text = KIND, f"it matches {listed(changes)}, but the operator says {listed(given)}"
    if name.startswith("eps"):
        kind = "wrong epsilon"
    elif name == "approximate":
        kind = "wrong GELU"
        text = (
            f"it matches {_GELUS[value]} of GELU, but the operator asks for {_GELUS[given[name]]}"
        )
    elif "causal" in name and not value:
        kind, text = "mask ignored", "it matches attention without the causal mask"
    elif name in ("alpha", "beta") and value == 1:
        kind = f"{name} ignored"
    elif name.endswith(("_idx", "_index")) and value == -1:
        text += " (it is ignored)"
    elif isinstance(value, list | tuple) and list(value) == list(given[name])[::-1]:
        text += " (swapped)"
    elif type(value) is int and type(given[name]) is int and abs(value - given[name]) == 1:
        text += " (off by one)" if min(value, given[name]) > 1 else ""
    return Hypothesis(kind, f"{kind}: {text}", partial(_run, changes), freedom=freedom)


def misread(call: Call) -> Iterator[Hypothesis[Call]]:
    given = dict(itertools.islice(call.op.attrs.items(), _MOST_ARGUMENTS))
    rank = max((len(operand.shape) for operand in call.operands), default=0)
    for name, value in given.items():
        for other in _others(name, value, rank):
            if other != value:
                yield _changed(call, {name: other})
    for one, other in itertools.combinations(given, 2):
        if _alike(given[one], given[other]):
            yield _changed(call, {one: given[other], other: given[one]})
            yield _changed(call, {one: given[other]})
            yield _changed(call, {other: given[one]})
    for name, value in given.items():
        if type(value) is float or (type(value) is int and name in ("alpha", "beta", "value")):
            found = solving.solve(call, partial(_with_number, call, name), float(value))
            if found is not None:
                yield _changed(call, {name: found}, solving.FITTED_BITS)


def _with_number(call: Call, name: str, value: float) -> Array:
    return call.run(arguments={name: value})


def _is_integers(value: Any) -> bool:
    short = isinstance(value, list | tuple) and 0 < len(value) <= _LONGEST_LIST
    return short and all(type(item) is int for item in value)


def _alike(one: Any, other: Any) -> bool:
    if _is_integers(one) and _is_integers(other):
        return len(one) == len(other) and list(one) != list(other) and min(*one, *other) > 0
    return type(one) is type(other) is float and one != other


def _others(name: str, value: Any, rank: int) -> list[Any]:
    least = int(any(word in name for word in _COUNTS))
    if type(value) is bool:
        return [not value]
    if type(value) is float:
        return [1.0, 0.0, -value, -np.inf, np.inf]
    if type(value) is int:
        near = [-1, 1, 0, value - 1, value + 1, 2 * value, value // 2, -value]
        if "dim" in name or "axis" in name:
            near = list(range(rank))
        return [n for n in dict.fromkeys(near) if n >= least or not least]
    if type(value) is str:
        if name == "approximate":
            return list(_GELUS) if value in _GELUS else []
        return [word for words in _CHOICES if value in words for word in words]
    if not _is_integers(value):
        return []
    items, count = list(value), len(value)
    lists = [items[::-1], *([n] * count for n in (*items, 1, 0))]
    lists += [[n + step for n in items] for step in (-1, 1)]
    for at, n in enumerate(items):
        near = list(range(rank)) if "dim" in name or "axes" in name else [n - 1, n + 1, 1, 0]
        lists += [[*items[:at], other, *items[at + 1 :]] for other in near]
    distinct = dict.fromkeys(tuple(other) for other in lists if min(other) >= least)
    return [type(value)(other) for other in distinct]
