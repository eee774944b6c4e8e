"""Softmax and its family: log-softmax, log-sum-exp, cross-entropy, and the backward passes."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis
from adump.analysis.diagnose.kinds.exponentials import exponentials, log_sum, normalised
from adump.analysis.diagnose.kinds.steps import Formula, Steps, is_formula, slips
from adump.model.dtypes import Array


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    formula = next((one for one in _formulas(call) if is_formula(call, one)), None)
    return slips(call, formula) if formula else iter(())


def _formulas(call: Call) -> Iterator[Formula]:
    real = [x for x in call.floats if x.values.dtype.kind == "f"]
    scales = [1.0, *(s for c in call.constants() if c > 0 for s in (c, 1 / c))]
    for x in (x for x in real[:2] if x.values.size >= call.actual.size):
        for axis in reversed(x.long_axes()):
            if x.shape == call.shape:
                for log in (False, True):
                    if (scale := _scale(call, x, axis, log)) is not None:
                        yield partial(_softmax, x.slot, axis, scale, log)
                continue
            for scale in dict.fromkeys(scales):
                yield partial(_log_sum_exp, x.slot, axis, scale)
                for labels in call.operands:
                    if labels.is_index and labels.values.size * x.shape[axis] == x.values.size:
                        for total in ("", "mean", "sum"):
                            yield partial(_cross_entropy, x.slot, axis, scale, labels.slot, total)
    for grad, y in itertools.permutations(real[:2], 2):
        for axis in reversed(y.long_axes()) if grad.shape == y.shape == call.shape else ():
            yield partial(_backward, grad.slot, y.slot, axis, False)
            yield partial(_backward, grad.slot, y.slot, axis, True)


def _logs(call: Call, slot: int, values: Array, axis: int, log: bool) -> Array:
    result = call.run({slot: values})
    return np.moveaxis(result if log else np.log(result), axis, -1)


def _bias(call: Call, slot: int, axis: int, log: bool) -> Array:
    """Whatever masks the operator has show in its result for scores of zero."""
    if (key := ("bias", slot, axis, log)) not in call.cache:
        logs = _logs(call, slot, np.zeros(call.inputs[slot].shape), axis, log)
        call.cache[key] = as_bias(logs)
    return np.asarray(call.cache[key])


def as_bias(logs: Array) -> Array:
    """The logs of probabilities as a bias that is 0 at its highest, and -inf where masked."""
    bias = np.nan_to_num(logs - logs.max(-1, keepdims=True), nan=-np.inf, neginf=-np.inf)
    return np.where(bias < -700, -np.inf, np.where(bias > -1e-12, 0, bias))


def slope(logs: Array, bias: Array, products: Array) -> float | None:
    """The scale with which `products` enter the logs of the probabilities."""
    rise, run = np.diff(logs - bias), np.diff(products)
    usable = np.isfinite(rise) & (run != 0)
    if not usable.any():
        return None
    return float(f"{np.median(rise[usable] / run[usable]):.12g}") or None


def _scale(call: Call, x: Operand, axis: int, log: bool) -> float | None:
    sums = (np.exp(call.expected) if log else call.expected).sum(axis)
    if not np.isclose(sums, 1).any():
        return None
    probe = np.random.default_rng(0).normal(size=x.shape)
    logs = _logs(call, x.slot, probe, axis, log)
    return slope(logs, _bias(call, x.slot, axis, log), np.moveaxis(probe, axis, -1))


def _rows(call: Call, slot: int, axis: int) -> Array:
    return np.moveaxis(call.inputs[slot].values, axis, -1)


def _softmax(slot: int, axis: int, scale: float, log: bool, call: Call, steps: Steps) -> Array:
    x, bias = _rows(call, slot, axis), _bias(call, slot, axis, log)
    others = [(f"{at}, not along axis {axis}", at) for at in range(x.ndim) if at != axis]
    other = steps.choice("wrong axis", "the softmax runs along axis {}", lambda: others)
    if other is not None:
        x, bias = (np.moveaxis(np.moveaxis(a, -1, axis), other, -1) for a in (x, bias))
        axis = other
    found = exponentials(steps, x, scale, bias)
    if not log:
        return np.moveaxis(normalised(steps, found), -1, axis)
    logs = np.where(found.weights > 0, np.log(found.weights) + found.top, x * scale + bias)
    if steps.slip("overflow", "it takes the log of the softmax, which underflows to 0"):
        logs = np.log((found.weights / found.total).astype("f4")) + log_sum(steps, found)
    return np.moveaxis(logs - log_sum(steps, found), -1, axis)


def _log_sum_exp(slot: int, axis: int, scale: float, call: Call, steps: Steps) -> Array:
    return log_sum(steps, exponentials(steps, _rows(call, slot, axis), scale, np.zeros(1)))


def _cross_entropy(
    slot: int, axis: int, scale: float, labels: int, total: str, call: Call, steps: Steps
) -> Array:
    x = _rows(call, slot, axis)
    wanted = call.inputs[labels].values.reshape(*x.shape[:-1], 1)
    counted = (wanted >= 0) & (wanted < x.shape[-1])
    picked = np.take_along_axis(x, wanted * counted, -1) * scale
    losses = _log_sum_exp(slot, axis, scale, call, steps) - steps.value("the label's score", picked)
    if counted.all() or not steps.slip("mask ignored", "ignored labels (ignore_index) count"):
        losses = losses * counted
    if not total:
        return np.asarray(losses)
    summed = steps.reduce(["the sum of the losses"], np.add, losses.ravel())
    count = float(counted.sum()) if total == "mean" else 1.0
    if total == "mean" and steps.slip("wrong divisor", "the mean's count includes ignored labels"):
        count = counted.size
    return summed / steps.constant("wrong divisor", "the count that divides the loss", count)


def _backward(grad: int, result: int, axis: int, log: bool, call: Call, steps: Steps) -> Array:
    g, y = _rows(call, grad, axis), _rows(call, result, axis)
    p = np.exp(y) if log else y
    terms = g if log else g * p
    for text, other in (("sum(grad)", g), ("sum(grad * y)", g * p), ("sum(y)", p)):
        right = "sum(grad)" if log else "sum(grad * y)"
        if text != right and steps.slip("wrong step", f"the row's sum is {text}, not {right}"):
            terms = other
    dot = steps.value("the row's dot product", steps.reduce(["the row's sum"], np.add, terms))
    if steps.slip("step missing", "the row's sum is missing: only the Jacobian's diagonal is used"):
        dot = terms
    values: Array = g - p * dot if log else p * (g - dot)
    if steps.slip("wrong step", "y multiplies the wrong part: the brackets are misplaced"):
        values = p * (g - dot) if log else p * g - dot
    if steps.slip("step missing", "the final product with y is missing"):
        values = g - dot
    return np.moveaxis(values, -1, axis)
