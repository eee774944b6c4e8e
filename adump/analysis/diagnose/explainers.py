"""Explanations of a wrong tensor. Each module proposes; `diagnosis` tests the proposals."""

from adump.analysis.diagnose import movement, precision, values
from adump.analysis.diagnose.mismatch import Explainer

# The first proposal that accounts for the errors is reported, so the more telling come first.
EXPLAINERS: tuple[Explainer, ...] = (
    values.by_other_packages,
    values.by_reference,
    values.never_written,
    values.out_of_range,
    values.signs_and_parts,
    values.scaled,
    movement.transposed,
    movement.moved,
    precision.rounded,
    values.constant,
    precision.noise,
)
