"""Module calls around their operators, in a capture of operators."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import adump
from tests.support.torch_models import Generator, captured, language, residual, train_step


def test_a_call_has_its_operators_tensors_and_parent():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(3, 2)), nn.Tanh()), torch.randn(4, 3)
    with captured(lambda: model(x)) as dump:
        found = [
            (c.path, c.type, c.parent, [dump.ops[i].name for i in c.ops]) for c in dump.modules
        ]
        assert [call.path for call in dump.modules_around(dump.ops[1])] == [
            "Sequential",
            "0",
            "0.0",
        ]
        assert np.array_equal(dump.modules[2].inputs[0].numpy(), x)
        assert np.array_equal(dump.modules[2].outputs[0].numpy(), model[0](x).detach())
    assert found == [
        ("Sequential", "Sequential", None, ["0.0/t", "0.0/addmm", "1/tanh", "1/detach"]),
        ("0", "Sequential", 0, ["0.0/t", "0.0/addmm"]),
        ("0.0", "Linear", 1, ["0.0/t", "0.0/addmm"]),
        ("1", "Tanh", 0, ["1/tanh", "1/detach"]),
    ]


@pytest.mark.parametrize("build", [language, residual])
def test_the_operators_are_those_that_a_plain_dispatch_mode_sees(build):
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "aten":
                seen.append(str(func))
            return func(*args, **(kwargs or {}))

    first, second = build(), build()
    with Listing():
        train_step(*first)
    with captured(lambda: train_step(*second)) as dump:
        assert [op.type for op in dump.ops] == seen


def backward_calls(dump):
    """Each backward call's gradients, in either way of capturing."""
    calls = [call for call in (*dump.modules, *dump.ops) if call.name.endswith("/backward")]
    return {
        call.name.removesuffix("/backward"): {t.name: t.numpy() for t in call.inputs + call.outputs}
        for call in calls
    }


@pytest.mark.parametrize("setting", [True, "modules"])
def test_backward_calls_have_the_gradients_that_pytorchs_hooks_get(setting):
    model, ids, _ = language()
    model.eval()
    with captured(lambda: model(ids).square().sum().backward(), torch=setting) as dump:
        found = backward_calls(dump)
    expected = {}
    for path, module in model.blocks.named_modules(prefix="blocks"):
        module.register_full_backward_hook(
            lambda _, left, entered, path=path: expected.update({path: (left[0], entered[0])})
        )
    model.zero_grad()
    model(ids).square().sum().backward()
    assert len(expected) == 13
    for path, (left, entered) in expected.items():
        assert np.array_equal(found[path]["result.grad"], entered), path
        assert np.array_equal(found[path]["args[0].grad"], left), path
    assert np.array_equal(found["head"]["self.weight.grad"], model.head.weight.grad)


def test_backward_calls_surround_their_operators_despite_in_place_modules():
    with captured(lambda: train_step(*residual())) as dump:
        calls = [call for call in dump.modules if call.backward]
        assert all(dump.modules[call.forward].path == call.path for call in calls)
        assert len(calls) == len(dump.modules) / 2
        inside = [op for op in dump.ops if op.type.endswith("backward.default") and op.module]
        assert len(inside) > 5
        for op in inside:
            assert dump.modules_around(op)[-1].name == f"{op.module}/backward"


@pytest.mark.parametrize("setting", [True, "modules"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_fails_no_call(setting, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    model, x = Model(), torch.randn(2, 3, requires_grad=True)
    with captured(lambda: model(x).sum().backward(), torch=setting) as dump:
        assert {call.status for call in (*dump.modules, *dump.ops)} == {"ok"}
        assert np.array_equal(backward_calls(dump)["inner.0"]["args[0].grad"], x.grad)


def test_a_call_that_raises_is_failed_and_the_next_is_not_inside_it():
    model = nn.Sequential(nn.Linear(3, 3))

    def run():
        with contextlib.suppress(RuntimeError):
            model(torch.ones(1, 2))
        model(torch.ones(1, 3))

    with captured(run) as dump:
        found = [(call.status, call.parent) for call in dump.modules]
    assert found == [("failed", None), ("failed", 0), ("ok", None), ("ok", 2)]


@pytest.mark.parametrize("setting", [True, "modules"])
def test_paths_are_whole_when_a_method_calls_the_parts(setting):
    model = Generator()
    with captured(lambda: model.generate(torch.tensor([[1, 2]]), 2), torch=setting) as dump:
        paths = {op.module for op in dump.ops} - {""}
    assert {"encoder.0", "embed", "head"} <= paths <= {"Generator", *dict(model.named_modules())}


def test_a_filter_keeps_the_calls_that_it_keeps_whole():
    model, ids, _ = language()
    with captured(lambda: model(ids), names="blocks.1.up/*") as dump:
        assert [(call.path, call.ops) for call in dump.modules] == [
            ("blocks.1.up", range(len(dump.ops)))
        ]
    assert adump.diff("run.h5", strict=True).passed
