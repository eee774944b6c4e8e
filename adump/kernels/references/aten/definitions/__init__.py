"""Operators written out in plain PyTorch: those that the CPU cannot run, or not safely."""

from adump.kernels.references.aten.definitions import (
    attention,
    bags,
    norms,
    npu,
    npu_attention,
    products,
    recurrent,
    sampling,
)
from adump.kernels.references.aten.definitions.table import DEFINITIONS, Definition

__all__ = [
    "DEFINITIONS",
    "Definition",
    "attention",
    "bags",
    "norms",
    "npu",
    "npu_attention",
    "products",
    "recurrent",
    "sampling",
]
