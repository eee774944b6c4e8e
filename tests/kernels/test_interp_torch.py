import numpy as np
import pytest
import torch

import adump
from adump.kernels import interp_with_coeff


def operands(device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=torch.complex64, device=device) for s in [(3, 2, 40), (3, 12, 2)]]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(("dtype", "error"), [(torch.complex64, 1e-5), (torch.complex32, 1e-2)])
def test_torch_tensors_are_multiplied_recorded_and_judged(dtype, error):
    x, coefficient = (tensor.to(dtype) for tensor in operands())
    out = torch.empty(3, 12, 40, dtype=dtype)
    with adump.capture("run.h5"):
        returned = interp_with_coeff(x, coefficient)
        assert interp_with_coeff(x, coefficient, out) is out
    wide = [tensor.to(torch.complex128).numpy() for tensor in (coefficient, x, returned, out)]
    assert returned.dtype == dtype
    for result in wide[2:]:
        assert np.abs(result - np.einsum("blr,brs->bls", *wide[:2])).max() < error
    assert [str(op.verdict) for op in adump.diff("run.h5").ops] == ["match", "match"]


def test_it_runs_on_the_device_of_its_tensors():
    result = interp_with_coeff(*operands("meta"))
    assert (result.device.type, result.shape) == ("meta", (3, 12, 40))


def test_mixed_places_are_refused():
    x, coefficient = operands()
    with pytest.raises(adump.AdumpError, match="x: cpu, coefficient: NumPy"):
        interp_with_coeff(x, coefficient.numpy())
