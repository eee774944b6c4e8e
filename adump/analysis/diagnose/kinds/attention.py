"""Attention. Its mask, bias and scale are read off the reference, so any variant of them serves."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.kinds import reducing, softmax
from adump.analysis.diagnose.kinds.exponentials import exponentials, log_sum, normalised
from adump.analysis.diagnose.kinds.steps import Steps, is_formula, slips
from adump.model.dtypes import Array

_MOST_SCORES = 1 << 23


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    found = [x for x in call.floats if x.values.dtype.kind == "f" and len(x.shape) > 1][:3]
    if len(found) < 3:
        return
    q, k, v = found
    if q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        return
    if len(k.shape) - len(q.shape) not in (0, 1):
        return
    for axis in (-2, -3)[: len(k.shape) - 1]:
        form = _Attention(q.slot, k.slot, v.slot, axis)
        if is_formula(call, form):
            yield from slips(call, form)
            return


@dataclass(frozen=True)
class _Attention:
    """`axis` is that of the sequence. A query without one is a single step of decoding."""

    q: int
    k: int
    v: int
    axis: int

    def _queries(self, call: Call, values: Array) -> Array:
        if len(call.inputs[self.q].shape) < len(call.inputs[self.k].shape):
            return values[..., None, :]
        return np.moveaxis(values, self.axis, -2)

    def _keys(self, call: Call, values: Array, steps: Steps) -> Array:
        """Keys or values, with one head for each head of the queries."""
        values = np.moveaxis(values, self.axis, -2)
        q = self._queries(call, call.inputs[self.q].values)
        if values.ndim < 3 or values.shape[-3] == q.shape[-3]:
            return values
        heads, own = np.arange(q.shape[-3]), values.shape[-3]
        group = len(heads) // own
        if group == 0:
            raise NoPrediction
        options = [(f"h % {own}", heads % own), (f"h // {own}", heads // own % own)]
        options += [(f"h % {group}", heads % group % own), ("h, clamped", heads.clip(0, own - 1))]
        text = f"query head h uses key and value head {{}}, not h // {group}: the wrong group"
        other = steps.choice("wrong index", text, lambda: options)
        return np.asarray(values.take(heads // group if other is None else other, axis=-3))

    def _logs(self, call: Call, q: Array) -> Array:
        """The logs of the reference's probabilities, read out through values that are one-hot."""
        values = call.inputs[self.v].values
        length, width = values.shape[self.axis], values.shape[-1]
        if q.size // q.shape[-1] * length > _MOST_SCORES:
            raise NoPrediction
        parts = []
        for start in range(0, length, width):
            probe = np.zeros(values.shape)
            np.moveaxis(probe, self.axis, -2)[...] = np.eye(length, width, -start)
            parts.append(self._queries(call, call.run({self.q: q, self.v: probe}, position=0)))
        return np.asarray(np.log(np.concatenate(parts, axis=-1)[..., :length]))

    def _scale_and_bias(self, call: Call) -> tuple[float, Array]:
        if self not in call.cache:
            q = call.inputs[self.q].values
            bias = softmax.as_bias(self._logs(call, 0 * q))
            k = self._keys(call, call.inputs[self.k].values, Steps("none"))
            probe = q / (np.abs(q).max() * np.abs(k).max() or 1)
            products = self._queries(call, probe) @ k.swapaxes(-1, -2)
            scale = softmax.slope(self._logs(call, probe), bias, products)
            if scale is None:
                raise NoPrediction
            # An additive mask as it was given, since the probabilities hide each row's constant.
            for x in call.floats:
                if x.slot not in (self.q, self.k, self.v) and x.shape[-2:] == bias.shape[-2:]:
                    given = np.where(bias > -np.inf, x.values, -np.inf)
                    bias = given if np.allclose(softmax.as_bias(given), bias) else bias
            call.cache[self] = scale, bias
        found: tuple[float, Array] = call.cache[self]
        return found

    def __call__(self, call: Call, steps: Steps) -> Array:
        scale, bias = self._scale_and_bias(call)
        q = self._queries(call, call.inputs[self.q].values)
        k, v = (self._keys(call, call.inputs[slot].values, steps) for slot in (self.k, self.v))
        width = q.shape[-1]
        text = f"the scores sum only the first {{}} of {width} features: the rest are missing"
        sizes = [width // size * size for size in indexing.tiles(width)] + indexing.tiles(width)
        used = (
            steps.sized("dropped term", text, dict.fromkeys(n for n in sizes if n < width)) or width
        )
        products = q[..., :used] @ k[..., :used].swapaxes(-1, -2)
        text = f"the head dimension has no mask: it runs to {{}}, not {width}, into the next row"
        if padded := steps.sized("unmasked", text, indexing.padded_lengths(width)):
            q, k = (_overread(call.inputs[slot], padded) for slot in (self.q, self.k))
            products = self._queries(call, q) @ self._keys(call, k, steps).swapaxes(-1, -2)
            steps.has_gaps = True
        length = products.shape[-1]
        text = "the scores' accumulator is not cleared between blocks of {} keys (stale)"
        if size := steps.sized("accumulated", text, indexing.tiles(length)):
            for start in range(size, length, size):
                count = min(size, length - start)
                products[..., start : start + count] += products[..., start - size :][..., :count]
        found = exponentials(steps, products, scale, bias)
        if call.position:
            result = log_sum(steps, found)
        else:
            weights = normalised(steps, found)
            text = "the accumulator is divided by the running sum after every block of {} keys"
            if size := steps.sized("online softmax", text, indexing.tiles(length)):
                weights = _divided_each_time(found.weights, size)
            result = weights @ v
        single = len(call.inputs[self.q].shape) < len(call.inputs[self.k].shape)
        return result if single else np.moveaxis(result, -2, self.axis)


def _overread(x: Operand, width: int) -> Array:
    along = [*(np.arange(side.start, side.stop) for side in x.box[:-1]), np.arange(width)]
    offsets = [at * step for at, step in zip(along, x.memory.strides, strict=True)]
    values, known = x.memory.load(indexing.grid(offsets))
    return np.where(known, values, np.nan)


def _divided_each_time(weights: Array, size: int) -> Array:
    length = weights.shape[-1]
    running = np.maximum.accumulate(reducing.by_block(np.maximum, weights, size), axis=-1)
    totals = reducing.by_block(np.add, weights, size).cumsum(-1) / running
    totals = np.where(reducing.by_block(np.add, weights, size) > 0, totals, 1)
    later = np.cumprod(totals[..., ::-1], axis=-1)[..., ::-1]
    return np.asarray(weights / reducing.spread(later, size, length))
