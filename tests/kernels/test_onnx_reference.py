import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import adump
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.onnx import reference as onnx_reference
from adump.kernels.references.onnx import worker as onnx_worker
from tests.support.onnx_models import (
    BLOCK_INPUTS,
    capture_model,
    capture_node,
    declared,
    judge,
    normal,
    save_block,
    save_model,
    spoil,
    with_output,
)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_correct_model_matches_at_every_node(dtype):
    result = adump.diff(capture_model(save_block(dtype), BLOCK_INPUTS), strict=True)
    assert [str(op.verdict) for op in result.ops] == ["match"] * 9


def wrong_epsilon(_, inputs):
    x, gain, bias = inputs
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * gain + bias


def tanh_gelu(_, inputs):
    (x,) = inputs
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def stale_row(y, _):
    y[..., 5, :] = y[..., 4, :]
    return y


def one_step_up(y, _):
    y.flat[7] = np.nextafter(y.flat[7], np.float32(np.inf))
    return y


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("/block.0/norm/LayerNormalization", wrong_epsilon),
        ("/block.0/mlp/Gelu", tanh_gelu),
        ("/block.0/mlp/MatMul", lambda y, _: y * 1.001),
        ("/block.0/mlp/MatMul", lambda _, x: x[0].astype("f2").astype("f4") @ x[1]),
        ("/block.0/Add", lambda y, _: y * 1.000001),
        ("/head/Softmax", lambda y, _: y * 1.0001),
        ("/head/Conv", stale_row),
        ("/head/Resize", lambda y, _: y * 1.001),
        ("/embed/Gather", one_step_up),
    ],
)
def test_a_planted_fault_is_named_alone_and_against_a_golden_dump(monkeypatch, name, change):
    golden = capture_model(save_block(), BLOCK_INPUTS)
    spoil(monkeypatch, name, change)
    actual = capture_model("model.onnx", BLOCK_INPUTS)
    for result in (adump.diff(actual), adump.diff(actual, golden)):
        assert [op.name for op in result.ops if op.verdict == "fault"] == [name]
        assert result.first_fault.module == ".".join(name.split("/")[1:-1])


UNEVEN = normal(16, 512) * np.logspace(-3, 3, 16, dtype="f4")[:, None]
STATISTICS = normal(4), normal(4, seed=1), normal(4, seed=2), abs(normal(4, seed=3))
CORRECT = {
    "rows of every scale": ("MatMul", [UNEVEN, normal(512, 8)], {}),
    "a negative factor": ("Gemm", [normal(4, 9), normal(9, 5), normal(5)], {"alpha": -2.0}),
    "a sum that cancels": ("ReduceSum", [np.append(normal(999), -normal(999))], {}),
    "a large mean": ("LayerNormalization", [normal(8, 768) + 100, normal(768)], {}),
    "float64": ("LayerNormalization", [normal(8, 768).astype("f8") * np.pi + 99, np.ones(768)], {}),
    "a group's mean": (
        "GroupNormalization",
        [normal(1, 4, 64, 64) - 12, normal(4), normal(4)],
        {"num_groups": 2},
    ),
    "a saturated sigmoid": ("Sigmoid", [normal(999) - 14], {}),
    "a mask": ("Softmax", [np.float32([[0, -np.inf, 1], [-3e38, 0, 2]])], {}),
    "an old softmax": ("Softmax", [normal(2, 3, 4)], {"opset": 11}),
    "an old batch norm": ("BatchNormalization", [normal(2, 4, 3), *STATISTICS], {"opset": 9}),
    "an old dropout": ("Dropout", [normal(5)], {"opset": 10, "outputs": 2}),
    "an old dequantize": ("DequantizeLinear", [np.uint8([3]), np.float32(0.1)], {"opset": 11}),
    "an old upsample": (
        "Upsample",
        [normal(1, 1, 3, 4), np.float32([1, 1, 2, 1.5])],
        {"opset": 9, "mode": "linear"},
    ),
    "an input left out": ("Clip", [normal(9), None, np.float32(0.5)], {}),
    "a cast out of range": ("Cast", [np.float32([1.5, 1e20, np.nan])], {"to": TensorProto.INT8}),
    "a spectrum": ("DFT", [np.arange(100, dtype="f4").reshape(1, 10, 10, 1)], {}),
    "several outputs": ("DynamicQuantizeLinear", [normal(100, 100)], {"outputs": 3}),
}


@pytest.mark.parametrize("case", CORRECT)
def test_no_false_alarm(case):
    op_type, inputs, attributes = CORRECT[case]
    (op,) = adump.diff(capture_node(op_type, *inputs, **attributes)).ops
    assert op.verdict == "match", op


def test_a_small_scale_is_caught_in_a_long_sum(monkeypatch):
    spoil(monkeypatch, "MatMul", lambda y, _: y * 1.001)
    assert adump.diff(capture_node("MatMul", normal(4, 16384), normal(16384, 8))).first_fault


@pytest.mark.parametrize(
    ("scale", "rounding", "verdict"),
    [
        (0.3, lambda x, scale: np.rint(x * (1 / scale)), "match"),  # tips some near-ties
        (0.3, lambda x, scale: np.rint(x / scale * 1.0001), "fault"),
        (0.25, lambda x, scale: np.floor(x / scale + 0.5), "fault"),  # exact ties go to even
    ],
)
def test_quantizing_may_differ_only_where_rounding_tips_a_tie(
    monkeypatch, scale, rounding, verdict
):
    scale = np.float32(scale)
    x = (np.arange(250, dtype="f4") + np.float32([[0.5], [0.495]])) * scale
    assert not np.array_equal(rounding(x, scale), np.rint(x / scale))
    spoil(monkeypatch, "QuantizeLinear", lambda _, inputs: rounding(*inputs))
    assert adump.diff(capture_node("QuantizeLinear", x, scale)).ops[0].verdict == verdict


@pytest.mark.parametrize(
    ("is_sorted", "indices", "values", "verdict"),
    [
        (1, [4, 1, 2], [9, 7, 7], "match"),
        (1, [4, 2, 1], [9, 7, 7], "fault"),  # ONNX puts the lower index first
        (1, [1, 4, 2], [7, 9, 7], "fault"),
        (0, [2, 4, 1], [7, 9, 7], "match"),
        (0, [3, 1, 4], [7, 7, 9], "match"),
        (0, [1, 1, 4], [7, 7, 9], "fault"),
        (0, [1, 2, 3], [7, 7, 7], "fault"),
        (0, [1, 2, 4], [9, 7, 7], "fault"),
        (0, [0, 2, 4], [7, 7, 9], "fault"),
        (0, [1, 2, 5], [7, 7, 9], "fault"),
    ],
)
def test_top_k_with_ties(is_sorted, indices, values, verdict):
    x = np.float32([1, 7, 7, 7, 9])
    (op,) = adump.open(capture_node("TopK", x, np.int64([3]), outputs=2, sorted=is_sorted)).ops
    op = with_output(with_output(op, 0, np.float32(values)), 1, np.int64(indices))
    assert judge(op).verdict == verdict


@pytest.mark.parametrize(
    ("op_type", "shapes"), [("GridSample", [(1, 2, 9, 9), (1, 4, 4, 2)]), ("Sigmoid", [(99,)])]
)
def test_float64_is_held_to_float64(op_type, shapes):
    inputs = [normal(*shape).astype("f8") / np.pi for shape in shapes]
    (op,) = adump.open(capture_node(op_type, *inputs)).ops
    assert judge(op).verdict == "match"
    narrowed = op.outputs[0].numpy().astype("f4").astype("f8")
    assert judge(with_output(op, 0, narrowed)).verdict == "fault"


@pytest.mark.parametrize("reduction", ["add", "mean"])
def test_a_scatter_may_round_after_each_update(reduction):
    places, updates = np.arange(900) % 9, (1 + normal(900) / 9).astype("f2")
    total = np.ones(9, "f2")
    np.add.at(total, places, updates)
    total /= 101 if reduction == "mean" else 1
    op = recorded("ScatterElements", np.ones(9, "f2"), places, updates, reduction=reduction)
    assert judge(with_output(op, 0, total)).verdict == "match"
    assert judge(with_output(op, 0, total * np.float16(1.05))).verdict == "fault"


def test_another_domain_is_unchecked_until_it_has_a_reference():
    node = make_node("Inverse", ["x"], ["y"], domain="com.microsoft")
    model = save_model([node], [declared("x", normal(2, 2))], domains=["com.microsoft"])
    path = capture_model(model)
    assert adump.diff(path).ops[0].verdict == "unchecked"
    references = {"Inverse": lambda x: np.linalg.inv(x)}
    assert adump.diff(path, references=references).passed


def recorded(op_type, *inputs, slots=None, **arguments):
    """An operator as a dump may claim it, which no runtime ever ran."""
    slots = list(range(len(inputs))) if slots is None else slots
    return adump.Operator(
        0,
        op_type,
        "node",
        inputs=tuple(map(adump.Tensor.of, inputs)),
        outputs=(adump.Tensor.of(np.zeros(1, "f4")),),
        arguments=arguments,
        context={"onnx": {"opset": 21, "domain": "", "inputs": slots, "outputs": [True]}},
    )


def expect(op):
    return onnx_reference.reference_for(op).expect(op)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (recorded("ConstantOfShape", np.array([1 << 31])), "limit of 2.0 GiB"),
        (recorded("Tile", normal(1), np.array([1 << 40])), "limit of 2.0 GiB"),
        (recorded("Loop", np.array(1 << 62), np.array(True), body="for ever"), "subgraph"),
        (recorded("Constant", value={"external_data": "weights.bin"}), "cannot run it"),
        (recorded("ImageDecoder", np.uint8([1])), "image library"),
        (recorded("os.system", normal(1)), "no such operator"),
        (recorded("Relu", normal(1), colour=1), "no attribute 'colour'"),
        (recorded("Relu", normal(1), slots=[0, 0]), "does not fit its inputs"),
        (recorded("Relu", normal(1), slots=7), "not valid"),
        (recorded("Relu", np.broadcast_to(normal(1), 1 << 27)), "broadcast"),
        (recorded("Dropout", normal(1), np.float32(0.5), np.array(True)), "random"),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_a_node_that_must_not_or_cannot_run_is_unchecked(op, reason):
    with pytest.raises(Unchecked, match=reason):
        expect(op)


def test_an_output_far_larger_than_recorded_is_a_fault():
    with pytest.raises(Violation, match=r"\[4000000\]"):
        expect(recorded("ConstantOfShape", np.array([4_000_000])))


def test_an_endless_node_is_stopped_and_the_next_is_checked(monkeypatch):
    slow = recorded("MaxPool", normal(1, 1, 1, 1), kernel_shape=[999] * 2, pads=[998] * 4)
    with monkeypatch.context() as patch:
        patch.setattr(onnx_worker, "BASE_SECONDS", 0.1)
        with pytest.raises(Unchecked, match=r"passed its limit of \d+ s"):
            expect(slow)
    assert expect(recorded("Neg", np.float32([2])))[0].values.numpy() == -2
