"""adump's own definitions, against onnxruntime's kernels."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

import adump
from adump.kernels.references.onnx.definitions.table import BLOCKED, DEFINITIONS, MICROSOFT
from adump.kernels.registry import References
from tests.support.onnx_models import (
    capture_model,
    capture_node,
    declared,
    judge,
    normal,
    save_model,
    with_output,
)


def integers(*shape, dtype="u1", low=0, high=256, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def quantized(*shape, scale=0.021, zero=121, seed=0):
    return integers(*shape, seed=seed), np.float32(scale), np.uint8(zero)


def weights(*shape):
    """Of 7 bits, since processors without VNNI saturate on larger ones."""
    return integers(*shape, dtype="i1", low=-64, high=64)


def scales(*shape):
    return (abs(normal(*shape)) + 1) / 100


def case(op_type, *inputs, domain=MICROSOFT, **attributes):
    return op_type, inputs, {"domain": domain, **attributes}


X, SKIP, GAMMA, BETA = normal(2, 6, 32), normal(2, 6, 32, seed=1), normal(32), normal(32, seed=1)
IMAGE, FILTERS = normal(2, 4, 9, 8), normal(6, 2, 3, 2)
OUT = np.float32(0.037), np.uint8(119)
PROJECTED = X, normal(32, 96) / 6, normal(96)
MASK = np.int32([[1] * 6, [1] * 4 + [0] * 2])
ANGLES = normal(16, 8)
TABLES = np.cos(ANGLES), np.sin(ANGLES)
IDS, SEGMENTS = integers(2, 6, dtype="i4", high=20), integers(2, 6, dtype="i4", high=2)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
CACHES = normal(2, 2, 9, 16), normal(2, 2, 9, 16, seed=1)
PROMPT = normal(2, 6, 64), X, SKIP, None, None
FOUR_BITS = {"K": 32, "N": 8, "block_size": 16}
N_BITS = X, integers(8, 2, 8), scales(8, 2)

# fmt: off
CASES = {
    "erf": case("Erf", X, domain=""),
    "ONNX's gelu": case("Gelu", X * 3, domain="", approximate="tanh"),
    "gelu": case("Gelu", X * 3),
    "bias gelu": case("BiasGelu", X, BETA),
    "fast gelu": case("FastGelu", X, BETA),
    "quick gelu": case("QuickGelu", X * 5, alpha=1.0),
    "layer norm": case("LayerNormalization", X, SKIP[0], domain="", axis=1, outputs=3),
    "rms norm": case("RMSNormalization", X, GAMMA, domain="", opset=23),
    "simplified norm": case("SimplifiedLayerNormalization", X, GAMMA, domain="", outputs=2),
    "skip norm": case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BETA, outputs=[1, 0, 0, 1]),
    "skip norm in float16": case(
        "SkipLayerNormalization", *(x.astype("f2") for x in (X, SKIP[:1], GAMMA))),
    "skip rms norm": case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, epsilon=0.1),
    "embedding": case(
        "EmbedLayerNormalization", IDS, SEGMENTS, normal(20, 32), normal(8, 32), normal(2, 32),
        GAMMA, BETA, MASK, outputs=3),
    "embedding with positions": case(
        "EmbedLayerNormalization", IDS, None, normal(20, 32), normal(8, 32), None, GAMMA, BETA,
        None, IDS[:1] % 8, outputs=2),
    "quantized embedding": case(
        "QEmbedLayerNormalization", IDS, SEGMENTS, integers(20, 32), integers(8, 32),
        integers(2, 32), integers(32), integers(32, seed=1), MASK, *scales(5), *integers(5),
        outputs=2),
    "matmul": case("FusedMatMul", X, SKIP, alpha=0.3, transB=1),
    "matmul with rows first": case(
        "FusedMatMul", normal(5, 2, 7), normal(5, 2, 3), transA=1, transBatchA=1, transBatchB=1),
    "transposed matmul": case("TransposeMatMul", X, SKIP, transA=1),
    **{
        f"gemm and {name}": case(
            "FusedGemm", X[0] / 4, normal(8, 32), normal(8), transB=1, beta=0.5, activation=name,
            **{f"activation_{key}": 0.4 for key in keys.split()})
        for name, keys in {
            "Elu": "alpha", "HardSigmoid": "alpha beta", "LeakyRelu": "alpha", "Relu": "",
            "Selu": "alpha gamma", "Sigmoid": "", "Softplus": "", "Softsign": "", "Tanh": "",
        }.items()
    },
    "conv": case(
        "FusedConv", IMAGE, FILTERS, normal(6), normal(2, 6, 5, 4), group=2, activation="Clip",
        activation_params=[0.0, 6.0], **WINDOW),
    "average pool": case(
        "AveragePool", normal(1, 2, 8, 8), domain="", opset=18, ceil_mode=1, count_include_pad=1,
        **WINDOW),
    "lp pool": case("LpPool", IMAGE, domain="", p=3, kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
    "transposed conv": case(
        "ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), domain="", group=2,
        output_padding=[1, 0], **WINDOW),
    "max pool with indices": case(
        "MaxPool", IMAGE, domain="", kernel_shape=[3, 3], pads=[2, 1, 1, 0], storage_order=1,
        outputs=2),
    "max pool": case("NhwcMaxPool", integers(2, 8, 8, 3), ceil_mode=1, **WINDOW),
    "attention": case("Attention", *PROJECTED, MASK, None, normal(1, 2, 6, 6), num_heads=2),
    "attention with a past": case(
        "Attention", *PROJECTED, None, normal(2, 2, 2, 3, 16), num_heads=2, unidirectional=1,
        scale=0.2, outputs=2),
    "attention padded on the left": case(
        "Attention", *PROJECTED, np.int32([6, 5, 0, 2]), num_heads=2, unidirectional=1),
    "attention with narrow values": case(
        "Attention", *PROJECTED, np.int32([6, 3]), num_heads=2, qkv_hidden_sizes=[40, 40, 16],
        mask_filter_value=-2.0),
    "quantized attention": case(
        "QAttention", integers(2, 6, 32), weights(32, 96), normal(96), np.float32(0.01),
        scales(96) / 3, MASK, np.uint8(130), np.zeros(96, "i1"), num_heads=2),
    "multi-head": case("MultiHeadAttention", X, SKIP, X, normal(96), MASK, num_heads=2),
    "multi-head with a past": case(
        "MultiHeadAttention", X, SKIP, X, None, None, normal(2, 1, 6, 15), *CACHES, num_heads=2,
        unidirectional=1, outputs=3),
    "multi-head on a cache": case("MultiHeadAttention", X, *CACHES, normal(96), num_heads=2),
    "a padded prompt": case(
        "GroupQueryAttention", *PROMPT, np.int32([5, 3]), np.int32(6), *TABLES, do_rotary=1,
        **GROUPS),
    "a window": case(
        "GroupQueryAttention", *PROMPT, np.int32([5, 5]), np.int32(6), local_window_size=3,
        softcap=2.0, smooth_softmax=1, **GROUPS),
    "one more token": case(
        "GroupQueryAttention", normal(2, 1, 128), None, None, *CACHES, np.int32([9, 4]),
        np.int32(10), *TABLES, np.int64([[3], [7]]), normal(2, 1, 1, 10), normal(4), do_rotary=1,
        rotary_interleaved=1, **GROUPS),
    "rotary": case("RotaryEmbedding", X, np.int64([3]), *TABLES),
    "partly rotary": case(
        "RotaryEmbedding", normal(2, 3, 6, 32), IDS.astype("i8") % 16, *TABLES, interleaved=1,
        num_heads=3, rotary_embedding_dim=16),
    "add": case("QLinearAdd", *quantized(40, 50), *quantized(50, scale=0.013), *OUT),
    "mul": case("QLinearMul", *quantized(40, 50), *quantized(50, scale=0.013), *OUT),
    "leaky relu": case("QLinearLeakyRelu", *quantized(999), *OUT, alpha=0.2),
    "sigmoid": case("QLinearSigmoid", *quantized(999), np.float32(1 / 256), np.uint8(0)),
    **{
        f"softmax of opset {opset}": (
            "QLinearSoftmax", [*quantized(9, 4, 3), np.float32(1 / 256), np.uint8(0)],
            {"domain": MICROSOFT, "axis": 1, "attributes": {"opset": opset}})
        for opset in (11, 13)
    },
    "where": case("QLinearWhere", X > 0, *quantized(32), *quantized(6, 32, scale=0.05), *OUT),
    "concat": case("QLinearConcat", *OUT, *quantized(4, 9), *quantized(4, 5, zero=3), axis=1),
    "pool": case("QLinearAveragePool", *quantized(2, 9, 8, 3), *OUT, channels_last=1, **WINDOW),
    "global pool": case("QLinearGlobalAveragePool", *quantized(2, 9, 3, 3), *OUT),
    **{
        f"quantized conv in {domain!r}": case(
            "QLinearConv", *quantized(2, 4, 9, 4), weights(6, 2, 3, 2), scales(6),
            np.zeros(6, "i1"), *OUT, integers(6, dtype="i4"), group=2, domain=domain, **WINDOW,
            **layout)
        for domain, layout in {"": {}, MICROSOFT: {"channels_last": 1}}.items()
    },
    **{
        f"gemm to {name}": case(
            "QGemm", *quantized(6, 32), weights(8, 32), scales(8) / 4, np.zeros(8, "i1"),
            integers(8, dtype="i4"), *out, transB=1, alpha=0.5)
        for name, out in {"integers": OUT, "floats": ()}.items()
    },
    "integer matmul": case(
        "MatMulIntegerToFloat", integers(2, 6, 32), weights(32, 8), np.float32(0.02), scales(8),
        np.uint8(99), weights(8), normal(8)),
    "dynamic matmul": case("DynamicQuantizeMatMul", X, weights(32, 8), scales(8), None, normal(8)),
    "4 bits": case("MatMulNBits", *N_BITS, integers(8, 1), None, normal(8), **FOUR_BITS),
    "4 bits, zero points as floats": case("MatMulNBits", *N_BITS, normal(8, 2) + 8, **FOUR_BITS),
    "8 bits": case("MatMulNBits", X, integers(8, 2, 16), scales(8, 2), bits=8, **FOUR_BITS),
    **{
        name: case("MatMulBnb4", X, integers(128), scales(16), quant_type=code, **FOUR_BITS)
        for code, name in enumerate(["FP4", "NF4"])
    },
    "gather": case(
        "GatherBlockQuantized", integers(20, 16), IDS, scales(20, 2), integers(20, 1),
        block_size=16),
    "gather from int4": case(
        "GatherBlockQuantized", integers(32, 20, dtype=ml_dtypes.int4, low=-8, high=8), IDS,
        scales(2, 20), block_size=16, gather_axis=1, quantize_axis=0),
    "quantize to 16 bits": case("QuantizeLinear", X, np.float32(1e-3), np.int16(7)),
    "dequantize": case("DequantizeLinear", integers(9, dtype="i2"), np.float32(0.1), np.int16(7)),
}
# fmt: on


def captured(op_type, inputs, attributes):
    (op,) = adump.open(capture_node(op_type, *inputs, **attributes)).ops
    return op


def spoiled(op, at=0, by=1e-4):
    """The largest element of the first row a little off: by one step, or by a share of itself."""
    values = op.outputs[at].numpy().copy()
    worst = np.argmax(abs(values.ravel()[: values.shape[-1]]))
    if values.dtype.kind in "iu":
        values.flat[worst] ^= 1
    else:
        values.flat[worst] *= 1 + max(by, 16 * np.finfo(values.dtype).eps)
    return with_output(op, at, values)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_passes_and_a_spoiled_one_fails(name):
    op = captured(*CASES[name])
    assert (result := judge(op)).verdict == "match", result
    for at in range(len(op.outputs)):
        assert judge(spoiled(op, at)).verdict == "fault", at
    assert [t.shape for t in References().find(op).compute(op)] == [t.shape for t in op.outputs]


def test_every_definition_has_a_case():
    tested = {(attributes["domain"], op_type) for op_type, _, attributes in CASES.values()}
    assert {key for key in DEFINITIONS if key[0] != BLOCKED} <= tested


def test_the_blocked_layout():
    nodes = [
        make_node("Conv", ["x", "first"], ["a"], pads=[1] * 4),
        make_node("Relu", ["a"], ["b"]),
        make_node("Conv", ["b", "depthwise"], ["c"], group=32, pads=[1] * 4),
        make_node("Conv", ["other", "mixing", "bias"], ["d"]),
        make_node("Add", ["c", "d"], ["e"]),
        make_node("MaxPool", ["e"], ["f"], kernel_shape=[2, 2]),
        make_node("AveragePool", ["f"], ["g"], kernel_shape=[2, 2]),
        make_node("GlobalMaxPool", ["g"], ["h"]),
        make_node("GlobalAveragePool", ["g"], ["i"]),
        make_node("Sub", ["h", "i"], ["y"]),
    ]
    shapes = {"first": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "mixing": (32, 20, 1, 1)}
    constants = {name: normal(*shape) for name, shape in shapes.items()} | {"bias": BETA}
    inputs = [declared("x", normal(2, 3, 6, 5)), declared("other", normal(2, 20, 6, 5))]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "blocked.onnx", 3
    onnxruntime.InferenceSession(save_model(nodes, inputs, constants), options)
    made = {(node.domain, node.op_type) for node in onnx.load("blocked.onnx").graph.node}
    if not any(domain == BLOCKED for domain, _ in made):
        pytest.skip("onnxruntime has no blocked layout on this processor")
    assert {key for key in DEFINITIONS if key[0] == BLOCKED} <= made
    for op in adump.open(capture_model("blocked.onnx")).ops:
        assert (judge(op).verdict, judge(spoiled(op, by=1e-3)).verdict) == ("match", "fault"), op


def test_a_declared_loss_of_accuracy_widens_the_bound_and_says_so():
    op = captured(*case("MatMulNBits", *N_BITS, accuracy_level=4, **FOUR_BITS))
    result = judge(op)
    assert result.verdict == "match"
    assert "accuracy_level=4" in str(result.results[0].comparison.notes)
    assert judge(spoiled(op, by=0.05)).verdict == "fault"
    undeclared = replace(op, arguments={**op.arguments, "accuracy_level": 0})
    rounded = op.outputs[0].numpy().astype("f2").astype("f4")
    assert judge(with_output(undeclared, 0, rounded)).verdict == "fault"


def test_a_tie_inside_a_dynamic_matmul_may_tip_but_nothing_else():
    a, b = np.float32([[0, 255, 2.5, 7.4]]), weights(4, 8)
    op = captured(*case("DynamicQuantizeMatMul", a, b, np.float32(1)))
    for steps, verdict in (([2, 7], "match"), ([3, 7], "match"), ([2, 8], "fault")):
        assert judge(with_output(op, 0, np.float32([[0, 255, *steps]]) @ b)).verdict == verdict


def test_a_query_that_sees_no_key_may_not_give_nan():
    op = captured(*CASES["attention padded on the left"])
    values = op.outputs[0].numpy().copy()
    values[1, 0] = np.nan
    assert judge(with_output(op, 0, values)).verdict == "fault"


@pytest.mark.parametrize(
    ("name", "arguments", "layout", "reason"),
    [
        ("attention", {"do_rotary": 1}, {}, "does not cover do_rotary=1"),
        ("conv", {"activation": "Swish"}, {}, "does not cover the activation 'Swish'"),
        ("conv", {"colour": 1}, {}, "does not cover colour=1"),
        ("attention", {}, {"inputs": [0, 1, 2, 3, None, None, 4]}, "does not cover input 6"),
        ("gelu", {}, {"outputs": [True, True]}, "does not cover output 1"),
        ("attention", {"num_heads": 5}, {}, "cannot run it"),
        ("average pool", {"pads": [1 << 15] * 4}, {}, "limit of 2.0 GiB"),
    ],
)
def test_what_a_definition_does_not_cover_is_unchecked(name, arguments, layout, reason):
    op = captured(*CASES[name])
    context = {"onnx": {**op.context["onnx"], **layout}}
    result = judge(replace(op, arguments={**op.arguments, **arguments}, context=context))
    assert result.verdict == "unchecked"
    assert reason in result.reason
