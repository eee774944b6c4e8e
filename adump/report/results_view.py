"""What two runs came to, in words: their final results, tokens and parameters."""

import math
from collections.abc import Iterator

from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.masks import WITHOUT_MASK
from adump.analysis.regions.outputs import Output, TokenDifference
from adump.analysis.results import DiffResult
from adump.analysis.verdict.growth import relative_error
from adump.analysis.verdict.results import Verdict, with_verdict
from adump.report.text import number


def sentence(result: DiffResult) -> str:
    """Whether the final results agree, and by how much. Empty if none could be compared."""
    lone = result.lone_results
    if lone and all(found.close for found in result.outputs):
        more = f", and {len(lone) - 1:,} more have no counterpart" if len(lone) > 1 else ""
        return f"the results differ: {lone[0]}{more}"
    outputs = [found for found in result.outputs if found.comparison.basis is not Basis.NOTHING]
    if not outputs:
        return ""
    # Once two runs have chosen differently, they work on different data.
    outputs = [found for found in outputs if not found.after_choice] or outputs
    is_partial = result.problems or with_verdict(result.ops, Verdict.UNMATCHED)
    everything = "the results that both runs have" if is_partial else "the results"
    if any(found.after_choice for found in result.outputs) and not outputs[0].after_choice:
        everything = "until the runs choose differently, the results"
    if far := [found for found in outputs if not found.close]:
        which = f" ({len(far):,} of {len(outputs):,})" if len(outputs) > 1 else ""
        return f"{everything} differ{which}: {_worst(far)}"
    if all(found.comparison.identical for found in outputs):
        return f"{everything} are identical"
    if all(found.comparison.basis is Basis.STATISTICS for found in outputs):
        return f"{everything} agree in their statistics"
    how = "agree" if all(found.comparison for found in outputs) else "agree to within rounding"
    return f"{everything} {how}: {_worst([o for o in outputs if not o.comparison.identical])}"


def _worst(outputs: list[Output]) -> str:
    worst = max(outputs, key=lambda found: (not found.comparison, _size(found.comparison)))
    rank = "" if worst.rank is None else f" on rank {worst.rank}"
    return f"{worst.name}{rank} {how_far(worst.comparison)}"


def _size(found: Comparison) -> float:
    """What an error counts for. That of a tensor which is all but zero says little."""
    error = relative_error(found)
    return min(error, found.max_abs_error or error) if math.isfinite(error) else math.inf


def how_far(found: Comparison) -> str:
    if not math.isfinite(error := relative_error(found)):
        return f"differs: {found.reason}" if found.reason else "is within the tolerance"
    largest = number(found.max_abs_error, 2)
    measure = "relative L2 without its mask" if WITHOUT_MASK in found.notes else "relative L2"
    return f"is off by {number(error, 2)} ({measure}; largest error {largest})"


def fields(result: DiffResult) -> Iterator[tuple[str, str]]:
    """Where two generations, or two trainings, part."""
    if token := result.first_token:
        yield "token", _token(token)
    if found := result.first_divergence:
        others = f", and {found.others:,} more parameters differ" if found.others else ""
        what = f"{found.parameter} {how_far(found.comparison)}{others}"
        yield "diverges", f"after training step {found.step}, {what}"


def _token(found: TokenDifference) -> str:
    said = f"token {found.number} of sequence {found.sequence} is the first to differ"
    said += f": {found.actual}, expected {found.expected}"
    if found.actual_margin is None or found.expected_margin is None:
        return said
    ours, theirs = number(found.actual_margin, 3), number(found.expected_margin, 3)
    return f"{said}; its score leads by {ours} in this run, and trails by {theirs} in the expected"
