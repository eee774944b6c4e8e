"""Keeping singular values and eigenvalues as they are without capture.

Under any dispatch mode, PyTorch assumes that these may need a gradient. It then computes the
vectors too, by another algorithm, and the values differ in their last bits. `matrix_norm`, `cond`
and `matrix_rank` call them from C++, so only a kernel in the dispatcher can prevent that.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from adump.builders.torch import internals

_ATEN = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKENDS = ("CPU", "CUDA", "PrivateUse1")


def _singular_values(matrix: torch.Tensor, driver: str | None = None) -> Any:
    return _ATEN._linalg_svd.default(matrix, False, False, driver=driver)[1]


def _hermitian_eigenvalues(matrix: torch.Tensor, triangle: str = "L") -> Any:
    return _ATEN._linalg_eigh.default(matrix, triangle, False)[0]


# What each runs where no gradient is needed and no mode is set.
_WITHOUT_VECTORS: dict[Any, Callable[..., Any]] = {
    _ATEN.linalg_svdvals.default: _singular_values,
    _ATEN.linalg_eigvalsh.default: _hermitian_eigenvalues,
    _ATEN.linalg_eigvals.default: _ATEN._linalg_eigvals.default,
}


@functools.cache
def install() -> torch.library.Library:
    """Register the kernels. They stay, as another thread may be inside one when a capture ends."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for operator in _WITHOUT_VECTORS:
        kernel = functools.partial(_disable_dynamo(decomposed), operator)
        for backend in _BACKENDS:
            keys = backend, f"Autograd{backend}", "CompositeExplicitAutograd"
            if not any(has_kernel(operator.name(), key) for key in keys):
                library.impl(operator, kernel, f"Autograd{backend}")  # type: ignore[no-untyped-call]
    return library


def decomposed(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as the operators that it is made of."""
    with torch._C.DisableTorchFunction():
        if operator in _WITHOUT_VECTORS and _only_capture_wants_vectors(args[0]):
            return _WITHOUT_VECTORS[operator](*args, **kwargs)
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def _only_capture_wants_vectors(matrix: torch.Tensor) -> bool:
    """PyTorch's own test for a gradient, as it would come out without capture's modes."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    if not (modes and all(hasattr(mode, "is_adump") for mode in modes)):
        return False
    with internals.undispatched():
        return not (
            (matrix.requires_grad and torch.is_grad_enabled())
            or torch._C._dispatch_isTensorSubclassLike(matrix)
            or forward_ad.unpack_dual(matrix).tangent is not None  # type: ignore[no-untyped-call]
        )
