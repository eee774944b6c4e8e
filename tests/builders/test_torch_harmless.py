"""A PyTorch program does under capture what it does without."""

import weakref

import pytest
import torch
from torch import nn

import adump
from tests.support.torch_models import captured


@pytest.mark.parametrize("setting", [True, "modules"])
def test_trained_parameters_can_be_swapped(setting, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = nn.Linear(2, 2)

    def run():
        model(torch.ones(1, 2)).sum().backward()
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(2, 2)))
        model.load_state_dict(model.state_dict())
        model.double()(torch.ones(1, 2).double()).sum().backward()
        own = weakref.ref(model.weight)
        assert [found is own for found in weakref.getweakrefs(model.weight)] == [True]

    with captured(run, torch=setting) as dump:
        assert len(dump.steps) == 2
    assert model.weight.tolist() == [[1, 1], [1, 1]]


def spectra(x):
    linalg = torch.linalg
    values = linalg.svdvals(x), linalg.eigvalsh(x, "U"), linalg.eigvals(x)
    return [value.tolist() for value in (*values, linalg.matrix_norm(x, 2), linalg.cond(x))]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_singular_values_and_eigenvalues_keep_their_bits(mode):
    x, found = torch.randn(40, 40, generator=torch.Generator().manual_seed(0)), []
    with mode():
        plain = spectra(x)
        with captured(lambda: found.extend(spectra(x))) as dump:
            svd, eigh = (op.arguments for op in dump.ops[:2])
    assert found == plain
    assert (svd["compute_uv"], eigh["compute_v"], eigh["UPLO"]) == (False, False, "U")
    assert adump.diff("run.h5", strict=True).passed


def test_singular_values_keep_their_derivatives():
    x, found = torch.tensor([[2.0, 0], [0, -1]]), []

    def total(matrix):
        return torch.linalg.svdvals(matrix).sum()

    def run():
        leaf = x.clone().requires_grad_()
        found.extend([*torch.autograd.grad(total(leaf), leaf), torch.func.grad(total)(x)])

    captured(run).close()
    assert [gradient.tolist() for gradient in found] == [[[1, 0], [0, -1]]] * 2


def bits(tensors):
    return [tensor.view(torch.int32).tolist() for tensor in tensors]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, value: (x + 2).prod() * value,
        lambda x, value: (x + 2).prod(1).sum() * value,
        lambda x, value: (x.masked_fill(x > 0, value) * x.detach()).sum(),
        lambda x, value: -value * (x.max() + x.min() + x.median() + x.nanmedian()),
    ],
)
def test_gradients_keep_their_bits(loss):
    x = torch.randn(7, 9, generator=torch.Generator().manual_seed(0))
    leaves, found = (x.requires_grad_(), torch.tensor(0.3, requires_grad=True)), []
    plain = torch.autograd.grad(loss(*leaves), leaves)
    captured(lambda: found.extend(torch.autograd.grad(loss(*leaves), leaves))).close()
    assert bits(found) == bits(plain)
    assert adump.diff("run.h5", strict=True).passed


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_broadcast_batch_keeps_its_kernel(mode):
    left, right, found = torch.randn(5, 3, 700), torch.randn(1, 700, 2), []
    with mode(), captured(lambda: found.append(left @ right)) as dump:
        assert [op.type for op in dump.ops if op.traits.computes] == ["aten.bmm.default"]
    assert bits(found) == bits([left @ right])


def test_capture_goes_on_after_an_error_in_a_plain_formula():
    def run():
        with pytest.raises(RuntimeError, match="size"):
            torch.ones(2, 3, 4) @ torch.ones(2, 5, 6)
        x = torch.ones(3, requires_grad=True)
        product = x.prod()
        with torch.no_grad():
            x.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            product.backward()
        torch.ones(2).cos()

    with captured(run) as dump:
        assert dump.ops[-1].type == "aten.cos.default"
