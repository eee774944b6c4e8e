"""How far an operator's exact results move when its inputs move by a rounding error.

That is the error which the problem itself allows, whatever kernel computes it. It is measured by
running the reference on nudged inputs, so it needs no knowledge of the operator.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from adump.kernels.bounds.tolerances import typical_magnitude
from adump.kernels.expected import Unchecked, Violation
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.tensor import Tensor

Nudge = Callable[[Array], Array]  # returns a changed copy of one floating input, in float64
Arrays = Mapping[Any, Array]
Signs = Callable[[np.random.Generator, Shape], Array]

# Small enough to be linear, and large enough to survive a reference that uses float32 inside.
_STEP = 2.0**-20
# A result that moves this many times more than its inputs may have jumped, as `mask == 1` does.
_SUSPICIOUS = 32
_FINER = 256
_COARSE_STEP = 2.0**-3  # a product of two nudged factors is still linear to an eighth
_FEWEST_MOVED = 64  # outputs, for their share to be known well


def _scattered(random: np.random.Generator, shape: Shape) -> Array:
    size = math.prod(shape)
    bits = np.unpackbits(random.integers(0, 256, -(-size // 8), np.uint8), count=size)
    return (bits.view(np.int8) * 2 - 1).reshape(shape)


def _in_halves(chance: float, random: np.random.Generator, shape: Shape) -> Array:
    """One sign for a long stretch of each axis. A sum then moves by its partial sums."""
    signs = np.ones((), np.int8)
    for length in shape:
        cut = random.uniform(0.25, 0.75) * length if random.random() < chance else length
        signs = np.multiply.outer(signs, np.where(np.arange(length) < cut, 1, -1).astype(np.int8))
    return signs


def _few(share: float, random: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(random.random(shape, np.float32) < share)


class Sensitivity:
    """Each result's movement for a relative change of 1 in the inputs. `refine` improves it.

    `scattered` is the RMS for independent signs: for a sum, the L2 norm of its terms. `coherent` is
    the most seen for signs that change seldom: for a sum, the size of its partial sums.
    """

    def __init__(self, exact: Arrays, run: Callable[[Nudge], Arrays]) -> None:
        self._exact, self._run = exact, run
        self._spare_integers = False
        self.rounds = 0
        self.scattered: dict[Hashable, Array] = {}
        self.coherent: dict[Hashable, Array] = {}

    def refine(self, coherent: bool) -> None:
        self.rounds += 1
        for key, moved in self._smooth_movement(_scattered).items():
            moved = moved / math.sqrt(self.rounds)
            if key in self.scattered:
                moved = np.hypot(self.scattered[key] * math.sqrt(1 - 1 / self.rounds), moved)
            self.scattered[key] = np.asarray(moved)
        halves = partial(
            _in_halves, 1 if self.rounds == 1 else 0.7
        )  # the chance that an axis is cut
        for key, moved in self._smooth_movement(halves).items() if coherent else ():
            self.coherent[key] = np.asarray(np.maximum(self.coherent.get(key, 0), moved))

    def is_linear(self, key: Hashable) -> bool:
        """Whether a large nudge moves a result in the same proportion as a small one."""
        small, large = (self._movement(_scattered, step).get(key) for step in (_STEP, _COARSE_STEP))
        if small is None or large is None:
            return False
        return bool(np.linalg.norm(large - small) <= 2 * _COARSE_STEP * np.linalg.norm(small))

    def inputs_per_element(self, key: Hashable, at_most: int) -> float:
        """About how many input elements each element of a result depends on.

        If a share p of the inputs is nudged, one that depends on n stays with a chance of e^-pn.
        """
        live = np.isfinite(self._exact[key]) & (self._exact[key] != 0)
        share, total = 1 / at_most, int(np.count_nonzero(live))
        while share < 1 and total:
            if (moved := self._movement(partial(_few, share), _STEP).get(key)) is None:
                break
            count = int(np.count_nonzero(moved[live]))
            if count >= min(_FEWEST_MOVED, total / 4):
                return min(-math.log1p(-count / (total + 1)) / share, at_most)
            share *= max(min(_FEWEST_MOVED, total) / (count + 1), 2)
        return max(1 / share, 1)

    def _smooth_movement(self, signs: Signs) -> dict[Hashable, Array]:
        """A jump is no sensitivity: inputs are exact, so a kernel has no excuse to cross one."""
        found = self._movement(signs, _STEP)
        if not any(
            moved.max(initial=0) > _SUSPICIOUS * typical_magnitude(Tensor.of(self._exact[key]))
            for key, moved in found.items()
        ):
            return found
        finer = self._movement(signs, _STEP / _FINER)
        jumps = {key: finer.get(key, 0) > found[key] * _FINER / 4 for key in found}
        if not self._spare_integers and any(jumped.any() for jumped in jumps.values()):
            self._spare_integers = True  # they are likely masks, indices or exponents
            return self._smooth_movement(signs)
        return {key: np.where(jumps[key], 0, moved) for key, moved in found.items()}

    def _movement(self, signs: Signs, step: float) -> dict[Hashable, Array]:
        random = np.random.default_rng(self.rounds)

        def nudge(values: Array) -> Array:
            change = signs(random, values.shape) * step
            if self._spare_integers:
                change = change * (values != np.round(values))
            change += 1
            return np.asarray(values * change)

        try:
            results = self._run(nudge)
        except (Unchecked, Violation, AdumpError):  # the nudged inputs are outside its domain
            return {}
        found = {}
        for key, exact in self._exact.items():
            if key in results and results[key].shape == exact.shape and exact.dtype.kind in "fc":
                moved = np.abs(results[key] - exact) / step
                finite = np.isfinite(moved)
                found[key] = np.asarray(moved) if finite.all() else np.where(finite, moved, 0)
        return found
