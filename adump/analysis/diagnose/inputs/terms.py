"""Sums whose terms count other than once. Each slice of an input adds a term to the result, and
regression on the error gives each term's weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.analysis.diagnose import words
from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs import regression
from adump.model.dtypes import Array

_MOST_TERMS = 1 << 13
_MOST_VALUES = 1 << 23  # of all terms together
_MOST_SAMPLED = 4096  # elements of the output that the regression looks at


@dataclass(frozen=True)
class Sum:
    """The terms that some neighbouring axes of one input make, counted in C order."""

    slot: int
    first: int
    last: int

    def count(self, call: Call) -> int:
        return math.prod(call.inputs[self.slot].shape[self.first : self.last + 1])

    def weighted(self, call: Call, weights: Array) -> Array:
        values = call.inputs[self.slot].values
        if weights.size != self.count(call):
            raise NoPrediction
        sides = values.shape[self.first : self.last + 1]
        spread = weights.reshape(*sides, *[1] * (values.ndim - self.last - 1))
        return call.run({self.slot: values * spread})

    def base(self, call: Call) -> Array:
        """The result without any of the terms."""
        if (key := ("base", self.slot)) not in call.cache:
            call.cache[key] = self.weighted(call, np.zeros(self.count(call)))
        return np.asarray(call.cache[key])

    def terms(self, call: Call, tile: int = 1) -> Array:
        """What each term, or each tile of them, adds to the result: [terms, *output]."""
        if (self, 1) in call.cache and (self, tile) not in call.cache:
            each = call.cache[self, 1]
            return np.add.reduceat(each, np.arange(0, len(each), tile))
        if (self, tile) not in call.cache:
            owner, base = np.arange(self.count(call)) // tile, self.base(call)
            if (owner[-1] + 1) * base.size > 4 * _MOST_VALUES:
                raise NoPrediction
            parts = [self.weighted(call, owner == at) - base for at in range(owner[-1] + 1)]
            call.cache[self, tile] = np.array(parts)
        found: Array = call.cache[self, tile]
        return found

    def place(self, call: Call) -> str:
        if (self, "place") not in call.cache:
            call.cache[self, "place"] = self._place(call)
        return str(call.cache[self, "place"])

    def _place(self, call: Call) -> str:
        own = call.inputs[self.slot]
        if self.first != self.last:
            sides = " x ".join(map(str, own.shape[self.first : self.last + 1]))
            return f"{own.name}'s axes {self.first}..{self.last} ({sides}, flattened)"
        places = [
            f"{call.inputs[other.slot].name}'s axis {other.first}"
            for other in _single_axes(call)
            if other.count(call) == self.count(call) and _same_terms(call, self, other)
        ]
        if len(places) == 2 and len(call.shape) <= 3:
            return f"K ({', '.join(places)})"
        return words.listed(places)


def _same_terms(call: Call, one: Sum, other: Sum) -> bool:
    only = np.arange(one.count(call)) == 1
    own, theirs = (s.weighted(call, only) - s.base(call) for s in (one, other))
    return bool(np.allclose(own, theirs))


def _linear(call: Call) -> list[Operand]:
    return [operand for operand in call.floats if call.without(operand) is not None]


def _single_axes(call: Call) -> list[Sum]:
    return [Sum(x.slot, axis, axis) for x in _linear(call) for axis in x.long_axes()]


def sums(call: Call, *, flattened: bool = False) -> Iterator[Sum]:
    """The axes that are summed over, and then those that only pass through, as a row of taps."""
    found = _single_axes(call)
    if flattened:
        found = [
            Sum(x.slot, first, last)
            for x in _linear(call)
            for first in reversed(x.long_axes())
            for last in x.long_axes()
            if first < last
        ]
    kept = list[Sum]()
    for one in sorted(found, key=lambda s: (s.count(call) in call.shape, s.count(call))):
        count = one.count(call)
        if count > (_MOST_TERMS // 8 if flattened else _MOST_TERMS):
            continue
        twins = (other for other in kept if other.count(call) == count)
        if count * call.actual.size <= _MOST_VALUES and not any(
            _same_terms(call, one, t) for t in twins
        ):
            kept.append(one)
            yield one


def weights(call: Call, *, flattened: bool = False) -> Iterator[Hypothesis[Call]]:
    if not np.isfinite(call.residual).all() or not call.actual[call.bad].any():
        return
    for one in sums(call, flattened=flattened):
        if not flattened and not _overlaps(call, one):
            continue
        terms, base = one.terms(call), one.base(call)
        for chosen in _samples(call):
            scale = call.scale.ravel()[chosen]
            columns = terms.reshape(len(terms), -1)[:, chosen] / scale
            rest, wanted = (a.ravel()[chosen] / scale for a in (base, call.residual))
            for found in regression.weightings(columns, rest, wanted, call.unit):
                kind, text = _describe(found, one.place(call))
                predict = partial(_predict, one, found)
                yield Hypothesis(kind, text, predict, freedom=found.freedom)


def weights_inside(call: Call) -> Iterator[Hypothesis[Call]]:
    """A sum that goes on into an activation. Leaving one term out shows roughly what it adds."""
    if not np.isfinite(call.residual).all():
        return
    for operand in (x for x in call.floats if call.without(x) is None):
        for axis in operand.long_axes():
            one, count = Sum(operand.slot, axis, axis), operand.shape[axis]
            if count in call.shape or count > _MOST_TERMS // 8:
                continue
            chosen = next(_samples(call))
            lacking = (one.weighted(call, np.arange(count) != at) for at in range(count))
            columns = np.array([(call.expected - run).ravel()[chosen] for run in lacking])
            # Where the activation is flat on either side, the sum does not show.
            usable = (call.actual != 0) & (call.expected != 0)
            columns, wanted = (
                a * usable.ravel()[chosen] for a in (columns, call.residual.ravel()[chosen])
            )
            for found in regression.weightings(columns, 0 * wanted, wanted, call.unit, rough=True):
                kind, text = _describe(found, f"{operand.name}'s axis {axis}")
                yield Hypothesis(kind, text, partial(_predict, one, found), freedom=found.freedom)


def flat_weights(call: Call) -> Iterator[Hypothesis[Call]]:
    return weights(call, flattened=True)


def _overlaps(call: Call, one: Sum) -> bool:
    """Whether two terms ever meet in one element, or meet another input's."""
    count, base = one.count(call), one.base(call)
    half = np.arange(count) % 2 == 0
    even, odd = (one.weighted(call, part) != base for part in (half, ~half))
    return bool((even & odd).any() or base.any() or count not in call.shape)


def _samples(call: Call) -> Iterator[Array]:
    """Flat indices to fit on: of all elements, and then of the wrong ones if those are few."""
    wrong, rng = np.flatnonzero(call.bad), np.random.default_rng(0)
    every = np.arange(call.bad.size)
    if every.size > _MOST_SAMPLED:
        half = _MOST_SAMPLED // 2
        every = np.union1d(rng.permutation(wrong)[:half], rng.permutation(every)[:half])
    yield every
    if wrong.size < 0.75 * call.bad.size:
        yield rng.permutation(wrong)[:_MOST_SAMPLED]


def _predict(one: Sum, found: regression.Weighting, call: Call) -> Array:
    result = one.weighted(call, found.terms)
    return result if found.rest == 1 else result + (found.rest - 1) * one.base(call)


def _describe(found: regression.Weighting, place: str) -> tuple[str, str]:
    each, parts = found.terms, []
    levels = [level for level in np.unique(each).tolist() if level != 1]
    for level in levels:
        chosen = each == level
        one = chosen.sum() == 1
        which = f"{'term' if one else 'terms'} {words.spans(chosen)} of the sum"
        if level == 0:
            parts.append(f"{which} {'is' if one else 'are'} missing")
        elif level == -1:
            parts.append(f"{which} {'has' if one else 'have'} the wrong sign")
        elif level > 1 and level == round(level):
            parts.append(f"{which} {'counts' if one else 'count'} {words.times(level)}")
        else:
            parts.append(f"{which} {'weighs' if one else 'weigh'} {level:g}")
    role = words.role(each == 0) if levels == [0] else ""
    text = "; ".join(parts)
    text += f"{role} along {place}" if "tail" in role else f" along {place}{role}"
    fractions = [level for level in levels if level != round(level)]
    if len(fractions) == len(levels) == 2 and each[-1] > 1 > each[0]:
        text += ", as in a mean of the tiles' means whose last tile is partial"
    elif len(levels) == 2 and levels[0] == 0 and abs(each.mean() - 1) < 1e-2:
        text += ", so the divisor counts only the rest"
    if found.rest != 1:
        how = "is lost" if found.rest == 0 else f"counts {words.times(found.rest)}"
        text += f"; and what is added to the sum, such as a bias, {how}"
    if 0 in levels:
        return "dropped term", text
    return "reweighted term" if fractions or min(levels) < 0 else "repeated term", text
