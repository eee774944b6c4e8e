"""Matrix products with a transposition, a scale or an activation fused in."""

import numpy as np

from adump.kernels.references.onnx.definitions.activations import activated
from adump.kernels.references.onnx.definitions.table import defines
from adump.model.dtypes import Array


def _arranged(x: Array, transposed: int, rows_first: int) -> Array:
    if x.ndim < 2:
        return x
    if rows_first:  # stored as [row, *batch, column]
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if transposed else x


@defines("TransposeMatMul")
@defines("FusedMatMul")
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    product = _arranged(a, transA, transBatchA) @ _arranged(b, transB, transBatchB)
    return np.asarray(alpha * product)


@defines("FusedGemm")
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)
    if c is not None and beta:
        y = y + beta * c
    given = [v for v in (activation_alpha, activation_beta, activation_gamma) if v is not None]
    return activated(y, activation, given)
