"""Interpolation by coefficients: the kernel, its reference and the demo."""
