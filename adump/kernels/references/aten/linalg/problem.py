"""A recorded factorisation or solve as NumPy matrices, and how near two matrices must be."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adump.model.dtypes import Array, Precision

# Errors in units of roundoff, against Frobenius norms, for n rows or columns. Elimination and
# reflections may err by 8 + 4 sqrt(n). Iterations, such as Jacobi's on a GPU, by 32 + 4 n.
_DIRECT_BASE, _DIRECT_PER_ROOT = 8, 4
_ITERATIVE_BASE, _ITERATIVE_PER_ROW = 32, 4


class Property(NamedTuple):
    result: int  # the position of the result that is blamed
    otherwise: str  # what is wrong if it does not hold
    holds: Array | np.bool_ | bool


Properties = Iterator[Property]


@dataclass(frozen=True)
class Problem:
    inputs: list[Array]  # the tensor arguments in order, widened
    arguments: dict[str, Any]
    results: list[Array]
    precision: Precision

    def result(self, position: int) -> Array:
        """Empty if the operator has none there."""
        return self.results[position] if position < len(self.results) else np.zeros(0)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.arguments.get(name, default))

    @property
    def _unit(self) -> float:
        """A complex product rounds more often, and in float64 our own check errs as much again."""
        twice = self.precision.bits >= 64 or self.inputs[0].dtype.kind == "c"
        return self.precision.unit * (2 if twice else 1)

    @property
    def direct(self) -> float:
        longest = max(self.inputs[0].shape[-2:])
        return self._unit * (_DIRECT_BASE + _DIRECT_PER_ROOT * math.sqrt(longest))

    @property
    def iterative(self) -> float:
        longest: int = max(self.inputs[0].shape[-2:])
        return self._unit * (_ITERATIVE_BASE + _ITERATIVE_PER_ROW * longest)

    def near(self, one: Array, other: Array, limit: Array | float) -> Array:
        """For each matrix of a batch. A NaN is near nothing."""
        underflow = self.precision.tiny * max(one.shape[-2:])
        error = norm(one - other)
        return np.asarray((error <= limit + underflow) & np.isfinite(error))

    def is_orthonormal(self, columns: Array, tolerance: float) -> Array:
        """A product of two factors has twice their error."""
        count = columns.shape[-1]
        return self.near(adjoint(columns) @ columns, np.eye(count), 2 * tolerance * count**0.5)

    def is_singular(self, matrix: Array) -> Array:
        values = np.linalg.svd(matrix, compute_uv=False)
        return np.asarray(values[..., -1] <= self.direct * norm(matrix))


Rule = Callable[[Problem], Properties]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register the properties of some operators, with the composite ones that return the same."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def norm(matrices: Array) -> Array:
    """The Frobenius norm of each, without overflow."""
    sizes = np.abs(matrices)
    largest = sizes.max((-2, -1), keepdims=True, initial=0)
    scaled = sizes / np.where(largest > 0, largest, 1)
    return np.asarray(np.sqrt(np.square(scaled).sum((-2, -1))) * largest[..., 0, 0])


def transposed(matrices: Array) -> Array:
    return np.swapaxes(matrices, -1, -2)


def adjoint(matrices: Array) -> Array:
    return transposed(matrices).conj()


def diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, 0, -2, -1)


def hermitian(matrices: Array, upper: bool = False) -> Array:
    """The whole matrix that one triangle stands for."""
    below = np.tril(adjoint(matrices) if upper else matrices, -1)
    return np.asarray(below + adjoint(below) + np.eye(below.shape[-1]) * matrices.real)
