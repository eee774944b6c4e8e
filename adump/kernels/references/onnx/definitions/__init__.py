"""Operators written out in NumPy: onnxruntime's own, and those that onnx.reference gets wrong."""

# Importing a module registers its definitions.
from adump.kernels.references.onnx.definitions import (  # noqa: F401
    activations,
    attention,
    blocked,
    normalization,
    packed_weights,
    products,
    quantized,
    windows,
)
