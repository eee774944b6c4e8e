"""Integers that are rounded from floats. At the edge of a step, either neighbour may be right."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np

from adump.kernels.bounds.allowance import SINGLE
from adump.kernels.references.inputs import Convert, nudged, widened
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor

TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")

_TIP = 2.0**-36  # far below a rounding of float32, and far above one of float64
# Each change to an input that tips all of its ties one way, by the words for that way.
TIE_RULES: dict[str, Callable[[Array], Array]] = {
    "away from zero, as by C's roundf": lambda x: x * (1 + _TIP),
    "towards zero": lambda x: x * (1 - _TIP),
    "up, as by floor(x + 0.5)": lambda x: x + _TIP * np.abs(x),
    "down": lambda x: x - _TIP * np.abs(x),
}
_ROUNDINGS = 8  # of float32, by which an input is moved at the most
_TRIES = 24  # each tips a tie with a chance of one half


def either_side(op: Operator, run: Callable[[Convert], Array], given: Array, exact: Array) -> Array:
    """`exact`, with the kernel's values wherever a few roundings of the inputs would give them.

    A kernel that breaks every tie by another rule than the reference's gets no such allowance.
    """
    sources = [t for t in op.inputs if dtypes.is_floating(t.dtype_name) and t.size == exact.size]
    given = dtypes.widen(given)
    if not sources or np.abs(given.astype(np.int64) - exact).max() > 1:
        return exact
    random = np.random.default_rng(0)

    def shaken(values: Array) -> Array:
        return values * (1 + random.uniform(-_ROUNDINGS, _ROUNDINGS, values.shape) * SINGLE.unit)

    with contextlib.suppress(AdumpError):  # the changed inputs are outside its domain
        rules = (partial(_tipped, t, rule) for t in sources for rule in TIE_RULES.values())
        if any(np.array_equal(run(convert), given) for convert in rules):
            return exact
        for _ in range(_TRIES):
            exact = np.where(run(nudged(shaken)) == given, given, exact)
            if np.array_equal(exact, given):
                break
    return exact


def _tipped(source: Tensor, rule: Callable[[Array], Array], tensor: Tensor) -> Array:
    return np.asarray(rule(widened(tensor))) if tensor is source else widened(tensor)
