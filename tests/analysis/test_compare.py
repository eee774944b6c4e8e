import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import adump
from adump import compare
from adump.model.dtypes import hifloat8_values
from adump.model.tensor import Tensor
from tests.support.dumps import flip, info, normal, write

INF, NAN = np.inf, np.nan
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)


def f4(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.uint8([10, 10]), np.uint8([9, 14]), 4),
        (np.int32([-(2**31)]), np.int32([0]), 2**31),
        (np.int32([2**31 - 1]), np.int32([-(2**31)]), 2**32 - 1),
        (np.int64([2**53 + 1]), np.int64([2**53]), 1),
        (np.uint64([0]), np.uint64([1]), 1),
        (np.uint64([2**64 - 1]), np.int64([-(2**63)]), 2**64 + 2**63 - 1),
        (np.array([-8], ml_dtypes.int4), np.array([7], ml_dtypes.int4), 15),
        (np.array([True]), np.array([False]), 1),
        (f4(INF), f4(-INF), INF),
        (f4(NAN, 1), f4(1, NAN), INF),
        (f4(1), f4(INF), INF),
        (np.array([complex(1, INF)]), np.array([complex(1, NAN)]), INF),
        (np.array([complex(1, INF)]), np.array([complex(2, INF)]), 1),
        (f4(0, 0), f4(2.5e-6, -2.4e-6), np.float32(2.5e-6)),
        (f4(2, 4), f4(1, 2), 2),
        (np.array([1.7e308]), np.array([-1.7e308]), INF),
    ],
)
def test_fails(actual, expected, error):
    result = compare(actual, expected)
    assert (result.passed, bool(result), result.max_abs_error) == (False, False, error)


@pytest.mark.parametrize("mask", [-1e30, -1e9, -1e4, 3e38])
@pytest.mark.parametrize("rest", [[1.0, 2.0], [2.0], [0.0], [0.0, 0.0]])
@pytest.mark.parametrize("masked", [1, 50_000])
def test_a_mask_does_not_widen_the_tolerance(mask, rest, masked):
    expected = np.r_[mask + normal(0, masked), rest].astype("f4")
    actual = expected.copy()
    actual[-1] += 0.1
    assert compare(actual, expected).mismatched == 1


def test_passes():
    assert compare(f4(INF, 1), f4(INF, 1)).passed
    result = compare(f4(NAN, 1), f4(NAN, 1))
    assert (result.passed, result.actual_nan, result.expected_nan) == (True, 1, 1)
    assert "1 NaN" in result.notes[0]
    assert compare(1 + 1.43j, 1 + 1j, rtol=0.1, atol=0.3).passed
    assert not compare(1 + 1.45j, 1 + 1j, rtol=0.1, atol=0.3).passed
    for actual, expected, dtype in ((-0.6328125, -0.63671875, BF16), (1.0, 1.125, E4M3)):
        result = compare(np.array(actual, dtype), np.array(expected, dtype))
        assert (result.passed, result.max_ulp) == (True, 1)


def test_zeros_give_no_nan_in_any_metric():
    for shape in ((3, 2), (0,), ()):
        result = compare(np.zeros(shape), np.zeros(shape), metrics=True)
        assert result.passed
        assert all(map(math.isfinite, result.metrics.values()))
    assert compare(f4(2, 4), f4(1, 2)).cosine_similarity == pytest.approx(1)
    assert compare(f4(1), f4(0), metrics=True).metrics["MaxRelativeError"] == INF


@pytest.mark.parametrize(
    ("actual", "expected"), [(3, []), (np.zeros((3, 2)), np.zeros((4, 3, 2))), (1.0, [1.0])]
)
def test_shapes_never_broadcast(actual, expected):
    result = compare(actual, expected)
    assert (result.passed, result.reason[:14]) == (False, "shape mismatch")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_long_sum_in_another_order_passes(scale):
    a, b = normal(0, 48, 4096) * np.float32(scale), normal(1, 4096, 48)
    stepwise = np.zeros((48, 48), "f4")
    for k in range(4096):
        stepwise += a[:, k, None] * b[k]
    assert compare(stepwise, a @ b).passed
    assert not compare(stepwise * np.float32(1.0002), a @ b).passed


def test_mixed_dtypes_take_the_looser_tolerance_and_say_so():
    x = normal(0, 1000)
    result = compare(x.astype(BF16), x)
    assert (result.passed, result.notes) == (
        True,
        ("bfloat16 against float32: the looser tolerance applies",),
    )
    assert not compare(x.astype(BF16).astype("f4"), x).passed


def test_a_users_tolerance():
    with pytest.warns(adump.AdumpWarning, match="all-zero output"):
        assert compare(f4(0, 0), f4(1e-6, 2e-6), atol=1e-5).passed
    assert not compare(np.int32([1000]), np.int32([1001]), rtol=0.1, atol=5).passed
    for bad in (-1, NAN, INF, "1e-3"):
        with pytest.raises(adump.AdumpError, match="rtol is"):
            compare(1.0, 1.0, rtol=bad)
    with pytest.raises(adump.AdumpError, match="not a numeric dtype"):
        compare(["a"], ["a"])


@seeded
@given(st.data(), st.sampled_from(INTEGERS), st.sampled_from(INTEGERS))
def test_integers_against_python(data, first, second):
    actual, expected = (data.draw(arrays.arrays(dtype, 6)) for dtype in (first, second))
    errors = [abs(a - e) for a, e in zip(actual.tolist(), expected.tolist(), strict=True)]
    result = compare(actual, expected)
    assert (result.mismatched, result.max_abs_error) == (sum(map(bool, errors)), max(errors))
    assert errors[result.worst.index[0]] == max(errors)


@pytest.mark.filterwarnings("ignore::adump.AdumpWarning")
@seeded
@given(
    st.data(),
    st.sampled_from([16, 32, 64]),
    st.sampled_from([0, 2.0**-20, 2.0**-4]),
    st.sampled_from([0, 2.0**-12, 2.0**-3]),
)
def test_floats_against_fractions(data, bits, rtol, atol):
    top = min(float(np.finfo(f"f{bits // 8}").max) / 2, 2.0**1000)
    values = arrays.arrays(f"f{bits // 8}", 8, elements=st.floats(-top, top, width=bits))
    expected = data.draw(values)
    nudge = data.draw(arrays.arrays("f8", 8, elements=st.floats(-0.1, 0.1)))
    actual = data.draw(
        st.one_of(values, st.just((expected * (1 + nudge**3)).astype(expected.dtype)))
    )
    pairs = [
        (Fraction(float(a)), Fraction(float(e))) for a, e in zip(actual, expected, strict=True)
    ]
    margins = [(abs(a - e), Fraction(rtol) * abs(e) + Fraction(atol)) for a, e in pairs]
    result = compare(actual, expected, rtol=rtol, atol=atol)
    slack = 1 + Fraction(1, 2**50)  # float64 itself rounds
    assert (
        sum(d > t * slack for d, t in margins)
        <= result.mismatched
        <= sum(d * slack > t for d, t in margins)
    )
    assert result.max_abs_error == pytest.approx(float(max(d for d, _ in margins)), rel=1e-7, abs=0)
    least = result.smallest_tolerance
    if result.max_abs_error > 1e-290 and least.atol < 1e300:
        assert compare(actual, expected, rtol=least.rtol, atol=least.atol).passed
        assert not compare(actual, expected, rtol=least.rtol * 0.99, atol=least.atol * 0.99).passed


SMALL_FLOATS = [n for n in dir(ml_dtypes) if n.startswith(("float", "bfloat"))] + [
    "float16",
    "hifloat8",
]


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_ulp_counts_the_values_in_between(name):
    if name == "hifloat8":
        every = hifloat8_values()
    else:
        codes = np.arange(2 ** ml_dtypes.finfo(name).bits)
        every = codes.astype(f"u{np.dtype(name).itemsize}").view(name)
    with np.errstate(invalid="ignore"):
        ladder, at = np.unique(every.astype("f8"), return_index=True)
    ladder = every[at[np.isfinite(ladder)]]

    def tensor(step):
        values = ladder[[step, len(ladder) * 3 // 4]]
        return Tensor(name, (2,), values.__getitem__)

    for i, j in np.random.default_rng(0).integers(len(ladder), size=(30, 2)):
        for other in (j, max(i - 1, 0)):
            assert compare(tensor(i), tensor(other)).max_ulp == abs(i - other)


@pytest.mark.parametrize("dtype", ["f4", "f8", "g", ">f4", "c8"])
def test_ulp_of_wide_types(dtype):
    expected = normal(0, 100).astype(dtype)
    actual = expected.copy()
    for _ in range(3):
        actual.real[7] = np.nextafter(actual.real[7], actual.real[8] * 0 + 9)
    assert compare(actual, expected).max_ulp == 3


def test_ulp_across_zero_among_passing_values():
    tiny = np.finfo("f4").smallest_subnormal
    result = compare(f4(1, 2, 2 * tiny, 0.0), f4(1.0000001, 2, -3 * tiny, -0.0))
    assert (result.passed, result.max_ulp) == (True, 5)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("noise", [1e-6, 1e-2])
def test_metrics_of_many_blocks_against_numpy(order, noise):
    expected = normal(0, 700, 1000) + 0.5
    actual = np.asarray(expected + noise * normal(1, 700, 1000), order=order)
    actual[601, 77] += 20 * noise
    result = compare(actual, expected, metrics=True)
    a, e = actual.astype("f8").ravel(), expected.astype("f8").ravel()
    d, relative = np.abs(a - e), np.abs(a / e - 1)
    p, q = (np.maximum((v - v.min()) / np.ptp(v), 1.19e-7) for v in (a, e))
    assert result.metrics == pytest.approx(
        {
            "CosineSimilarity": a @ e / np.linalg.norm(a) / np.linalg.norm(e),
            "MaxAbsoluteError": d.max(),
            "MeanAbsoluteError": d.mean(),
            "RootMeanSquareError": np.sqrt(np.mean(d**2)),
            "RelativeEuclideanDistance": np.linalg.norm(d) / np.linalg.norm(e),
            "MaxRelativeError": relative.max(),
            "MeanRelativeError": relative.mean(),
            "AccumulatedRelativeError": relative.sum(),
            "KullbackLeiblerDivergence": scipy.stats.entropy(p, q),
            "ActualMean": a.mean(),
            "ActualStandardDeviation": a.std(),
            "ExpectedMean": e.mean(),
            "ExpectedStandardDeviation": e.std(),
            "OneThousandthErrRatio": np.mean(relative < 0.001),
            "FiveThousandthsErrRatio": np.mean(relative < 0.005),
        },
        rel=1e-5,
    )
    allowed = result.tolerance.rtol * np.abs(e) + result.tolerance.atol
    assert result.mismatched == np.count_nonzero(d > allowed)
    assert result.worst.index == np.unravel_index((d / allowed).argmax(), actual.shape)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_norms_neither_overflow_nor_underflow(scale):
    result = compare(np.array([3.0, 4.0]) * scale, np.array([4.0, 3.0]) * scale)
    assert (result.cosine_similarity, result.relative_l2_error) == pytest.approx(
        (24 / 25, 2**0.5 / 5)
    )


def test_equal_digests_skip_the_data():
    x = normal(0, 4, 100_000)
    path = write("a.h5", info(inputs=[x, x, x.view("i4"), x.reshape(100_000, 4).T]))
    flip(path, path.read_bytes().index(x[0, :4].tobytes()))
    first, same, other_type, other_order = adump.open(path).ops[0].inputs
    assert (compare(first, same).passed, compare(first, same).basis) == (True, "digest")
    for other in (other_type, other_order):
        with pytest.raises(adump.AdumpError, match="damaged"):
            compare(first, other)


def test_statistics_prove_little_and_say_so(cli):
    x, ids = normal(0, 1000), np.arange(10)
    write(
        "golden.h5", *(info(name, [], [y]) for name, y in zip("abcd", (x, x, x, ids), strict=True))
    )
    outputs = (x, x[::-1], x * 1.01, ids[::-1])
    write(
        "run.h5",
        *(info(n, [], [y]) for n, y in zip("abcd", outputs, strict=True)),
        mode="statistics",
    )
    result = adump.diff("run.h5", "golden.h5")
    found = [(op.verdict, op.results[0].comparison.basis) for op in result.ops]
    assert found == [
        ("match", "digest"),
        ("match", "statistics"),
        ("fault", "statistics"),
        ("fault", "digest"),
    ]
    assert "only statistics were compared" in cli("diff", "run.h5", "golden.h5").out
    write("ours.h5", info("b", [], [x[::-1]]), mode="statistics")
    write("theirs.h5", info("b", [], [x]))
    assert [cli("diff", "ours.h5", "theirs.h5", *flag).code for flag in ([], ["--strict"])] == [
        0,
        1,
    ]


@pytest.mark.parametrize("dtype", ["f8", "c8", "c16"])
def test_a_long_integer_is_not_rounded_to_meet_a_float(dtype):
    sides = np.int64([2**53 + 1, 2**62 + 500, 7]), np.array([2**53, 2**62, 7], dtype)
    result = compare(*sides)
    assert (result.mismatched, result.max_abs_error) == (2, 500)


def test_a_tensor_that_underflows_as_a_whole_is_said_to():
    expected = normal(0, 5000) * np.float32(1e-10)
    reason = compare(expected.astype("f2"), expected).reason
    assert reason == "on average 100% too small, since the values underflow float16"


def test_a_norm_out_of_range_gives_no_relative_error():
    expected = np.full(5000, 1e307)
    result = compare(expected * 0.99, expected)
    assert not result.passed
    assert result.relative_l2_error is result.cosine_similarity is None
