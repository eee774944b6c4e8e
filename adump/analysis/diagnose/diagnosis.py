"""Saying where a tensor is wrong, and why."""

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from adump.analysis.compare.results import Diagnosis
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.totals import Element
from adump.analysis.diagnose import patterns
from adump.analysis.diagnose.explainers import Explainer
from adump.analysis.diagnose.location import describe, describe_blocks, describe_messages, locate
from adump.analysis.diagnose.mismatch import Mismatch
from adump.analysis.diagnose.search import Finding, Search
from adump.analysis.diagnose.windows import input_name
from adump.model.operator import Operator

MOST_SEARCHES = 50
_MOST_IN_VAIN = 2  # searches for faults that look alike, before the rest of them are left


@dataclass
class History:
    """What the faults of one operator type have shown so far, which makes the next one cheap."""

    searches_left: int = MOST_SEARCHES
    causes: list[list[tuple[Explainer, str]]] = field(default_factory=list)
    in_vain: Counter[Hashable] = field(default_factory=Counter)


def diagnose(
    op: Operator | None,
    pair: TensorPair,
    element: Element | None,
    history: History | None = None,
    *,
    with_calls: bool = True,
) -> Diagnosis | None:
    """None where the pair has no wrong elements to look at.

    Without `with_calls`, the only changes to the call that are tried are those in `history`.
    """
    check = pair.check()
    if check is None or not (location := locate(check, element.among if element else None)).count:
        return None
    worst = element.index if element else location.first_index
    axes = check.actual.axes or check.expected.axes
    mismatch = Mismatch(op, pair, check, location, worst, axes)
    with np.errstate(all="ignore"):
        where = patterns.outline(mismatch) or describe(location, axes)
        found, note = _causes(mismatch, where, history or History(), with_calls)
        text = "; or ".join(finding.text for finding in found)
        pattern = "" if found else patterns.describe(mismatch)
        blocks = describe_blocks(location, check.actual)
        return Diagnosis(
            f"{where}; in {blocks}" if blocks else where,
            kind=found[0].hypothesis.kind if found else "",
            text=text,
            messages=describe_messages(location, check),
            pattern=pattern,
            limit=note,
            variables=_variables(op, text or pattern) if op else "",
        )


def _variables(op: Operator, text: str) -> str:
    """An explanation names arguments, so that faults in many layers share it. These are its own."""
    named = {
        word: tensor.variable
        for slot, tensor in enumerate(op.inputs)
        for word in (input_name(op, slot), tensor.name or tensor.label)
        if tensor.variable not in ("", word) and re.search(rf"\b{re.escape(word)}(?!\w)", text)
    }
    return ", ".join(f"{word} is {variable}" for word, variable in named.items())


def _causes(
    mismatch: Mismatch, where: str, history: History, with_calls: bool
) -> tuple[list[Finding], str]:
    """The findings, and the limit that cut the search short if one did."""
    if mismatch.check.exact and not mismatch.view.residual[mismatch.view.bad].all():
        return [], "not searched: the integers differ by less than float64 can tell"
    search = Search(mismatch)
    for cause in history.causes:
        if found := search.again(cause):
            return found, search.budget.note
    spread = where if mismatch.location.is_solid else ""
    looks = mismatch.location.shape, spread, patterns.form(mismatch)
    if with_calls and history.searches_left <= 0:
        return [], f"not searched: the limit of {MOST_SEARCHES} searches was reached"
    repeated = search.windows is not None and history.in_vain[looks] >= _MOST_IN_VAIN
    search.budget.restart()
    found = search.run(with_calls=with_calls and not repeated)
    if found:
        history.causes.insert(0, [(one.explainer, one.hypothesis.text) for one in found])
    elif repeated:
        return [], "the call was not searched: that was in vain for earlier faults like it"
    history.in_vain[looks] += with_calls and not found
    history.searches_left -= with_calls
    return found, search.budget.note or search.failure
