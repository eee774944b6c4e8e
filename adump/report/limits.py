"""What a diff without a fault leaves open. The terminal's sentences and the page's colour both
come from this one list."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from adump.analysis import coverage
from adump.analysis.compare.comparison import ALL_NAN, EMPTY, ONLY_XOR, TOO_LOOSE, Basis
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import Verdict, counted, with_verdict
from adump.kernels.bounds.rounded import TOO_SENSITIVE
from adump.kernels.expected import IS_RANDOM
from adump.report.text import plural

_NAMED_TYPES = 4
_ROUNDING_RULES = ("logic_agrees", "rounding_carried_in")


class Limit(NamedTuple):
    sentence: str  # to follow the statement of a pass; empty if other lines say it
    doubt: str = ""  # in a few words; empty if the pass is none the weaker for it


def limits_of(result: DiffResult) -> Iterator[Limit]:
    yield from (Limit(text[0].upper() + text[1:]) for text in nonfinite_texts(result))
    if kind := nonfinite_kind(result):
        yield Limit("", f"{'a result' if result.nonfinite_results else 'the run'} holds {kind}")
    yield from _unchecked(result)
    if count := coverage.skipped_for_digests(result.ops):
        said = "matched by equal digests, so no data was read and no reference ran"
        yield Limit(f"{count:,} {said}")
    yield from _weak_comparisons(result)
    if result.filters:
        yield Limit(f"Filtered: {'; '.join(result.filters[:2])}", "the capture was filtered")
    if result.left_out:
        yield Limit(f"Not read: {plural(len(result.left_out), 'file')}", "files were not read")
    if missed := result.unrecorded:
        more = f", and {len(missed) - 1:,} more" if len(missed) > 1 else ""
        yield Limit(f"Not recorded: {missed[0]}{more}", "part of the run was not recorded")


def nonfinite_kind(result: DiffResult) -> str:
    """The graver of NaN and infinity that the results hold, or else the run; empty for neither."""
    kinds = [found.kind for found in result.nonfinite_results or result.first_nonfinite]
    return "NaN" if "NaN" in kinds else next(iter(kinds), "")


def nonfinite_texts(result: DiffResult) -> list[str]:
    """The first result that holds NaN or infinity, and where those began."""
    spoilt = result.nonfinite_results
    more = f", and {len(spoilt) - 1:,} more are not finite" if len(spoilt) > 1 else ""
    named = [f"{'' if r.index is None else 'the result '}{r}{more}" for r in spoilt[:1]]
    return [*named, *map(str, result.first_nonfinite)]


def differences(result: DiffResult) -> Iterator[str]:
    """In a few words each, why two runs without a fault do not count as the same."""
    compared = (found for found in result.outputs if found.comparison.basis is not Basis.NOTHING)
    sources = [op for op in with_verdict(result.ops, Verdict.INHERITED) if op.is_source]
    if sources and all(op.rule in _ROUNDING_RULES for op in sources):
        yield (
            "rounding has added up to more than the tolerance, as it can in a correct port to a "
            "narrower type; `adump precision` says where"
        )
    elif result.counts[Verdict.INHERITED]:
        yield "the runs' values differ"
    elif result.lone_results or any(not (found.close or found.after_choice) for found in compared):
        yield "the final results differ"
    if result.first_token:
        yield "the runs generate other tokens"
    if count := result.counts[Verdict.UNMATCHED]:
        yield f"only one of the runs has {plural(count, 'operator')}"
    if result.problems:
        yield "a dump is incomplete or damaged"


def counted_types(types: Counter[str]) -> str:
    named = [f"{count:,} {name}" for name, count in types.most_common(_NAMED_TYPES)]
    more = [f"{len(types) - _NAMED_TYPES} more types"] if len(types) > _NAMED_TYPES else []
    return ", ".join(named + more)


def _unchecked(result: DiffResult) -> Iterator[Limit]:
    ops = [op for op in with_verdict(result.ops, Verdict.UNCHECKED) if op.computes]
    random = Counter(op.type for op in ops if op.reason == IS_RANDOM)
    others = Counter(op.type for op in ops) - random
    how = "check them against a golden dump, or with --reference TYPE=file.py:function"
    if result.expected:
        how = "capture both runs in full, with results that are arrays or numbers"
    seeded = "no reference can say what they should draw, but a run with the same seed can"
    for types, kind, advice in ((others, "computing", how), (random, "random", seeded)):
        if types:
            some = plural(types.total(), f"{kind} operator")
            sentence = f"Unchecked: {some} ({counted_types(types)}); {advice}"
            yield Limit(sentence, f"{some} went unchecked")


def _weak_comparisons(result: DiffResult) -> Iterator[Limit]:
    notes, total, on_statistics = Counter[str](), 0, False
    for op, count in counted(result.ops):
        for found in op.results:
            total += count
            notes.update(dict.fromkeys(found.comparison.notes, count))
            on_statistics |= found.comparison.basis is Basis.STATISTICS
    if count := notes[ALL_NAN]:
        yield Limit(f"{count:,} of the tensors compared were all NaN", "NaN proves nothing")
    if count := notes[EMPTY]:
        doubt = "only empty tensors were compared" if count == total else ""
        yield Limit(f"{count:,} of the tensors compared were empty", doubt)
    if count := notes[TOO_LOOSE] + notes[TOO_SENSITIVE]:
        sentence = f"{count:,} of the tensors compared would have passed as all zeros too"
        yield Limit(sentence, "an all-zero output would have passed too")
    if on_statistics or notes[ONLY_XOR]:
        yield Limit("", "only statistics or weak checksums were compared for some tensors")
