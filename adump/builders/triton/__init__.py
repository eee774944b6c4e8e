"""Capturing launches of Triton kernels."""
