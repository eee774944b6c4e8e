"""The verdict rules. Each looks at an operator's facts, and decides or leaves it to the next.

docs/verdicts.md lists them in the order of `RULES`, and a test holds the two together.
"""

import math
from collections.abc import Callable

from adump.analysis.compare.comparison import Basis
from adump.analysis.verdict import growth
from adump.analysis.verdict.causes import OtherRandomNumbers, Stated
from adump.analysis.verdict.facts import Decision, Facts, Logic, Pairing
from adump.analysis.verdict.results import Verdict
from adump.kernels.expected import IS_RANDOM
from adump.model.errors import Caveat
from adump.model.records import Status

DRIFT = Caveat(
    "it is outside the tolerance, but only by rounding that earlier operators carried in"
)
_BOTH_WRONG = Caveat("both dumps differ from the reference in the same way")
_GROWN = Stated("small differences in its inputs have grown past the tolerance")
_FAR_OFF = Stated(
    "the programs agree in float64, but rounding has carried this result past the tolerance"
)


def only_in_expected(facts: Facts) -> Decision | None:
    if facts.pairing is Pairing.ONLY_EXPECTED and not facts.standing:
        return Decision(Verdict.UNMATCHED, Stated("only in the expected dump"))
    return None


def raised(facts: Facts) -> Decision | None:
    if facts.status is Status.FAILED:
        return Decision(Verdict.FAILED, Stated(str(facts.subject.exception or "it failed")))
    return None


def damaged(facts: Facts) -> Decision | None:
    return Decision(Verdict.UNCHECKED, Stated("damaged")) if facts.damage else None


def unfinished(facts: Facts) -> Decision | None:
    if facts.status is Status.OK:
        return None
    if facts.capture_stopped:
        return Decision(Verdict.UNCHECKED, Stated("capture stopped before it finished"))
    return Decision(Verdict.FAILED, Stated("unfinished: the dump ends inside it"))


def no_partner(facts: Facts) -> Decision | None:
    if facts.partner_status is not Status.OK:
        return Decision(Verdict.UNCHECKED, Stated(f"its partner is {facts.partner_status}"))
    if facts.pairing is Pairing.OWN_DATA:
        return Decision(Verdict.UNCHECKED, Stated("no other rank had the same data"))
    if facts.pairing is Pairing.ONLY_ACTUAL and not facts.standing:
        return Decision(Verdict.UNMATCHED, Stated("only in the actual dump"))
    return None


def fault_inside(facts: Facts) -> Decision | None:
    if facts.upstream.inside:
        for check in (facts.partner, facts.reference, facts.poison):
            if check.failed:
                return Decision(Verdict.INHERITED, facts.upstream.inside, check)
        if facts.traits.with_children:  # its own check began at their outputs
            return Decision(Verdict.INHERITED, facts.upstream.inside)
    return None


def fails_reference(facts: Facts) -> Decision | None:
    """Unless the partner fails too and they agree, or it only mishandled NaN that it was given."""
    shared = facts.partner.passed and facts.partner_reference.failed
    if facts.reference.failed and not shared and not _only_spreads_nonfinite(facts):
        return Decision(Verdict.FAULT, facts.reference.cause, facts.reference)
    return None


def _only_spreads_nonfinite(facts: Facts) -> bool:
    """x + (y - x) and y are the same formula until x is infinite, so kernels may differ there."""
    return any(found.comparison.max_abs_error == math.inf for found in facts.inputs) and all(
        c.max_abs_error == math.inf
        and (c.mismatched or 0) <= (c.expected_nan or 0) + (c.expected_inf or 0)
        for c in facts.reference.wrong
    )


def holds_poison(facts: Facts) -> Decision | None:
    if not facts.poison.failed:
        return None
    has_true_values = facts.partner.failed and not facts.inputs
    return Decision(Verdict.FAULT, None, facts.partner if has_true_values else facts.poison)


def wrong_when_optimised(facts: Facts) -> Decision | None:
    check = facts.optimised
    if check.failed:
        return Decision(Verdict.FAULT, check.cause, check)
    if check.cause and facts.pairing is Pairing.ALONE:
        return Decision(Verdict.UNCHECKED, check.cause)
    return None


def logic_differs(facts: Facts) -> Decision | None:
    standing = facts.standing
    if standing and standing.logic in (Logic.DIFFERS, Logic.OTHER_INPUT):
        verdict = Verdict.FAULT if standing.logic is Logic.DIFFERS else Verdict.INHERITED
        return Decision(verdict, standing.cause, standing.check)
    return None


def part_not_stored(facts: Facts) -> Decision | None:
    check = facts.reference if facts.pairing is Pairing.ALONE else facts.partner
    if facts.unstored and check.passed:
        cause = Stated(f"part of its result could not be stored: {', '.join(facts.unstored)}")
        return Decision(Verdict.UNCHECKED, cause, check)
    return None


def reference_alone(facts: Facts) -> Decision | None:
    if facts.pairing is not Pairing.ALONE:
        return None
    verdict = Verdict.MATCH if facts.reference.passed else Verdict.UNCHECKED
    return Decision(verdict, facts.reference.cause, facts.reference)


def agrees_with_partner(facts: Facts) -> Decision | None:
    if not facts.partner.passed or (facts.standing and facts.standing.logic is Logic.GROWN):
        return None
    shared = facts.reference.failed and facts.partner_reference.failed
    notes = (_BOTH_WRONG,) if shared else ()
    return Decision(Verdict.MATCH, None, facts.partner, notes)


def logic_agrees(facts: Facts) -> Decision | None:
    """Both programs compute the same here, so an operator only has to be right by itself."""
    standing = facts.standing
    if standing is None or _is_for_the_pair(facts):
        return None
    shown = facts.partner if facts.partner.results else facts.reference
    if facts.upstream.region:
        return Decision(Verdict.INHERITED, facts.upstream.region, shown)
    if standing.logic is Logic.GROWN:
        return Decision(Verdict.INHERITED, _FAR_OFF, shown)
    if not facts.traits.computes:
        return Decision(Verdict.UNCHECKED, Stated("it computes nothing"))
    if facts.reference.passed:
        return Decision(Verdict.MATCH, None, facts.reference)
    if standing.logic is Logic.AGREES and facts.pairing is Pairing.ONLY_EXPECTED:
        return Decision(Verdict.MATCH)
    return Decision(Verdict.UNCHECKED, standing.cause or facts.reference.cause, facts.reference)


def _is_for_the_pair(facts: Facts) -> bool:
    """Whether its partner makes the same call, and the later rules can say more by that."""
    assert facts.standing is not None
    if not (facts.same_call and facts.partner.failed) or facts.changed or facts.upstream.region:
        return False
    if not facts.inputs:
        return True
    return facts.standing.far_off and _overflow(facts) is not None


def not_comparable(facts: Facts) -> Decision | None:
    """It has no results to compare, or it is a view, which differs only if its base does."""
    if facts.partner.failed and (facts.traits.computes or facts.changed):
        return None
    if any(found.beyond_tolerance for found in facts.inputs):
        return Decision(Verdict.INHERITED, facts.upstream.inputs or _GROWN, facts.partner)
    if facts.changed and not facts.has_outputs:  # its arguments are all that there is to compare
        return Decision(Verdict.FAULT, facts.changed, facts.partner)
    cause = facts.partner.cause or Stated("it computes nothing")
    return Decision(Verdict.UNCHECKED, cause, facts.partner)


def wrong_number_passed_in(facts: Facts) -> Decision | None:
    if facts.upstream.arguments:
        return Decision(Verdict.INHERITED, facts.upstream.arguments, facts.partner)
    return None


def unseen_inputs(facts: Facts) -> Decision | None:
    """A collective, say, that differs after something went wrong has only passed that on."""
    if facts.traits.unseen_inputs and facts.upstream.earlier:
        cause = facts.upstream.inputs or facts.upstream.earlier
        return Decision(Verdict.INHERITED, cause, facts.partner)
    return None


def changed_call(facts: Facts) -> Decision | None:
    return Decision(Verdict.FAULT, facts.changed, facts.partner) if facts.changed else None


def other_shape(facts: Facts) -> Decision | None:
    reshaped = any(found.comparison.basis is Basis.STRUCTURE for found in facts.inputs)
    if not reshaped and any(wrong.basis is Basis.STRUCTURE for wrong in facts.partner.wrong):
        return Decision(Verdict.FAULT, None, facts.partner)
    return None


def overflows(facts: Facts) -> Decision | None:
    """One side is too narrow for the result. Each may be rounded rightly, yet the run is spoilt."""
    cause = None if facts.upstream.inputs else _overflow(facts)
    return Decision(Verdict.FAULT, cause, facts.partner) if cause else None


def _overflow(facts: Facts) -> Stated | None:
    if not facts.reference.passed:
        return None
    for result in facts.partner.results:
        ours, theirs = result.comparison.actual_inf or 0, result.comparison.expected_inf or 0
        if ours != theirs and not any(
            found.comparison.max_abs_error == math.inf for found in facts.inputs
        ):
            side = f"its {result.dtype} result" if ours > theirs else "the expected result"
            return Stated(f"overflow: {side} is infinite where the other is not")
    return None


def same_inputs(facts: Facts) -> Decision | None:
    """Equal inputs gave different results, which is a fault unless both are within one bound."""
    if facts.inputs:
        return None
    if facts.reference.passed and facts.partner_reference.failed:
        cause = Stated("it agrees with the reference, and the expected dump does not")
        return Decision(Verdict.FAULT, cause, facts.partner)
    if facts.partner_reference.passed and not facts.user_tolerance and growth.is_finite(facts):
        note = "they differ, but both are within the reference's bound"
        return Decision(Verdict.MATCH, None, facts.partner, (note,))
    is_random = facts.traits.random or facts.reference.cause == Stated(IS_RANDOM)
    return Decision(Verdict.FAULT, OtherRandomNumbers() if is_random else None, facts.partner)


def differs_by_digest(facts: Facts) -> Decision | None:
    """Its inputs differ too, and without the data nobody can say whether they explain that."""
    if all(wrong.basis is Basis.DIGEST for wrong in facts.partner.wrong):
        cause = facts.upstream.inputs or Stated(
            "its inputs differ too, and its outputs were not kept"
        )
        return Decision(Verdict.INHERITED, cause, facts.partner)
    return None


def error_grows_steeply(facts: Facts) -> Decision | None:
    if _cleared(facts) or not growth.is_steep(facts):
        return None
    before, after = growth.input_error(facts), growth.output_error(facts)
    note = f"the relative error grows from {before:.2g} in its inputs to {after:.2g}"
    return Decision(Verdict.FAULT, None, facts.partner, (note,))


def _cleared(facts: Facts) -> bool:
    """Passing its own reference explains nothing if the partner is another operation."""
    return facts.reference.passed and facts.same_call


def wrong_inputs(facts: Facts) -> Decision | None:
    if facts.upstream.inputs:
        return Decision(Verdict.INHERITED, facts.upstream.inputs, facts.partner)
    return None


def rounding_carried_in(facts: Facts) -> Decision | None:
    """Its inputs differ by rounding only. That is a match as long as the difference stays small."""
    if not (_cleared(facts) or facts.user_tolerance or growth.is_gentle(facts)):
        return None
    if growth.is_small(facts) and not facts.user_tolerance:
        return Decision(Verdict.MATCH, None, facts.partner, (DRIFT,))
    return Decision(Verdict.INHERITED, _GROWN, facts.partner)


def unexplained(facts: Facts) -> Decision:
    note = "its inputs differ only by rounding, which does not explain this"
    return Decision(Verdict.FAULT, None, facts.partner, (note,))


# The first rule that returns a decision gives the verdict. The last one always does.
RULES: list[Callable[[Facts], Decision | None]] = [
    only_in_expected,
    raised,
    damaged,
    unfinished,
    no_partner,
    fault_inside,
    fails_reference,
    holds_poison,
    wrong_when_optimised,
    logic_differs,
    part_not_stored,
    reference_alone,
    agrees_with_partner,
    logic_agrees,
    not_comparable,
    wrong_number_passed_in,
    unseen_inputs,
    changed_call,
    other_shape,
    overflows,
    same_inputs,
    differs_by_digest,
    error_grows_steeply,
    wrong_inputs,
    rounding_carried_in,
    unexplained,
]
