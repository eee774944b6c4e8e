"""Which reference judges which operator."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from adump.kernels.expected import Reference
from adump.kernels.references.function import FunctionReference
from adump.kernels.user_code.loading import absolute, load_function, spec_of
from adump.model.errors import invalid
from adump.model.operator import Operator

F = TypeVar("F", bound=Callable[..., Any])

# Each module has a `reference_for(op) -> Reference | None`. It is imported only for an operator
# that passes its test, since some need a framework.
_BUILT_IN: dict[str, Callable[[Operator], bool]] = {
    "interp.reference": lambda op: op.type.startswith("InterpByCoeff"),
    "resizing.reference": lambda op: (
        op.type in ("Resize", "Upsample")
        or op.type.startswith(("aten.upsample_", "aten._upsample_"))
    ),
    "references.onnx.reference": lambda op: "onnx" in op.context,
    "references.aten.reference": lambda op: op.type.startswith("aten."),
}
_registered: dict[str, Reference] = {}


def reference(op_type: str) -> Callable[[F], F]:
    """Register a function as the reference for an operator type.

    It is called with the recorded inputs, floating ones in float64 or complex128, and with the
    other arguments that it names. It returns the outputs.
    """
    if not isinstance(op_type, str):
        raise invalid("the operator type", op_type, 'a string, as in @adump.reference("MyOp")')

    def register(function: F) -> F:
        _registered[op_type] = FunctionReference(function)
        return function

    return register


class References:
    """The references of one job: those given to it, then registered ones, then adump's own."""

    def __init__(self, given: Mapping[str, Callable[..., Any] | str] | None = None) -> None:
        self._by_type = dict(_registered)
        for op_type, function in (given or {}).items():
            if isinstance(function, str):
                load_function(function := absolute(function))  # fail now, and once
            self._by_type[op_type] = FunctionReference(function)
        if "InterpByCoeff" in self._by_type:  # CANN's name for the same operator
            self._by_type.setdefault("InterpByCoeffOperation", self._by_type["InterpByCoeff"])

    def __getstate__(self) -> dict[str, Any]:
        """A function from a file that was named to us goes to other processes by that name."""
        by_type = dict(self._by_type)
        for op_type, found in by_type.items():
            if isinstance(found, FunctionReference) and (spec := spec_of(found.function)):
                by_type[op_type] = FunctionReference(spec)
        return {"_by_type": by_type}

    def find(self, op: Operator) -> Reference | None:
        """Raises `Unchecked` if there is one, but it cannot be used here."""
        if op.type in self._by_type:
            return self._by_type[op.type]
        for name, applies in _BUILT_IN.items():
            if applies(op):
                module = importlib.import_module(f"adump.kernels.{name}")
                found: Reference | None = module.reference_for(op)
                if found:
                    return found
        return None
