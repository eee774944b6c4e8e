"""What makes a factorisation right: its factors have their form, and give the input back."""

import numpy as np

from adump.kernels.expected import Unchecked
from adump.kernels.references.aten.linalg import packed
from adump.kernels.references.aten.linalg.problem import (
    Problem,
    Properties,
    Property,
    adjoint,
    diagonal,
    hermitian,
    norm,
    rule,
    transposed,
)
from adump.model.dtypes import Array

_NOT_THE_INPUT = "its factors do not multiply to its input"
_LARGEST_MULTIPLIER = 1.5  # with pivoting it is 1, or sqrt(2) for complex numbers
_MOST_EIGENVALUES = 128  # without its vector, each takes a singular value decomposition to check


@rule("linalg_qr qr")
def qr(problem: Problem) -> Properties:
    matrix, (q, r), tolerance = problem.inputs[0], problem.results, problem.direct
    yield Property(1, "its R is not upper triangular", np.tril(r, -1) == 0)
    if q.size:
        yield Property(0, "its Q is not orthonormal", problem.is_orthonormal(q, tolerance))
        yield Property(1, _NOT_THE_INPUT, problem.near(q @ r, matrix, tolerance * norm(matrix)))
    else:
        limit = 2 * tolerance * norm(matrix) ** 2
        gram = problem.near(adjoint(r) @ r, adjoint(matrix) @ matrix, limit)
        yield Property(1, "no orthonormal Q turns its R into its input", gram)


@rule("geqrf")
def packed_qr(problem: Problem) -> Properties:
    matrix, (factors, scales) = problem.inputs[0], problem.results
    lengths = 1 + np.square(np.abs(np.tril(factors, -1))).sum(-2)[..., : scales.shape[-1]]
    unitary = np.abs(np.abs(scales) ** 2 * lengths - 2 * scales.real) <= 4 * problem.direct
    yield Property(1, "its reflections are not orthogonal", unitary)
    product = packed.from_reflections(factors, scales)
    yield Property(0, _NOT_THE_INPUT, problem.near(product, matrix, problem.direct * norm(matrix)))


def _spectrum(problem: Problem, position: int, exact: Array, name: str) -> Property:
    """A small change of a matrix moves these values no further, so they are judged by value."""
    found, exact = problem.results[position][..., None], exact[..., None]
    near = problem.near(found, exact, problem.iterative * norm(exact))
    return Property(position, f"its {name} are not those of its input", near)


@rule("_linalg_svd linalg_svd svd")
def svd(problem: Problem) -> Properties:
    matrix, (u, values, vh), tolerance = problem.inputs[0], problem.results, problem.iterative
    if "some" in problem.arguments and vh.size:  # the older operator returns V itself
        vh = adjoint(vh)
    yield Property(1, "its singular values are not in order", np.diff(values, append=0) <= 0)
    yield _spectrum(problem, 1, np.linalg.svd(matrix, compute_uv=False), "singular values")
    if problem.flag("compute_uv", True):
        yield Property(0, "its U is not orthonormal", problem.is_orthonormal(u, tolerance))
        yield Property(
            2, "its V is not orthonormal", problem.is_orthonormal(adjoint(vh), tolerance)
        )
        count = values.shape[-1]
        product = u[..., :count] * values[..., None, :] @ vh[..., :count, :]
        yield Property(0, _NOT_THE_INPUT, problem.near(product, matrix, tolerance * norm(matrix)))


@rule("_linalg_eigh linalg_eigh")
def eigh(problem: Problem) -> Properties:
    matrix = hermitian(problem.inputs[0], problem.arguments["UPLO"].upper() == "U")
    (values, vectors), tolerance = problem.results, problem.iterative
    yield Property(0, "its eigenvalues are not in order", np.diff(values) >= 0)
    yield _spectrum(problem, 0, np.linalg.eigvalsh(matrix), "eigenvalues")
    if problem.flag("compute_v", True):
        orthonormal = problem.is_orthonormal(vectors, tolerance)
        yield Property(1, "its eigenvectors are not orthonormal", orthonormal)
        product = vectors * values[..., None, :] @ adjoint(vectors)
        yield Property(1, _NOT_THE_INPUT, problem.near(product, matrix, tolerance * norm(matrix)))


@rule("linalg_eig linalg_eigvals _linalg_eigvals")
def eig(problem: Problem) -> Properties:
    """Eigenvalues come in any order. Two traces show whether one stands in for another."""
    matrix, values, vectors = problem.inputs[0], problem.result(0), problem.result(1)
    count, size = matrix.shape[-1], norm(matrix)
    limit = problem.iterative * size
    first = np.abs(values.sum(-1) - diagonal(matrix).sum(-1)) <= limit * count**0.5
    squares = np.square(values).sum(-1) - (matrix * transposed(matrix)).sum((-2, -1))
    complete = first & (np.abs(squares) <= 2 * limit * size)
    yield Property(0, "its eigenvalues do not add up to the trace of its input", complete)
    if vectors.size:
        unit = np.abs(np.linalg.norm(vectors, axis=-2) - 1) <= problem.direct
        yield Property(1, "its eigenvectors do not have length 1", unit)
        residuals = np.linalg.norm(matrix @ vectors - vectors * values[..., None, :], axis=-2)
        fit = residuals <= limit[..., None]
        yield Property(1, "its eigenvectors do not belong to its eigenvalues", fit)
        return
    if count > _MOST_EIGENVALUES:
        raise Unchecked(f"it has more than {_MOST_EIGENVALUES} eigenvalues, and no eigenvectors")
    for value in np.moveaxis(values, -1, 0):
        shifted = matrix - value[..., None, None] * np.eye(count)
        singular = np.linalg.svd(shifted, compute_uv=False)[..., -1] <= limit
        yield Property(0, "its eigenvalues are not those of its input", singular)


@rule("cholesky linalg_cholesky linalg_cholesky_ex")
def cholesky(problem: Problem) -> Properties:
    upper, factor = problem.flag("upper"), problem.results[0]
    matrix, lower = hermitian(problem.inputs[0], upper), adjoint(factor) if upper else factor
    limit = problem.direct * norm(matrix)
    gave_up = problem.result(1) != 0 if problem.result(1).size else np.False_
    if gave_up.any():
        excused = ~gave_up | (np.linalg.eigvalsh(matrix)[..., 0] <= limit)
        yield Property(1, "it reports a failure for a positive definite matrix", excused)
    shaped = (np.triu(lower, 1) == 0).all((-2, -1)) & (diagonal(lower).real > 0).all(-1)
    yield Property(0, "it is not triangular with a positive diagonal", shaped | gave_up)
    yield Property(0, _NOT_THE_INPUT, problem.near(lower @ adjoint(lower), matrix, limit) | gave_up)


def lu_properties(problem: Problem, position: int, *matrices: Array) -> Properties:
    """For the packed factors at `position` and the pivots after them, of any of the `matrices`."""
    factors, pivots = problem.result(position), problem.result(position + 1)
    if not (factors.size and pivots.size):
        return
    inside = (pivots >= 1) & (pivots <= factors.shape[-2])
    yield Property(position + 1, "its pivots point outside its matrix", inside)
    if problem.flag("pivot", True):
        small = np.abs(np.tril(factors, -1)) <= _LARGEST_MULTIPLIER
        yield Property(position, "it did not choose the largest pivots", small)
    product, size = packed.from_lu(factors, pivots)
    fits = [problem.near(product, one, problem.direct * norm(size)).all() for one in matrices]
    yield Property(position, _NOT_THE_INPUT, any(fits))


def _check_pivoted(problem: Problem, upper: Array) -> None:
    if not problem.flag("pivot", True) and not (np.abs(diagonal(upper)) > 0).all():
        raise Unchecked("it met a zero pivot without pivoting, so its factors need not exist")


@rule("linalg_lu_factor linalg_lu_factor_ex _lu_with_info")
def packed_lu(problem: Problem) -> Properties:
    _check_pivoted(problem, problem.results[0])
    yield from lu_properties(problem, 0, problem.inputs[0])
    if problem.result(2).size:
        singular = (diagonal(problem.results[0]) == 0).any(-1)
        told = (problem.results[2] != 0) == singular
        yield Property(2, "its info does not say whether U has a zero on its diagonal", told)


@rule("linalg_lu")
def lu(problem: Problem) -> Properties:
    matrix, (order, lower, upper) = problem.inputs[0], problem.results
    _check_pivoted(problem, upper)
    shaped = (np.triu(lower) == np.eye(*lower.shape[-2:])).all()
    yield Property(1, "its L is not lower triangular with ones on its diagonal", shaped)
    yield Property(2, "its U is not upper triangular", np.tril(upper, -1) == 0)
    product, limit = lower @ upper, problem.direct * norm(np.abs(lower) @ np.abs(upper))
    if problem.flag("pivot", True):
        permutes = np.isin(order, (0, 1)).all() and problem.is_orthonormal(order, 0).all()
        yield Property(0, "its P is not a permutation", permutes)
        yield Property(1, "it did not choose the largest pivots", abs(lower) <= _LARGEST_MULTIPLIER)
        product = order @ product
    yield Property(2, _NOT_THE_INPUT, problem.near(product, matrix, limit))


@rule("linalg_ldl_factor linalg_ldl_factor_ex")
def ldl(problem: Problem) -> Properties:
    given, (factors, pivots) = problem.inputs[0], problem.results[:2]
    matrix = np.tril(given) + transposed(np.tril(given, -1))
    matrix = hermitian(given) if problem.flag("hermitian") else matrix
    inside = (np.abs(pivots) >= 1) & (np.abs(pivots) <= matrix.shape[-1])
    yield Property(1, "its pivots point outside its matrix", inside)
    blocks = pivots[pivots < 0]
    paired = np.array_equal(blocks[::2], blocks[1::2])
    yield Property(1, "its negative pivots do not come in equal pairs", paired)
    product, size = packed.from_ldl(problem, factors, pivots)
    yield Property(0, _NOT_THE_INPUT, problem.near(product, matrix, problem.direct * norm(size)))
    yield Property(0, "it is not lower triangular", np.triu(factors, 1) == 0)
    if problem.result(2).any():
        excused = (problem.results[2] == 0) | problem.is_singular(matrix)
        yield Property(2, "it reports a regular matrix as singular", excused)
