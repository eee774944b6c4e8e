"""Evaluating a dump in float64. PyTorch's own float64 run is the expected value."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import adump
from adump.analysis.regions.evaluation import Evaluation
from adump.analysis.regions.program import Program
from tests.support.torch_models import Block, captured


def evaluated(dump):
    found = Evaluation(Program(dump.ops))
    found.run(range(len(dump.ops)))
    return found, max(found.program.values)


def in_pieces(x):
    cache = torch.zeros(4, 6, dtype=x.dtype)
    cache[:2] = x[2:].exp()
    cache[:, ::2].mul_(x[0, :3].sin().expand(4, 3))
    return cache.T @ x.tanh()


def rotated(x):
    pairs = torch.view_as_complex(x.sin().view(4, 3, 2))
    return torch.view_as_real(pairs * pairs[:1]).flatten(1).cos()


@pytest.mark.parametrize("function", [in_pieces, rotated])
def test_views_and_writes_in_place_are_followed(function):
    x = torch.randn(4, 6, generator=torch.manual_seed(0))
    found, last = evaluated(captured(lambda: function(x)))
    exact = function(x.double())
    assert not found.unevaluated
    np.testing.assert_allclose(found.values[last], exact, atol=1e-14)


def test_a_model_in_bfloat16_gives_its_float64_result_and_keeps_little():
    torch.manual_seed(0)
    model, x = Block(16).bfloat16().requires_grad_(False), torch.randn(2, 5, 16).bfloat16()
    found, last = evaluated(captured(lambda: model(x)))
    exact = copy.deepcopy(model).double()(x.double())
    np.testing.assert_allclose(found.values[last], exact, atol=1e-13)
    assert not any(use in found.program.readers for use in found.values)


def test_a_replaced_value_reaches_later_operators_and_one_without_a_reference_is_named():
    x = torch.ones(3)
    own = adump.record("Own")(lambda array: array + 1)
    dump = captured(lambda: (own(np.ones(2)), nn.functional.silu(x * 2)[1:].sum()))
    found = Evaluation(program := Program(dump.ops))
    unknown, doubled, *_, total = program.values
    found.replace(doubled, np.array([0.0, 1.0, 3.0]))
    found.run([unknown.op, *range(doubled.op + 1, len(dump.ops))])
    assert found.values[total] == pytest.approx(1 / (1 + np.exp(-1)) + 3 / (1 + np.exp(-3)), 1e-14)
    assert found.unevaluated == {unknown.op: "no reference"}


def test_an_onnx_graph_with_casts(cli):
    import onnx
    from onnx import helper

    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=onnx.TensorProto.FLOAT16),
        helper.make_node("Tanh", ["half"], ["squashed"]),
        helper.make_node("Mul", ["squashed", "half"], ["y"]),
    ]
    ends = [helper.make_tensor_value_info(*end, [8]) for end in (("x", 1), ("y", 10))]
    graph = helper.make_graph(nodes, "casts", ends[:1], ends[1:])
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "m.onnx")
    np.savez("in.npz", x=(x := np.linspace(-1, 2, 8, dtype="f4")))
    assert cli("run", "m.onnx", "--inputs", "in.npz", "-o", "run.h5").code == 0
    found, last = evaluated(adump.open("run.h5"))
    np.testing.assert_allclose(found.values[last], np.tanh(x.astype("f8")) * x, rtol=1e-14)
