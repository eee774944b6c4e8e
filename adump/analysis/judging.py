"""The evidence on one operator, which needs no other operator and so can be had anywhere."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from adump.analysis import cases
from adump.analysis.comparison import Basis, Comparison
from adump.analysis.results import Against, OpResult, TensorResult, Verdict
from adump.analysis.rules import Rules
from adump.analysis.tolerance import NO_OVERRIDE, Override, loosest
from adump.kernels.expected import Unchecked, Violation, operator_precision
from adump.kernels.registry import References
from adump.model import values
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import ARRAY, Operator
from adump.model.records import Status
from adump.model.tensor import Tensor

# Without a reference: an error that grows more than this from inputs to outputs is the operator's.
_GROWTH = 100
# Rounding differences, which fail no diff, may grow only this much in one operator.
_DRIFT_GROWTH = 8
_MOST_RECENT = 1000


class Difference(NamedTuple):
    """An input that is not the same in both runs."""

    label: str
    digest: str
    close: bool | None  # within tolerance; None without the data to tell


@dataclass(slots=True)
class Evidence:
    """`result.verdict` is final, unless it is `inherited`: that is settled by the data's flow."""

    result: OpResult
    differences: tuple[Difference, ...] = ()
    made: tuple[str, ...] = ()  # the digests of its results
    drift: bool = False  # rounding in earlier operators would account for the difference
    cleared: bool = False  # by its reference, or by a tolerance of the user's
    problem: str = ""
    error: str = ""


@dataclass(frozen=True)
class Judge:
    references: References
    rules: Rules
    override: Override = NO_OVERRIDE
    metrics: bool = False
    # One operator's outputs are the next one's inputs, and need not be compared twice.
    _recent: dict[Hashable, Comparison] = field(default_factory=dict, compare=False, repr=False)

    def cases(self, op: Operator, partner: Operator | None, against: Against) -> list[cases.Case]:
        override = self.rules.override(op.name, self.override)
        if against is Against.POISON:
            return cases.poison_cases(op)
        if against is Against.DUMP:
            assert partner is not None
            return cases.pair_cases(op, partner, override)
        reference = self.references.find(op)
        if reference is None:
            raise Unchecked("no reference")
        return cases.reference_cases(op, reference, NO_OVERRIDE if partner else override)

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
                    f"it changed {tensor.label}"
                    for tensor in (op.changed_inputs if op.outputs and not partner else ())
                    if tensor.digest not in [output.digest for output in op.outputs]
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
        if found := [case.result() for case in cases.poison_cases(op)]:
            result.verdict, result.against, result.reason = Verdict.FAULT, Against.POISON, ""
            result.results = tuple(map(_as_unwritten, found))

    def _paired(self, op: Operator, partner: Operator) -> Evidence:
        result = self._results(op, partner, Against.DUMP)
        evidence = Evidence(result)
        changes = _changed_arguments(op, partner)
        if result.verdict is Verdict.MATCH and all(r.comparison.identical for r in result.results):
            result.notes += changes
            return evidence
        inputs = _differing_inputs(op, partner, self.override, self._recent)
        evidence.differences = tuple(
            Difference(t.label, fingerprint(t), None if c.basis is Basis.NOTHING else c.passed)
            for t, c in inputs
        )
        if result.verdict is Verdict.FAULT and not result.computes and not changes:
            result.verdict = Verdict.UNCHECKED  # a view differs only if what it shows does
            result.reason = "it computes nothing"
        if result.verdict is Verdict.UNCHECKED and changes and not op.outputs:
            result.verdict = Verdict.FAULT  # its arguments are all that there is to compare
            result.reason = "; ".join(changes)
        if result.verdict is Verdict.UNCHECKED:
            if any(difference.close is False for difference in evidence.differences):
                result.verdict, evidence.cleared = Verdict.INHERITED, True
            return evidence
        overridden = bool(self.rules.override(op.name, self.override))
        within = result.verdict is Verdict.MATCH
        if within and overridden:
            return evidence
        own = self._alone(op, partner)
        evidence.error = own.error
        if own.result.verdict is Verdict.FAULT and not _only_nonfinite(own.result, inputs):
            if not within or self._alone(partner, op).result.verdict is not Verdict.FAULT:
                own.result.notes += changes
                evidence.result = own.result
                return evidence
            result.notes += ("both dumps differ from the reference in the same way",)
        cleared = own.result.verdict is Verdict.MATCH
        if within:
            result.notes += changes
        elif changes:
            result.reason = "; ".join(changes)
        elif any(r.comparison.basis is Basis.STRUCTURE for r in result.results) and not any(
            comparison.basis is Basis.STRUCTURE for _, comparison in inputs
        ):
            pass
        elif inputs:
            _weigh(evidence, op, [comparison for _, comparison in inputs], cleared, overridden)
        elif cleared and self._alone(partner, op).result.verdict is Verdict.FAULT:
            result.reason = "it agrees with the reference, and the expected dump does not"
        elif cleared and not overridden:
            result.verdict = Verdict.MATCH
            result.notes += ("they differ, but both are within the reference's bound",)
        return evidence


def _only_nonfinite(own: OpResult, inputs: list[tuple[Tensor, Comparison]]) -> bool:
    """Whether it was handed NaN or infinity that its partner was not, and is wrong only in what it
    made of them: x + (y - x) and y are the same formula until x is infinite."""
    handed = any(comparison.max_abs_error == math.inf for _, comparison in inputs)
    wrong = [result.comparison for result in own.results if not result.comparison.passed]
    return handed and all(
        c.max_abs_error == math.inf
        and (c.mismatched or 0) <= (c.expected_nan or 0) + (c.expected_inf or 0)
        for c in wrong
    )


def _weigh(
    evidence: Evidence, op: Operator, inputs: list[Comparison], cleared: bool, overridden: bool
) -> None:
    """The outputs differ and so do the inputs: decide whether the one explains the other."""
    outputs = [r.comparison for r in evidence.result.results if not r.comparison.passed]
    precision = operator_precision(op) or loosest(*op.tensors)
    unit = precision.unit if precision else 0.0
    grown = max(map(_error, outputs))
    if not cleared and grown > _GROWTH * max(unit, *map(_peak_error, inputs)):
        evidence.result.notes += (_growth_note(inputs, grown),)
        return
    evidence.result.verdict = Verdict.INHERITED
    evidence.cleared = cleared or overridden
    small = grown <= min(4 * math.sqrt(unit), 0.1)
    gentle = grown <= _DRIFT_GROWTH * (unit + max(map(_error, inputs))) and max(
        comparison.ratio or math.inf for comparison in outputs
    ) <= 1 + _DRIFT_GROWTH * max(comparison.ratio or 0 for comparison in inputs)
    evidence.drift = small and (cleared or gentle) and not overridden
    evidence.cleared |= gentle


def _growth_note(inputs: list[Comparison], grown: float) -> str:
    before = max(map(_error, inputs))
    return f"the relative error grows from {before:.2g} in its inputs to {grown:.2g}"


def _error(comparison: Comparison) -> float:
    finite = comparison.max_abs_error != math.inf and comparison.relative_l2_error is not None
    return (comparison.relative_l2_error or 0.0) if finite else math.inf


def _peak_error(comparison: Comparison) -> float:
    """The largest error over the data's RMS, since an operator may pick out the worst elements."""
    peak = (comparison.max_abs_error or 0) / (comparison.rms_error or 1)
    return _error(comparison) * max(peak, 1)


def _differing_inputs(
    op: Operator, partner: Operator, override: Override, recent: dict[Hashable, Comparison]
) -> list[tuple[Tensor, Comparison]]:
    if op.type != partner.type:  # fused or replaced: only the first input is sure to correspond
        pairs = list(zip(op.inputs[:1], partner.inputs[:1], strict=False))
    else:
        pairs = list(zip(op.inputs, partner.inputs, strict=False))
    found, precision = [], operator_precision(op)
    for a, e in pairs:
        case = cases.Case(a.label, a, e, override, precision)
        known = recent.get(case.key())
        found.append((a, case.result().comparison if known is None else known))
    return [
        (tensor, comparison)
        for tensor, comparison in found
        if not comparison.identical
        and not (comparison.basis is Basis.STATISTICS and comparison.ratio == 0)
        and (tensor.digest or comparison.basis is not Basis.NOTHING)
    ]


def _changed_arguments(op: Operator, partner: Operator) -> tuple[str, ...]:
    if op.type != partner.type:
        other = ARRAY not in (op.type, partner.type) and op.name == partner.name
        return (f"changed type: the expected operator is a {partner.type}",) * other
    if not op.arguments and not partner.arguments:
        return ()
    ours, theirs = (values.encode_all(side.attrs) for side in (op, partner))
    if not (ours and theirs):  # a format that keeps no arguments
        return ()
    return tuple(
        f"changed argument: {name} is {_shown(op, name)}, expected {_shown(partner, name)}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    )


def _shown(op: Operator, name: str) -> str:
    return repr(op.arguments[name])[:60] if name in op.arguments else "absent"


def fingerprint(tensor: Tensor) -> str:
    """What tells this content from others in its dump, whatever the format keeps of it."""
    statistics = tensor.recorded_statistics
    return tensor.content_digest() or (f"{tensor.size} {statistics}" if statistics else "")


def _as_unwritten(result: TensorResult) -> TensorResult:
    found = result.comparison
    reason = f"{found.mismatched:,} of {found.size:,} elements still hold the poison"
    unwritten = Comparison(
        False, Basis.VALUES, found.size, reason, found.mismatched, ratio=math.inf
    )
    return replace(result, comparison=unwritten)
