"""The names of parameters, buffers, gradients and optimizer state."""

import numpy as np
import pytest
import torch
from torch import nn

import adump
from tests.support.torch_models import captured, language, only, residual, train_step


def variables(dump):
    return {tensor.variable for op in dump.ops for tensor in op.tensors} - {""}


@pytest.mark.parametrize("foreach", [False, True])
def test_a_training_step_names_every_variable_and_nothing_else(foreach):
    model, images, labels = residual()
    with captured(lambda: train_step(model, images, labels, foreach=foreach)) as dump:
        found = variables(dump)
    suffixes = ("", ".grad", ".step", ".exp_avg", ".exp_avg_sq")
    trained = {name + suffix for name, _ in model.named_parameters() for suffix in suffixes}
    assert found == trained | {name for name, _ in model.named_buffers()}


def test_a_name_is_on_the_right_values_also_through_a_view(cli):
    model, ids, _ = language()
    with captured(lambda: model(ids).sum().backward()) as dump:
        weight = model.blocks[1].up.weight
        transposed = dump.op("blocks.1.up/addmm").inputs[2]
        assert transposed.variable == "blocks.1.up.weight"
        assert np.array_equal(transposed.numpy(), weight.detach().numpy().T)
        computing = (op for op in dump.ops if op.traits.computes)
        (made,) = (op for op in computing if op.outputs[0].variable == "blocks.1.up.weight.grad")
        assert made.name == "blocks.1.up/backward/mm"
        assert np.array_equal(made.outputs[0].numpy(), weight.grad.numpy())
    assert "blocks.1.up.weight.grad" in cli("show", "run.h5", made.index).out


def test_a_model_that_ran_before_the_capture_is_found_by_its_optimizer():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    extra = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([*model.parameters(), extra], 0.1, foreach=False)
    model(extra).sum().backward()
    with captured(optimizer.step) as dump:
        found = [[tensor.variable for tensor in op.inputs] for op in dump.ops]
    assert found == [["0.weight", "0.weight.grad"], ["params[1]", "params[1].grad"]]


def test_tied_lazy_and_replaced_parameters():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False), nn.LazyLinear(2))
    model[1].weight = model[0].weight
    ids = torch.tensor([1, 2])
    with captured(lambda: (model(ids), model.double()(ids))) as dump:
        products = [op for op in dump.ops if op.name in ("1/mm", "2/addmm")]
        assert [op.inputs[-1].variable for op in products] == ["0.weight", "2.weight"] * 2


def test_freed_memory_does_not_pass_its_name_on():
    model, x = nn.Linear(64, 64), torch.ones(64, 64)

    def run():
        model(x).sum().backward()
        model.zero_grad()
        torch.sin(x)

    with captured(run) as dump:
        assert [t.variable for t in only(dump, "aten.sin.default").tensors] == ["", ""]


def test_a_fault_names_the_parameter_that_differs(cli):
    model, ids, _ = language()
    captured(lambda: model.eval()(ids), "golden.h5").close()
    model.blocks[0].down.bias.data += 1
    captured(lambda: model(ids)).close()
    assert not adump.diff("run.h5", "golden.h5").passed
    assert "blocks.0.down.bias" in cli("diff", "run.h5", "golden.h5").out


def test_a_model_whose_forward_is_called_directly_keeps_its_paths():
    class Model(nn.Module):
        def forward(this, x):
            return this.head(x)

    model = Model()
    model.head = nn.Linear(2, 2)
    with captured(lambda: model.forward(torch.ones(1, 2))) as dump:
        assert variables(dump) == {"head.weight", "head.bias"}


def test_a_module_that_is_no_member_is_named_after_each_caller():
    shared = nn.ReLU()

    class Block(nn.Module):
        def forward(self, x):
            return shared(x)

    model, x = nn.Sequential(Block(), Block()), torch.ones(2)
    with adump.capture("run.h5", torch=True):
        model(x)
    assert [op.module for op in adump.open("run.h5").ops] == ["0.ReLU", "1.ReLU"]
