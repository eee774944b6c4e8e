"""CUDA's and torch_npu's operators. Expected values come from PyTorch's CPU code and autograd."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from adump.builders.torch.precision import accumulation, lowered_precision
from adump.builders.torch.schema import schema_of
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.definitions import DEFINITIONS
from tests.support.forging import assert_judges, judged, verdicts

aten, R, BFLOAT = torch.ops.aten, torch.randn, torch.bfloat16
FUSED = "aten._scaled_dot_product"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(function, *inputs):
    """The result, a random gradient of it and the inputs' gradients, by way of float32."""
    leaves = [tensor.float().requires_grad_() for tensor in map(torch.clone, inputs)]
    result = function(*leaves)
    grad = R(result.shape).to(inputs[0].dtype)
    found = torch.autograd.grad(result, leaves, grad.float())
    return result.detach().to(grad.dtype), grad, [tensor.to(grad.dtype) for tensor in found]


def attention(mask, scale=None):
    return lambda q, k, v, bias=0: functional.scaled_dot_product_attention(
        q, k, v, torch.where(mask, 0, -torch.inf) + bias, scale=scale, enable_gqa=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_fused_attention_and_its_backward(kernel, dtype):
    q, (k, v) = R(2, 4, 5, 8).to(dtype), R(2, 2, 2, 9, 8).to(dtype)
    mask = torch.ones(5, 9, dtype=torch.bool).tril(4 if kernel == "flash" else 0)
    bias = [] if kernel == "flash" else [R(2, 4, 5, 9).to(dtype)]
    out, grad, gradients = with_gradients(attention(mask), q, k, v, *bias)
    scores = q.float() @ k.float().repeat_interleave(2, 1).mT / 8**0.5 + sum(bias)
    saved = scores.masked_fill(~mask, -torch.inf).logsumexp(-1)
    given = {"query": q, "key": k, "value": v, "is_causal": True, "dropout_p": 0.0}
    extra, back = {}, {"grad_out": grad}
    if kernel == "efficient":
        saved = functional.pad(saved, (0, 27), value=0.25)
        back = {"grad_out_": grad, "grad_input_mask": [True] * 4}
    if kernel == "cudnn":
        saved, gradients = saved[..., None], gradients[:3]
    if bias:
        given, extra = given | {"attn_bias": bias[0]}, {"compute_log_sumexp": True}
    assert_judges(f"{FUSED}_{kernel}_attention.default", given | extra, (out, saved))
    back |= given | {"out": out, "logsumexp": saved}
    assert_judges(f"{FUSED}_{kernel}_attention_backward.default", back, gradients)
    dropping = judged(
        f"{FUSED}_{kernel}_attention_backward.default", back | {"dropout_p": 0.1}, gradients
    )
    assert dropping.verdict == "unchecked"


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (0, "fault"), (1.1, "fault")])
def test_the_gradients_of_attention_scores_may_underflow_float16(scale, verdict):
    """Most weights of a long row are tiny, and so are their products with a small gradient."""
    q, k, v = (R(1, 1, length, 16).half() for length in (32, 1024, 1024))
    q, k, grad = q / 8, k + 8, (4e-6 * R(q.shape)).half()
    grad[..., :8, :] *= 1000
    scores = q.float() @ k.float().mT
    weights = scores.softmax(-1)
    out = (weights @ v.float()).half()
    mean = (grad.float() * out).sum(-1, keepdim=True)
    slopes = (weights * (grad.float() @ v.float().mT - mean)).half().float()
    found = scale * slopes @ k.float(), slopes.mT @ q.float(), weights.mT @ grad.float()
    given = {"grad_out": grad, "query": q, "key": k, "value": v, "out": out}
    given |= {"logsumexp": scores.logsumexp(-1), "dropout_p": 0.0, "is_causal": False, "scale": 1.0}
    name = f"{FUSED}_flash_attention_for_cpu_backward.default"
    assert judged(name, given, [tensor.half() for tensor in found]).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0, "match"), (0.01, "fault")])
def test_a_huge_masked_key_excuses_no_error_in_a_float16_gradient(error, verdict):
    q, k, v = (R(1, 1, length, 16).half() for length in (32, 1024, 1024))
    k[..., -1, 0] = 30_000
    mask = torch.ones(32, 1024, dtype=torch.bool).tril()
    out, grad, gradients = with_gradients(attention(mask), q, k, v)
    gradients[0][..., 0, :] += error  # the first query sees one key, so its gradient is zero
    saved = (q.float() @ k.float().mT / 4).masked_fill(~mask, -torch.inf).logsumexp(-1)
    given = {"grad_out": grad, "query": q, "key": k, "value": v, "out": out}
    given |= {"logsumexp": saved, "dropout_p": 0.0, "is_causal": True}
    name = f"{FUSED}_flash_attention_for_cpu_backward.default"
    assert judged(name, given, gradients).verdict == verdict


@pytest.mark.parametrize(("fill", "verdict"), [(0, "match"), (torch.nan, "match"), (1, "fault")])
def test_a_fully_masked_row_is_zero_or_nan(fill, verdict):
    (q, k, v), mask = R(3, 1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool)
    mask[2] = False
    out = functional.scaled_dot_product_attention(q, k, v, mask)
    out[:, :, 2] = fill
    given = {"query": q, "key": k, "value": v, "attn_mask": mask}
    assert judged("aten.scaled_dot_product_attention.default", given, out).verdict == verdict


def test_a_masked_nan_may_be_skipped_but_a_visible_one_may_not():
    q, k, v = R(3, 1, 1, 4, 8)
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    v[..., 3, 0] = torch.nan
    given = {"query": q, "key": k, "value": v, "is_causal": True}
    for first, verdict in ((4, "fault"), (3, "match"), (0, "match")):
        out[..., first:, 0] = torch.nan
        assert judged("aten.scaled_dot_product_attention.default", given, out).verdict == verdict


def test_cudnn_batch_norm():
    x, (weight, bias, mean), var = R(4, 3, 5, 5), R(3, 3), torch.rand(3)
    given = {"input": x, "weight": weight, "epsilon": 1e-5}
    forward = given | {"bias": bias, "running_mean": mean, "running_var": var, "training": True}
    running = mean.clone(), var.clone()
    out = functional.batch_norm(x, *running, weight, bias, True)
    saved = x.mean((0, 2, 3)), (x.var((0, 2, 3), correction=0) + 1e-5).rsqrt()
    forward["exponential_average_factor"] = 0.1
    assert_judges("aten.cudnn_batch_norm.default", forward, (out, *saved, None, *running))
    _, grad, gradients = with_gradients(
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), x, weight, bias
    )
    back = given | {"grad_output": grad, "save_mean": saved[0], "save_var": saved[1]}
    assert_judges("aten.cudnn_batch_norm_backward.default", back, gradients)


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT])
def test_rms_norms(dtype):
    x, other, weight = (R(3, 4, 16) / 1000).to(dtype), R(3, 4, 16).to(dtype), R(16).to(dtype)
    eps = torch.finfo(torch.float32).eps  # the default, which matters for so small an input
    out, grad, gradients = with_gradients(lambda x, w: functional.rms_norm(x, [16], w), x, weight)
    rstd = 1 / (x.float().pow(2).mean(-1, True) + eps).sqrt()
    given = {"input": x, "normalized_shape": [16], "weight": weight}
    assert_judges("aten._fused_rms_norm.default", given, (out, rstd))
    back = given | {"grad_out": grad, "rstd": rstd, "output_mask": [True, True]}
    assert_judges("aten._fused_rms_norm_backward.default", back, gradients)
    for name in ("self", "input"):
        given = {name: x, "gamma": weight, "epsilon": eps}
        assert_judges("npu.npu_rms_norm.default", given, (out, rstd))
    back = {"dy": grad, "self": x, "gamma": weight, "rstd": rstd}
    assert_judges("npu.npu_rms_norm_backward.default", back, gradients)
    total = x + other
    rstd = 1 / (total.float().pow(2).mean(-1, True) + 1e-6).sqrt()
    results = functional.rms_norm(total, [16], weight, 1e-6), rstd, total
    assert_judges("npu.npu_add_rms_norm.default", {"x1": x, "x2": other, "gamma": weight}, results)


def test_scaled_and_integer_products():
    a, b = R(16, 32).to(torch.float8_e4m3fn), R(16, 32).to(torch.float8_e4m3fn).T
    for scales in (torch.rand(2), (torch.rand(16, 1), torch.rand(1, 16))):
        out = ((a.float() * scales[0]) @ (b.float() * scales[1])).to(BFLOAT)
        given = {"self": a, "mat2": b, "scale_a": scales[0], "scale_b": scales[1]}
        assert_judges("aten._scaled_mm.default", given | {"out_dtype": "torch.bfloat16"}, out)
    blocks = judged("aten._scaled_mm.default", given | {"scale_a": torch.rand(16, 2)}, out)
    assert (blocks.verdict, "blocks" in blocks.reason) == ("unchecked", True)
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    assert_judges("aten._int_mm.default", {"self": a, "mat2": b}, (a.long() @ b.long()).int())


@pytest.mark.parametrize("shapes", [(2, 2), (2, 3), (3, 2), (3, 3)])
def test_grouped_products(shapes):
    a, b = (R(2, 32, 32).to(BFLOAT)[0 if rank == 2 else ...] for rank in shapes)
    offs = None if shapes == (3, 3) else torch.tensor([8, 32], dtype=torch.int32)
    given = {"self": a, "mat2": b, "offs": offs}
    assert_judges("aten._grouped_mm.default", given, torch._grouped_mm(a, b, offs))


def test_dropout_is_judged_given_its_mask():
    x = R(40, 40, requires_grad=True)
    found = verdicts(lambda: torch.native_dropout(x, 0.25, True)[0].backward(x))
    assert {op.verdict for op in found} == {"match"}
    assert "aten.native_dropout_backward.default" in {op.type for op in found}
    given, mask = {"input": x, "p": 0.25, "train": True}, torch.rand(40, 40) > 0.25
    assert_judges("aten.native_dropout.default", given, (x * mask / 0.75, mask), spoil=[0])
    inverted = judged("aten.native_dropout.default", given, (x * ~mask / 0.75, ~mask))
    assert (inverted.verdict, "p is 0.25" in inverted.reason) == ("fault", True)


@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), ((4,), (4,)), ((2, 3, 4), (4,)), ((4,), (2, 4, 5))],
)
def test_matmul_backward(shapes):
    a, b = map(R, shapes)
    _, grad, gradients = with_gradients(torch.matmul, a, b)
    given = {"grad": grad, "self": a, "other": b, "mask": [True, True]}
    assert_judges("aten.matmul_backward.default", given, gradients)
    only = given | {"mask": [False, True]}
    assert_judges("aten.matmul_backward.default", only, (None, gradients[1]))


def test_matmul_backward_may_leave_a_broadcast_axis_unsummed():
    a, b, grad = R(2, 1, 3, 4), R(2, 6, 4, 5), R(2, 6, 3, 5)
    given = {"grad": grad, "self": a, "other": b, "mask": [True, True]}
    assert_judges("aten.matmul_backward.default", given, (grad @ b.mT, a.mT @ grad))


ANGLES = torch.rand(1, 5, 1, 4) * 6


def rotated(x, interleave):
    """By complex multiplication."""
    pairs = (x[..., ::2], x[..., 1::2]) if interleave else x.chunk(2, -1)
    turned = torch.view_as_real(torch.complex(*pairs) * torch.exp(1j * ANGLES))
    return (turned if interleave else turned.mT).flatten(-2)


def tables(angles, mode):
    return {"r1": angles.cos(), "r2": angles.sin(), "rotary_mode": mode}


@pytest.mark.parametrize(
    ("name", "function", "given"),
    [
        ("rotary_mul", lambda x: rotated(x, False), tables(ANGLES.repeat(1, 1, 1, 2), "half")),
        (
            "rotary_mul",
            lambda x: rotated(x, True),
            tables(ANGLES.repeat_interleave(2, -1), "interleave"),
        ),
        ("swiglu", lambda x: x[:1] / (1 + (-x[:1]).exp()) * x[1:], {"dim": 0}),
        ("gelu", lambda x: x * torch.special.ndtr(x), {"approximate": "none"}),
        ("fast_gelu", lambda x: x / (1 + (-1.702 * x).exp()), {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT])
def test_npu_activations_and_rotations(name, function, given, dtype):
    x = R(2, 5, 3, 8).to(dtype)
    out, grad, gradients = with_gradients(function, x)
    assert_judges(f"npu.npu_{name}.default", {"self": x} | given, out)
    assert_judges(f"npu.npu_{name}_backward.default", {"grad": grad, "self": x} | given, gradients)


LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda t: t.transpose(1, 2).flatten(0, 1),
}
EVERY = torch.ones(4, 6, dtype=torch.bool)


@pytest.mark.parametrize(
    ("layout", "mode", "seen"),
    [
        ("BNSD", 0, EVERY.tril(1)),
        ("BSND", 1, EVERY.triu(1)),
        ("BSH", 2, EVERY.tril()),
        ("TND", 3, EVERY.tril(2)),
        ("SBH", 4, EVERY.tril(3).triu(0)),
    ],
)
def test_npu_fusion_attention(layout, mode, seen):
    q, (k, v), lay = R(2, 4, 4, 8).half(), R(2, 2, 2, 6, 8).half(), LAYOUTS[layout]
    out, grad, gradients = with_gradients(attention(seen, 0.3), q, k, v)
    given = {"query": lay(q), "key": lay(k), "value": lay(v), "head_num": 4, "pse": None}
    given |= {"input_layout": layout, "sparse_mode": mode, "inner_precise": 0}
    given["atten_mask"] = ~seen if mode < 2 else torch.ones(16, 16, dtype=torch.bool).triu(1)
    given |= {"pre_tockens": 2, "next_tockens": 1} if mode == 4 else {}
    given |= {"actual_seq_qlen": [4, 8], "actual_seq_kvlen": [6, 12]} if layout == "TND" else {}
    forward = given | {"scale": 0.3}
    assert_judges("npu.npu_fusion_attention.default", forward, (lay(out), None))
    back = given | {"dy": lay(grad), "attention_in": lay(out), "scale_value": 0.3}
    assert_judges("npu.npu_fusion_attention_grad.default", back, [*map(lay, gradients)])
    for change in ({"pse": q}, {"keep_prob": 0.9}, {"sparse_mode": 6}, {"sink": q}):
        found = judged("npu.npu_fusion_attention.default", forward | change, (lay(out), None))
        assert (found.verdict, "does not cover" in found.reason) == ("unchecked", True)


def test_the_catalogue_knows_each_npu_definition():
    defined = {name.split(".")[1] for name in DEFINITIONS if name.startswith("npu.")}
    assert defined == catalogue.DEFINED_FOR_NPU
    assert judged("npu.npu_other.default", {"self": R(2)}, R(2)).verdict == "unchecked"


def test_an_npu_pool_returns_a_bit_mask():
    x, mask = R(1, 2, 6, 6), torch.ones(1, 2, 4, 64, dtype=torch.int8)
    out, grad, gradients = with_gradients(lambda x: functional.max_pool2d(x, 2), x)
    given = {"self": x, "kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0]}
    given |= {"dilation": [1, 1], "ceil_mode": False}
    assert_judges("aten.max_pool2d_with_indices.default", given, (out, mask), spoil=[0])
    back = given | {"grad_output": grad, "indices": mask}
    assert_judges("aten.max_pool2d_with_indices_backward.default", back, gradients)


def test_only_an_npu_may_save_the_variance():
    x, weight = R(4, 3, 5, 5) * 3, R(3)
    out, grad, gradients = with_gradients(
        lambda x, w: functional.batch_norm(x, None, None, w, None, True), x, weight
    )
    mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    given = {"input": x, "weight": weight, "eps": 1e-5}
    forward = given | {"training": True, "momentum": 0.1}
    back = given | {"grad_out": grad, "save_mean": mean, "save_invstd": variance, "train": True}
    back["output_mask"] = [True, True, False]
    for op_type, arguments, results in (
        ("aten.native_batch_norm.default", forward, (out, mean, variance)),
        ("aten.native_batch_norm_backward.default", back, gradients),
    ):
        assert_judges(op_type, arguments, results, device="npu:0")
        assert judged(op_type, arguments, results, device="cuda:0").verdict == "fault"


def test_float16_accumulation_passes_only_where_it_is_allowed():
    a, b, total = R(16, 4096).half(), R(4096, 16).half(), torch.zeros(16, 16).half()
    for left, right in zip(a.split(8, 1), b.split(8), strict=True):
        total = (total + left.float() @ right.float()).half()
    for allowed, verdict in ((True, "match"), (False, "fault")):
        found = judged(
            "aten.mm.default", {"self": a, "mat2": b}, total, allow_fp16_accumulation=allowed
        )
        assert found.verdict == verdict


def on(device, dtype=torch.float32):
    tensor = SimpleNamespace(device=SimpleNamespace(type=device), dtype=dtype)
    return (SimpleNamespace(tensor=tensor),)


def test_cuda_switches_are_recorded(monkeypatch):
    mm = schema_of(aten.mm.default)
    assert lowered_precision(mm, on("cuda")) == ""
    switches = SimpleNamespace(fp32_precision="tf32", allow_fp16_accumulation=True)
    switches.allow_fp16_reduced_precision_reduction = False
    switches.allow_bf16_reduced_precision_reduction = True
    monkeypatch.setattr(torch.backends.cuda, "matmul", switches)
    assert lowered_precision(mm, on("cuda", torch.complex64)) == "tf32"
    for name in ("_euclidean_dist", "_transformer_encoder_layer_fwd"):
        assert lowered_precision(schema_of(getattr(aten, name).default), on("cuda")) == "tf32"
    assert accumulation(mm, on("cuda", torch.float16))["allow_fp16_accumulation"]
    assert accumulation(mm, on("cuda", BFLOAT)) == {"allow_reduced_precision_reduction": True}


@pytest.mark.parametrize(
    ("chip", "mode", "cube_math_type", "expected"),
    [
        (220, None, None, ""),
        (104, None, None, "float16"),
        (104, b"must_keep_origin_dtype", None, ""),
        (220, b"allow_fp32_to_fp16", None, "float16"),
        (220, None, 1, "tf32"),
        (220, None, 2, "float16"),
        (220, b"allow_fp32_to_fp16", 0, ""),
    ],
)
def test_npu_switches_are_recorded(monkeypatch, chip, mode, cube_math_type, expected):
    native = SimpleNamespace(_npu_get_soc_version=lambda: chip, _npu_getOption=lambda name: mode)
    switches = SimpleNamespace(allow_hf32=False, cube_math_type=cube_math_type)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=native))
    monkeypatch.setattr(torch, "npu", SimpleNamespace(matmul=switches), raising=False)
    assert lowered_precision(schema_of(aten.matmul.default), on("npu")) == expected
