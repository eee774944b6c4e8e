"""References that are written in PyTorch or JAX."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import adump
from adump.kernels.references.function import FunctionReference

X = torch.randn(8, 40, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def judge(tmp_path):
    def judged(kernel, reference, *inputs, **named):
        with adump.capture(tmp_path / "run.h5", torch=False, overwrite=True):
            adump.record("K")(kernel)(*inputs, **named)
        return adump.diff(tmp_path / "run.h5", references={"K": reference})

    return judged


def exact(tmp_path, reference):
    with adump.open(tmp_path / "run.h5") as dump:
        return FunctionReference(reference).compute(dump.ops[0])[0].numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_pytorch_reference_tells_right_from_wrong(judge, dtype):
    def reference(x):
        return F.softmax(x.float(), dim=-1).to(dtype)

    assert judge(lambda x: x.float().softmax(-1).to(dtype), reference, X.to(dtype)).passed
    assert judge(lambda x: (1.1 * x).softmax(-1), reference, X.to(dtype)).first_fault


def test_casts_constants_and_weights_are_float64(judge, tmp_path):
    layer = torch.nn.Linear(40, 3)

    def reference(x):
        scale = torch.tensor(0.1, dtype=torch.float32) * (torch.arange(1, 41) / 7)
        return layer((x.float() / 3).to(torch.float32) * scale)

    assert judge(reference, reference, X).passed
    weight, bias = (p.detach().numpy().astype("f8") for p in layer.parameters())
    by_numpy = (X.numpy().astype("f8") / 3 * (0.1 * np.arange(1, 41) / 7)) @ weight.T + bias
    np.testing.assert_allclose(exact(tmp_path, reference), by_numpy, rtol=1e-12)
    assert layer.weight.dtype == torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "function",
    [
        torch.nn.Sequential(torch.nn.LayerNorm(40), torch.nn.Linear(40, 4)),
        lambda x: x.half().float(),  # a rounding that is meant
        lambda x: x.float().view(torch.int32) >> 23,
        lambda x: x.view(-1).cumsum(dim=0),
        lambda x: F.rms_norm(x * 1e-4, [40]),
        lambda x: x.mul_(2),
    ],
)
def test_pytorch_code_matches_itself(judge, function):
    assert judge(lambda x: function(x), function, X.clone()).passed


def test_a_reference_fills_out_and_gets_dtypes(judge):
    def kernel(x, dtype, out):
        out.copy_(x.exp().to(dtype))

    assert judge(kernel, kernel, X.T, torch.float16, torch.empty(40, 8).half()).passed


def test_numpy_comes_first_unless_told_otherwise(judge):
    def annotated(x: torch.Tensor):
        return x.var(1)

    def postponed(x: "torch.Tensor"):
        return x.var(1)

    def unbiased(x):  # NumPy's is the biased variance
        return x.var(1)

    assert judge(unbiased, unbiased, X).first_fault
    for reference in (annotated, postponed, FunctionReference(unbiased, prefers="torch")):
        assert judge(unbiased, reference, X).passed
    in_numpy = FunctionReference(lambda x: np.sqrt(x.var(1)), prefers="torch")
    assert judge(lambda x: x.std(1, correction=0), in_numpy, X).passed


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: F.softmax(x, 5), "Dimension out of range"),
        (lambda x: x.softmax(-1).summ(), "'Tensor' object has no attribute 'summ'"),
        (lambda x: np.sum(x, 5), "axis 5 is out of bounds"),
        (lambda x: x[np.array([99])], "index 99 is out of bounds"),
    ],
)
def test_the_error_is_that_of_the_framework_it_is_written_in(judge, reference, words):
    (error,) = judge(lambda x: x + 1, reference, X).errors
    assert words in error


def test_a_pytorch_predicate(judge):
    @adump.reference("Unused", predicate=True)
    def is_sorted(x, outputs):
        return (torch.diff(outputs[0]) >= 0).all()

    assert judge(lambda x: x.sort().values, is_sorted, X).passed
    assert judge(lambda x: x + 0, is_sorted, X).first_fault


# In a process of its own: the first of them must be what imports JAX.
JAX = """
import numpy as np, adump

def lazy(x):
    import jax.numpy as jnp
    return jnp.exp(x) - 1

def indexed(x):
    return x.at[0].set(0) / 3

x = np.linspace(1e-4, 1e-3, 16, dtype="f4")
cases = [
    (lambda x: np.expm1(x), lazy, True),
    (lambda x: np.expm1(x) * np.float32(1.01), lazy, False),
    (lambda x: np.where(x == x[0], 0, x / 3), indexed, True),
    (lambda x: x[[15]], lambda x: x[np.array([99])], False),
]
for at, (kernel, reference, right) in enumerate(cases):
    with adump.capture(f"{at}.h5"):
        adump.record("K")(kernel)(x)
    assert adump.diff(f"{at}.h5", references={"K": reference}).passed == right, at
import jax.numpy as jnp
assert jnp.ones(1).dtype == "float32"

options = {"framework": "jax", "gradients": True, "sizes": {"n": 3}, "trials": 1, "repeats": 1}
(trial,) = adump.check(lambda x: x + x, lambda x: 2 * x, "n", **options).trials
assert (trial.outcome, trial.backward) == ("passed", True)
"""


def test_jax_computes_in_float64(tmp_path):
    subprocess.run([sys.executable, "-c", JAX], cwd=tmp_path, check=True)


def test_once_jax_has_started_only_its_own_kernels_stay_in_the_process():
    jnp = pytest.importorskip("jax.numpy")
    jnp.ones(2).block_until_ready()

    def inner(x):
        return np.asarray(jnp.abs(x))

    options = {"sizes": {"n": 3}, "values": "normal", "layouts": "contiguous", "timeout": 5}
    assert adump.check(lambda x: inner(x), np.abs, "n", **options).passed
    assert adump.check(lambda x: os._exit(3), np.abs, "n", **options).failures[0].kind == "crash"
