"""What a floating result should be, with its bound. Every reference that rounds ends here."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from adump.kernels.bounds import terms, tolerances
from adump.kernels.bounds.allowance import (
    MOST_AMPLIFIED,
    SINGLE,
    SMALLEST_NORMAL,
    Allowance,
    Arithmetic,
    Limits,
)
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.overflow import with_overflow
from adump.kernels.bounds.sensitivity import Arrays, Nudge, Sensitivity
from adump.kernels.bounds.survey import Survey, survey
from adump.kernels.expected import Expected
from adump.model import dtypes
from adump.model.blocks import COMPARED_ELEMENTS, Box, boxes
from adump.model.dtypes import Array
from adump.model.errors import Caveat
from adump.model.tensor import Tensor

# The sensitivity is an estimate, so it is refined before a result is called wrong.
# Each is a number of probes, and the errors' RMS over what is allowed past which more cannot help.
_ROUNDS = {1: 30.0, 3: 4.0, 8: 0.0}
_SAMPLED_PIECES, _PIECE_ELEMENTS = 8, 1 << 15  # for the tests that look at a sample
_VARIED = 16  # distinct values, which cannot all round the same way
_ENOUGH_FOR_RMS = 64  # elements
_MOST, _NEARLY_ALL = 0.9, 0.99
_MAY_TRUNCATE = Caveat("its result may be truncated and not rounded, as its launcher does that")
TOO_SENSITIVE = Caveat("the problem is so ill-conditioned that an all-zero output would pass too")


@dataclass(frozen=True)
class Runs:
    """One operator's exact results, and the ways to run it again that bounding them may take."""

    inputs: Sequence[Tensor]
    exact: Arrays
    nudged: Callable[[Nudge], Arrays]  # in float64, with each floating input nudged
    trusted: Callable[[], Arrays] = dict  # by another implementation, in the kernel's precision
    shared_fault: str = ""  # the note for a fault that the trusted implementation has too
    # Noise that any kernel may have, beyond what the problem explains, from so many samples.
    losses: Callable[[int], Arrays] = lambda samples: {}

    @cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity({key: dtypes.widen(a) for key, a in self.exact.items()}, self.nudged)

    @cached_property
    def trusted_results(self) -> Arrays:
        return self.trusted()

    def longest_sum(self, key: Hashable) -> float:
        """For an operator of unknown kind: what its shapes suggest, unless it is measured less."""
        size = max(self.exact[key].size, 1)
        reduced = max((tensor.size // size for tensor in self.inputs), default=1)
        longest = max((n for tensor in self.inputs if tensor.size for n in tensor.shape), default=1)
        if longest > reduced:
            with np.errstate(all="ignore"):
                longest = int(self.sensitivity.inputs_per_element(key, longest))
        return max(reduced, longest, 1)


def rounded(runs: Runs, key: Hashable, actual: Tensor, how: Arithmetic) -> Expected:
    """The bound starts at its tightest, and widens only as far as the evidence requires."""
    exact = runs.exact[key]
    exact = exact.astype(dtypes.wide_dtype(dtypes.name_of(exact.dtype)), copy=False)
    comparable = dtypes.is_complex(actual.dtype_name) == (exact.dtype.kind == "c")
    if not (comparable and exact.shape == actual.shape and exact.size and actual.has_data):
        return Expected(Tensor.of(exact))
    given, how = how, terms.adjusted(how, runs.inputs, exact)
    may_truncate = actual.attrs.get("truncated") is True
    if may_truncate and how.final_rounding:
        how = replace(how, stored=replace(how.stored, unit=2 * how.stored.unit))
    values, judged = Tensor.of(exact), actual.without_padding()
    with np.errstate(all="ignore"):
        for allowance, bias, hopeless in _allowances(runs, key, Allowance(how, exact)):
            found = survey(judged, values, allowance.limits, bias, _whole(judged))
            if found.passed or (found.count > _ENOUGH_FOR_RMS and found.rms > hopeless):
                break
        if not found.passed and (factor := _flushed_factor(runs, how)) > how.flushed_factor:
            return rounded(runs, key, actual, replace(given, flushed_factor=factor))
        if found.passed and not may_truncate and _is_truncated(judged, values, how):
            nearest = np.nan_to_num(np.abs(dtypes.round_to(exact, how.stored.name) - exact))
            bound = Tensor.of(1.1 * nearest + how.underflow)
            return Expected(values, bound, finding=f"truncated to {how.stored.name}, not rounded")
        expected = bounded(actual, values, allowance.limits, found)
        notes = [*_notes(how), *([TOO_SENSITIVE] if found.passed and found.admits_zeros else [])]
        notes += [_MAY_TRUNCATE] if may_truncate else []
        if not found.all_finite and (np.isfinite(exact) & np.isinf(expected.values.numpy())).any():
            notes.append(Caveat(f"its result overflows {how.stored.name}"))
        if runs.shared_fault and _shares_fault(runs, key, actual, expected, found):
            notes.append(Caveat(runs.shared_fault))
    return replace(expected, notes=tuple(notes))


def _is_truncated(actual: Tensor, exact: Tensor, how: Arithmetic) -> bool:
    """Whether a narrow result is cut towards zero throughout. Each element alone would pass."""
    if how.stored.bits > 16:
        return False
    box = next(_pieces(actual))
    given, due = dtypes.widen(actual.read(box)), exact.read(box)
    cut = dtypes.truncate_to(due, how.stored.name)
    nearest = dtypes.round_to(due, how.stored.name)
    inexact = np.isfinite(given) & (nearest != due)
    telling = inexact & (cut != nearest)  # few are, where a tiny number was added
    if np.unique(due[telling]).size < _ENOUGH_FOR_RMS:
        return False
    is_cut = given == cut
    return bool(is_cut.mean(where=inexact) > _NEARLY_ALL and is_cut.mean(where=telling) > _MOST)


def with_known_bound(expected: Expected, actual: Tensor, how: Arithmetic) -> Expected:
    """For a reference that derives each element's bound itself, and may not fit in memory.

    This adds what all references share: overflow, and the test for a bias, here on a sample.
    """
    values, bound, judged = expected.values, expected.bound, actual.without_padding()
    if bound is None or values.shape != actual.shape or not (actual.has_data and judged.size):
        return expected

    def limits(box: Box) -> Limits:
        return Limits(np.nan_to_num(bound.read(box), nan=np.inf), np.zeros(()))

    every = list(_pieces(judged))
    with np.errstate(all="ignore"):
        found = survey(
            judged, values, limits, how.bias, every[:: -(-len(every) // _SAMPLED_PIECES)]
        )
    # A scale within the bounds may be one shared rounding, unless the elements are all different.
    varied = np.unique(dtypes.widen(tolerances.sample(judged))).size > _VARIED
    if found.finding() and found.too_biased and varied:
        return replace(bounded(actual, values, limits, found), notes=_notes(how))
    return replace(with_overflow(expected, actual), notes=_notes(how))


def _notes(how: Arithmetic) -> tuple[str, ...]:
    if not how.final_rounding:
        return ()
    return (
        Caveat(
            f"its output is narrower than its {how.computed.name} inputs, which buys one rounding"
        ),
    )


def bounded(
    actual: Tensor, values: Tensor, limits: Callable[[Box], Limits], found: Survey
) -> Expected:
    def bound(box: Box) -> Array:
        with np.errstate(all="ignore"):
            size = (
                np.nan_to_num(np.abs(values.read(box)), posinf=0)
                if found.finding()
                else np.zeros(())
            )
            return np.asarray(found.bound(limits(box), size), np.float64)

    return with_overflow(
        Expected(values, Tensor("float64", values.shape, bound), finding=found.finding()), actual
    )


def _pieces(tensor: Tensor) -> Iterator[Box]:
    return boxes(tensor.shape, (), _PIECE_ELEMENTS)


def _whole(tensor: Tensor) -> Iterator[Box]:
    """The boxes that a comparison reads next, so that their limits are worked out once."""
    return boxes(tensor.shape, (), COMPARED_ELEMENTS)


def _allowances(
    runs: Runs, key: Hashable, tightest: Allowance
) -> Iterator[tuple[Allowance, float, float]]:
    """Ever wider allowances, each with the bias it admits and the RMS that ends the search."""
    how, exact = tightest.how, tightest.exact
    yield tightest, how.bias, np.inf
    if how.kind is Kind.ONE_STEP:
        return
    sensitivity, allowance, trusted_bias = runs.sensitivity, tightest, 0.0
    for rounds, hopeless in _ROUNDS.items():
        while sensitivity.rounds < rounds:
            sensitivity.refine(coherent=sensitivity.rounds < 3 and how.terms > terms.SHORT_SUM)
        scattered = sensitivity.scattered.get(key)
        allowance = replace(allowance, scattered=scattered, coherent=sensitivity.coherent.get(key))
        allowance = replace(allowance, lost=runs.losses(2 * rounds).get(key))
        if how.narrow and rounds == 1 and scattered is not None:
            amplifies = (scattered > MOST_AMPLIFIED * np.abs(exact)).any()
            adds = how.kind is Kind.SUM or not amplifies or sensitivity.is_linear(key)
            allowance = replace(allowance, linear=adds)
        # One error that a whole row shares, such as its mean's, is amplified like any other.
        moved, size = (
            tolerances.typical_magnitude(Tensor.of(a))
            for a in (0.0 if scattered is None else scattered, exact)
        )
        bias = how.bias + (2 * how.accumulator * moved / size if size else 0)
        if how.repetitive:  # equal elements have equal errors, which look like a scale
            bias = np.inf
        yield allowance, bias + trusted_bias, hopeless if rounds > 1 else np.inf
        trusted = runs.trusted_results.get(key)
        if rounds == 1 and trusted is not None and trusted.shape == exact.shape:
            if how.computed.bits > SINGLE.bits and trusted.real.itemsize == 4:
                trusted = exact + (trusted - exact) * how.accumulator / SINGLE.unit  # as in float64
            theirs = Tensor.of(trusted)
            scale = survey(
                theirs, Tensor.of(exact), allowance.limits, 0, _whole(theirs)
            ).scale_error
            trusted_bias = min(abs(scale), allowance.most_excused)
            error = np.abs(trusted.astype(exact.dtype) - exact) - how.stored.unit * np.abs(exact)
            allowance = replace(
                allowance,
                trusted_error=np.asarray(np.fmax(error, 0)),
                largest_input=_largest_input(runs) if how.kind is Kind.UNKNOWN else 0,
            )
            yield allowance, bias + trusted_bias, hopeless


def _input_sizes(runs: Runs) -> Iterator[Array]:
    floating = (t for t in runs.inputs if t.has_data and dtypes.is_floating(t.dtype_name))
    return (np.abs(dtypes.widen(block)) for tensor in floating for block in tensor.blocks())


def _largest_input(runs: Runs) -> float:
    """The largest magnitude among the floating inputs, masks aside."""
    peaks = (s.max(initial=0, where=s < tolerances.MASK_FROM) for s in _input_sizes(runs))
    return float(max(peaks, default=0))


def _flushed_factor(runs: Runs, how: Arithmetic) -> float:
    """Matrix units read a subnormal input as zero, and so lose its products with large ones."""
    subnormal = (((s > 0) & (s < SMALLEST_NORMAL)).any() for s in _input_sizes(runs))
    return _largest_input(runs) if how.truncates and any(subnormal) else 1.0


def _shares_fault(
    runs: Runs, key: Hashable, actual: Tensor, expected: Expected, found: Survey
) -> bool:
    """Whether the result is wrong, and the trusted one is wrong in the same elements."""
    dtype = expected.values.dtype
    if found.passed and found.all_finite:
        return False
    assert expected.bound is not None
    due, bound = expected.values.numpy(), expected.bound.numpy()

    def wrong(values: Array) -> Array:
        wide = values.astype(dtype)
        return np.asarray(
            ~((np.abs(wide - due) <= bound) | (wide == due) | (np.isnan(wide) & np.isnan(due)))
        )

    if not (ours := wrong(actual.numpy())).any():
        return False
    trusted = runs.trusted_results.get(key)
    if trusted is None or trusted.shape != due.shape:
        return False
    return bool(wrong(trusted)[ours].mean() > 0.5)
