"""The error that each module adds to its own inputs.

A module is evaluated in float64 from the inputs that it really had. What its results then differ by
is its own error, and none that it inherited.
"""

import math
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field

import numpy as np

from adump.analysis.precision import measures
from adump.analysis.precision.measures import Error
from adump.analysis.precision.run import Run
from adump.analysis.precision.simulation import FloatEvaluation, Rounding
from adump.analysis.precision.twins import Twin, input_error
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use


@dataclass
class Added:
    """`errors` is NaN where the inputs were already not finite, so that nothing can be known."""

    errors: MutableMapping[Use, Array]
    types: dict[Use, str] = field(default_factory=dict)  # what each of those values was held in
    relative: dict[str, float] = field(default_factory=dict)  # each module's largest
    unknown: set[Use] = field(default_factory=set)  # values with NaN in their `errors`

    def add(self, module: str, use: Use, dtype: str, actual: Array, exact: Array) -> None:
        masks = measures.is_mask(exact)
        error = np.where(np.isnan(actual), np.inf, actual - exact)
        error = np.where(masks, 0, np.where(np.isfinite(exact), error, np.nan))
        self.errors[use] = error.astype(np.complex64 if error.dtype.kind == "c" else np.float32)
        self.types[use] = dtype
        if not (np.isfinite(exact) | masks).all():
            self.unknown.add(use)
        if np.isfinite(exact).any():
            self.note(module, Error.of(actual, exact).relative)

    def note(self, module: str, relative: float) -> None:
        self.relative[module] = max(self.relative.get(module, 0.0), relative)


def as_recorded(
    found: Added, run: Run, references: References, ops: Iterable[int], twins: Mapping[Use, Twin]
) -> None:
    """Evaluate `run`, and put each of its values' `twins` in that one's place on the way."""
    evaluation = FloatEvaluation(run, references)
    so_far: dict[Use, float] = {}  # the error of each value's twin, or else that of its inputs
    inside: dict[int | None, float] = {}  # the largest error of the operators nested in each
    for use, twin in twins.items():
        parent = run.program.ops[use.op].parent
        inside[parent] = max(inside.get(parent, 0.0), twin.error.relative)

    def watch(use: Use, exact: Array) -> Array | None:
        before = max((so_far.get(read, 0.0) for read in run.floats_read_by(use.op)), default=0.0)
        if not (twin := twins.get(use)):
            so_far[use] = before
            return None
        module, actual = run.modules[use.op], twin.load()
        so_far[use] = after = twin.error.relative
        if before == math.inf:  # an overflow came first, so this error says nothing of the module
            found.add(module, use, twin.dtype, actual, np.full(exact.shape, np.nan))
            return actual
        if use.op not in evaluation.unevaluated:
            found.add(module, use, twin.dtype, actual, exact)
        elif twin.op:  # independent errors add up by their squares
            op = run.program.ops[use.op]
            before = max(before, input_error(twin, op), inside.get(use.op, 0.0))
            found.note(module, math.sqrt(max((after - before) * (after + before), 0.0)))
        return np.where(measures.is_mask(exact), exact, actual)

    evaluation.watch = watch
    evaluation.run(ops, keep=())


def if_rounded(
    found: Added, run: Run, references: References, dtype: str, exact: Mapping[Use, Array]
) -> None:
    """Round every operator to `dtype`, and start each module from the `exact` boundaries."""
    rounding, boundaries = Rounding(run, references, dtype), set(run.boundaries)

    def watch(use: Use, actual: Array) -> Array | None:
        if use not in boundaries:
            return None
        due, tensor = exact[use], run.floats[use]
        held = dtype if run.would_be_narrow(tensor) else dtypes.part_name(tensor.dtype_name)
        if use.op not in rounding.unevaluated:
            found.add(run.modules[use.op], use, held, actual, due)
        if measures.too_large(due, held).any():
            rounding.promoted[use] = held
        return due

    rounding.watch = watch
    rounding.run(run.modules, keep=())
