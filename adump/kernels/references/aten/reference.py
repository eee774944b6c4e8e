"""The reference for PyTorch's own operators: the same operator, on the CPU, in float64."""

import gc
import importlib
from collections.abc import Sequence
from dataclasses import replace

from adump.kernels.expected import IS_RANDOM, Expected, Reference, Unchecked
from adump.kernels.references.aten import catalogue
from adump.model import dtypes
from adump.model.operator import Operator
from adump.model.tensor import Tensor


class AtenReference(Reference):
    reads_every_input = False  # some take only an input's shape

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        if op.traits.random and op.type not in catalogue.RETURN_THEIR_DRAW:
            raise Unchecked(IS_RANDOM)
        need_torch()
        from adump.kernels.references.aten.expectations import expectations

        return expectations(op)

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        need_torch()
        from adump.kernels.references.aten.expectations import exact_results

        return exact_results(op)

    def evaluate(self, op: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if op.traits.random and op.type not in catalogue.RETURN_THEIR_DRAW:
            raise Unchecked(IS_RANDOM)
        if "rms_norm" in op.type and op.arguments.get("eps", 0) is None and op.inputs:
            # This default follows the recorded type; see `loading.defaults_by_type`.
            kind = "float64" if op.inputs[0].dtype_name == "float64" else "float32"
            op = replace(op, arguments={**op.arguments, "eps": 2 * dtypes.precision(kind).unit})
        return super().evaluate(op, inputs)


def need_torch() -> None:
    collecting = gc.isenabled()
    gc.disable()  # the collector would spend a fifth of the import on objects that all stay
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise Unchecked("its reference needs PyTorch: pip install torch") from error
    finally:
        if collecting:
            gc.enable()


def reference_for(op: Operator) -> Reference | None:
    """torch_npu has hundreds of operators. Those without a definition have no reference."""
    known = op.type.startswith("aten.") or op.type.split(".")[1] in catalogue.DEFINED_FOR_NPU
    return AtenReference() if known else None
