"""The comparison that stands for each operator in the table and the chart."""

from dataclasses import replace

from adump.analysis import masks
from adump.analysis.compare.comparison import Comparison
from adump.analysis.compare.results import TensorResult
from adump.analysis.verdict.results import OpResult, Verdict
from adump.model.errors import AdumpError
from adump.report.page.runs import Runs
from adump.report.values import beside

_MOST_ELEMENTS, _MOST_TENSORS = 1 << 27, 1000  # that are read again, to leave a mask out
_SURELY_MASKED = 1e8  # a typical size that hardly any tensor has without a mask


def figures_of(runs: Runs) -> list[Comparison | None]:
    """By row, that of the operator's worst result, without a mask's huge values."""
    ops = list(runs.result.ops)
    worst = [_worst(op) for op in ops]
    found = [result.comparison if result else None for result in worst]
    suspects = [(row, r) for row, r in enumerate(worst) if r and masks.may_be_swamped(r.comparison)]
    suspects.sort(key=lambda suspect: ops[suspect[0]].verdict is Verdict.MATCH)
    room = _MOST_ELEMENTS
    for count, (row, result) in enumerate(suspects):
        comparison, measured = result.comparison, None
        if count < _MOST_TENSORS and comparison.size <= room:
            room -= comparison.size
            measured = _measured_again(runs, row, result)
        if measured is not None:
            found[row] = measured
        elif masks.expected_rms(comparison) >= _SURELY_MASKED:
            found[row] = replace(comparison, relative_l2_error=None, cosine_similarity=None)
    return found


def _worst(op: OpResult) -> TensorResult | None:
    return max(
        op.results, key=lambda r: (not r.comparison.passed, r.comparison.ratio or 0), default=None
    )


def _measured_again(runs: Runs, row: int, result: TensorResult) -> Comparison | None:
    try:
        against = runs.result.ops[row].against
        check = beside.beside(runs.job.finder, runs.call(row), result.label, against).check
        return masks.without_mask(result.comparison, check) if check else None
    except AdumpError:
        return None
