"""The matrices that LAPACK's packed factors stand for, each with the size of its terms."""

import numpy as np

from adump.kernels.references.aten.linalg.problem import Problem
from adump.model.dtypes import Array


def from_lu(packed: Array, pivots: Array) -> tuple[Array, Array]:
    """P L U, and the same over absolute values."""
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    lower = np.tril(packed[..., :count], -1) + np.eye(rows, count)
    upper = np.triu(packed[..., :count, :])
    product = lower @ upper
    for batch in np.ndindex(packed.shape[:-2]):
        for row, other in reversed(list(enumerate(pivots[batch].astype(int) - 1))):
            product[batch][[row, other]] = product[batch][[other, row]]
    return product, np.abs(lower) @ np.abs(upper)


def from_ldl(problem: Problem, packed: Array, pivots: Array) -> tuple[Array, Array]:
    """L D L', and the same over absolute values."""
    product, size = np.zeros_like(packed), np.zeros(packed.shape)
    for batch in np.ndindex(packed.shape[:-2]):
        swaps = pivots[batch].astype(int)
        product[batch] = _one_ldl(packed[batch], swaps, problem.flag("hermitian"))
        size[batch] = _one_ldl(np.abs(packed[batch]), swaps, False)
    return product, size


def _one_ldl(packed: Array, pivots: Array, conjugate: bool) -> Array:
    """Undo the elimination from its last step. Two negative pivots mark a 2 by 2 block of D."""

    def mirrored(part: Array) -> Array:
        return part.T.conj() if conjugate else part.T

    matrix, stop = np.zeros_like(packed), len(packed)
    while stop > 0:
        start = max(stop - 2, 0) if pivots[stop - 1] < 0 else stop - 1
        here, rest = slice(start, stop), slice(stop, None)
        block = np.tril(packed[here, here]) + mirrored(np.tril(packed[here, here], -1))
        matrix[here, here], matrix[rest, here] = block, packed[rest, here] @ block
        matrix[here, rest] = mirrored(matrix[rest, here])
        matrix[rest, rest] += matrix[rest, here] @ mirrored(packed[rest, here])
        pair = [stop - 1, abs(pivots[stop - 1]) - 1]
        matrix[pair] = matrix[pair[::-1]]
        matrix[:, pair] = matrix[:, pair[::-1]]
        stop = start
    return matrix


def from_reflections(packed: Array, scales: Array) -> Array:
    """Q R, where Q is the product of the reflections stored below the diagonal."""
    product = np.triu(packed)
    for column in reversed(range(scales.shape[-1])):
        vector = packed[..., column:, column, None].copy()
        vector[..., 0, :] = 1
        along = np.swapaxes(vector.conj(), -1, -2) @ product[..., column:, :]
        product[..., column:, :] -= scales[..., column, None, None] * vector * along
    return product
