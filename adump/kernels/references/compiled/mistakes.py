"""What a generated kernel would give with one step left out, or with another constant."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import structs

from adump.builders.torch.compiled.graph import Node
from adump.kernels.expected import Alternative, Expected, Unchecked
from adump.kernels.references.compiled.evaluation import Values
from adump.kernels.references.compiled.matching import relative_errors
from adump.kernels.references.compiled.nodes import NodeResult, short, told
from adump.model import dtypes, values
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

_WITH_CONSTANTS = re.compile(
    r"aten\.(add|r?sub|mul|div|pow|clamp\w*|full|scalar_tensor|constant_pad_nd|remainder)\.\w+"
)
_MOST_STEPS, _MOST_CONSTANTS = 32, 12
_FEWEST_WRONG = 4  # elements; fewer fit some constant by chance
_NEWTON_STEPS, _PROBE = 6, 1e-6
_MOST_DIGITS = 7
_AS_GOOD = 1.5  # times the least misfit


def likely(result: NodeResult, expected: Expected) -> list[Alternative]:
    """Those that fit about as well as the best, with the ones that have no fitted number first."""
    actual = dtypes.widen(result.actual.numpy())
    if expected.values.shape != actual.shape:
        return []
    wrong = expected.outside(result.actual)
    if not wrong.any():
        return []
    found = [*_changed_steps(result, expected)]
    if actual.dtype.kind == "f" and wrong.sum() >= _FEWEST_WRONG:
        found += _changed_constants(result, expected, actual, wrong)
    misfits = [_misfit(actual[wrong], other.expected.values.numpy()[wrong]) for other in found]
    limit = _AS_GOOD * min(misfits, default=0)
    return [other for other, misfit in zip(found, misfits, strict=True) if misfit <= limit]


def _misfit(actual: Array, predicted: Array) -> float:
    return float(relative_errors(actual, predicted).mean())


def _named(node: Node) -> str:
    return f"{short(node)} in {node.module}" if node.module else short(node)


def _changed_steps(result: NodeResult, expected: Expected) -> Iterator[Alternative]:
    def from_input(amount: int, node: Node, found: Values) -> Any:
        first = next((found[name] for name in result.evaluator.reads[node.name]), None)
        own = result.evaluator.step(node, found, torch.float64)
        if not (torch.is_tensor(first) and torch.is_tensor(own)) or (
            (first.shape, first.dtype) != (own.shape, own.dtype)
        ):
            raise Unchecked("it cannot be left out")
        return first + amount if amount else first

    for node in told(result.evaluator, result.steps)[:_MOST_STEPS]:
        for kind, words, amount in (
            ("missing step", "is left out", 0),
            ("wrong step", "gives its input plus 1", 1),
        ):
            with contextlib.suppress(Unchecked):
                other = Tensor.of(result.with_step(node, partial(from_input, amount)))
                yield Alternative(kind, f"{_named(node)} {words}", replace(expected, values=other))


def _changed_constants(
    result: NodeResult, expected: Expected, actual: Array, wrong: Array
) -> Iterator[Alternative]:
    def with_constant(node: Node, at: int, number: float) -> Array:
        args = [*node.args[:at], values.encode(float(number)), *node.args[at + 1 :]]
        changed = structs.replace(node, args=args)
        return result.with_step(
            node, lambda _, found: result.evaluator.step(changed, found, torch.float64)
        )

    constants = [
        (node, at, number)
        for node in told(result.evaluator, result.steps)
        if _WITH_CONSTANTS.fullmatch(node.target)
        for at, given in enumerate(node.args)
        if not (isinstance(given, dict) and "node" in given)
        if type(number := values.decode(given)) in (int, float)
    ]
    for node, at, own in constants[:_MOST_CONSTANTS]:
        with contextlib.suppress(Unchecked):
            predict = partial(with_constant, node, at)
            number = _fitted(predict, own, actual, wrong)
            if number != own:
                text = f"{_named(node)} takes {number:.7g} for {own:.7g}"
                yield Alternative("wrong constant", text, Expected(Tensor.of(predict(number))))


def _fitted(predict: Callable[[float], Array], own: float, actual: Array, wrong: Array) -> float:
    """The constant that gives the wrong elements best, with no more digits than they show."""
    target = actual[wrong]

    def misfit(number: float) -> float:
        return _misfit(target, predict(number)[wrong])

    guesses, number = [-own, float(target[0])], float(own)
    for _ in range(_NEWTON_STEPS if math.isfinite(own) else 0):
        step, here = _PROBE * (abs(number) or 1), predict(number)[wrong]
        slope = (predict(number + step)[wrong] - here) / step
        usable = np.isfinite(slope * (target - here))
        if not (weight := float(np.square(slope[usable]).sum())):
            break
        number += float((slope * (target - here))[usable].sum()) / weight
        guesses.append(number)
    best = min(guesses, key=misfit)
    limit = _AS_GOOD * misfit(best)
    rounded = (float(f"{best:.{digits}g}") for digits in range(1, _MOST_DIGITS + 1))
    return next((number for number in rounded if misfit(number) <= limit), best)
