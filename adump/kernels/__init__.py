"""Interpolation kernels, references and error bounds."""

from adump.kernels.interp.coefficients import (
    linear_coefficients,
    nearest_coefficients,
    wiener_coefficients,
)
from adump.kernels.interp.kernel import interp_with_coeff, interp_workspace_size
from adump.kernels.interp.reference import interp_error_bound, interp_reference
from adump.kernels.resizing.filter import resize

__all__ = [
    "interp_error_bound",
    "interp_reference",
    "interp_with_coeff",
    "interp_workspace_size",
    "linear_coefficients",
    "nearest_coefficients",
    "resize",
    "wiener_coefficients",
]
