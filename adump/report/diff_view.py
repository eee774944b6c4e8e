"""A diff's result as terminal text and as JSON data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from adump.analysis import coverage
from adump.analysis.compare.comparison import Basis
from adump.analysis.compare.results import TensorResult
from adump.analysis.results import DiffResult
from adump.analysis.verdict.causes import NoReference, OtherRandomNumbers
from adump.analysis.verdict.results import Against, OpResult, Verdict, counted, with_verdict
from adump.report import commands, limits, results_view, text
from adump.report.operator_view import device_fields
from adump.report.text import field, number, plural, safe

IN_FULL = 3  # faults; the rest get a line each
_LISTED = 10
_LARGEST_RATIO = 1e3  # of an error to its limit; a larger one says no more than the two values do


def headline(result: DiffResult) -> str:
    """The answer in a word or two."""
    if first := result.first_fault:
        return first.verdict.upper()
    counts = result.counts
    if counts[Verdict.INHERITED] or (counts[Verdict.UNMATCHED] and counts[Verdict.MATCH]):
        return "DIFFERENT"
    if result.exit_code == 2:
        return "NOT JUDGED"
    return "INCOMPLETE" if result.problems else "PASS" if result.passed else "UNPROVED"


def summary(result: DiffResult) -> str:
    counts = result.counts
    always = (Verdict.MATCH, Verdict.FAULT, Verdict.UNCHECKED)
    parts = [f"{n:,} {verdict}" for verdict, n in counts.items() if n or verdict in always]
    if idle := sum(not op.computes for op in with_verdict(result.ops, Verdict.UNCHECKED)):
        parts[-1] += f" ({idle:,} of them compute nothing)"
    if result.ignored:
        parts.append(f"{result.ignored:,} ignored")
    return ", ".join(parts)


def opening(result: DiffResult) -> str:
    """What follows the headline: how the results compare, and then the statement."""
    return ". ".join(filter(None, (results_view.sentence(result), statement(result))))


def statement(result: DiffResult) -> str:
    """What the headline means, where no operator is at fault."""
    counts = result.counts
    against = str(result.expected) if result.expected else "their references"
    if result.expected is None and any(op.paired_by for op in result.ops):
        against = "the other ranks"
    checked = plural(counts[Verdict.MATCH], "operator")
    limited = _limits(result)
    return {
        "PASS": f"{result.actual}: no fault in {checked} checked against {against}{limited}",
        "DIFFERENT": f"{result.actual} differs from {against}, though no operator is at fault",
        "INCOMPLETE": f"no fault in what {result.actual} holds, but that is not the whole run",
        "UNPROVED": f"no fault, but --strict wants everything checked on its data{limited}",
        "NOT JUDGED": why_not_judged(result),
    }.get(headline(result), "")


def _limits(result: DiffResult) -> str:
    """What a pass does not cover, as sentences to follow its statement."""
    return "".join(f". {limit.sentence}" for limit in limits.limits_of(result) if limit.sentence)


def why_not_judged(result: DiffResult) -> str:
    if result.errors:
        return result.errors[0]
    if not result.ops:
        return f"nothing was compared: {result.actual} has no operators to judge"
    if result.counts[Verdict.UNMATCHED] == len(result.ops):
        return "nothing was compared: the dumps have no operator in common; pair some with --rules"
    if any(isinstance(op.cause, NoReference) for op in with_verdict(result.ops, Verdict.UNCHECKED)):
        way = "give an expected dump, or --reference TYPE=file.py:function"
        return f"nothing was compared: no operator of {result.actual} has a reference; {way}"
    return "nothing was compared: every operator is unchecked"


def title(op: OpResult) -> str:
    where = f"op {op.index}" if op.index is not None else f"expected op {op.expected_index}"
    facts = []
    if op.rank is not None:
        facts.append(f"rank {op.rank}")
    if op.step:
        facts.append(f"step {op.step}")
    if op.task:
        facts.append(str(op.task))
    named = f"{where}  {op.name}  {op.type}"
    return f"{named}  ({', '.join(facts)})" if facts else named


def tensor_fields(tensor: TensorResult, variable: str = "") -> Iterator[tuple[str, str]]:
    found, diagnosis = tensor.comparison, tensor.diagnosis
    named = f"{variable}  " if variable else ""
    yield tensor.label, f"{named}{tensor.dtype} {list(tensor.shape)}   {found.reason}"
    if diagnosis and (diagnosis.where or diagnosis.text):
        if diagnosis.where:
            yield "where", diagnosis.where
        if diagnosis.messages:
            yield "messages", diagnosis.messages
        unknown = "; ".join(filter(None, ("none of the known mistakes fits", diagnosis.pattern)))
        which = f" ({diagnosis.variables})" if diagnosis.variables else ""
        yield "looks like", (diagnosis.text or unknown) + which
        if diagnosis.limit:
            yield "limit", diagnosis.limit
    if worst := found.worst:
        got, due = text.apart(worst.actual, worst.expected)
        times = (
            f" ({number(worst.ratio, 3)} times the limit)" if worst.ratio < _LARGEST_RATIO else ""
        )
        yield "worst", f"{list(worst.index)}  got {got}, expected {due}{times}"
    if (limits := found.smallest_tolerance) and found.tolerance:
        up = 1.006  # so that three digits still pass
        yield "passes at", f"--rtol {limits.rtol * up:.3g} --atol {limits.atol * up:.3g}"
    yield from (("note", note) for note in found.notes)


def op_fields(op: OpResult) -> Iterator[tuple[str, str]]:
    """The evidence on one operator, as labels and texts."""
    if op.reason:
        yield "exception" if op.exception else "cause", op.reason
    yield from (entry for entry in device_fields(op.device_infos) if entry[0] == "changed")
    for tensor in op.results:
        if not tensor.comparison.passed and tensor.comparison.basis is not Basis.NOTHING:
            fields = tensor_fields(tensor, op.variables.get(tensor.label, ""))
            if isinstance(op.cause, OtherRandomNumbers):  # so no tolerance or pattern is of use
                is_explained = tensor.diagnosis and tensor.diagnosis.kind
                useless = ("passes at",) if is_explained else ("passes at", "looks like")
                fields = (entry for entry in fields if entry[0] not in useless)
            yield from fields
    if op.paired_by and op.verdict is not Verdict.FAILED:
        partner = f"expected op {op.expected_index}, paired by {op.paired_by}"
        if op.against is Against.REFERENCE:
            partner = f"its reference, on its own inputs; it differs from {partner}"
        yield "against", partner
    if read := [f"{name} ({at})" for at, name in op.variables.items() if at.startswith("input")]:
        more = f" and {len(read) - _LISTED:,} more" if len(read) > _LISTED else ""
        yield "reads", ", ".join(read[:_LISTED]) + more
    if op.module:
        yield "module", op.module
    if op.call_site:
        yield "source", str(op.call_site)
    yield from (("note", note) for note in op.notes)


def alike_faults(faults: Sequence[OpResult]) -> dict[int | None, list[OpResult]]:
    """The later faults that share each fault's type and explanation, by its index."""
    groups: dict[int | None, list[OpResult]] = {}
    for op in faults:
        if op.diagnosis and op.diagnosis.like is not None:
            groups.setdefault(op.diagnosis.like, []).append(op)
    return groups


def leading(result: DiffResult) -> list[OpResult]:
    """The operators that the answer is about: each unlike fault, and where differences came in."""
    faults = [op for op in result.faults if not op.diagnosis or op.diagnosis.like is None]
    inherited = with_verdict(result.ops, Verdict.INHERITED)
    return faults + [op for op in inherited if op.is_source] or inherited[:1]


def alike_fields(alike: Sequence[OpResult]) -> Iterator[tuple[str, str]]:
    if alike:
        indices = [str(other.index) for other in alike[:_LISTED]]
        if len(alike) > _LISTED:
            indices.append("...")
        yield "also", f"{len(alike):,} more like it: op {', '.join(indices)}"


def _in_full(result: DiffResult, op: OpResult, alike: Sequence[OpResult]) -> Iterator[str]:
    yield from text.paragraph(f"{op.verdict.upper()}  {title(op)}")
    for label, value in (*op_fields(op), *alike_fields(alike)):
        yield from field(label, value)
    for label, value in commands.after_fault(result, op):
        yield from field(label, value, wrap=False)
    yield ""


def detail(op: OpResult) -> str:
    """The most telling line about an operator."""
    wrong = next((r.comparison.reason for r in op.results if r.comparison.reason), "")
    paired = f"paired by {op.paired_by}" if op.paired_by else ""
    return (op.diagnosis and op.diagnosis.text) or op.reason or wrong or paired


def _in_brief(
    ops: Sequence[OpResult], most: int, alike: Mapping[int | None, Sequence[OpResult]]
) -> Iterator[str]:
    rows = [
        (
            op.verdict,
            f"({op.expected_index})" if op.index is None else op.index,
            op.name if op.rank is None else f"{op.name} (rank {op.rank})",
            op.type,
            f"({len(alike[op.index]):,} more like it) {detail(op)}"
            if op.index in alike
            else detail(op),
        )
        for op in ops[:most]
    ]
    yield from text.table(("verdict", "op", "name", "type", "detail"), rows, (9, 9, 26, 20))
    if len(ops) > most:
        yield f"and {len(ops) - most:,} more; --all lists every operator"
    yield ""


def diff_lines(result: DiffResult, everything: bool = False) -> Iterator[str]:
    alike, first = alike_faults(result.faults), leading(result)
    if said := opening(result):
        yield from text.paragraph(f"{headline(result)}  {said}")
        for label, value in results_view.fields(result):
            yield from field(label, value)
        yield ""
    for op in first[:IN_FULL]:
        yield from _in_full(result, op, alike.get(op.index, ()))
    unmatched = with_verdict(result.ops, Verdict.UNMATCHED)
    if everything:
        yield from _in_brief(result.ops, len(result.ops), {})
    else:
        for group in (first[IN_FULL:], unmatched):
            yield from _in_brief(group, _LISTED, alike) if group else ()
    yield from _closing(result)


def remarks(result: DiffResult) -> Iterator[tuple[str, str]]:
    """What else a reader must know, as labels and texts."""
    ways = Counter[str]()
    for op, count in counted(result.ops):
        ways.update({op.paired_by: count} if op.paired_by else {})
    if ways:
        yield "paired", ", ".join(f"{count:,} by {how}" for how, count in _commonest_first(ways))
    unchecked: dict[str, Counter[str]] = {}
    for op in with_verdict(result.ops, Verdict.UNCHECKED):
        if op.computes:
            unchecked.setdefault(op.reason, Counter())[op.type] += 1
    for reason, types in sorted(unchecked.items(), key=lambda item: -item[1].total())[:5]:
        yield "unchecked", f"{types.total():,}: {reason} ({limits.counted_types(types)})"
    for label, items in (
        ("problem", result.problems),
        ("error", result.errors),
        ("not read", result.left_out),
        ("unrecorded", result.unrecorded),
        ("filtered", result.filters if result.exit_code else []),
        ("non-finite", limits.nonfinite_texts(result) if result.exit_code else []),
        ("note", result.notes),
    ):
        yield from ((label, item) for item in items[:_LISTED])
        if len(items) > _LISTED:
            yield label, f"and {len(items) - _LISTED:,} more"


def _commonest_first(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _closing(result: DiffResult) -> Iterator[str]:
    yield safe(summary(result))
    said = statement(result) if result.errors else None  # it may be the first of them
    for label, value in remarks(result):
        if value != said:
            yield from field(label, value)


def columns(result: DiffResult) -> list[str]:
    """The keys of the operators' rows. Only one with results can have more than the first."""
    ops = (*result.ops[:1], *(op for op, _ in counted(result.ops) if op.results))
    return list(dict.fromkeys(name for op in ops for name in op.row()))


def diff_data(result: DiffResult) -> dict[str, Any]:
    """For `json_pieces`."""

    def tensor(found: TensorResult) -> dict[str, Any]:
        about = {"label": found.label, "dtype": found.dtype, "shape": found.shape}
        figures = {"comparison": found.comparison, "metrics": found.comparison.metrics}
        return {**about, **figures, "diagnosis": found.diagnosis}

    def operator(op: OpResult) -> dict[str, Any]:
        more: dict[str, Any] = {
            "against": op.against,
            "origin": op.origin,
            "call_site": op.call_site,
            "variables": op.variables,
        }
        more |= {"rule": op.rule, "cause": op.cause and type(op.cause).__name__}
        return {**op.row(), **more, "notes": op.notes, "results": [*map(tensor, op.results)]}

    first = result.first_fault
    return {
        "passed": result.passed,
        "outputs": result.outputs,
        "lone_results": result.lone_results,
        "first_token": result.first_token,
        "first_divergence": result.first_divergence,
        "first_fault": first and operator(first),
        "counts": result.counts,
        "ignored": result.ignored,
        "problems": result.problems,
        "errors": result.errors,
        "notes": result.notes,
        "unchecked_types": coverage.unchecked_types(result.ops),
        "skipped_for_digests": coverage.skipped_for_digests(result.ops),
        "left_out": result.left_out,
        "unrecorded": result.unrecorded,
        "first_nonfinite": result.first_nonfinite,
        "nonfinite_results": result.nonfinite_results,
        "filters": result.filters,
        "ops": map(operator, result.ops),
    }
