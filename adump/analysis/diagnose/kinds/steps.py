"""A formula with named steps, any one of which can be made to slip."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from adump.analysis.diagnose import rounding, solving
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import ROUNDING_SPARE, Hypothesis, NoPrediction
from adump.analysis.diagnose.kinds import reducing
from adump.model.dtypes import Array

# Slips of these kinds all end in NaN, so several may fit, and they go before the rest.
_FATAL = ("overflow", "masked row")

T = TypeVar("T")
Formula = Callable[[Call, "Steps"], Array]


class Steps:
    """Given to a formula. A first run lists the steps; in later runs, `target` gets `change`."""

    def __init__(self, target: str = "", change: Any = None) -> None:
        self.target, self.change = target, change
        self.proposers: dict[str, partial[Iterable[Hypothesis[Call]]]] = {}
        self.has_gaps = False  # whether NaN stands for values read from outside an input

    def _meets(self, name: str, proposer: Callable[..., Any], *details: Any) -> bool:
        if not self.target:
            self.proposers.setdefault(name, partial(proposer, name, *details))
        return name == self.target

    def tests(self, name: str) -> bool:
        """Whether this run needs the step `name`, which the formula may otherwise leave out."""
        return self.target in (name, "")

    def slip(self, kind: str, text: str) -> bool:
        """Whether to make the mistake that `text` describes."""
        return self._meets(text, _choices, kind, lambda: [("", True)])

    def sized(self, kind: str, text: str, sizes: Iterable[int]) -> int:
        """The size with which to make a mistake, or 0. It takes the place of {} in `text`."""
        return self.choice(kind, text, lambda: [(size, size) for size in sizes]) or 0

    def choice(
        self, kind: str, text: str, options: Callable[[], Iterable[tuple[Any, T]]]
    ) -> T | None:
        """One of some options, each with its words for {} in `text`; None for no mistake."""
        return self.change if self._meets(text, _choices, kind, options) else None

    def constant(self, kind: str, name: str, value: float) -> float:
        """A number that the kernel may have wrong. Its value is fitted to the data."""
        return float(self.change) if self._meets(name, _constant, kind, value) else value

    def value(self, name: str, values: Array) -> Array:
        """An intermediate result, which may be rounded, scaled, left out or another row's."""
        return self.change(values) if self._meets(name, _values, values.shape) else values

    def reduce(self, names: Sequence[str], how: np.ufunc, terms: Array) -> Array:
        """A reduction over the last axis, which it keeps. Several may share one of `names`."""
        for name in names:
            if self._meets(name, _reductions, how, terms.shape):
                return np.asarray(self.change(how, terms))
        return np.asarray(how.reduce(terms, axis=-1, keepdims=True))


def evaluate(formula: Formula, target: str, change: Any, call: Call) -> Array:
    call.budget.check()
    try:
        values = formula(call, steps := Steps(target, change)).reshape(call.shape)
    except (ValueError, IndexError) as error:  # a slip can leave shapes that no longer fit
        raise NoPrediction from error
    return np.ma.masked_invalid(values) if steps.has_gaps else values


def is_formula(call: Call, formula: Formula) -> bool:
    """Whether the formula, without a slip, is what the reference computes."""
    try:
        return call.gives(evaluate(formula, "none", None, call))
    except NoPrediction:
        return False


def slips(call: Call, formula: Formula) -> Iterator[Hypothesis[Call]]:
    """Each mistake that the formula's steps allow: those that it names, then the general ones."""
    formula(call, steps := Steps())
    named_first = sorted(
        steps.proposers.values(), key=lambda p: (_ORDER.index(p.func), p.args[1] not in _FATAL)
    )
    for proposer in named_first:
        yield from proposer(call, formula)


@dataclass(frozen=True)
class _Step:
    formula: Formula
    name: str

    def making(self, kind: str, text: str, change: Any, freedom: float = 0) -> Hypothesis[Call]:
        predict = partial(evaluate, self.formula, self.name, change)
        spare = ROUNDING_SPARE if kind == rounding.KIND else 0.01
        return Hypothesis(kind, text, predict, self.name if kind in _FATAL else "", freedom, spare)


def _choices(
    text: str,
    kind: str,
    options: Callable[[], Iterable[tuple[Any, Any]]],
    call: Call,
    formula: Formula,
) -> Iterator[Hypothesis[Call]]:
    for words, option in options():
        yield _Step(formula, text).making(kind, text.replace("{}", str(words)), option)


def _constant(
    name: str, kind: str, value: float, call: Call, formula: Formula
) -> Iterator[Hypothesis[Call]]:
    found = solving.solve(call, lambda other: evaluate(formula, name, other, call), value)
    if found is None:
        return
    text = f"{name} is {found:g}, not {value:g}"
    if kind == "wrong epsilon":
        text = f"{kind}: it matches eps={found:g}, but the operator says eps={value:g}"
    elif value and kind == "wrong scale":
        lengths = [n for x in call.operands for n in x.shape]
        precision = max(call.unit, 1e-4)
        if abs(found / value**2 - 1) < precision and value != 1:
            text += ": it is applied twice"
        elif found == 1:
            text += ": it is never applied"
        elif (
            found > 0
            and abs(found**-2 / max(round(found**-2), 1) - 1) < 2 * precision < 0.1 * found**2
        ):
            text += f": that is 1/sqrt({round(found**-2)})"
        elif meaning := solving.meaning(found / value, lengths, precision):
            text += f": {found / value:.4g} times that{meaning}"
    yield _Step(formula, name).making(kind, text, found, solving.FITTED_BITS)


def _values(
    name: str, shape: tuple[int, ...], call: Call, formula: Formula
) -> Iterator[Hypothesis[Call]]:
    step = _Step(formula, name)
    for how, convert in rounding.conversions(call.unit):
        yield step.making(rounding.KIND, f"{rounding.PREFIX}{name} is {how}", convert)
    yield step.making("step missing", f"{name} is left out (missing, as if 0)", np.zeros_like)
    yield step.making("step missing", f"{name} is left out (missing, as if 1)", np.ones_like)
    yield step.making("wrong step", f"{name} has the wrong sign", np.negative)
    factor = solving.solve(
        call, lambda f: evaluate(formula, name, partial(np.multiply, f), call), 1.0
    )
    if factor:
        lengths = [n for x in call.operands for n in x.shape]
        meaning = solving.meaning(factor, lengths, max(call.unit, 1e-4))
        text = f"{name} is scaled by {factor:g}{meaning}"
        yield step.making("wrong step", text, partial(np.multiply, factor), solving.FITTED_BITS)
    if len(shape) > 1 and shape[-1] == 1:
        for text, source in reducing.other_rows(int(np.prod(shape))):
            text = f"{name} is another row's: it is read {text}"
            yield step.making("wrong row", text, partial(_from_rows, source))


def _from_rows(source: Array, values: Array) -> Array:
    return values.ravel()[source].reshape(values.shape)


def _reductions(
    name: str, how: np.ufunc, shape: tuple[int, ...], call: Call, formula: Formula
) -> Iterator[Hypothesis[Call]]:
    step = _Step(formula, name)

    def up_to(end: int) -> Array:
        return evaluate(formula, name, partial(reducing.of, np.arange(end)), call)

    ends = solving.loop_end(call, up_to, shape[-1])
    for kind, text, change in reducing.mistakes(name, how, shape, ends):
        yield step.making(kind, text, change)


_ORDER: list[Any] = [_choices, _constant, _reductions, _values]
