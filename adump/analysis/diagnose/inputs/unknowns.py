"""Running a call whose inputs are partly unknown, because the kernel read past their ends."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.linalg import norm

from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import NoPrediction, typical
from adump.model.dtypes import Array

Loaded = tuple[Array, Array]  # values, and which of them are known

_FEWEST_CLAIMED = 0.1  # of the wrong elements
_SPARE_DIMENSIONS = 4  # that a fit of the unknown values must leave, to test it by
_MOST_ABSORBED = 0.9
_MOST_PROJECTED = 1 << 16


def run_with_gaps(
    call: Call,
    loads: Mapping[int, Loaded],
    finish: Callable[[Array], Array] = lambda result: result,
    *,
    thorough: bool = False,
) -> Array:
    """The result, masked where it depends on unknown values.

    Memory past a buffer often holds zeros, so that is tried first. `thorough` goes on even if
    zeros bring the result no nearer.
    """

    def run(seed: int | None) -> Array:
        result = finish(call.run({slot: _filled(*load, seed) for slot, load in loads.items()}))
        if result.shape != call.shape:
            raise NoPrediction
        return result

    plain = run(None)
    if all(known.all() for _, known in loads.values()):
        return plain
    matches = call.near(plain, call.witnesses)
    nearer = norm(call.actual - plain) < 0.7 * norm(call.residual)
    if matches.all() and call.near(plain).all():
        return plain
    if not (matches.mean() >= _FEWEST_CLAIMED or nearer or thorough):
        return plain
    changes = [run(seed) - plain for seed in (0, 1)]
    gaps = np.any([~(np.abs(change) <= 1e-9 * call.scale) for change in changes], axis=0)
    if (call.bad & ~gaps).sum() >= _FEWEST_CLAIMED * call.bad.sum():
        return np.ma.masked_array(plain, gaps)
    return np.where(gaps, _projected(call, plain, changes, thorough), plain)


def _filled(values: Array, known: Array, seed: int | None) -> Array:
    if seed is None:
        return values
    if values.dtype.kind not in "fc":
        return np.where(known, values, values.max() if seed else values.flat[0])
    noise = np.random.default_rng(seed).normal(size=values.shape) * (typical(values) or 1) * 3
    return np.where(known, values, noise)


def _projected(call: Call, plain: Array, changes: list[Array], only_added: bool) -> Array:
    """Where unknown terms reach every output, as in a product, fit them by least squares.

    A few unknown rows of one factor can move the result only within a small subspace. Unless they
    are `only_added` to the right terms, the error must not lie within that subspace already.
    """
    rest = call.actual - plain
    if not plain.any() or plain.size > _MOST_PROJECTED or not np.isfinite([rest, *changes]).all():
        raise NoPrediction
    for axis in range(plain.ndim) if plain.ndim > 1 else ():
        *moves, wanted = (
            np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in (*changes, rest)
        )
        basis, sizes, _ = np.linalg.svd(np.concatenate(moves, axis=1), full_matrices=False)
        basis = basis[:, sizes > 1e-9 * sizes[0]]
        reached = int(np.count_nonzero(np.abs(basis).max(axis=1, initial=0) > 1e-6))
        # A fit that could stand in for the known terms too would prove nothing.
        tested = [plain] if only_added else [plain, call.residual]
        rows = (np.moveaxis(a, axis, 0).reshape(wanted.shape) for a in tested)
        if any(norm(basis.conj().T @ a) > _MOST_ABSORBED * norm(a) for a in rows):
            continue
        if basis.shape[1] <= min(reached, wanted.shape[1]) - _SPARE_DIMENSIONS:
            fitted = (basis @ (basis.conj().T @ wanted)).reshape(np.moveaxis(rest, axis, 0).shape)
            predicted = plain + np.moveaxis(fitted, 0, axis)
            if call.near(predicted, call.witnesses).all():
                return np.asarray(predicted)
    raise NoPrediction
