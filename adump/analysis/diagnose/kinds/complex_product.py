"""Products of complex numbers, as the four real products that a kernel makes of each."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.model.dtypes import Array

KIND = "wrong complex product"
_MOST_TERMS = 8
_PARTS = ("re", "im")
_RIGHT = np.array([[1, 0, 0, -1], [0, 1, 1, 0]])  # each part of the result, from the four products


def _products(slots: tuple[int, int], call: Call) -> Array:
    a, b = (call.inputs[slot].values for slot in slots)
    pairs = itertools.product((a.real, a.imag), (b.real, b.imag))
    found = [call.run({slots[0]: x + 0j, slots[1]: y + 0j}) for x, y in pairs]
    return np.array(found).real


def _predict(slots: tuple[int, int], weights: Array, call: Call) -> Array:
    real, imaginary = np.tensordot(weights, _products(slots, call), 1)
    return np.asarray(real + 1j * imaginary)


def _in_place(slots: tuple[int, int], axis: int, call: Call) -> Array:
    a, b = (call.inputs[slot].values for slot in slots)
    imaginary = _products(slots, call)[1]
    for at in range(a.shape[axis]):
        only = a * (np.arange(a.shape[axis]) == at).reshape(-1, *[1] * (a.ndim - axis - 1))
        factor = call.run({slots[0]: only, slots[1]: np.ones_like(b)})
        imaginary = imaginary + factor.imag * call.run({slots[0]: only}).real
    return np.asarray(call.expected.real + 1j * imaginary)


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    factors = [x for x in call.floats if x.values.dtype.kind == "c"]
    if len(factors) != 2 or call.actual.dtype.kind != "c" or not np.isfinite(call.actual).all():
        return
    slots = factors[0].slot, factors[1].slot
    if not call.gives(_predict(slots, _RIGHT, call)):
        raise NoPrediction
    for one, other in itertools.permutations(factors):
        text = (
            "the complex product is computed in place: the imaginary part uses the new real "
            f"part, which has overwritten re({other.name})"
        )
        for axes in itertools.product(one.long_axes(), other.long_axes()):
            if one.shape[axes[0]] == other.shape[axes[1]] <= _MOST_TERMS:
                predict = partial(_in_place, (one.slot, other.slot), axes[0])
                yield Hypothesis(KIND, text, predict)
    columns, got = _products(slots, call)[:, call.bad].T, call.actual[call.bad]
    if not np.isfinite(columns).all():
        return
    weights = np.rint(np.linalg.lstsq(columns, np.stack([got.real, got.imag], 1))[0].T)
    # Weights of rank one, as complex numbers, change a factor or the result, which is said better.
    if np.abs(np.linalg.det((weights[0] + 1j * weights[1]).reshape(2, 2))) < 0.5:
        return
    terms = [f"{p}({factors[0].name})*{q}({factors[1].name})" for p in _PARTS for q in _PARTS]
    told = []
    for part, found, right in zip(("real", "imaginary"), weights, _RIGHT, strict=True):
        for number, (term, weight, due) in enumerate(zip(terms, found, right, strict=True)):
            term = f"the cross term {term}" if number in (1, 2) else term
            if weight == 0 != due:
                told.append(f"the {part} part lacks {term}")
            elif weight == -due != 0:
                told.append(f"the {part} part has the wrong sign on {term}")
            elif weight != due:
                told.append(f"the {part} part has {weight:+g} times {term}")
    text = f"the complex product is wrong: {'; '.join(told)}"
    yield Hypothesis(KIND, text, partial(_predict, slots, weights))
