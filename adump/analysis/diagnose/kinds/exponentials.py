"""The heart of softmax and attention: masked scores, their exponentials, and the sum of those."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from adump.analysis.diagnose import indexing, words
from adump.analysis.diagnose.kinds import masks, reducing
from adump.analysis.diagnose.kinds.steps import Steps
from adump.model import dtypes
from adump.model.dtypes import Array

_ONLINE = "online softmax"
_MASK_VALUE = -1e30


class Exponentials(NamedTuple):
    """Over the last axis, softmax is `weights / total` and the log-sum-exp `top + log(total)`."""

    weights: Array
    total: Array
    top: Array


def exponentials(steps: Steps, products: Array, scale: float, bias: Array) -> Exponentials:
    """`bias` is added to the scaled `products`, and is -inf where a mask hides them."""
    length = products.shape[-1]
    visible = np.broadcast_to(bias > -np.inf, products.shape)
    added = np.where(bias > -np.inf, bias, 0)
    if added.any():
        added = steps.value("the additive mask (bias)", added)
    scores = steps.value("the score", products) * steps.constant("wrong scale", "the scale", scale)
    scores = scores + added
    shown = masks.visible(steps, visible)
    kept = steps.choice("dropped term", "keys or columns {}", lambda: _subsets(products.shape))
    masked = np.where(shown if kept is None else shown & kept, scores, -np.inf)
    summed = masked
    if not visible.all():
        if steps.slip("mask changed", "masked scores are 0 and not -inf: the mask multiplies"):
            masked = summed = np.where(visible, scores, 0)
        text = "the mask is applied after the softmax, so masked scores stay in the denominator"
        if steps.slip("mask changed", text):
            summed = scores
        if steps.slip("mask changed", "the mask is applied to the denominator only"):
            masked = scores
    top = steps.reduce(["the maximum"], np.maximum, summed)
    top = np.where(top > -np.inf, top, 0)
    upper, lower = _subtracted(steps, summed, top)
    weights, terms = np.exp(masked - upper), np.exp(summed - lower)
    if steps.tests("each exponential"):
        weights = terms = steps.value("each exponential", weights)
    total = steps.reduce(["the denominator"], np.add, terms)
    total = total + steps.constant("wrong step", "the constant added to the denominator", 0.0)
    padded = indexing.padded_lengths(length)
    text = "{} lanes of padding join the denominator as zeros, not -inf"
    if count := steps.sized("padding counted", text, [n - length for n in padded]):
        total = total + count * np.exp(-top)
    text = "{} lanes of padding join the denominator as ones: they are masked before exp, to 0"
    total = total + steps.sized("padding counted", text, [n - length for n in padded])
    text = "the running maximum and sum are another row's: they are read {}"
    sources = partial(reducing.other_rows, top.size)
    if (source := steps.choice("wrong row", text, sources)) is not None:
        total = np.exp((top + np.log(total)).ravel()[source].reshape(top.shape) - top)
    text = "each {} rows share one denominator: the sum runs over the whole tile"
    if size := steps.sized("wrong axis", text, [*indexing.tiles(top.size), top.size]):
        sums = reducing.by_block(np.logaddexp, (top + np.log(total)).ravel(), size)
        total = np.exp(reducing.spread(sums, size, top.size).reshape(top.shape) - top)
    text = "each block of {} is divided by the running sum so far, not by the final denominator"
    if size := steps.sized(_ONLINE, text, indexing.tiles(length)):
        total = reducing.spread(reducing.by_block(np.add, terms, size).cumsum(-1), size, length)
    text = "the running maximum and sum are {}"
    rows = int(np.prod(top.shape))
    if carry := steps.choice("accumulated", text, lambda: reducing.carries(rows, top.shape[:-1])):
        total = np.exp(carry(np.logaddexp, top + np.log(total)) - top)
    splits = indexing.tiles(length, [-(-length // parts) for parts in (2, 3, 4, 8)])
    text = "each block of {} is normalised alone, and the blocks are averaged, not weighted"
    if size := steps.sized("blocks apart", f"{text} by their log-sum-exp", splits):
        sums = reducing.by_block(np.add, terms, size)
        weights = np.nan_to_num(weights / reducing.spread(sums, size, length))
        total = (sums > 0).sum(-1, keepdims=True).astype(float)
    found = Exponentials(weights, steps.value("the sum of exponentials", total), top)
    return _out_of_range(steps, masked, found)


def _subsets(shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    for kept in indexing.subsets(shape[-1], shape[-2:-1]):
        yield f"{words.spans(~kept)} are missing{words.role(~kept)}", kept


def _subtracted(steps: Steps, scores: Array, top: Array) -> tuple[Array, Array]:
    """What is subtracted before exp, in the numerators and in the denominator."""
    length, zero = scores.shape[-1], np.zeros(1)
    if steps.slip(_ONLINE, "the maximum is subtracted in the sum, but not in the numerator"):
        return zero, top
    if steps.slip(_ONLINE, "the maximum is subtracted in the numerator, but not in the sum"):
        return top, zero
    for text, above, below in _ONLINE_SLIPS:
        if size := steps.sized(_ONLINE, f"{text} (blocks of {{}})", indexing.tiles(length)):
            own = reducing.by_block(np.maximum, scores, size)
            running = np.maximum.accumulate(own, axis=-1)
            before = np.concatenate([np.full_like(top, -np.inf), running[..., :-1]], axis=-1)
            blocks = _Maxima(own, running, before, np.broadcast_to(top, own.shape))
            upper, lower = (
                reducing.spread(np.where(own > -np.inf, pick(blocks), top), size, length)
                for pick in (above, below)
            )
            return upper, lower
    return top, top


class _Maxima(NamedTuple):
    """For each block: its own maximum, the running one after and before it, and the row's."""

    own: Array
    running: Array
    before: Array
    final: Array


_Pick = Callable[[_Maxima], Array]
_WAYS: dict[str, _Pick] = {
    "not rescaled when the running maximum grows": lambda m: m.running,
    "merged without rescaling: each block subtracts its own maximum": lambda m: m.own,
    "rescaled by exp(new maximum - old), the wrong way round": lambda m: 2 * m.running - m.final,
    "rescaled twice when the running maximum grows": lambda m: 2 * m.final - m.running,
    "rescaled after the block is added, not before": lambda m: m.final + m.running - m.before,
    "built with the previous running maximum, stale": lambda m: np.where(
        m.before > -np.inf, m.final - m.running + m.before, m.final
    ),
    "taken against the last block's maximum, not the running one": lambda m: (
        0 * m.final + m.own[..., -1:]
    ),
    "taken against the first block's maximum, not the running one": lambda m: (
        0 * m.final + m.own[..., :1]
    ),
}


def _final(maxima: _Maxima) -> Array:
    return maxima.final


_ONLINE_SLIPS: list[tuple[str, _Pick, _Pick]] = [
    slip
    for text, way in _WAYS.items()
    for slip in (
        (f"the running sum (the denominator) is {text}", _final, way),
        (f"the accumulator (the numerator) is {text}", way, _final),
        (f"the accumulator and the running sum are {text}", way, way),
    )
]


def _out_of_range(steps: Steps, scores: Array, right: Exponentials) -> Exponentials:
    """Slips that are harmless in exact arithmetic, and fatal in float32."""
    length = scores.shape[-1]
    shift, narrow = None, "float32"
    sizes = [n for n in reversed(indexing.tiles(length)) if not n & (n - 1)]
    if steps.slip("overflow", "the maximum is not subtracted, so exp overflows or underflows"):
        shift = np.zeros_like(right.top)
    text = "the maximum is not subtracted, so exp overflows in float16"
    if 11 < right.top.max() < 88 and steps.slip("overflow", text):
        shift, narrow = np.zeros_like(right.top), "float16"
    if steps.slip("overflow", "the maximum starts at 0 and not -inf, so exp underflows to 0 / 0"):
        shift = np.maximum(right.top, 0)
    unmasked = np.isfinite(scores).all()
    text = "the minimum is subtracted and not the maximum, so exp overflows"
    if unmasked and steps.slip("overflow", text):
        shift = scores.min(-1, keepdims=True)
    text = "the maximum is that of the first {} elements only, so exp overflows"
    if size := steps.sized("overflow", text, [1, *sizes] if unmasked else ()):
        shift = scores[..., :size].max(-1, keepdims=True)
    if steps.slip("overflow", "one maximum serves all rows, so exp underflows in the low ones"):
        shift = np.full_like(right.top, right.top.max())
    if shift is not None:
        weights = dtypes.round_to(np.exp(scores - shift), narrow)
        total = dtypes.round_to(weights.sum(-1, keepdims=True), "float32")
        return Exponentials(weights, total, shift)
    hidden = scores < _MASK_VALUE
    if steps.slip("masked row", "a row that is all masked gives exp(-inf - -inf), which is NaN"):
        return right._replace(total=np.where(hidden.all(-1, keepdims=True), np.nan, right.total))
    options = [(f"{which} block of {n}", (n, which)) for which in ("a first", "any") for n in sizes]
    text = "{} that is all masked gives exp(-inf - -inf), so its row is NaN"
    if chosen := steps.choice("masked row", text, lambda: options):
        blocks = reducing.by_block(np.logical_and, hidden, chosen[0])
        lost = (blocks if chosen[1] == "any" else blocks[..., :1]).any(-1, keepdims=True)
        return right._replace(total=np.where(lost, np.nan, right.total))
    return right


def log_sum(steps: Steps, found: Exponentials) -> Array:
    logarithm = np.log(found.total)
    if steps.slip("wrong step", "the logarithm of the sum is log2 (base 2), not the natural one"):
        logarithm = np.log2(found.total)
    if steps.slip("step missing", "the log of the sum of exponentials is not taken"):
        logarithm = found.total
    if steps.slip("step missing", "the log-sum-exp does not add the maximum back"):
        return np.asarray(logarithm)
    top = steps.value("the maximum in the log-sum-exp", found.top)
    return np.asarray(top + steps.value("the log of the sum", logarithm))


def normalised(steps: Steps, found: Exponentials) -> Array:
    if steps.slip(
        "step missing", "it is never divided by the sum of exponentials (not normalised)"
    ):
        return found.weights
    text = "it is divided by the log-sum-exp, not by the sum (the denominator)"
    if steps.slip("wrong step", text):
        return np.asarray(found.weights / (found.top + np.log(found.total)))
    if steps.slip("wrong step", "it is divided by the sum twice (normalised twice)"):
        return np.asarray(found.weights / found.total**2)
    if steps.slip("wrong step", "it is multiplied by the sum, not divided (not normalised)"):
        return np.asarray(found.weights * found.total)
    inverse = steps.value("the reciprocal of the sum", 1 / found.total)
    return steps.value("each probability", found.weights * inverse)
