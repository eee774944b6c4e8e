"""Gathering the facts on one operator. That needs no other operator, so any process can do it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from msgspec import structs

from adump.analysis.compare import tensor_pairs
from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.compare.results import TensorResult
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.tolerance import NO_OVERRIDE, Override, loosest
from adump.analysis.rules_file import RulesFile
from adump.analysis.verdict import differences, optimised, repeats
from adump.analysis.verdict.causes import NoReference, Stated
from adump.analysis.verdict.facts import Check, Facts, Pairing
from adump.analysis.verdict.results import Against
from adump.kernels.expected import Unchecked, Violation, operator_precision
from adump.kernels.registry import References
from adump.model.errors import AdumpError, Caveat, DamageError
from adump.model.flow import Trace
from adump.model.operator import ARRAY, Operator
from adump.model.records import Status

_MOST_RECENT = 1000


@dataclass(frozen=True)
class FactFinder:
    references: References
    rules: RulesFile
    override: Override = NO_OVERRIDE
    metrics: bool = False
    two_runs: bool = False  # the user's tolerance is then for the runs, and not for references
    # One operator's outputs are the next one's inputs, and need not be compared twice.
    _recent: dict[Hashable, Comparison] = field(default_factory=dict, compare=False, repr=False)

    def pairs(self, op: Operator, partner: Operator | None, against: Against) -> list[TensorPair]:
        """The operator's results, each beside what it should be."""
        override = self.rules.override(op.name, self.override)
        if against is Against.POISON:
            return tensor_pairs.beside_poison(op)
        if against is Against.OPTIMISED:
            return optimised.pairs(op)
        if against is Against.REGION:  # the evaluated values are not kept
            return []
        if against is Against.DUMP:
            assert partner is not None
            return tensor_pairs.beside_partner(op, partner, override)
        if (reference := self.references.find(op)) is None:
            raise Unchecked(NoReference())
        return tensor_pairs.beside_reference(
            op, reference, NO_OVERRIDE if partner or self.two_runs else override
        )

    def gather(self, facts: Facts, op: Operator, partner: Operator | None) -> Facts:
        """`facts`, which says how the operator ended, with all that its tensors add."""
        finished = facts.status is facts.partner_status is Status.OK and not facts.damage
        if facts.status is Status.OK and not facts.damage:
            facts = structs.replace(facts, contents=repeats.contents(op))
        try:
            if finished and (facts.standing or facts.pairing in (Pairing.ALONE, Pairing.PAIRED)):
                facts = self._paired(facts, op, partner) if partner else self._alone(facts, op)
                if facts.reference.failed or facts.partner.failed:  # capture may know why
                    facts = structs.replace(facts, notes=(*facts.notes, *op.notes))
                if unstored := op.unstored or (partner.unstored if partner else ()):
                    facts = structs.replace(facts, unstored=unstored)
                if any(tensor.poisoned for tensor in op.outputs):
                    unwritten = [_unwritten(pair) for pair in tensor_pairs.beside_poison(op)]
                    facts = structs.replace(facts, poison=_check(Against.POISON, unwritten))
            if finished and op.workspaces and facts.pairing is not Pairing.OWN_DATA:
                facts = optimised.checked(facts, op, self.metrics)
            if facts.pairing is Pairing.ALONE or op.type == ARRAY:
                return facts
            same, tensors = facts.partner.identical, (*op.outputs, *op.changed_inputs)
            written = tuple(
                Trace.of(t, None if same else differences.fingerprint(t)) for t in tensors
            )
            return structs.replace(facts, written=written)
        except DamageError as error:
            return structs.replace(facts, damage=str(error))
        except AdumpError as error:
            return structs.replace(facts, error=str(error), partner=Check(cause=Stated(str(error))))

    def _alone(self, facts: Facts, op: Operator) -> Facts:
        reference, error = self._by_reference(op, None)
        judged = [result.label for result in reference.results]
        notes = tuple(
            Caveat(f"beside its outputs, it changed {tensor.title}")
            for tensor in (op.changed_inputs if op.outputs and not op.family else ())
            if f"{tensor.label} after" not in judged
            and tensor.digest not in [output.digest for output in op.outputs]
        )
        return structs.replace(facts, reference=reference, error=error, notes=notes)

    def _paired(self, facts: Facts, op: Operator, partner: Operator) -> Facts:
        """References are slow, so each runs only if a rule could need it."""
        outputs = self._compared(op, partner, Against.DUMP)
        facts = structs.replace(
            facts, partner=outputs, changed=differences.changed_call(op, partner)
        )
        if outputs.identical:
            return facts
        precision = operator_precision(op) or loosest(*op.tensors)
        facts = structs.replace(
            facts,
            inputs=tuple(differences.differing_inputs(op, partner, self.override, self._recent)),
            changed_numbers=differences.changed_numbers(op, partner) if facts.changed else (),
            same_call=differences.is_same_call(op, partner),
            has_outputs=bool(op.outputs),
            user_tolerance=bool(self.rules.override(op.name, self.override)),
            unit=precision.unit if precision else 0.0,
        )
        if not (outputs.failed or (outputs.passed and not facts.user_tolerance)):
            return facts
        ours, error = self._by_reference(op, partner)
        needed = (
            ours.failed if outputs.passed else ours.passed and facts.same_call and not facts.inputs
        )
        theirs = self._by_reference(partner, op)[0] if needed else Check()
        return structs.replace(facts, reference=ours, partner_reference=theirs, error=error)

    def _by_reference(self, op: Operator, partner: Operator | None) -> tuple[Check, str]:
        """The check, and the error that prevented it, if any."""
        try:
            return self._compared(op, partner, Against.REFERENCE), ""
        except (Unchecked, Violation) as stop:
            cause = stop.args[0] if isinstance(stop.args[0], NoReference) else Stated(str(stop))
            return Check(failed=isinstance(stop, Violation), cause=cause), ""
        except DamageError:
            raise
        except AdumpError as error:
            return Check(cause=Stated(str(error))), str(error)

    def _compared(self, op: Operator, partner: Operator | None, against: Against) -> Check:
        pairs = self.pairs(op, partner, against)
        results = [pair.result(self.metrics) for pair in pairs]
        if len(self._recent) > _MOST_RECENT:
            self._recent.clear()
        for pair, result in zip(pairs, results, strict=True):
            if key := pair.key():
                self._recent[key] = result.comparison
        return _check(against, results)


def _check(against: Against, results: list[TensorResult]) -> Check:
    """It fails if any result is wrong, and passes only if every one could be compared."""
    comparisons = [result.comparison for result in results]
    if any(not found.passed and found.basis is not Basis.NOTHING for found in comparisons):
        return Check(against, tuple(results), failed=True)
    if comparisons and all(comparisons):
        return Check(against, tuple(results), passed=True)
    reason = next((found.reason for found in comparisons if not found), "it has no outputs")
    return Check(against, tuple(results), cause=Stated(reason))


def _unwritten(pair: TensorPair) -> TensorResult:
    result = pair.result()
    size, count = result.comparison.size, result.comparison.mismatched
    reason = f"{count:,} of {size:,} elements still hold the poison"
    found = Comparison(False, Basis.VALUES, size, reason, count, ratio=math.inf)
    return replace(result, comparison=found)
