"""What `adump precision` finds. Errors are relative L2 errors, and None where they are unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Kind(StrEnum):
    WEIGHT = "weight"
    ACTIVATION = "activation"


@dataclass(frozen=True, slots=True)
class ModulePrecision:
    module: str
    keep: bool  # it is among those to keep wide
    effect: float | None  # the results' error if it alone were narrow
    effect_measured: bool  # in a run of its own, and not as a share of a group's
    added_error: float | None  # in its own results
    overflows: bool  # it makes values beyond the range, from inputs that fit
    only_inside: bool  # none of those values leaves it
    largest: float | None
    headroom: float | None  # how many times larger its values could be
    underflow: float | None  # the share of its nonzero values that would round to zero
    subnormal: float | None  # the share that would keep only some of their bits


@dataclass(frozen=True, slots=True)
class TensorNoise:
    name: str
    kind: Kind
    module: str
    dtype: str
    sqnr_db: float | None  # against the same tensor before it was quantised
    expected_sqnr_db: float | None  # against the expected run's, so with all earlier errors


@dataclass(frozen=True, slots=True)
class Precision:
    dump: Path
    expected: Path | None
    simulated: bool  # the run was not narrow itself, and was rounded to `range_of`
    quantised: bool
    range_of: str  # the type that headroom and underflow are about
    error: float | None  # of the worst result
    partial: bool  # that error leaves something out, which a note names
    max_error: float
    keep: Sequence[str] | None  # None if nothing can be proposed
    error_if_kept: float | None
    modules: Sequence[ModulePrecision]  # the largest effect first
    tensors: Sequence[TensorNoise]  # the noisiest first
    notes: Sequence[str]
