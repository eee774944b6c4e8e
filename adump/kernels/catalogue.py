"""The table of operators for which adump has a reference of its own, whatever recorded them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adump.kernels.interp import shapes
from adump.model.selection import Patterns


@dataclass(frozen=True)
class OwnOperator:
    types: Patterns
    reference: str  # a function from an operator to its reference, or to None
    kernel: str = ""  # what a replay runs
    input_axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    output_axes: tuple[str, ...] = ()  # if it has any, the first is the batch
    arguments: str = ""  # where their names are listed, if its reference reads any


OPERATORS = (
    OwnOperator(
        Patterns("types", shapes.OP_TYPES),
        "adump.kernels.interp.reference:reference_for",
        "adump.kernels.interp.kernel:on_numpy",
        {"x": shapes.X_AXES, "coefficient": shapes.COEFFICIENT_AXES},
        shapes.OUTPUT_AXES,
    ),
    OwnOperator(
        Patterns("types", ["Resize", "Upsample", "aten.upsample_*", "aten._upsample_*"]),
        "adump.kernels.resizing.reference:reference_for",
        arguments="adump.kernels.resizing.plan:ATTRIBUTES",
    ),
)
_NONE = OwnOperator(Patterns("types", ()), "")


def own_operator(op_type: str) -> OwnOperator:
    """The entry for a type, or an empty one."""
    return next((entry for entry in OPERATORS if op_type in entry.types), _NONE)


def aliases(op_type: str) -> tuple[str, ...]:
    """All the type names that mean the same operator as `op_type`."""
    entry = own_operator(op_type)
    return entry.types.patterns if entry.kernel else (op_type,)
