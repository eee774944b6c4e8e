import ml_dtypes
import numpy as np
import pytest
import scipy.interpolate
import scipy.special

import adump
from adump import kernels
from adump.kernels import interp_with_coeff
from tests.support.dumps import info, normal, verdicts, write

COMPLEX32 = ml_dtypes.complex32
POSITIONS = [(2, 11), (2, 5, 8, 11), (2, 3), (2, 3, 10, 11)]


def ones(*shape, dtype="c8"):
    return np.ones(shape, "c8").astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, COMPLEX32])
@pytest.mark.parametrize("function", [interp_with_coeff, kernels.interp_reference])
def test_check_values(function, dtype):
    both = np.array([[[1 + 1j, 1 + 1j], [2 + 2j, 2 + 2j]]]).astype(dtype)
    assert function(both, both).astype("c16").tolist() == [[[6j, 6j], [12j, 12j]]]
    x = np.arange(1, 129, dtype="f4").view("c8").reshape(1, 2, 32).astype(dtype)
    found = function(x, np.full((1, 12, 2), 1 + 1j).astype(dtype)).astype("c16")
    assert (found == -2 + (134 + 8 * np.arange(32)) * 1j).all()


@pytest.mark.parametrize("dtype", [np.complex64, COMPLEX32])
def test_threads_write_every_batch_into_a_strided_out(dtype):
    x, coefficient = (normal(0, *s, dtype="c8").astype(dtype) for s in [(37, 4, 800), (37, 10, 4)])
    out = np.zeros((37, 10, 1600), dtype)[..., ::2]
    assert interp_with_coeff(x, coefficient, out, np.empty(2_621_440, np.uint8)) is out
    exact = np.einsum("blr,brs->bls", coefficient.astype("c16"), x.astype("c16"))
    assert np.abs(out.astype("c16") - exact).max() < (1e-5 if dtype is np.complex64 else 2e-2)


@pytest.mark.parametrize("step", [1, 2])
def test_real_weights(step):
    x, coefficient = normal(0, 9, 4, 6000, dtype="c8")[..., ::step], normal(1, 9, 10, 4) + 0j
    exact = np.einsum("blr,brs->bls", coefficient.astype("c16"), x)
    assert np.abs(interp_with_coeff(x, coefficient.astype("c8")) - exact).max() < 1e-5


def test_in_place_and_empty():
    x, coefficient = normal(0, 64, 2, 3276, dtype="c8"), normal(1, 64, 2, 2, dtype="c8")
    exact = coefficient @ x[::-1]
    assert np.allclose(interp_with_coeff(x[::-1], coefficient, out=x), exact, atol=1e-5)
    assert interp_with_coeff(ones(1, 2, 5), ones(1, 0, 2)).shape == (1, 0, 5)
    assert (
        kernels.interp_workspace_size()
        == kernels.interp_workspace_size(x, coefficient)
        == 2_621_440
    )


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ((ones(1025, 2, 1), ones(1025, 1, 2)), 100021),
        ((ones(0, 2, 1), ones(0, 1, 2)), 100021),
        ((ones(1, 3, 1), ones(1, 1, 3)), 100021),
        ((ones(1, 2, 32_761), ones(1, 1, 2)), 100021),
        ((ones(1, 2, 1), ones(1, 15, 2)), 100021),
        ((ones(2, 2, 1), ones(1, 1, 2)), 100021),
        ((ones(1, 2, 1), ones(1, 1, 4)), 100021),
        ((ones(2, 1), ones(1, 2)), 100021),
        ((ones(1, 2, 1), ones(1, 1, 2), ones(1, 1, 2)), 100021),
        ((ones(1, 2, 1, dtype="c16"), ones(1, 1, 2, dtype="c16")), 100026),
        ((ones(1, 2, 1), ones(1, 1, 2, dtype=COMPLEX32)), 100026),
        ((ones(1, 2, 1), ones(1, 1, 2), None, bytearray(2_621_439)), 100000),
        ((ones(1, 2, 1), ones(1, 1, 2), np.broadcast_to(ones(1), (1, 1, 1))), 500000),
    ],
)
def test_errors_have_canns_codes_and_are_recorded(arguments, code):
    with adump.capture("a.h5"), pytest.raises(adump.AdumpError) as caught:
        interp_with_coeff(*arguments)
    assert caught.value.code == adump.open("a.h5").ops[0].exception.return_code == code


def test_it_records_itself():
    with adump.capture("a.h5"):
        interp_with_coeff(ones(3, 4, 5), ones(3, 10, 4))
    (op,) = adump.open("a.h5").ops
    assert op.attrs == {"batch": 3, "rsNum": 4, "totalSubcarrier": 5, "interpLength": 10}
    assert (op.type, op.call_site.file) == ("InterpByCoeff", __file__)
    assert adump.diff("a.h5").passed


@pytest.mark.parametrize("positions", POSITIONS)
def test_coefficients_agree_with_scipy(positions):
    targets = np.setdiff1d(np.arange(14), positions)
    unit = np.eye(len(positions))
    for kind, found in [
        ("linear", kernels.linear_coefficients(positions, 3)),
        ("nearest", kernels.nearest_coefficients(positions, 3)),
    ]:
        curve = scipy.interpolate.interp1d(positions, unit, kind, axis=0, fill_value="extrapolate")
        assert (found.dtype, len(found)) == (np.complex64, 3)
        assert np.allclose(found, curve(targets))
    held = np.transpose([np.interp(targets, positions, column) for column in unit])
    assert np.allclose(kernels.linear_coefficients(positions, extrapolate=False), held)
    correlation = scipy.special.j0(
        2 * np.pi * 400 / 28_000 * np.subtract.outer(range(14), positions)
    )
    wiener = np.linalg.solve(correlation[list(positions)] + 0.02 * unit, correlation[targets].T).T
    assert np.allclose(kernels.wiener_coefficients(positions, 400, 0.02), wiener, atol=1e-6)


@pytest.mark.parametrize("positions", [(3, 2), (2, 2), (2, 14), (2,), (2.0, 3.0)])
def test_bad_positions(positions):
    with pytest.raises(adump.AdumpError, match="position"):
        kernels.linear_coefficients(positions)


def three_multiplications(x, c, real):
    (a, b), (p, q) = ((side.real.astype(real), side.imag.astype(real)) for side in (c, x))
    first, second, third = (stepwise(m, n) for m, n in ((a + b, p), (a, q - p), (b, p + q)))
    return (first - third) + 1j * (first + second).astype("f4")


def stepwise(c, x):
    """A product that rounds after every operation."""
    return sum(c[:, :, r, None] * x[:, None, r] for r in range(x.shape[1]))


def four_multiplications(x, c, real):
    (a, b), (p, q) = ((side.real.astype(real), side.imag.astype(real)) for side in (c, x))
    return (stepwise(a, p) - stepwise(b, q)) + 1j * (stepwise(a, q) + stepwise(b, p)).astype("f4")


def slope_form(x, positions, real):
    known, targets = np.array(positions), np.setdiff1d(np.arange(14), positions)
    left = (np.searchsorted(known, targets) - 1).clip(0, len(known) - 2)
    t = ((targets - known[left]) / (known[left + 1] - known[left])).astype(real)[:, None]
    parts = (part.astype(real) for part in (x.real, x.imag))
    re, im = (y[:, left] + t * (y[:, left + 1] - y[:, left]) for y in parts)
    return re + 1j * im.astype("f4")


def keep_bits(values, bits):
    dropped = 23 - bits
    return ((values.view("u4") + (1 << dropped - 1)) >> dropped << dropped).view("c8")


def changed(y, key, value):
    y[key] = value
    return y


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.complex64, 10.0**n) for n in (-6, -4, 0, 4, 6)]
    + [(COMPLEX32, s) for s in (1e-6, 1e-3, 1, 300)],
)
def test_the_bound_passes_right_kernels_and_fails_wrong_ones(
    dtype, scale, positions, verdicts_only
):
    import torch

    narrow = dtype is COMPLEX32
    real = np.float16 if narrow else np.float32
    x = (normal(0, 4, len(positions), 300, dtype="c16") * scale).astype(dtype).astype("c8")
    c = normal(1, 4, 14 - len(positions), len(positions), dtype="c8").astype(dtype).astype("c8")
    linear = kernels.linear_coefficients(positions, 4)
    right = {
        "ours": interp_with_coeff(x.astype(dtype), c.astype(dtype)),
        "matmul": c @ x,
        "einsum": np.einsum("blr,brs->bls", c, x),
        "bmm": torch.bmm(torch.from_numpy(c), torch.from_numpy(x)).numpy(),
        "stepwise": four_multiplications(x, c, real),
        "three multiplications": three_multiplications(x, c, real),
        "slope": slope_form(x, positions, real),
    }
    wrong = {
        "conjugated": c.conj() @ x,
        "dropped": c[..., :-1] @ x[:, :-1],
        "tail": changed(c @ x, np.s_[..., 288:], 0),
        "one element": changed(
            c @ x, (2, 3, 77), (c @ x)[2, 3, 77] + scale * (3 if narrow else 0.01)
        ),
    }
    if scale > 1e-6 or not narrow:  # float16 has four bits left down there
        wrong["scaled"] = c @ x * (1.01 if narrow else 1.0001)
        wrong["rounded"] = keep_bits(c, 5 if narrow else 10) @ keep_bits(x, 5 if narrow else 10)
    infos = [
        info(
            name,
            [a.astype(dtype) for a in (x, linear if name == "slope" else c)],
            [y.astype(dtype)],
            "InterpByCoeff",
        )
        for name, y in (right | wrong).items()
    ]
    found = {op.name: op.verdict for op in adump.diff(write("a.h5", *infos)).ops}
    assert found == dict.fromkeys(right, "match") | dict.fromkeys(wrong, "fault")


def test_a_declared_precision_widens_the_bound():
    x, c = normal(0, 4, 4, 300, dtype="c8"), normal(1, 4, 10, 4, dtype="c8")
    y = keep_bits(c, 10) @ keep_bits(x, 10)
    with adump.capture("a.h5"):
        for precision, out in (("", y), ("tf32", y), ("tf32", y * 1.05)):
            adump.record("InterpByCoeffOperation", precision=precision)(
                lambda a, b, o=out.tobytes: np.frombuffer(o(), "c8").reshape(y.shape)
            )(x, c)
    result = adump.diff("a.h5")
    assert verdicts(result) == ["fault", "match", "fault"]
    assert result.first_fault.diagnosis.text.endswith("the inputs are rounded to float16 or TF32")
    assert (np.abs(y - c @ x) <= kernels.interp_error_bound(x, c, "tf32")).all()


def test_structure_and_nonfinite_values():
    x, c = normal(0, 2, 2, 8, dtype="c8"), normal(1, 2, 3, 2, dtype="c8")
    spoilt = changed(changed(x.copy(), (0, 0, 0), np.inf), (1, 1, 1), np.nan)
    with np.errstate(invalid="ignore"):
        cases = {
            "passed on": (spoilt, c @ spoilt),
            "swallowed": (spoilt, np.nan_to_num(c @ spoilt, posinf=0, neginf=0)),
            "made": (x, changed(c @ x, (0, 0, 0), np.nan)),
            "shape": (x, (c @ x)[:1]),
            "real": (x, (c @ x).real),
            "narrow": (x, (c @ x).astype(COMPLEX32)),
            "inputs": (x[:1], c @ x),
        }
    write("a.h5", *(info(name, [a, c], [y], "InterpByCoeff") for name, (a, y) in cases.items()))
    assert verdicts(adump.diff("a.h5")) == ["match"] + ["fault"] * 6
