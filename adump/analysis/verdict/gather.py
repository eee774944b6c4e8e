"""The evidence on one operator, which needs no other operator and so can be had anywhere."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from adump.analysis.compare import tensor_pairs as cases
from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.compare.tolerance import NO_OVERRIDE, Override
from adump.analysis.results import Against, OpResult, TensorResult, Verdict
from adump.analysis.rules_file import RulesFile
from adump.analysis.verdict.differences import (
    Difference,
    Evidence,
    changed_arguments,
    changed_numbers,
    differing_inputs,
    fingerprint,
    only_nonfinite,
    weigh,
)
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.registry import References
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import ARRAY, Operator
from adump.model.records import Status

CHANGED_INPUT = "beside its outputs, it changed"
_MOST_RECENT = 1000


@dataclass(frozen=True)
class Judge:
    references: References
    rules: RulesFile
    override: Override = NO_OVERRIDE
    metrics: bool = False
    # One operator's outputs are the next one's inputs, and need not be compared twice.
    _recent: dict[Hashable, Comparison] = field(default_factory=dict, compare=False, repr=False)

    def cases(
        self, op: Operator, partner: Operator | None, against: Against
    ) -> list[cases.TensorPair]:
        override = self.rules.override(op.name, self.override)
        if against is Against.POISON:
            return cases.beside_poison(op)
        if against is Against.DUMP:
            assert partner is not None
            return cases.beside_partner(op, partner, override)
        reference = self.references.find(op)
        if reference is None:
            raise Unchecked("no reference")
        return cases.beside_reference(op, reference, NO_OVERRIDE if partner else override)

    def judge(
        self, op: Operator, partner: Operator | None, stopped: bool, excuse: OpResult | None = None
    ) -> Evidence:
        """Judge `op` against `partner`, or else its reference. `stopped` is its dump's flag.

        `excuse` is the result of an operator that can be judged by nothing but its status.
        """
        try:
            evidence = self._by_status(op, partner, stopped)
            if evidence is None and excuse:
                evidence = Evidence(excuse)
            if evidence is None:
                evidence = self._paired(op, partner) if partner else self._alone(op, None)
                self._check_poison(op, evidence)
                evidence.result.notes += tuple(
                    f"{CHANGED_INPUT} {tensor.label}"
                    for tensor in (op.changed_inputs if op.outputs and not partner else ())
                    if tensor.digest not in [output.digest for output in op.outputs]
                    and f"{tensor.label} after" not in [r.label for r in evidence.result.results]
                )
            if partner or excuse:
                same = evidence.result.results and all(
                    result.comparison.identical for result in evidence.result.results
                )
                written = (*op.outputs, *op.changed_inputs) if op.type != ARRAY else ()
                evidence.made = tuple(t.digest if same else fingerprint(t) for t in written)
        except DamageError as error:
            evidence = Evidence(OpResult.of(op, Verdict.UNCHECKED, "damaged"), problem=str(error))
        except AdumpError as error:
            evidence = Evidence(OpResult.of(op, Verdict.UNCHECKED, str(error)), error=str(error))
        return evidence

    @staticmethod
    def _by_status(op: Operator, partner: Operator | None, stopped: bool) -> Evidence | None:
        damage = op.damage or (partner.damage if partner else "")
        problem = f"op {op.index}{'' if op.damage else ' (expected)'}: {damage}" if damage else ""
        if op.status is Status.FAILED:
            result = OpResult.of(op, Verdict.FAILED, str(op.exception or "it failed"))
        elif damage:
            result = OpResult.of(op, Verdict.UNCHECKED, "damaged")
        elif op.status is Status.UNFINISHED and stopped:
            result = OpResult.of(op, Verdict.UNCHECKED, "capture stopped before it finished")
        elif op.status is Status.UNFINISHED:
            result = OpResult.of(op, Verdict.FAILED, "unfinished: the dump ends inside it")
        elif partner and partner.status is not Status.OK:
            result = OpResult.of(op, Verdict.UNCHECKED, f"its partner is {partner.status}")
            problem = f"op {partner.index} of the expected dump is {partner.status}"
        else:
            return None
        return Evidence(result, problem=problem)

    def _results(self, op: Operator, partner: Operator | None, against: Against) -> OpResult:
        chosen = self.cases(op, partner, against)
        found = tuple(case.result(self.metrics) for case in chosen)
        if len(self._recent) > _MOST_RECENT:
            self._recent.clear()
        for case, tensor in zip(chosen, found, strict=True):
            if key := case.key():
                self._recent[key] = tensor.comparison
        judged = [r.comparison for r in found if r.comparison.basis is not Basis.NOTHING]
        if not all(judged):
            result = OpResult.of(op, Verdict.FAULT)
        elif judged and len(judged) == len(found):
            result = OpResult.of(op, Verdict.MATCH)
        else:
            reasons = (r.comparison.reason for r in found if r.comparison.basis is Basis.NOTHING)
            result = OpResult.of(op, Verdict.UNCHECKED, next(reasons, "it has no outputs"))
        result.results, result.against = found, against
        return result

    def _alone(self, op: Operator, partner: Operator | None) -> Evidence:
        try:
            return Evidence(self._results(op, partner, Against.REFERENCE))
        except Unchecked as why:
            return Evidence(OpResult.of(op, Verdict.UNCHECKED, str(why)))
        except Violation as why:
            return Evidence(OpResult.of(op, Verdict.FAULT, str(why)))
        except DamageError:
            raise
        except AdumpError as error:
            return Evidence(OpResult.of(op, Verdict.UNCHECKED, str(error)), error=str(error))

    def _check_poison(self, op: Operator, evidence: Evidence) -> None:
        result = evidence.result
        if result.verdict is Verdict.FAULT or not any(t.poisoned for t in op.outputs):
            return
        if found := [case.result() for case in cases.beside_poison(op)]:
            result.verdict, result.against, result.reason = Verdict.FAULT, Against.POISON, ""
            result.results = tuple(map(_as_unwritten, found))

    def _paired(self, op: Operator, partner: Operator) -> Evidence:
        result = self._results(op, partner, Against.DUMP)
        evidence = Evidence(result)
        changes = changed_arguments(op, partner)
        if result.verdict is Verdict.MATCH and all(r.comparison.identical for r in result.results):
            result.notes += changes
            return evidence
        inputs = differing_inputs(op, partner, self.override, self._recent)
        evidence.differences = tuple(
            Difference(t.label, fingerprint(t), None if c.basis is Basis.NOTHING else c.passed)
            for t, c in inputs
        )
        if result.verdict is Verdict.FAULT and not result.computes and not changes:
            result.verdict = Verdict.UNCHECKED  # a view differs only if what it shows does
            result.reason = "it computes nothing"
        if result.verdict is Verdict.UNCHECKED:
            if any(difference.close is False for difference in evidence.differences):
                result.verdict, evidence.cleared = Verdict.INHERITED, True
            elif changes and not op.outputs:  # its arguments are all that there is to compare
                result.verdict, result.reason = Verdict.FAULT, "; ".join(changes)
            return evidence
        overridden = bool(self.rules.override(op.name, self.override))
        within = result.verdict is Verdict.MATCH
        if within and overridden:
            return evidence
        own = self._alone(op, partner)
        evidence.error = own.error
        if own.result.verdict is Verdict.FAULT and not only_nonfinite(own.result, inputs):
            if not within or self._alone(partner, op).result.verdict is not Verdict.FAULT:
                own.result.notes += changes
                evidence.result = own.result
                return evidence
            result.notes += ("both dumps differ from the reference in the same way",)
        cleared = own.result.verdict is Verdict.MATCH
        if within:
            result.notes += changes
        elif changes:
            result.reason, evidence.numbers = "; ".join(changes), changed_numbers(op, partner)
        elif any(r.comparison.basis is Basis.STRUCTURE for r in result.results) and not any(
            comparison.basis is Basis.STRUCTURE for _, comparison in inputs
        ):
            pass
        elif inputs:
            weigh(evidence, op, [comparison for _, comparison in inputs], cleared, overridden)
        elif cleared and self._alone(partner, op).result.verdict is Verdict.FAULT:
            result.reason = "it agrees with the reference, and the expected dump does not"
        elif cleared and not overridden:
            result.verdict = Verdict.MATCH
            result.notes += ("they differ, but both are within the reference's bound",)
        return evidence


def _as_unwritten(result: TensorResult) -> TensorResult:
    found = result.comparison
    reason = f"{found.mismatched:,} of {found.size:,} elements still hold the poison"
    unwritten = Comparison(
        False, Basis.VALUES, found.size, reason, found.mismatched, ratio=math.inf
    )
    return replace(result, comparison=unwritten)
