"""A built-in operator's name as the reference of a user's kernel."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import adump
from adump.kernels.registry import References
from adump.report.diff_view import diff_lines

SEEDED = torch.Generator().manual_seed(0)
A, B, W = (torch.randn(*shape, generator=SEEDED) for shape in [(8, 40), (40, 6), (40,)])
SIGNAL, WEIGHTS = (torch.randn(2, *s, generator=SEEDED).cfloat() * 1j for s in [(4, 50), (5, 4)])


@pytest.fixture
def judge(tmp_path):
    def judged(kernel, name, *inputs):
        with adump.capture(tmp_path / "run.h5", torch=False, overwrite=True):
            adump.record("K")(kernel)(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
        return adump.diff(tmp_path / "run.h5", references={"K": name})

    return judged


def fill(target, values):
    target.copy_(values)


# Each kernel takes `e`, which changes its result.
CASES = [
    ("aten.mm", lambda e: lambda p, q: e(p @ q), A, B),
    ("aten.mm.default", lambda e: lambda p, q, out, m: fill(out, e(p @ q)), A, B, A @ B * 0, 8),
    ("aten.mm", lambda e: lambda c, p, q: fill(c, e(p @ q)), A @ B * 0, A, B),
    ("aten.mm", lambda e: lambda p, q: e(p.int() @ q.int()), (A * 30).char(), (B * 30).char()),
    ("aten.linear", lambda e: lambda x, w, y: fill(y, e(x @ w.T)), A, B.T, A @ B * 0),
    ("aten.softmax", lambda e: lambda x: e(x.softmax(-1)), A.bfloat16()),
    ("aten.softmax", lambda e: lambda x, along: e(x.softmax(along)), A, 0),
    ("aten.softmax", lambda e: lambda x, rows, columns: e(x.softmax(-1)), A, 8, 40),
    ("aten.softmax(dim=0)", lambda e: lambda x: e(x.softmax(0)), A),
    ("aten.sum", lambda e: lambda x: e(x.sum()), A),
    ("aten.sum", lambda e: lambda x: e(x.sum(-1)), A),
    ("aten.sum", lambda e: lambda x, axis, keepdims: e(x.sum(axis, keepdims)), A, 0, True),
    ("aten.add", lambda e: lambda x, y, n: fill(x, e(x + y)), A, W, 320),
    ("aten.mul", lambda e: lambda x, factor: e(x * factor), A, 0.3),
    ("aten.leaky_relu", lambda e: lambda x, block: e(F.leaky_relu(x)), A, 128),
    (
        "aten.layer_norm",
        lambda e: lambda x, g, b, t: e(F.layer_norm(x, [40], g, b, t)),
        A,
        W,
        -W,
        0.1,
    ),
    ("aten.topk", lambda e: lambda x, count: e(x.topk(count).values), A, 3),
    ("aten.max", lambda e: lambda x, d: (e(x.amax(d)), x.argmax(d)), A, 1),
    ("aten.cat", lambda e: lambda x, y: e(torch.cat([x, y])), A, -A),
    ("aten.t", lambda e: lambda x: e(x.T.clone()), A),
    ("aten.gelu(approximate='tanh')", lambda e: lambda x: e(F.gelu(x, approximate="tanh")), A),
    ("InterpByCoeff", lambda e: lambda s, w: e(w @ s), SIGNAL, WEIGHTS),
    ("InterpByCoeff", lambda e: lambda w, s: e(w @ s), WEIGHTS, SIGNAL),
    ("MatMul", lambda e: lambda p, q: e(p @ q), A, B),
    ("onnx.Softmax", lambda e: lambda x, dim: e(x.softmax(dim)), A, 0),
    ("ReduceSum(keepdims=0)", lambda e: lambda x, axis: e(x.sum(axis)), A, 1),
    ("Clip", lambda e: lambda x, low, high: e(x.clamp(low, high)), A, -0.5, 0.5),
    ("Gemm(transB=1)", lambda e: lambda x, w: e(x @ w.T), A, B.T),
    (
        "Resize(mode='nearest')",
        lambda e: lambda x, scales: e(x.repeat_interleave(2, 1)),
        A,
        [1.0, 2.0],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_right_kernel_passes_and_a_wrong_one_fails(judge, case):
    name, kernel, *inputs = case
    right = judge(kernel(lambda y: y), name, *inputs)
    assert right.passed, right
    assert judge(kernel(lambda y: y * 2), name, *inputs).first_fault


def test_the_explanations_come_with_the_name(judge):
    tail = judge(lambda p, q: p[:, :32] @ q[:32], "aten.mm", A, B).first_fault
    assert "32" in tail.diagnosis.text
    wrong = judge(lambda s, w: w.conj() @ s, "InterpByCoeff", SIGNAL, WEIGHTS).first_fault
    assert "conjugated" in wrong.diagnosis.text


def test_a_fault_says_what_was_assumed(judge):
    result = judge(lambda x, scale: (x * scale).softmax(0), "aten.softmax", A, 0.5)
    assert "judged as aten.softmax with dim=-1, and without the kernel's scale" in "\n".join(
        diff_lines(result)
    )


def test_a_tensor_is_never_left_out(judge):
    result = judge(lambda p, q, bias: p @ q, "aten.mm", A, B, W)
    assert "it takes (self, mat2)" in result.errors[0]
    assert not result.passed


def test_a_kernel_that_writes_nothing_does_not_pass(judge):
    assert not judge(lambda x: None, "aten.relu", A).passed
    assert not judge(lambda x: (x.relu(), np.ones(3)), "aten.relu", A).passed


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("aten.sofmax", "Did you mean 'aten.softmax'"),
        ("mm", "Did you mean 'aten.mm'"),
        ("Matmull", "Did you mean 'MatMul'"),
        ("InterpByCoef", "Did you mean 'InterpByCoeff'"),
        ("aten.softmax(dimm=0)", "Did you mean 'dim'"),
        ("aten.softmax(0)", "give constants by name"),
        ("aten.softmax(dim=print())", "give constants by name"),
    ],
)
def test_a_bad_name_is_refused_at_once(name, words):
    with pytest.raises(adump.AdumpError, match=words):
        References({"K": name})


def test_another_process_can_use_it(judge, tmp_path):
    references = References({"K": "aten.softmax(dim=0)"})
    judge(lambda x: x.softmax(0), references._by_type["K"], A)
    with adump.open(tmp_path / "run.h5") as dump:
        (found,) = pickle.loads(pickle.dumps(references)).find(dump.ops[0]).compute(dump.ops[0])
    np.testing.assert_allclose(found.numpy(), A.double().softmax(0))
