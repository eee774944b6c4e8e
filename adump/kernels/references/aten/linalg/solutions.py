"""What makes a solution right: a small residual, or a value as near as its condition allows."""

import numpy as np

from adump.kernels.expected import Unchecked
from adump.kernels.references.aten.linalg import packed
from adump.kernels.references.aten.linalg.factors import lu_properties
from adump.kernels.references.aten.linalg.problem import (
    Problem,
    Properties,
    Property,
    adjoint,
    hermitian,
    norm,
    rule,
    transposed,
)
from adump.model.dtypes import Array

_RESIDUAL = "its result does not solve its system"


def _solves(
    problem: Problem, matrix: Array, solution: Array, right: Array, size: Array | None = None
) -> Array:
    """For each system: whether every column solves one that is within rounding of the given one."""
    if not problem.flag("left", True):
        matrix, solution, right = map(transposed, (matrix, solution, right))
    if not np.isfinite(solution).all() and problem.is_singular(matrix).any():
        raise Unchecked("its matrix is singular to working precision")

    def columns(matrices: Array) -> Array:
        return transposed(matrices)[..., None]

    terms = norm(matrix if size is None else size)[..., None]
    limit = terms * (problem.direct * norm(columns(solution)) + problem.precision.tiny)
    return np.asarray(problem.near(columns(matrix @ solution), columns(right), limit).all(-1))


def _unless_singular(problem: Problem, matrix: Array, info: Array, position: int) -> Properties:
    if info.any():
        excused = (info == 0) | problem.is_singular(matrix)
        yield Property(position, "it reports a regular matrix as singular", excused)
        raise Unchecked("its matrix is singular to working precision")


def _as_matrices(matrix: Array, solution: Array, right: Array) -> tuple[Array, Array]:
    vectors = right.ndim == 1 or (right.ndim == matrix.ndim - 1 and solution.ndim == right.ndim)
    return (solution[..., None], right[..., None]) if vectors else (solution, right)


@rule("_linalg_solve_ex linalg_solve linalg_solve_ex")
def solve(problem: Problem) -> Properties:
    matrix, last = problem.inputs[0], len(problem.results) - 1
    if last:
        yield from _unless_singular(problem, matrix, problem.results[last], last)
    solution, right = _as_matrices(matrix, problem.results[0], problem.inputs[1])
    yield Property(0, _RESIDUAL, _solves(problem, matrix, solution, right))
    yield from lu_properties(problem, 1, matrix, transposed(matrix))


def _inverts(problem: Problem, matrix: Array) -> Property:
    """An algorithm makes the residual small on one side, and it may be either."""
    found, identity = problem.results[0], np.eye(matrix.shape[-1])
    holds = _solves(problem, matrix, found, identity)
    limit = problem.direct * norm(matrix) * norm(found) / len(identity) ** 0.5
    holds |= problem.near(found @ matrix, identity, limit)
    return Property(0, "its result is not the inverse of its matrix", holds)


@rule("inverse linalg_inv linalg_inv_ex")
def inverse(problem: Problem) -> Properties:
    yield from _unless_singular(problem, problem.inputs[0], problem.result(1), 1)
    yield _inverts(problem, problem.inputs[0])


def _from_cholesky(problem: Problem, factor: Array) -> Array:
    lower = np.tril(adjoint(factor) if problem.flag("upper") else factor)
    return lower @ adjoint(lower)


@rule("cholesky_inverse")
def cholesky_inverse(problem: Problem) -> Properties:
    yield _inverts(problem, _from_cholesky(problem, problem.inputs[0]))


@rule("cholesky_solve")
def cholesky_solve(problem: Problem) -> Properties:
    right, factor = problem.inputs[:2]
    matrix = _from_cholesky(problem, factor)
    yield Property(0, _RESIDUAL, _solves(problem, matrix, problem.results[0], right))


@rule("linalg_solve_triangular triangular_solve")
def triangular_solve(problem: Problem) -> Properties:
    older = "transpose" in problem.arguments
    given, right = problem.inputs[1::-1] if older else problem.inputs[:2]
    matrix = np.triu(given) if problem.flag("upper") else np.tril(given)
    if problem.flag("unitriangular"):
        matrix = np.where(np.eye(matrix.shape[-1], dtype=bool), 1, matrix)
    matrix = transposed(matrix) if problem.flag("transpose") else matrix
    yield Property(0, _RESIDUAL, _solves(problem, matrix, problem.results[0], right))
    if problem.result(1).size:
        yield Property(1, "its copy of the matrix differs", problem.results[1] == given)


@rule("linalg_lu_solve")
def lu_solve(problem: Problem) -> Properties:
    factors, pivots, right = problem.inputs[:3]
    matrix, size = packed.from_lu(factors, pivots)
    matrix = adjoint(matrix) if problem.flag("adjoint") else matrix
    yield Property(0, _RESIDUAL, _solves(problem, matrix, problem.results[0], right, size))


@rule("linalg_ldl_solve")
def ldl_solve(problem: Problem) -> Properties:
    factors, pivots, right = problem.inputs[:3]
    matrix, size = packed.from_ldl(problem, factors, pivots)
    yield Property(0, _RESIDUAL, _solves(problem, matrix, problem.results[0], right, size))


def _log_determinant(problem: Problem) -> tuple[Array, Array, Array, Array]:
    """The sign and the logarithm; the most that rounding can make of it, and how far up that is."""
    matrix = problem.inputs[0]
    values = np.linalg.svd(matrix, compute_uv=False)
    moved = problem.direct * values[..., :1]
    sign, logarithm = np.linalg.slogdet(matrix)
    rise = np.nan_to_num(np.log1p(moved / values), posinf=np.inf).sum(-1)
    return sign, logarithm, np.log(values + moved).sum(-1), rise


@rule("_linalg_det det linalg_det")
def determinant(problem: Problem) -> Properties:
    matrix, found, precision = problem.inputs[0], problem.results[0], problem.precision
    sign, logarithm, most, rise = _log_determinant(problem)
    exact = sign * np.exp(logarithm)
    limit = np.exp(most) * -np.expm1(-rise) + precision.tiny
    limit += np.nan_to_num(np.finfo(float).eps * np.abs(logarithm * exact))  # our own exp and log
    overflows = (np.exp(most) > precision.largest) & np.isinf(found)
    overflows &= (rise > 1) | (np.sign(found.real) == np.sign(sign.real))
    right = overflows | ((np.abs(found - exact) <= limit) & np.isfinite(found))
    yield Property(0, "its result is not the determinant of its input", right)
    yield from lu_properties(problem, 1, matrix, transposed(matrix))


@rule("_linalg_slogdet linalg_slogdet slogdet")
def log_determinant(problem: Problem) -> Properties:
    matrix, (found_sign, found) = problem.inputs[0], problem.results[:2]
    sign, logarithm, most, rise = _log_determinant(problem)
    # Each factor's logarithm is rounded, and so is their sum.
    terms = np.abs(np.log(np.linalg.svd(matrix, compute_uv=False)))
    rounding = problem.direct * (1 + np.nan_to_num(terms, posinf=0).sum(-1))
    fall = np.where(rise < np.log(2), -np.log1p(-np.expm1(rise)), np.inf)
    right = (found <= most + rounding) & (found >= logarithm - fall - rounding)
    yield Property(1, "its result is not the logarithm of the determinant", right)
    turned = np.abs(found_sign - sign) <= np.minimum(fall + problem.direct, 2)
    yield Property(0, "its sign is not the determinant's", turned)
    yield from lu_properties(problem, 2, matrix, transposed(matrix))


def _pseudoinverse(
    problem: Problem, matrix: Array, relative: Array | float, absolute: Array | float = 0.0
) -> tuple[Array, Array, Array]:
    """With the singular values, and which of them count."""
    u, values, vh = np.linalg.svd(matrix, full_matrices=False)
    cutoff = np.maximum(np.asarray(relative) * values[..., 0], absolute)[..., None]
    kept = values > cutoff
    blur = 2 * problem.precision.unit * values[..., :1]
    if (kept & (values <= cutoff + blur)).any():
        raise Unchecked("a singular value is within rounding of the cutoff, so its rank is open")
    inverted = np.where(kept, 1 / values, 0)
    return adjoint(vh) * inverted[..., None, :] @ adjoint(u), values, kept


def _default_cutoff(problem: Problem) -> float:
    return 2 * problem.precision.unit * int(max(problem.inputs[0].shape[-2:]))


def _condition(values: Array, kept: Array) -> Array:
    return np.asarray(np.where(kept, values[..., :1] / values, 1).max(-1))


@rule("linalg_pinv pinverse")
def pseudoinverse(problem: Problem) -> Properties:
    matrix, given = problem.inputs[0], problem.arguments
    matrix = hermitian(matrix) if problem.flag("hermitian") else matrix
    absolute = np.asarray(0.0 if given.get("atol") is None else given["atol"], float)
    relative = given.get("rtol", given.get("rcond"))
    if relative is None:
        relative = np.where(absolute > 0, 0, _default_cutoff(problem))
    exact, values, kept = _pseudoinverse(problem, matrix, np.asarray(relative, float), absolute)
    limit = problem.iterative * _condition(values, kept) * norm(exact)
    yield from _by_value(problem, problem.results[0], exact, limit, "the pseudoinverse")


def _by_value(problem: Problem, found: Array, exact: Array, limit: Array, name: str) -> Properties:
    if (limit > norm(exact) / 2).any():
        raise Unchecked("it is so ill-conditioned that nearly any result would pass")
    yield Property(0, f"its result is not {name}", problem.near(found, exact, limit))


@rule("linalg_lstsq")
def least_squares(problem: Problem) -> Properties:
    matrix, cutoff = problem.inputs[0], problem.arguments["rcond"]
    found, right = _as_matrices(matrix, problem.results[0], problem.inputs[1])
    if cutoff is None or cutoff < 0:
        cutoff = _default_cutoff(problem) if cutoff is None else problem.precision.unit
    inverted, values, kept = _pseudoinverse(problem, matrix, cutoff)
    if not kept.all() and not problem.result(3).size:
        raise Unchecked("its matrix is rank deficient, and its driver does not use singular values")
    exact, condition = inverted @ right, _condition(values, kept)
    misfit = matrix @ exact - right
    moved = norm(exact) + condition * np.nan_to_num(norm(misfit) / values[..., 0], posinf=0)
    limit = problem.iterative * condition * moved
    yield from _by_value(problem, found, exact, limit, "the least-squares solution")
    if problem.result(1).size:
        lengths = np.linalg.norm(misfit, axis=-2)[..., None]
        near = problem.near(
            np.sqrt(problem.results[1]).reshape(lengths.shape),
            lengths,
            problem.iterative * condition * norm(right),
        )
        yield Property(1, "its residuals are not those of the solution", near)
    if problem.result(2).size:
        yield Property(2, "its rank is not its matrix's", problem.results[2] == kept.sum(-1))
    if problem.result(3).size:
        near = problem.near(
            problem.results[3][..., None], values[..., None], problem.iterative * norm(matrix)
        )
        yield Property(3, "its singular values are not those of its input", near)
