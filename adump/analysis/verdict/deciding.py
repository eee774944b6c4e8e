"""Applying the rules to a whole run, so that each verdict can depend on those before it."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from adump.analysis.compare.comparison import Basis
from adump.analysis.verdict import causes
from adump.analysis.verdict.causes import Cause, Origin
from adump.analysis.verdict.facts import Facts, Subject, Upstream
from adump.analysis.verdict.results import OpResult, Verdict
from adump.analysis.verdict.rules import DRIFT, RULES
from adump.kernels.expected import Provenance
from adump.model.dump import Use
from adump.model.flow import Producers
from adump.model.records import TensorType


def decide(facts: Facts) -> OpResult:
    """The result that the first rule to apply gives."""
    rule, decision = next((rule, found) for rule in RULES if (found := rule(facts)))
    cause, notes = decision.cause, facts.notes + decision.notes
    # What differs but did not decide is worth a note, unless the regions account for it.
    if decision.verdict is not Verdict.INHERITED and not facts.standing:
        source = facts.upstream.inputs
        others = facts.changed, source if source and not source.origin else None
        notes += tuple(str(other) for other in others if other and other is not cause)
    origin = cause.origin if cause else None
    subject = facts.subject
    for note in (note for wrong in decision.shown.wrong[:1] for note in wrong.notes):
        if isinstance(note, Provenance):
            module, site = note.module or subject.module, note.site or subject.call_site
            subject = structs.replace(subject, module=module, call_site=site)
    return OpResult(
        **structs.asdict(subject),
        verdict=decision.verdict,
        reason=str(cause or ""),
        results=decision.shown.results,
        against=decision.shown.against,
        origin=origin.op if origin and not origin.expected else None,
        computes=facts.traits.computes,
        unseen_inputs=facts.traits.unseen_inputs,
        notes=notes,
        rule=rule.__name__,
        cause=cause,
    )


def decide_all(ranks: Sequence[Sequence[Facts]]) -> list[OpResult]:
    """The results, rank by rank. The ranks advance together, since collectives connect them."""
    states = [_Rank(facts) for facts in ranks]
    first_wrong: OpResult | None = None
    turns = heapq.merge(*(state.turns() for state in states), key=lambda turn: turn[0])
    for place, state, at in turns:
        earlier = first_wrong if first_wrong and _place(first_wrong) < place else None
        result = state.decide(at, earlier)
        wrong = result.verdict in (Verdict.FAULT, Verdict.INHERITED)
        if wrong and not (earlier or result.unseen_inputs):
            first_wrong = result
    return [state.results[at] for state in states for at in range(len(state.facts))]


def _place(op: Subject | OpResult) -> tuple[int, int]:
    return op.step, op.position


class _Written(NamedTuple):
    """What an operator's verdict says of the tensors that it wrote."""

    origin: Origin | None  # set if they differ by more than rounding
    by_rounding: bool  # any difference in them is rounding
    is_source: bool  # they may be changed source data, passed on unjudged
    unchecked: bool

    @property
    def suspicion(self) -> tuple[bool, ...]:
        """Greater for the tensor that better explains a difference in its reader's input."""
        return bool(self.origin), self.is_source, self.by_rounding, self.unchecked


class _Rank:
    def __init__(self, facts: Sequence[Facts]) -> None:
        self.facts = facts
        self.results: dict[int, OpResult] = {}
        self._producers = Producers()
        self._written: dict[int, _Written] = {}
        self._fault_inside: dict[int | None, int] = {}

    def turns(self) -> Iterator[tuple[tuple[int, int], "_Rank", int]]:
        """The operators in the order in which they ended: each after all that ran inside it."""
        ends: dict[int | None, int] = {}
        order = []
        for at in reversed(range(len(self.facts))):
            op = self.facts[at].subject
            end = ends.pop(op.index, at)
            if op.parent is not None:
                ends[op.parent] = max(end, ends.get(op.parent, end))
                self._producers.enter(op.index or 0, op.parent)
            order.append((end, -at))
        return ((_place(self.facts[-at].subject), self, -at) for _, at in sorted(order))

    def decide(self, at: int, earlier: OpResult | None) -> OpResult:
        facts = self.facts[at]
        index, parent = facts.subject.index, facts.subject.parent
        if index is None:
            return self.results.setdefault(at, decide(facts))
        inputs, is_source = self._input_cause(facts, index)
        inner, before = self._fault_inside.pop(index, None), None
        if earlier and earlier.index is not None and facts.traits.unseen_inputs:
            rank = earlier.rank if earlier.rank != facts.subject.rank else None
            before = causes.EarlierFault(rank, origin=Origin(earlier.index))
        inside = None if inner is None else causes.FaultInside(origin=Origin(inner))
        region = self._region_cause(facts)
        upstream = Upstream(inputs, self._argument_cause(facts, index), inside, before, region)
        result = self.results[at] = decide(structs.replace(facts, upstream=upstream))

        is_cause = result.verdict is Verdict.FAULT or _has_other_weights(facts, result)
        culprit = index if is_cause else inner
        if culprit is not None and parent is not None:
            self._fault_inside.setdefault(parent, culprit)
        unchecked = result.verdict is Verdict.UNCHECKED
        by_rounding = DRIFT in result.notes or (unchecked and not (is_source or result.computes))
        by_rounding |= facts.standing is not None
        if facts.written:
            origin = _origin(result, index, region if facts.standing else inputs)
            self._written[index] = _Written(origin, by_rounding, is_source, unchecked)
        for slot, trace in enumerate(facts.written):
            self._producers.add(Use(index, TensorType.OUTPUT, slot), trace)
        return result

    def _producer(self, content: str, reader: int) -> int | None:
        return next((use.op for use in self._producers.of(content, reader)), None)

    def _region_cause(self, facts: Facts) -> Cause | None:
        if facts.standing is None:
            return None
        written = filter(None, map(self._written.get, facts.standing.reads))
        origins = (facts.standing.origin, *(found.origin for found in written))
        origin = next(filter(None, origins), None)
        return causes.WrongInput("its data", origin=origin) if origin else None

    def _argument_cause(self, facts: Facts, index: int) -> Cause | None:
        origins = []
        for contents in facts.changed_numbers:
            producers = (self._producer(content, index) for content in contents)
            found = (self._written[op].origin for op in producers if op is not None)
            origins.append(next(filter(None, found), None))
        if origins and all(origins):
            return causes.WrongInput("an argument", origin=origins[0])
        return None

    def _input_cause(self, facts: Facts, index: int) -> tuple[Cause | None, bool]:
        """Why its inputs differ by more than rounding, and whether one is unjudged source data."""
        found: list[Cause] = []
        is_source = False
        for differing in facts.inputs:
            label, sources = differing.label, self._producers.sources(differing.trace, index)
            if name := facts.subject.variables.get(label):
                label = f"{name} ({label})"
            # Of the pieces of a tensor, and the view that it came through, the worst counts.
            ops = [use.op for use in (*sources.likely, sources.view) if use]
            op = max(ops, key=lambda op: self._written[op].suspicion, default=None)
            if op is not None and (written := self._written[op]).origin:
                found.append(causes.WrongInput(label, origin=written.origin))
            elif op is None or written.is_source or (sources.exact and not sources.likely):
                is_source |= differing.comparison.basis is Basis.NOTHING
                if differing.beyond_tolerance:
                    found.append(causes.ChangedSourceData(label))
            elif differing.beyond_tolerance and not written.by_rounding:
                unjudged = causes.WrongInput(label, origin=Origin(op, Verdict.UNCHECKED))
                found.append(unjudged if written.unchecked else causes.OtherProducer(label, op))
        return min(found, key=lambda cause: cause.origin is None, default=None), is_source


def _has_other_weights(facts: Facts, result: OpResult) -> bool:
    """Unlike its other inputs, these are not made by the operator around it."""
    differing = (found.label for found in facts.inputs if found.beyond_tolerance)
    return result.is_source and any(label in facts.subject.variables for label in differing)


def _origin(result: OpResult, index: int, inputs: Cause | None) -> Origin | None:
    """Where the difference in an operator's results began, if it is more than rounding."""
    if result.is_culprit or result.verdict is Verdict.UNMATCHED:
        return Origin(index, result.verdict)
    cause = result.cause if result.verdict is Verdict.INHERITED else inputs
    return (cause.origin or Origin(index)) if cause else None
