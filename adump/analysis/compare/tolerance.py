"""How far two tensors may be apart."""

import math
from dataclasses import dataclass
from numbers import Real

from adump.kernels.bounds import tolerances
from adump.model import dtypes
from adump.model.dtypes import Precision
from adump.model.errors import invalid
from adump.model.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element passes if abs(actual - expected) <= rtol * abs(expected) + atol.

    If `steps` names a type, it must instead be that type's nearest value or the next one.
    """

    rtol: float = 0.0
    atol: float = 0.0
    steps: str = ""


@dataclass(frozen=True, slots=True)
class Override:
    """What the user asked for. A part that is left out keeps its default."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name in ("rtol", "atol"):
            value: object = getattr(self, name)
            number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (number and 0 <= float(value) < math.inf):  # type: ignore[arg-type]
                raise invalid(name, value, "a finite number, and not negative")

    def __bool__(self) -> bool:
        return self.rtol is not None or self.atol is not None


NO_OVERRIDE = Override()


def loosest(*tensors: Tensor, declared: Precision | None = None) -> Precision | None:
    """The coarsest precision among floating tensors; None if all are integers."""
    found = [dtypes.precision(t.dtype_name) for t in tensors if dtypes.is_floating(t.dtype_name)]
    if found and declared:
        found.append(declared)
    return max(found, key=lambda precision: precision.unit, default=None)


def tolerance_for(precision: Precision | None, expected: Tensor, override: Override) -> Tolerance:
    """The default, which follows the precision and the data's scale. Integers are always exact."""
    if precision is None:
        return Tolerance()
    rtol, share = tolerances.default_tolerance(precision)
    if precision.bits <= 8 and not override:
        return Tolerance(rtol, precision.tiny, precision.name)
    atol = override.atol
    if atol is None:
        atol = share * tolerances.typical_magnitude(expected) + precision.tiny
    return Tolerance(rtol if override.rtol is None else float(override.rtol), float(atol))
