"""Factorisations and solves, which are judged by their defining properties.

Signs, pivots and the order of eigenvalues are a kernel's own choice, and the error of a solution
follows the whole matrix. So a result that has all its properties is expected to be as it is.
"""

import numpy as np

from adump.kernels.expected import Expected, Unchecked, Violation, operator_precision
from adump.kernels.references.aten.calls import AtenCall
from adump.kernels.references.aten.linalg import factors, solutions
from adump.kernels.references.aten.linalg.problem import RULES, Problem
from adump.model import dtypes, torch_adapter
from adump.model.tensor import Tensor

__all__ = ["expectations", "factors", "judges", "solutions"]

_SAVED_FOR_BACKWARD = ("LU", "pivots")  # a backend may leave these empty


def judges(call: AtenCall) -> bool:
    """An empty matrix has no properties, and is left to the CPU's kernel."""
    inputs = [
        t for name in call.arguments if name not in call.schema.outs for t in call.tensors(name)
    ]
    return call.base in RULES and all(tensor.numel() for tensor in inputs)


def expectations(call: AtenCall) -> list[Expected | None]:
    op, precision = call.op, operator_precision(call.op)
    inputs = [dtypes.widen(torch_adapter.to_numpy(tensor)) for tensor in call.tensors()]
    if precision is None or not all(np.isfinite(array).all() for array in inputs):
        raise Unchecked("its input holds NaN or infinity, for which no factorisation is defined")
    if missing := call.exact.keys() - {tensor.name for tensor in op.results}:
        raise Violation(f"it did not return its {min(missing)}")
    for position, tensor in enumerate(op.results):
        due = call.exact[tensor.name]
        optional = position and (tensor.name in _SAVED_FOR_BACKWARD or call.base == "linalg_lstsq")
        if due.size and due.shape != tensor.shape and not (optional and not tensor.size):
            raise Violation(f"its {tensor.name} has the shape {tensor.shape}, and not {due.shape}")
    results = [dtypes.widen(tensor.numpy()) for tensor in op.results]
    problem = Problem(inputs, call.arguments, results, precision)
    # Only the first property to fail counts: the later ones may rely on it.
    failed = next((found for found in RULES[call.base](problem) if not np.all(found.holds)), None)
    return [
        Expected(
            Tensor.of(values),
            Tensor.of(np.zeros(values.shape)) if values.dtype.kind in "fc" else None,
            finding=failed.otherwise if failed and failed.result == position else "",
        )
        for position, values in enumerate(results)
    ]
