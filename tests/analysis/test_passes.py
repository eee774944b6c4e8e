"""The NumPy pass and the compiled one, each held to the rules as they are written here."""

import sys
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adump
from adump.analysis.compare import fast, totals
from adump.analysis.compare.comparison import compare_tensors
from adump.analysis.compare.tolerance import Override
from adump.model.tensor import Tensor
from tests.support.dumps import info, normal, write

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
# Each pair costs a compilation, so these few cover every branch of the compiled pass between them.
COMPILED = [("f4", "f4", False), (BF16, "f4", False), ("f8", "f8", False), ("c8", "c16", True)]
OTHERS = [("f2", "f4", False), ("i2", ">f4", False)]  # converted for the first one's code
NUMPY_ONLY = [("f4", "f8", True), (BF16, "f8", False), ("c8", "c8", False), ("f4", "c16", False)]
NUMPY_ONLY += [("f2", "c8", False)]
CASES = [("1", *pair) for pair in COMPILED + OTHERS]
CASES += [("0", *pair) for pair in COMPILED + OTHERS + NUMPY_ONLY]
AWKWARD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -5e-324, 1e-170, 3e38, 1e300]


@pytest.fixture(params=["0", "1"])
def either_pass(request, monkeypatch):
    choose(monkeypatch, request.param)


def choose(monkeypatch, choice):
    if choice == "1":
        pytest.importorskip("numba")
    monkeypatch.setenv("ADUMP_FAST", choice)


def kinds(values):
    return [
        np.where(np.isfinite(p), 0, np.nan_to_num(p, nan=7)) for p in (values.real, values.imag)
    ]


def finite_parts(values):
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def places(values, dtype):
    """The rank of each part among the values of `dtype`, as Python's integers."""
    parts = np.r_[values.real, values.imag].astype(dtype)
    ranks = np.abs(parts).view(f"u{parts.itemsize}").astype(object)
    return np.where(parts < 0, -ranks, ranks)


@pytest.mark.parametrize(("choice", "first", "second", "bounded"), CASES)
def test_verdicts_counts_and_figures(monkeypatch, choice, first, second, bounded):
    choose(monkeypatch, choice)
    monkeypatch.setattr(totals, "_RUN_BYTES", 1 << 13)  # so that there are several, and a tail
    first, second = np.dtype(first), np.dtype(second)
    accepted, summed = set(), totals._summed

    def watched(plan, add_run, *run):
        if found := summed(plan, add_run, *run):
            accepted.add(add_run is plan.compiled)
        return found

    monkeypatch.setattr(totals, "_summed", watched)

    @settings(derandomize=True, max_examples=15, deadline=None, database=None)
    @given(
        st.integers(0, 99),
        st.sampled_from([1, 3, 17, 2047, 2049, 4099]),
        st.sampled_from([100, 100, 1e-41, 1e-160, 1e25]),
        st.sampled_from([0, 1e-6, 1e-3, 1]),
        st.sampled_from([(0, 0), (1e-3, 0), (1e-3, 1e-3), (0, 0.1)]),
        st.lists(
            st.tuples(st.sampled_from(["a", "e", "ae"]), st.sampled_from(AWKWARD)), max_size=2
        ),
    )
    @np.errstate(all="ignore")
    def check(seed, size, scale, noise, tolerance, planted):
        random = np.random.default_rng(seed)
        e = random.standard_normal((size, 2)).view(complex)[:, 0] * scale
        sides = {"a": e * (1 + noise * random.standard_normal(size)), "e": e}
        for names, value in planted:
            at = random.choice([size - 1, random.integers(size)])
            for name in names:
                sides[name][at] = value
        actual, expected = (
            (side if dtype.kind == "c" else side.real).astype(dtype)
            for side, dtype in zip(sides.values(), (first, second), strict=True)
        )
        a, e = actual.astype(complex), expected.astype(complex)
        rtol, atol = (0, 0) if first.kind == "i" else tolerance
        allowed = rtol * np.abs(finite_parts(e)) + atol
        error = np.abs(finite_parts(a) - finite_parts(e))
        error[(np.array(kinds(a)) != kinds(e)).any(axis=0)] = np.inf
        rule = {"bound": Tensor.of(allowed)} if bounded else {"override": Override(rtol, atol)}
        found = compare_tensors(Tensor.of(actual), Tensor.of(expected), **rule)

        assert found.mismatched == np.count_nonzero(error > allowed)
        assert found.passed == (error <= allowed).all()
        assert (found.actual_nan, found.expected_nan) == (np.isnan(a).sum(), np.isnan(e).sum())
        ratios = np.where(error > 0, error / allowed, 0)
        figures = found.max_abs_error, found.ratio, ratios[found.worst.index]
        assert figures == pytest.approx((error.max(), *[ratios.max()] * 2), rel=1e-6, abs=0)
        finite = np.isfinite(a) & np.isfinite(e)
        a, e, error = a[finite], e[finite], error[finite]
        if error.any() and e.any() and a.any():
            norm = np.hypot.reduce
            cosine = np.vdot(*(side.view("f8") / norm(abs(side)) for side in (a, e)))
            assert (found.mean_abs_error, found.relative_l2_error) == pytest.approx(
                (error.mean(), norm(error) / norm(abs(e))), rel=1e-4, abs=1e-320
            )
            assert found.cosine_similarity == pytest.approx(cosine, abs=1e-5)
            if noise >= 1e-3 and not planted:  # or else the sums of the two sides cancel
                assert found.offset == pytest.approx(abs((a - e).mean()), abs=1e-4 * error.mean())
        if not bounded and a.size and (first, second) != (BF16, "f8"):
            parts = (side.real.dtype for side in (actual, expected) if side.dtype.kind != "i")
            coarsest = min(parts, key=lambda dtype: dtype.itemsize).newbyteorder("=")
            assert found.max_ulp == abs(places(a, coarsest) - places(e, coarsest)).max()

    check()
    assert (choice == "1") in accepted  # so the pass did not decline every run


@pytest.mark.usefixtures("either_pass")
def test_errors_a_hair_from_the_tolerance():
    expected = np.abs(normal(0, 40)) + np.float32(1)
    actual = expected * np.float32(1.001)
    for a, e in zip(actual, expected, strict=True):
        error, sides = float(a) - float(e), (np.float32([a, 5]), np.float32([e, 5]))
        assert adump.compare(*sides, rtol=0, atol=error).passed
        assert not adump.compare(*sides, rtol=0, atol=error * (1 - 1e-12)).passed


@pytest.mark.usefixtures("either_pass")
def test_complex_errors_a_hair_from_their_bound_or_too_small_to_square():
    actual = normal(0, 40, 2).view("c8")[:, 0]
    expected = actual + 1e-3 * normal(1, 40, 2).view("c8")[:, 0].astype("c16")

    def wrong(actual, expected, bound):
        return compare_tensors(
            *map(Tensor.of, (actual, expected)), bound=Tensor.of(bound)
        ).mismatched

    error = np.abs(actual - expected)
    assert (wrong(actual, expected, error), wrong(actual, expected, np.nextafter(error, 0))) == (
        0,
        40,
    )
    assert wrong(np.complex64([0, 1]), np.complex128([1e-170j, 1.5]), np.array([0.0, 1.0])) == 1


@pytest.mark.usefixtures("either_pass")
def test_no_bound_excuses_an_integer():
    sides = (Tensor.of(np.int16([3, last])) for last in (4, 5))
    assert compare_tensors(*sides, bound=Tensor.of([9.0, 9.0])).mismatched == 1


@pytest.mark.usefixtures("either_pass")
def test_steps_are_those_of_the_coarser_type():
    assert adump.compare(np.float16([1 + 2.0**-10]), np.float32([1])).max_ulp == 1


def test_equal_values_have_no_scale_though_their_cosine_is_rounded():
    ones = (np.ones(size, np.int8) for size in range(20, 60))
    assert all(adump.compare(side, side.astype("f2")) for side in ones)


def test_float64_is_rounded_once_to_count_steps():
    just_over = 1 + np.array([2.0**-8, 2.0**-4]) + 2.0**-40  # float32 would make each a tie
    assert adump.compare(np.array([1 + 2.0**-7], BF16), just_over[:1]).max_ulp == 0
    assert adump.compare(np.array([1.125], E4M3), just_over[1:]).max_ulp == 0
    just_under = -1 - np.array([3 * 2.0**-8, 3 * 2.0**-4]) + 2.0**-40
    assert adump.compare(np.array([-1 - 2.0**-7], BF16), just_under[:1]).max_ulp == 0
    assert adump.compare(np.array([-1.125], E4M3), just_under[1:]).max_ulp == 0


def test_steps_between_a_real_side_and_a_complex_one_count_both_parts():
    real, step = np.float16([1, -2]), 2.0**-24  # float16's smallest
    assert adump.compare(real, np.complex64([1 + 2.0**-9, -2 - step * 5j])).max_ulp == 5
    assert adump.compare(np.complex64([1 + 2.0**-7, -2 - step * 5j]), real).max_ulp == 8


@pytest.mark.usefixtures("verdicts_only")
def test_wrong_elements_are_located_in_every_box_that_has_some():
    expected = normal(0, 5, 1 << 18)
    actual = expected.copy()
    actual[1, 7], actual[3, 7] = 50, 90
    write("a.h5", info(outputs=[actual]))
    write("e.h5", info(outputs=[expected]))
    assert (
        adump.diff("a.h5", "e.h5").first_fault.diagnosis.where == "axis 0 at 1 and 3, axis 1 at 7"
    )


@pytest.fixture
def fresh(monkeypatch):
    """A process that has compared nothing, and in which 10 kB repay the start."""
    monkeypatch.delenv("ADUMP_FAST", raising=False)
    monkeypatch.setattr(fast, "_compared", Counter())
    monkeypatch.setattr(fast, "WORTH_BYTES", 10_000)
    monkeypatch.setattr(fast, "_HINT_FROM", 20_000)
    monkeypatch.setattr(fast, "_load", fast._load.__wrapped__)


@pytest.mark.usefixtures("fresh")
def test_numba_starts_once_the_work_repays_it(monkeypatch):
    pytest.importorskip("numba")
    from adump.analysis.compare import compiled

    sizes, add_run = [], compiled.add_run
    monkeypatch.setattr(compiled, "add_run", lambda *a: sizes.append(a[0].size) or add_run(*a))
    for size in (1000, 1001, 1002):
        assert adump.compare(normal(0, size), normal(0, size)).passed
    monkeypatch.setenv("ADUMP_FAST", "0")
    assert adump.compare(normal(0, 5000), normal(0, 5000)).passed
    assert sizes == [1002]


@pytest.mark.usefixtures("fresh")
def test_only_a_slow_diff_hints_at_the_extra(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "numba", None)
    for size, hinted in ((100, False), (6000, True)):
        np.save("a.npy", normal(0, size) * np.float32(1.000001))
        np.save("e.npy", normal(0, size))
        outcome = cli("diff", "a.npy", "e.npy")
        assert (outcome.code, "`fast` extra" in outcome.err) == (0, hinted)


@pytest.mark.usefixtures("either_pass")
def test_steps_across_zero_may_pass_the_largest_signed_integer():
    expected = np.full(1000, 1e77)
    actual = np.where(np.arange(1000) == 500, -expected, expected)
    assert adump.compare(actual, expected).max_ulp == 2 * int(expected.view("i8")[0])
