import numpy as np
import pytest
import scipy.special

import adump
from adump.testing import assert_matches
from tests.support.dumps import info, normal, write

E = normal(0, 16, 12, 100)
AXES = ("batch", "symbol", "subcarrier")


def diagnosis(actual, expected=E):
    paths = [write(f"{n}.h5", info("op", [], [y])) for n, y in enumerate((actual, expected))]
    return adump.diff(*paths).first_fault.diagnosis


def spoilt(key, values=None, base=E):
    actual = base.copy()
    actual[key] = (
        actual[key] + 1 + np.abs(normal(1, *base.shape))[key] if values is None else values
    )
    return actual


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (np.s_[10:14], "batches 10..13, every symbol, every subcarrier"),
        (np.s_[3, 4, 5], "one element, [3, 4, 5]"),
        (np.s_[:, 7], "every batch, symbol 7, every subcarrier"),
        (np.s_[..., 96:], "subcarriers 96..99 (the tail after the last full tile of 32)"),
        (np.s_[..., 1::4], "subcarriers 1 and on with stride 4 up to 97"),
        (np.s_[[1, 2, 9]], "batches 1..2 and 9,"),
        (np.s_[...], "every element"),
        (normal(2, *E.shape) > 2.5, "scattered over the tensor"),
        (
            np.arange(E.size).reshape(E.shape) >= 18_432,
            "18432..19199 (the tail after the last full tile of 2048)",
        ),
    ],
)
def test_where(key, words):
    with pytest.raises(AssertionError) as caught:
        assert_matches(spoilt(key), E, axes=AXES)
    text = " ".join(str(caught.value).split())
    assert words in text
    assert "none of the known mistakes fits" in text


FLAT = E.ravel()
INTEGERS = (E * 100).astype("i4")
COMPLEX, DOUBLE = (normal(0, 50, 9, dtype=dtype) for dtype in ("c8", "f8"))
LARGE = normal(3, 5, 920, 920)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (spoilt(np.s_[9:], 7), E, "never written: these elements all hold 7"),
        (E * np.float32(1.0005), E, "scaled by 1.0005"),
        (np.float32([2, 4]), np.float32([1, 2]), "scaled by 2"),
        (COMPLEX * (0.6 + 0.8j), COMPLEX, "scaled by 0.6+0.8j"),
        (np.roll(E, 3, 2), E, "shifted by +3 along axis 2, wrapping around"),
        (np.roll(FLAT, -5).reshape(E.shape), E, "shifted by -5"),
        (np.roll(FLAT, 130).reshape(E.shape), E, "shifted by +130 in memory"),
        (np.r_[FLAT[2:], 0, 0].astype("f4"), FLAT, "shifted by -2 along axis 0"),
        (E[:, ::-1], E, "permuted: reversed along axis 1"),
        (spoilt(np.s_[[2, 9]], E[[9, 2]]), E, "permuted along axis 0: index 2 holds 9, 9 holds 2"),
        (np.random.default_rng(0).permutation(FLAT), FLAT, "permuted along axis 0"),
        (E.swapaxes(1, 2).reshape(E.shape), E, "transposed: written in axis order [0, 2, 1]"),
        (np.tile(FLAT[:64], 300), FLAT, "the block 0..63 along axis 0 appears again from 64"),
        (spoilt(np.s_[2:4], E[10:12]), E, "the block 10..11 along axis 0 appears again from 2"),
        (E.astype("f2").astype("f4"), E, "the values are rounded to float16"),
        (DOUBLE.astype("f4").astype("f8"), DOUBLE, "the values are rounded to float32"),
        (np.minimum(E, 1.5), E, "saturation: the values are clipped at 1.5"),
        (INTEGERS.clip(-128, 127), INTEGERS, "clipped at -128 and 127"),
        (INTEGERS.astype("i1").astype("i4"), INTEGERS, "wrapped around at 8 bits"),
        (np.roll(LARGE, 1, 1), LARGE, "shifted by +1 along axis 1"),
        (LARGE.swapaxes(1, 2), LARGE, "axis 1 and axis 2 are swapped"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_why(actual, expected, words):
    assert words in diagnosis(actual, expected).text


@pytest.mark.parametrize(
    "actual",
    [
        E + 0.5,
        E + 0.05 * normal(1, *E.shape),
        normal(1, *E.shape),
        spoilt(np.s_[:8], 0, spoilt(np.s_[12:])),  # zeros, but they are only a part
        spoilt(np.s_[2, 3, 4:6]),
        spoilt(np.s_[5], np.nan),
        np.abs(E) + 1,
        E * np.linspace(1, 2, 100, dtype="f4"),
    ],
)
def test_an_explanation_that_does_not_account_for_the_errors_is_not_given(actual):
    assert diagnosis(actual).kind == ""


def test_a_wrong_formula_is_not_called_rounding():
    exact = E * (1 + scipy.special.erf(E / 2**0.5)) / 2
    tanh = E * (1 + np.tanh((2 / np.pi) ** 0.5 * (E + 0.044715 * E**3))) / 2
    assert diagnosis(tanh.astype("f4"), exact.astype("f4")).kind == ""


def test_a_scalar():
    assert diagnosis(np.array(0.0), np.array(2.0)).kind == "never written"
