import pytest
import torch
from torch import nn

import adump
from tests.support.torch_models import Generator, captured, language


class SpelledOutNorm(nn.LayerNorm):
    def forward(self, hidden):
        centred = hidden - hidden.mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return centred * scale * self.weight + self.bias


def test_each_module_call_is_one_operator_inside_its_parent():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(inplace=True))
    x = torch.randn(4, 3)
    with captured(lambda: model(input=x), torch="modules") as dump:
        found = [(op.type, op.name, op.parent, op.context["class"]) for op in dump.ops]
        assert [tensor.name for tensor in dump.ops[0].inputs] == ["input"]
        assert [t.name for t in dump.ops[1].inputs] == ["args[0]", "self.weight", "self.bias"]
        assert adump.compare(dump.ops[1].outputs[0].numpy(), model[0](x)).passed
    assert found == [
        ("Module", "Sequential", None, "Sequential"),
        ("Module", "0", 0, "Linear"),
        ("Module", "1", 0, "ReLU"),
    ]


@pytest.mark.parametrize(("eps", "culprit"), [(1e-5, None), (1e-2, "blocks.1.norm")])
def test_runs_whose_operators_differ_are_compared_by_module(eps, culprit):
    model, ids, _ = language()
    captured(lambda: model.eval()(ids), "golden.h5", torch="modules").close()
    model.blocks[1].norm = SpelledOutNorm(64, eps)
    captured(lambda: model(ids), torch="modules").close()
    result = adump.diff("run.h5", "golden.h5")
    assert result.passed == (culprit is None)
    assert (result.first_fault and result.first_fault.module) == culprit


def test_a_cache_object_is_among_a_calls_inputs_and_outputs():
    model = Generator()
    with captured(lambda: model.loop(torch.tensor([[1, 2]]), 2), torch="modules") as dump:
        first, second = (op for op in dump.ops if op.name == "Generator")
        assert [(t.name, t.shape) for t in second.inputs] == [
            ("args[0]", (1, 1)),
            ("cache.layers[0]", (1, 2, 8)),
        ]
        assert (second.outputs[1].name, second.outputs[1].shape) == ("cache.layers[0]", (1, 3, 8))
        assert first.outputs[1].digest == second.inputs[1].digest


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def test_a_wrong_backward_pass_is_blamed_on_its_module():
    model, ids, _ = language()
    model.eval()
    captured(lambda: model(ids).square().sum().backward(), "golden.h5", torch="modules").close()
    model.zero_grad()
    model.blocks[1].act.forward = WrongSlope.apply
    captured(lambda: model(ids).square().sum().backward(), torch="modules").close()
    result = adump.diff("run.h5", "golden.h5")
    assert [op.name for op in result.ops if op.verdict == "fault"] == ["blocks.1.act/backward"]
