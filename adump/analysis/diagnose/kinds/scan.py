"""Scans: running sums, products and maxima, and the recurrence h[t] = a[t] * h[t - 1] + x[t]."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.diagnose import indexing, rounding
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis
from adump.analysis.diagnose.kinds import reducing
from adump.analysis.diagnose.kinds.steps import Steps, is_formula, slips
from adump.model import dtypes
from adump.model.dtypes import Array

KIND = "wrong carry"
_NEUTRAL: dict[np.ufunc, float] = {**reducing.NEUTRAL, np.logaddexp: -np.inf}
_MOST_BLOCKS = 128
_WARP = 32


class _Block(NamedTuple):
    """What a kernel has at hand when it passes on the carry. Each has a last axis."""

    carry: Array  # that came in
    values: Array
    local: Array  # the scan of the block alone
    result: Array


_CARRIES: dict[str, Callable[[_Block], Array]] = {
    "is lost, so the scan restarts": lambda b: b.carry,
    "is replaced by the block's own total, so earlier blocks are missing": lambda b: b.local[
        ..., -1:
    ],
    "lacks the block's last element (exclusive, off by one)": lambda b: b.result[..., -2:-1],
    "is taken from the block's first lane, not its last": lambda b: b.result[..., :1],
    "is the block's last input, not its last result": lambda b: b.values[..., -1:],
    "adds only the block's last input, not its total": lambda b: b.carry + b.values[..., -1:],
    "is added to a result that holds it already, so it counts twice": lambda b: (
        b.carry + b.result[..., -1:]
    ),
    "adds the sum of the block's scan, not its last element": lambda b: (
        b.carry + b.local.sum(-1, keepdims=True)
    ),
    "counts the block's last element twice": lambda b: b.result[..., -1:] + b.values[..., -1:],
    "is not decayed from one block to the next": lambda b: b.carry + b.local[..., -1:],
}


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    full = [x for x in call.operands if x.shape == call.shape and x.values.dtype.kind != "c"][:2]
    flags = False, True
    for x in full:
        decays = [None, *(other.slot for other in call.floats if other is not x)]
        for axis, backwards, exclusive in itertools.product(x.long_axes(), flags, flags):
            forms = [_Scan(x.slot, axis, how, None, backwards, exclusive) for how in _NEUTRAL]
            forms += [_Scan(x.slot, axis, np.add, a, backwards, exclusive) for a in decays[1:3]]
            for form in forms:
                if is_formula(call, form):
                    yield from slips(call, form)
                    return


@dataclass(frozen=True)
class _Scan:
    x: int
    axis: int
    how: np.ufunc
    decay: int | None
    backwards: bool
    exclusive: bool

    def _scanned(self, values: Array, decay: Array | None) -> Array:
        if decay is None:
            return np.asarray(self.how.accumulate(values, axis=-1))
        return self._in_steps(values, decay, values.shape[-1])

    def _in_steps(self, values: Array, decay: Array | None, reach: int) -> Array:
        """By doubling, until each element holds the last `reach`."""
        values, gain, step = values.copy(), None if decay is None else decay.copy(), 1
        while step < reach:
            earlier = values[..., :-step] * (1 if gain is None else gain[..., step:])
            values[..., step:] = self.how(values[..., step:], earlier)
            if gain is not None:
                gain[..., step:] = gain[..., step:] * gain[..., :-step]
            step *= 2
        return values

    def _by_warps(self, values: Array, with_previous: bool) -> Array:
        cuts = range(_WARP, values.shape[-1], _WARP)
        alone = [self._scanned(warp, None) for warp in np.split(values, cuts, axis=-1)]
        if with_previous:
            alone[1:] = [self.how(own, last[..., -1:]) for last, own in itertools.pairwise(alone)]
        return np.concatenate(alone, axis=-1)

    def __call__(self, call: Call, steps: Steps) -> Array:
        backwards = self.backwards != steps.slip("wrong step", "the scan runs in reverse")
        way = -1 if backwards else 1
        others = [(at, at) for at in range(len(call.shape)) if at != self.axis]
        text = f"the scan runs along axis {{}}, not {self.axis}"
        axis = steps.choice("wrong axis", text, lambda: others)
        axis = self.axis if axis is None else axis

        def lines(slot: int) -> Array:
            values = np.broadcast_to(call.inputs[slot].values.astype(float), call.shape)
            return np.moveaxis(values, axis, -1)[..., ::way]

        x, decay = lines(self.x), None if self.decay is None else lines(self.decay)
        if decay is not None and steps.slip(
            "wrong step", "the decay also multiplies the new input"
        ):
            x = x * decay
        result = self._by_blocks(steps, x, decay)
        rows = math.prod(x.shape[:-1])
        text = "the carry is {}"
        if carry := steps.choice("accumulated", text, lambda: reducing.carries(rows, x.shape[:-1])):
            totals = result[..., -1:]
            earlier = carry(self.how, totals)
            undo = np.divide if self.how is np.multiply else np.subtract
            result = self.how(result, undo(earlier, totals))
        other = "inclusive, not exclusive" if self.exclusive else "exclusive: each lacks its own"
        if self.exclusive != steps.slip("wrong step", f"the scan is {other} element"):
            first = np.full_like(result[..., :1], _NEUTRAL[self.how])
            result = np.concatenate([first, result[..., :-1]], axis=-1)
        return np.moveaxis(result[..., ::way], -1, axis)

    def _by_blocks(self, steps: Steps, x: Array, decay: Array | None) -> Array:
        length = x.shape[-1]
        sizes = [n for n in indexing.tiles(length) if length <= _MOST_BLOCKS * n]
        passed, size = None, 0
        for text, rule in _CARRIES.items():
            if found := steps.sized(KIND, f"the carry between blocks of {{}} {text}", sizes):
                passed, size = rule, found
        narrow = ""
        for name in ("bfloat16", "float16"):
            text = f"{rounding.PREFIX}the accumulator is {name}, rounded every {{}}"
            if found := steps.sized(rounding.KIND, text, [*sizes, 1] if length <= 4096 else sizes):
                narrow, size = name, found
        ways = {
            "short": "the scan within blocks of {} is one step short, so far terms are missing",
            "undecayed": "the state (carry) that enters each block of {} is not decayed",
            "once": "the state (carry) that enters each block of {} is decayed only once",
            "late": "the decay of the state (carry) that enters each block of {} is one step short",
            "first": "the carry is added only to the first element of each block of {}",
            "added": "the carry into each block of {} is added, whatever the scan's operation",
            "warps": "the totals of the warps (32 lanes) within each block of {} are not carried",
            "next warp": "each warp (32 lanes) in a block of {} gets only the previous one's total",
            "own": "the carry of each block of {} is updated before its use: it includes the block",
        }
        chosen = ""
        for way, text in ways.items():
            if (decay is not None or "decay" not in text) and (
                found := steps.sized(KIND, text, sizes)
            ):
                chosen, size = way, found
        if not size:
            return self._scanned(x, decay)
        carry, parts = np.full_like(x[..., :1], _NEUTRAL[self.how]), []
        for start in range(0, length, size):
            values = x[..., start : start + size]
            factors = None if decay is None else decay[..., start : start + size]
            short = chosen == "short"
            local = (
                self._in_steps(values, factors, size // 2)
                if short
                else self._scanned(values, factors)
            )
            gain: Array | float = 1.0
            if factors is not None and chosen != "undecayed":
                gain = factors[..., :1] if chosen == "once" else factors.cumprod(-1)
                gain = gain / factors if chosen == "late" else gain
            result = self.how(local, carry * gain)
            shown = result
            if chosen == "first":
                shown = np.concatenate([result[..., :1], local[..., 1:]], axis=-1)
            if chosen == "added" and start:
                shown = result = local + carry
            if "warp" in chosen and factors is None:
                shown = self.how(self._by_warps(values, chosen == "next warp"), carry)
            if chosen == "own":
                shown = self.how(local, result[..., -1:])
            parts.append(dtypes.round_to(shown, narrow) if narrow and size == 1 else shown)
            carry = passed(_Block(carry, values, local, result)) if passed else result[..., -1:]
            carry = dtypes.round_to(carry, narrow) if narrow else carry
        return np.concatenate(parts, axis=-1)
