"""One exact evaluation of a whole run: its results, and the range of each module's values."""

from collections import defaultdict
from collections.abc import Container, Iterable, MutableMapping
from dataclasses import dataclass, field

from adump.analysis.precision import measures
from adump.analysis.precision.measures import Range
from adump.analysis.precision.run import Run
from adump.analysis.precision.simulation import FloatEvaluation
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use


@dataclass
class Survey:
    ranges: dict[str, Range] = field(default_factory=lambda: defaultdict(Range))
    too_large: set[Use] = field(default_factory=set)
    overflowing: set[str] = field(default_factory=set)  # modules that make such from what fits
    passing_on: set[str] = field(default_factory=set)  # modules that give such to others
    unevaluated: dict[int, str] = field(default_factory=dict)

    @property
    def only_inside(self) -> set[str]:
        return self.overflowing - self.passing_on

    def merge(self, other: "Survey") -> None:
        """Take in the survey of another run of the model, whose counts then stand."""
        for module, values in other.ranges.items():
            values.largest = max(values.largest, self.ranges[module].largest)
        self.ranges |= other.ranges
        self.overflowing |= other.overflowing
        self.passing_on |= other.passing_on


def survey(
    run: Run,
    references: References,
    ops: Iterable[int],
    counted: Container[Use],
    dtype: str,
    exact: MutableMapping[Use, Array] | None = None,
    results: Iterable[Use] = (),
) -> Survey:
    """Hold the `counted` values against the range of `dtype`.

    `exact` gets the boundaries, the `results`, and what operators without a reference read.
    """
    found, boundaries = Survey(), {*run.boundaries, *results}
    evaluation = FloatEvaluation(run, references)
    fed: set[str] = set()  # modules that another gives such values

    def watch(use: Use, array: Array) -> None:
        module = run.modules[use.op]
        if exact is not None and use in boundaries:
            exact[use] = array
        read = run.floats_read_by(use.op)
        if exact is not None and use.op in evaluation.unevaluated:
            exact.update((other, evaluation.value(other)) for other in read if other not in exact)
        if any(other in found.too_large and run.modules[other.op] != module for other in read):
            fed.add(module)
        if use in counted:
            found.ranges[module].add(array, dtypes.precision(dtype))
            if measures.too_large(array, dtype).any():
                found.too_large.add(use)
                if module not in fed:
                    found.overflowing.add(module)
                if use in boundaries:
                    found.passing_on.add(module)

    evaluation.watch = watch
    evaluation.run(ops, keep=())
    found.unevaluated = evaluation.unevaluated
    return found
