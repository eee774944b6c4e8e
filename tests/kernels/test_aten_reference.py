import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import adump
from adump.builders.calls import split_arguments
from tests.support.torch_faults import FAULTS, Fault, Planted
from tests.support.torch_models import captured, language, residual, train_step

aten = torch.ops.aten
BFLOAT = torch.bfloat16


def verdict(op_type, function, kernel=None):
    """The verdict on the last operator of this type, with `kernel` in place of PyTorch's."""
    with Planted(Fault(op_type, kernel or (lambda real, *args, **kwargs: real(*args, **kwargs)))):
        captured(function).close()
    return [op for op in adump.diff("run.h5").ops if op.type == op_type][-1].verdict


def forged(op_type, arguments, **results):
    """The judgement of an operator that no PyTorch ran."""
    tensors, plain = split_arguments(arguments, {})
    info = adump.OperatorInfo(op_type, "forged", True, None, tensors, arguments=plain)
    with adump.capture("run.h5", overwrite=True) as recorder, recorder.op(info) as launch:
        for name, value in (results or {"result": np.zeros(1, "f4")}).items():
            launch.output(value, name)
    return adump.diff("run.h5").ops[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("build", [language, residual])
@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT, torch.float16, torch.float64])
def test_a_model_raises_no_false_alarm_and_only_dropout_is_unchecked(build, dtype):
    model, inputs, labels = build(dtype)

    def run():
        model.eval()(inputs)
        train_step(model.train(), inputs, labels, foreach=True)

    captured(run).close()
    result = adump.diff("run.h5")
    others = {(op.type, op.reason) for op in result.ops if op.computes and op.verdict != "match"}
    assert others <= {("aten.bernoulli_.float", "it is random")}
    assert result.counts["match"] > 50


@pytest.mark.parametrize("golden", [[], ["golden.h5"]])
@pytest.mark.parametrize(
    ("fault", "module", "dtype", "explanation"),
    [
        ("wrong epsilon", "blocks.0.norm", torch.float32, "matches eps=1e-06"),
        ("erf for tanh", "blocks.1.act", torch.float32, "matches the erf form"),
        ("scale of 0.1%", "blocks.0.down", torch.float32, "1.001"),
        ("stale row", "blocks.1.up", torch.float32, ""),
        ("stale row", "blocks.1.up", BFLOAT, ""),
    ],
)
def test_a_planted_fault_is_named_with_its_module(fault, module, dtype, explanation, golden):
    model, ids, _ = language(dtype)
    captured(lambda: model.eval()(ids), "golden.h5").close()
    with Planted(FAULTS[fault], model.get_submodule(module)):
        captured(lambda: model(ids)).close()
    (found,) = adump.diff("run.h5", *golden).faults
    assert (found.type, found.module) == (FAULTS[fault].type, module)
    assert explanation in found.diagnosis.text


@pytest.mark.parametrize("build", [language, residual])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (BFLOAT, 1.125)])
def test_every_operator_of_a_training_step_is_convicted_of_a_small_scale(
    build, dtype, factor, verdicts_only
):
    class Scaled(Planted):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            first = result[0] if isinstance(result, tuple) else result
            if (
                not func.is_view
                and "unsafe" not in str(func)
                and torch.is_tensor(first)
                and first.is_floating_point()
            ):
                first.data.mul_(factor)
            return result

    model, inputs, labels = build(dtype)
    with Scaled(None):
        dump = captured(lambda: functional.cross_entropy(model(inputs), labels).backward())
    with dump:
        passed = [dump.ops[op.index] for op in adump.diff(dump).ops if op.verdict == "match"]
        firsts = [(op.type, op.outputs[0]) for op in passed]
        missed = {
            name
            for name, t in firsts
            if "float" in t.dtype_name and t.name != "result1" and t.numpy().any()
        }
    assert not missed


def one_by_one(_, left, right):
    total = torch.zeros(len(left), right.shape[1])
    for column, row in zip(left.float().T, right.float(), strict=True):
        total += column[:, None] * row
    return total.to(left.dtype)


def norm_by_sequential_sums(_, x, shape, weight, bias, eps):
    def mean(values):
        return torch.from_numpy(np.cumsum(values.numpy(), -1)[..., -1:]) / shape[0]

    centre = mean(x.float())
    scale = (mean((x - centre) ** 2) + eps).rsqrt()
    return ((x - centre) * scale).to(x.dtype), centre.to(x.dtype), scale.to(x.dtype)


def softmax_in_base_two(_, x, dim, half_to_float):
    powers = torch.exp2((x.float() - x.amax(dim, keepdim=True)) * 1.4426950408889634)
    return (powers * powers.sum(dim, keepdim=True).reciprocal()).to(x.dtype)


def gelu_by_sigmoid(_, x, approximate):
    wide = x.float()
    return (wide * torch.sigmoid(1.5957691216057308 * (wide + 0.044715 * wide**3))).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("op_type", "function", "kernel"),
    [
        ("aten.mm.default", lambda x: x.abs() @ x.abs().T, one_by_one),
        ("aten.mm.default", lambda x: x @ x.flip(0).T, one_by_one),
        (
            "aten.addmm.default",
            lambda x: torch.addmm(-(x @ x.T), x, x.T),
            lambda _, bias, left, right: left @ right + bias,
        ),
        (
            "aten.native_layer_norm.default",
            lambda x: functional.layer_norm(x, x.shape[-1:]),
            norm_by_sequential_sums,
        ),
        ("aten._softmax.default", lambda x: x.softmax(-1), softmax_in_base_two),
        ("aten.gelu.default", lambda x: functional.gelu(x, approximate="tanh"), gelu_by_sigmoid),
        (
            "aten.add.Tensor",
            lambda x: torch.add(x, x / -0.3, alpha=0.3),
            lambda _, left, right, alpha: left + right * alpha,
        ),
        (
            "aten.tanh_backward.default",
            lambda x: aten.tanh_backward(x, x.tanh()),
            lambda _, gradient, y: gradient * (1 - y * y),
        ),
    ],
)
def test_another_correct_kernel_passes(op_type, function, kernel, scale, dtype):
    x = (torch.randn(48, 768) * scale).to(dtype)
    assert verdict(op_type, lambda: function(x), kernel) == "match"


@pytest.mark.parametrize(("tiny", "due"), [(1e-38, "match"), (2e-38, "fault")])
def test_a_product_may_read_subnormal_inputs_as_zero(tiny, due):
    a, b = torch.full((4, 8), tiny), 100 * torch.randn(8, 16)
    a[:, 0] = 1e-36

    def flushing(kernel, a, b):
        return torch.outer(a[:, 0], b[0])

    assert verdict("aten.mm.default", lambda: a @ b, flushing) == due


def test_inputs_rounded_to_bfloat16_are_a_fault_in_float32():
    x = torch.randn(16, 4096)

    def rounding(kernel, *factors):
        return kernel(*(factor.bfloat16().float() for factor in factors))

    assert verdict("aten.mm.default", lambda: x @ x.flip(0).T, rounding) == "fault"


def test_neither_a_mask_nor_a_large_row_hides_a_fault():
    def nudged(kernel, *args):
        out = kernel(*args)
        out[1, 0] *= 1.25
        return out

    x = torch.randn(8, 64).to(BFLOAT)
    x[0] *= 1000
    x[:, 40:] = -1e30
    assert verdict("aten._log_softmax.default", lambda: x.log_softmax(-1)) == "match"
    assert verdict("aten._log_softmax.default", lambda: x.log_softmax(-1), nudged) == "fault"


def test_a_large_product_is_judged_in_every_slab():
    def last_column_lost(kernel, *args):
        return kernel(*args).index_fill_(1, torch.tensor(69_999), 0)

    bias, x, weight = torch.randn(70_000), torch.randn(2, 64), torch.randn(70_000, 64)
    for kernel, expected in ((None, "match"), (last_column_lost, "fault")):
        assert verdict("aten.addmm.default", lambda: bias.addmm(x, weight.T), kernel) == expected


def test_overflow_is_right_only_where_the_type_is_too_small():
    x = torch.tensor([300, 2], dtype=torch.float16)
    assert verdict("aten.mul.Tensor", lambda: x * x) == "match"
    for wrong in ([np.inf, np.inf], [-np.inf, 4], [np.nan, 4], [65504, 4]):
        result = np.array(wrong, "f2")
        assert forged("aten.mul.Tensor", {"self": x, "other": x}, result=result).verdict == "fault"


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([0, 2], "match"), ([2, 0], "match"), ([0, 1], "fault"), ([2, 2], "fault"), ([0, 9], "fault")],
)
def test_any_of_equal_values_may_be_found(indices, expected):
    arguments = {"self": np.array([[5], [1], [5]], "f4"), "k": 2, "dim": 0}
    results = {"values": np.full((2, 1), 5, "f4"), "indices": np.array(indices)[:, None]}
    assert forged("aten.topk.default", arguments, **results).verdict == expected


@pytest.mark.parametrize(("index", "expected"), [(0, "match"), (3, "match"), (1, "fault")])
def test_a_pool_may_point_at_any_of_its_largest(index, expected):
    arguments = {"self": np.array([[[7, 0], [0, 7]]], "f4"), "kernel_size": [2, 2]}
    results = {"result0": np.full((1, 1, 1), 7, "f4"), "result1": np.full((1, 1, 1), index)}
    assert forged("aten.max_pool2d_with_indices.default", arguments, **results).verdict == expected


def test_a_narrower_result_does_not_buy_a_wider_bound():
    x = torch.randn(8, 8)
    assert verdict("aten.mm.default", lambda: x @ x, lambda mm, *args: mm(*args).half()) == "fault"
    assert verdict("aten.sum.default", lambda: x.sum(dtype=torch.half)) == "match"


def test_an_in_place_kernel_that_does_nothing_is_a_fault():
    pair = [torch.ones(2), torch.ones(3)]
    op_type = "aten._foreach_mul_.Scalar"
    assert verdict(op_type, lambda: torch._foreach_mul_(pair, 2), lambda *_: None) == "fault"


def test_scatters_and_fused_optimizers_are_checked():
    x, at = torch.randn(500, 4).to(BFLOAT), torch.randint(3, (500,))
    assert verdict("aten.index_add.default", lambda: x[:3].index_add(0, at, x)) == "match"
    assert (
        verdict("aten._fused_adamw_.default", lambda: train_step(*residual(), fused=True))
        == "match"
    )


def test_random_and_uninitialised_operators_are_unchecked():
    captured(lambda: (torch.rand(3), torch.empty(3))).close()
    found = [(op.verdict, op.reason) for op in adump.diff("run.h5").ops]
    assert [verdict for verdict, _ in found] == ["unchecked", "unchecked"]
    assert found[0][1] == "it is random"
    assert forged("aten.rand.default", {"size": [1]}).reason == "it is random"


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("aten.from_file.default", {"filename": "made", "shared": True, "size": 1}),
        ("aten.save.default", {"item": 1, "filename": "made"}),
        ("aten._print.default", {"s": "printed"}),
        ("aten.__class__.__init__", {}),
        ("aten.add.overloads", {}),
        ("aten.add.t", {"a": [1], "b": [2]}),
        ("aten.no_such.default", {}),
        ("aten.add.Tensor", {"self": "text", "other": {}}),
        ("aten.add.Tensor", {"self": np.ones(1), "surprise": 1}),
        ("aten.ones.default", {"size": [1], "dtype": "torch.load"}),
        ("aten.mm.default", {}),
    ],
)
def test_a_dump_cannot_call_just_anything(op_type, arguments, capfd):
    assert forged(op_type, arguments).verdict == "unchecked"
    assert not Path("made").exists()
    assert "printed" not in capfd.readouterr().out


ONES = np.ones((1, 4, 2, 2), "f4")


@pytest.mark.parametrize(
    ("op_type", "arguments", "reason"),
    [
        ("aten.ones.default", {"size": [10**6, 10**6]}, "far more than it recorded"),
        ("aten.mul.Tensor", {"self": np.ones(10**4), "other": np.ones((10**4, 1))}, "far more"),
        (
            "aten.max_pool2d_with_indices_backward.default",
            {"grad_output": ONES, "self": ONES, "kernel_size": [1, 1], "stride": [1, 1]}
            | {"padding": [0, 0], "dilation": [1, 1], "ceil_mode": False}
            | {"indices": np.full(ONES.shape, 10**9)},
            "point outside",
        ),
        (
            "aten.native_batch_norm.default",
            {
                "input": ONES,
                "weight": np.ones(1, "f4"),
                "training": True,
                "momentum": 0.1,
                "eps": 1.0,
            },
            "each of 4 channels",
        ),
    ],
)
def test_a_call_that_would_do_harm_is_not_made(op_type, arguments, reason):
    found = forged(op_type, arguments)
    assert found.verdict == "fault"
    assert reason in found.reason


def test_without_torch_the_reason_says_so():
    captured(lambda: torch.ones(2)).close()
    code = "import sys, adump; sys.modules['torch'] = None\n"
    code += "print([o.reason for o in adump.diff('run.h5').ops])"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "needs PyTorch: pip install torch" in printed
