"""Following the data from operator to operator, to tell each fault from what it caused."""

from collections.abc import Sequence
from typing import NamedTuple

from adump.analysis.results import OpResult, Verdict
from adump.analysis.verdict.differences import Evidence

DRIFT = "it is outside the tolerance, but only by rounding that earlier operators carried in"


class _Made(NamedTuple):
    """What is known of some content that an operator wrote."""

    by: int | None
    cause: str = ""  # why it differs by more than rounding, if it does
    origin: int | None = None
    drifted: bool = False
    passes_source: bool = False  # unjudged, and made from changed source data
    unchecked: bool = False


def settle(evidence: Sequence[Evidence]) -> None:
    """Give one rank's operators, in order, their final verdicts and reasons."""
    made: dict[str, _Made] = {}
    for item in evidence:
        result = item.result
        cause, origin, passes_source = _cause(item, made)
        drifted = False
        if result.verdict is Verdict.FAULT and (producer := _producer_of_numbers(item, made)):
            result.verdict, origin = Verdict.INHERITED, producer.origin
            cause = f"the difference in an argument comes from {producer.cause}"
        if result.verdict is Verdict.INHERITED:
            if cause:
                result.reason, result.origin = cause, origin
            elif item.drift:
                result.verdict, drifted = Verdict.MATCH, True
                result.notes += (DRIFT,)
            elif item.cleared:
                result.reason = "small differences in its inputs have grown past the tolerance"
            else:
                result.verdict = Verdict.FAULT
                result.notes += ("its inputs differ only by rounding, which does not explain this",)
        elif cause and origin is None:
            result.notes += (cause,)
        if result.is_culprit or result.verdict is Verdict.UNMATCHED:
            cause, origin = f"op {result.index} ({result.verdict})", result.index
        elif origin is None and (cause or result.verdict is Verdict.INHERITED):
            cause, origin = f"op {result.index}", result.index
        elif origin is not None:
            cause = cause.rpartition(" comes from ")[2]
        unchecked = result.verdict is Verdict.UNCHECKED
        drifted |= unchecked and not passes_source and not result.computes
        content = _Made(result.index, cause, origin, drifted, passes_source, unchecked)
        made.update((digest, content) for digest in item.made if digest)


def _producer_of_numbers(item: Evidence, made: dict[str, _Made]) -> _Made | None:
    """Where the changed arguments come from, if each is an earlier operator's wrong result."""
    found = [
        next((made[digest] for digest in digests if digest in made and made[digest].cause), None)
        for digests in item.numbers
    ]
    return found[0] if found and all(found) else None


def _cause(item: Evidence, made: dict[str, _Made]) -> tuple[str, int | None, bool]:
    """Why the inputs differ by more than rounding, since which operator, and whether unjudged
    source data flows through this one."""
    found: list[tuple[str, int | None]] = []
    unjudged_source = False
    for label, digest, close in item.differences:
        producer = made.get(digest)
        if producer and producer.cause:
            found.append(
                (f"the difference in {label} comes from {producer.cause}", producer.origin)
            )
        elif producer is None or producer.passes_source:
            unjudged_source |= close is None
            if close is False:
                found.append((f"changed source data: no recorded operator produced {label}", None))
        elif close is False and producer.unchecked and not producer.drifted:
            source = f"op {producer.by} (unchecked)"
            found.append((f"the difference in {label} comes from {source}", producer.by))
        elif close is False and not producer.drifted:
            found.append(
                (f"{label} is from op {producer.by}, and another in the expected run", None)
            )
    cause, origin = min(found, key=lambda pair: pair[1] is None, default=("", None))
    return cause, origin, unjudged_source


def excuse_enclosing(ops: Sequence[OpResult]) -> None:
    """An operator that differs because one inside it is at fault is not a fault of its own."""
    inner: dict[int, int | None] = {}
    for op in reversed(ops):  # an operator comes after the one that it ran inside
        culprit = inner.get(op.index) if op.index is not None else None
        if culprit is not None and op.verdict is Verdict.FAULT:
            op.verdict, op.origin = Verdict.INHERITED, culprit
            op.reason = f"the difference comes from op {culprit}, which ran inside it"
        if op.verdict is Verdict.FAULT:
            culprit = op.index
        if culprit is not None and op.parent is not None:
            inner[op.parent] = culprit


def excuse_unseen_inputs(ops: Sequence[OpResult]) -> None:
    """A collective, or the like, that differs after something went wrong has passed that on."""
    wrong = [op for op in ops if op.verdict in (Verdict.FAULT, Verdict.INHERITED)]
    own = (op for op in wrong if not op.unseen_inputs)
    first = min(own, key=lambda op: (op.step, op.position), default=None)
    for op in wrong:
        later = first and (op.step, op.position) > (first.step, first.position)
        if first and later and op.unseen_inputs and op.verdict is Verdict.FAULT:
            op.verdict, op.origin = Verdict.INHERITED, first.index
            rank = f", on rank {first.rank}" * (first.rank != op.rank)
            op.reason = f"the difference comes from op {first.index}{rank}"
