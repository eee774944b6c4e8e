"""Layer, RMS, group, instance and batch normalisation, and the variance by itself."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from adump.analysis.diagnose import rounding
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.kinds import moments
from adump.analysis.diagnose.kinds.moments import Layout
from adump.analysis.diagnose.kinds.steps import Steps, evaluate, is_formula, slips
from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array

# An input that is broadcast against x: its slot, and the axes of x that it runs along.
Placed = tuple[int, tuple[int, ...]]

_USUAL_EPSILONS = (1e-5, 1e-6, 0.0, 1e-12, 1e-8, 1e-3)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "": lambda y: y,
    "SiLU": lambda y: y / (1 + np.exp(-y)),
    "ReLU": lambda y: np.maximum(y, 0),
}
_CANCELLING = 30.0  # mean square over variance, from which one pass loses noticeable digits
_ONE_PASS_ROUNDINGS = 16.0


@dataclass(frozen=True)
class _Norm:
    x: int
    residual: int | None
    layout: Layout | None  # None where the statistics are `given` as inputs
    centred: bool = True
    eps: float = 0.0
    result: str = "y"  # or the statistic that is returned
    correction: int | None = 0  # None where the squares are not divided, as in an L2 norm
    weight: Placed | None = None
    plus_one: bool = False  # the weight is stored less 1
    bias: Placed | None = None
    given: tuple[Placed, Placed] | None = None
    activation: str = ""

    def source(self, call: Call) -> Array:
        x = call.inputs[self.x].values
        return x if self.residual is None else x + call.inputs[self.residual].values

    def __call__(self, call: Call, steps: Steps) -> Array:
        x, layout = self.source(call), self.layout
        weight = _spread(call, self.weight, x.ndim, 1.0) + self.plus_one
        bias = _spread(call, self.bias, x.ndim, 0.0)
        if layout is None:
            assert self.given is not None
            mean, variance = (_spread(call, placed, x.ndim, 0.0) for placed in self.given)
            if steps.slip(
                "wrong step", "the batch's own mean and variance are used, not the given"
            ):
                layout = Layout(tuple(at for at in range(x.ndim) if at not in self.given[0][1]))
        if layout is not None:
            others = partial(moments.other_layouts, x.shape, layout)
            layout = steps.choice("wrong axis", "the statistics are {}", others) or layout
            rows = layout.rows(self._measured(call, steps, x, weight))
            mean, variance = moments.of_rows(steps, rows, self.centred, self.correction)
        rstd = (
            _inverse_deviation(steps, variance, self.eps) if self.result in ("y", "rstd") else None
        )
        if rstd is None or self.result != "y":
            return self._statistic(steps, mean, variance, rstd)
        if layout is not None:
            mean, rstd = (layout.back(values, x.shape) for values in (mean, rstd))
        return self._applied(call, steps, x, (mean, rstd), (weight, bias))

    def _measured(self, call: Call, steps: Steps, x: Array, weight: Array) -> Array:
        if self.residual is not None:
            for kept, lost in itertools.permutations((self.x, self.residual)):
                own, other = call.inputs[kept], call.inputs[lost]
                text = f"the statistics are those of {own.name} alone, without {other.name}"
                if steps.slip("wrong step", f"{text} (the residual sum)"):
                    return own.values
        if self.weight and steps.slip("wrong step", "the weight is applied before the statistics"):
            return np.asarray(x * weight)
        return x

    def _statistic(self, steps: Steps, mean: Array, variance: Array, rstd: Array | None) -> Array:
        held = {
            "mean": mean,
            "variance": variance,
            "standard deviation": np.sqrt(variance + self.eps),
        }
        if rstd is not None:
            held["rstd"] = rstd
        for name, values in held.items():
            if name != self.result and steps.slip(
                "wrong step", f"it holds the {name}, not the {self.result}"
            ):
                return values
        return held[self.result]

    def _applied(
        self,
        call: Call,
        steps: Steps,
        x: Array,
        statistics: tuple[Array, Array],
        affine: tuple[Array, Array],
    ) -> Array:
        (mean, rstd), (weight, bias), slip = statistics, affine, partial(steps.slip, "wrong step")
        if self.residual is not None:
            own, other = (call.inputs[slot] for slot in (self.x, self.residual))
            if slip(f"{other.name} (the residual) is in the statistics, but not in the result"):
                x = own.values
        if self.centred and slip("the mean is not subtracted from the result"):
            mean = 0 * mean
        normal = steps.value("the normalised value", (x - mean) * rstd)
        y = normal * weight + bias
        if self.weight and self.bias and slip("the bias is added before the weight multiplies"):
            y = (normal + bias) * weight
        if self.centred and slip("the folded shift is bias - mean, not bias - mean * scale"):
            y = x * rstd * weight + bias - mean
        if self.centred and slip("the folded shift lacks the weight: bias - mean * rstd"):
            y = x * rstd * weight + bias - mean * rstd
        if self.centred and slip("the mean is subtracted after the scaling by rstd, not before"):
            y = (x * rstd - mean) * weight + bias
        if self.activation and steps.slip("step missing", f"the {self.activation} is missing"):
            return np.asarray(y)
        if self.activation and slip(f"the {self.activation} comes before the weight and bias"):
            return np.asarray(_ACTIVATIONS[self.activation](normal) * weight + bias)
        return _ACTIVATIONS[self.activation](y)


def _inverse_deviation(steps: Steps, variance: Array, eps: float) -> Array:
    eps = steps.constant("wrong epsilon", "eps", eps)
    deviation = np.sqrt(variance + eps)
    if steps.slip("wrong epsilon", "eps is added outside the square root, not to the variance"):
        deviation = np.sqrt(variance) + eps
    if steps.slip("wrong epsilon", "eps is a floor for the variance, and is not added to it"):
        deviation = np.sqrt(np.maximum(variance, eps))
    if steps.slip("step missing", "the square root is missing: it divides by the variance"):
        deviation = variance + eps
    if steps.slip("wrong step", "it takes sqrt for rsqrt: it multiplies by the standard deviation"):
        deviation = 1 / deviation
    if steps.slip("wrong step", "the square root of the variance is taken twice"):
        deviation = np.sqrt(deviation)
    return steps.value("rstd (1 / sqrt(variance + eps))", 1 / deviation)


def _spread(call: Call, placed: Placed | None, rank: int, absent: float) -> Array:
    if placed is None:
        return np.array(absent)
    values = call.inputs[placed[0]].values
    sides = dict(zip(placed[1], (n for n in values.shape if n > 1), strict=False))
    return values.reshape([sides.get(axis, 1) for axis in range(rank)])


def _placements(call: Call, shape: Shape) -> list[Placed]:
    found = []
    for operand in call.floats:
        sides = [n for n in operand.shape if n > 1]
        if sides and operand.values.size < math.prod(shape):
            for axes in itertools.combinations(range(len(shape)), len(sides)):
                if [shape[axis] for axis in axes] == sides:
                    found.append((operand.slot, axes))
    return found


def _candidates(call: Call) -> Iterator[_Norm]:
    if not call.floats or any(x.values.dtype.kind != "f" for x in call.floats):
        return
    x = max(call.floats, key=lambda operand: operand.values.size)
    small = [c for c in call.constants() if 0 < c < 1]
    epsilons = list(dict.fromkeys([*small, *_USUAL_EPSILONS]))
    placed = _placements(call, x.shape)
    if x.shape == call.shape:
        for mean, variance in itertools.permutations(placed, 2):
            if mean[1] == variance[1] and call.inputs[variance[0]].values.min() >= 0:
                for eps in epsilons:
                    norm = _Norm(x.slot, None, None, eps=eps, given=(mean, variance))
                    yield from _with_affine(call, norm, placed)
    if call.without(x) is not None and not call.position:
        return
    residuals = [other.slot for other in call.floats if other.shape == x.shape and other is not x]
    for residual, layout in itertools.product([*residuals[:1], None], moments.layouts(x.shape)):
        rows = x.values.size // layout.rows(x.values).shape[-1]
        for centred in (True, False):
            norm = _Norm(x.slot, residual, layout, centred)
            if x.shape == call.shape:
                for eps in epsilons:
                    yield from _with_affine(call, replace(norm, eps=eps), placed)
                    if not centred:
                        yield replace(norm, eps=eps, correction=None)
            elif rows == call.actual.size:
                yield replace(norm, result="mean")
                yield from (replace(norm, eps=eps, result="rstd") for eps in epsilons)
                for result, less in itertools.product(("variance", "standard deviation"), (0, 1)):
                    yield replace(norm, result=result, correction=less)


def _with_affine(call: Call, norm: _Norm, placed: list[Placed]) -> Iterator[_Norm]:
    """The choices of weight, bias and activation that give the right value at a few elements."""
    at = np.unravel_index(np.linspace(0, call.actual.size - 1, 6).astype(int), call.shape)
    normal, due = evaluate(norm, "none", None, call)[at], call.expected[at]
    free = [None, *(one for one in placed if one[0] not in dict(norm.given or ()))]
    sampled = {
        one: np.broadcast_to(_spread(call, one, len(call.shape), 0), call.shape)[at] for one in free
    }
    for weight, bias, plus_one in itertools.product(free, free, (False, True)):
        if (weight and bias and weight[0] == bias[0]) or (plus_one and not weight):
            continue
        y = normal * (sampled[weight] + (plus_one or not weight)) + sampled[bias]
        for name, activation in _ACTIVATIONS.items():
            if (np.abs(activation(y) - due) <= 1e-5 * np.abs(due) + 1e-12).all():
                yield replace(norm, weight=weight, bias=bias, plus_one=plus_one, activation=name)


def _recognised(call: Call) -> _Norm | None:
    if "norm" not in call.cache:
        fitting = (norm for norm in _candidates(call) if is_formula(call, norm))
        call.cache["norm"] = first = next(fitting, None)
        if first and first.result in ("y", "rstd") and first.eps not in call.constants():
            # The data may be too large for eps to matter much, so take the nearest.
            alike = [replace(first, eps=eps) for eps in _USUAL_EPSILONS]
            gaps = [np.abs(evaluate(n, "none", None, call) - call.run()).max() for n in alike]
            call.cache["norm"] = alike[int(np.argmin(gaps))]
    found: _Norm | None = call.cache["norm"]
    return found


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    norm = _recognised(call)
    return slips(call, norm) if norm else iter(())


def one_pass(call: Call) -> Iterator[Hypothesis[Call]]:
    """Its rounding depends on the order of the sums, so each row's variance is fitted, and must
    lie within the error that the cancellation allows."""
    norm = _recognised(call)
    if norm and norm.layout and norm.centred and norm.result != "mean":
        for name in ("float32", "float16", "bfloat16"):
            text = f"the variance is E[x^2] - E[x]^2 in one pass, which cancels in {name} precision"
            predict = partial(_cancelled, norm, dtypes.precision(name).unit)
            yield Hypothesis(rounding.KIND, text, predict, spare=0.05)


def _cancelled(norm: _Norm, unit: float, call: Call) -> Array:
    assert norm.layout is not None
    rows = norm.layout.rows(norm.source(call))
    variance = rows.var(-1, keepdims=True, ddof=norm.correction or 0)
    squares = (rows**2).mean(-1, keepdims=True)
    if np.median(squares / variance) < _CANCELLING:
        raise NoPrediction

    def run(values: Array) -> Array:
        result = evaluate(norm, moments.VARIANCE, lambda _: values, call)
        assert norm.layout is not None
        return norm.layout.rows(result) if norm.result == "y" else result.reshape(variance.shape)

    got = (
        norm.layout.rows(call.actual) if norm.result == "y" else call.actual.reshape(variance.shape)
    )
    reach, fitted = _ONE_PASS_ROUNDINGS * unit * squares, variance
    for _ in range(24):
        now = run(fitted)
        slope = (run(fitted + 1e-6 * (fitted + norm.eps)) - now) / (1e-6 * (fitted + norm.eps))
        step = (slope * (got - now)).sum(-1, keepdims=True) / (slope**2).sum(-1, keepdims=True)
        lowest = np.maximum(variance - reach, (fitted + norm.eps) / 4 - norm.eps)
        fitted = np.clip(fitted + np.nan_to_num(step), lowest, variance + reach)
    if np.median(np.abs(fitted - variance) / reach) < 0.002:
        raise NoPrediction
    negative = np.isnan(got).all(-1, keepdims=True) & (variance < reach)
    return evaluate(norm, moments.VARIANCE, lambda _: np.where(negative, np.nan, fitted), call)
