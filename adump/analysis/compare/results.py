"""What a diff finds of one tensor."""

from dataclasses import dataclass, field

from adump.analysis.compare.comparison import Comparison
from adump.analysis.compare.elements import ElementCheck
from adump.model.blocks import Shape


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Where the errors lie, and the explanation that accounts for them; `kind` is empty if none."""

    where: str
    kind: str = ""
    text: str = ""
    messages: str = ""  # which messages the wrong batch rows came from
    pattern: str = ""  # with no explanation: how the wrong values relate to the right ones
    limit: str = ""  # the limit of time, memory or count that cut the search short
    like: int | None = None  # the first fault of the same type with the same explanation
    variables: str = ""  # which variables the inputs in `text` or `pattern` are


@dataclass(frozen=True, slots=True)
class TensorResult:
    label: str
    dtype: str
    shape: Shape
    comparison: Comparison
    diagnosis: Diagnosis | None = None
    # The values of a region, which no dump holds. They are kept for a report, if they are few.
    evaluated: ElementCheck | None = field(default=None, compare=False, repr=False)
