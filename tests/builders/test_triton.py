"""Launches of Triton kernels. They run in a process of their own, which sets the interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

import adump

pytest.importorskip("triton")

PROGRAM = """
import sys, torch, triton, triton.language as tl, adump

@triton.jit
def put(to, values, inside):
    tl.store(to, values, mask=inside)

@triton.jit
def double(y, x, extra, n, BLOCK: tl.constexpr, BOTH: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointer = x + at
    values = tl.load(pointer, at < n).to(tl.float32)
    pointer = y + at
    put(pointer, 2 * values, at < n)
    if BOTH:
        tl.store(extra + at, values, at < n)

@triton.jit
def third(x, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at).to(tl.float32) / 3)

@triton.jit
def copy(x, y, m, n, pitch, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    corner = [tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS]
    source = tl.make_tensor_descriptor(x, [m, n], [pitch, 1], [ROWS, COLUMNS])
    target = tl.make_tensor_descriptor(y, [m, n], [n, 1], [ROWS, COLUMNS])
    target.store(corner, source.load(corner))

@triton.jit
def both(first, second, at):
    return first + at, second + at

@triton.jit
def negate(x, y, BLOCK: tl.constexpr):
    source, target = both(x, y, tl.arange(0, BLOCK))
    pair = both(source, target, 0)
    tl.store(pair[1], -tl.load(pair[0]))

def tuned(**options):
    def once(call, quantiles):
        call()
        return [0.0] * 3

    @triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16)], [], do_bench=once, **options)
    @triton.heuristics({"EVEN": lambda given: True})
    @triton.jit
    def total(x, result, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(result, tl.sum(tl.load(x + at)))

    return total

def grid(meta):
    return (32 // meta["BLOCK"],)

torch.manual_seed(0)
x, wide, long = torch.randn(5, 40), torch.randn(32, 40), torch.randn(512)
with adump.capture("plain.h5", torch=True):
    y = torch.empty(5, 40)
    double[(4,)](y, x, x, 200, 64, False, num_warps=2)
    y.sum()
    double[(4,)](y, x, torch.empty(5, 40), 200, BLOCK=64, BOTH=True)
with adump.capture("short.h5", torch=True):
    double[(3,)](torch.zeros(5, 40), x, None, 200, 64, False)
    copy[(2, 1)](wide[:, :32], torch.zeros(32, 32), 32, 32, 40, 16, 16)
    copy[(2, 2)](wide[:, :32], torch.zeros(32, 32), 32, 32, 32, 16, 16)
with adump.capture("narrow.h5", torch=True):
    for dtype in torch.float32, torch.bfloat16:
        third[(1,)](long.to(dtype), torch.zeros(512, dtype=torch.bfloat16), 512)
with adump.capture("helper.h5", torch=True):
    negate[(1,)](long[:8], torch.zeros(3, 8)[1], 8)
with adump.capture("overrun.h5", torch=True):
    negate[(1,)](long[:8], torch.zeros(10)[:5], 8)
    negate[(1,)](long[:4], torch.zeros(4, 2)[:, 0], 4)
for name, options in ("tuned", {"reset_to_zero": ["result"]}), ("spoilt", {}):
    result = torch.zeros(1)
    with adump.capture(f"{name}.h5", torch=True):
        tuned(**options)[grid](x[0, :32], result)
recorded = adump.record("Total")(tuned(reset_to_zero=["result"]))
recorded[grid](x[0, :32], torch.zeros(1))
with adump.capture("recorded.h5"):
    recorded[grid](x[0, :32], torch.zeros(1))
    double[(4,)](y, x, x, 200, 64, False)
"""
REFERENCES = {
    "triton.double": lambda x, BOTH: (2 * x, x) if BOTH else 2 * x,
    "triton.third": lambda x: x / 3,
    "triton.negate": lambda x: -x,
    "triton.copy": lambda x: x.copy(),
    "triton.total": lambda x, result: result + x.sum(),
    "Total": lambda x, result: result + x.sum(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    (folder / "program.py").write_text(PROGRAM)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "program.py"], cwd=folder, env=environment, check=True)
    return folder


def launches(path):
    return [op for op in adump.open(path).ops if op.type.startswith("triton.")]


def judged(path):
    types = {op.type for op in adump.open(path).ops}
    references = {name: REFERENCES[name] for name in types & REFERENCES.keys()}
    return adump.diff(path, references=references, strict=True)


def test_launches_are_operators(folder):
    """One test, since each of pytest's workers would run the program again."""
    for check in (plain, short, narrow, helper, overrun, tuned, spoilt, recorded):
        check(folder / f"{check.__name__}.h5")


def plain(path):
    first, second = launches(path)
    assert [t.name for t in first.outputs] == ["y"]
    assert [t.name for t in second.outputs] == ["y", "extra"]  # though y keeps its bytes
    assert first.attrs == {"n": 200, "BLOCK": 64, "BOTH": False}
    assert (first.context["grid"], first.context["config"]) == ([4], {"num_warps": 2})
    assert first.call_site.file.endswith("program.py")
    types = [op.type for op in adump.open(path).ops if op.traits.computes]
    assert types == ["triton.double", "aten.sum.default", "triton.double"]
    assert judged(path).passed


def short(path):
    flat, tiled, strided = (fault.results[0].diagnosis for fault in judged(path).faults)
    assert flat.where.endswith("in block 3 of 0..3 in memory order (BLOCK = 64)")
    assert tiled.where.endswith("in block 1 of 0..1 along axis 1 (COLUMNS = 16)")
    assert "strides [40, 1] are ignored" in strided.text


def narrow(path):
    assert judged(path).passed
    assert len(adump.diff(path, references={"triton.third": lambda x: x / 2.94}).faults) == 2


def helper(path):
    (op,) = launches(path)
    assert [t.name for t in op.tensors] == ["x", "y"]
    assert judged(path).passed


def overrun(path):
    past, between = (op.reason for op in adump.diff(path).ops if op.verdict == "failed")
    assert all(words in past for words in ("3 elements outside y", "y +5"))
    assert all(words in between for words in ("2 elements outside y", "y +1"))


def tuned(path):
    (op,) = launches(path)
    assert [op.type for op in adump.open(path).ops if op.traits.computes] == ["triton.total"]
    assert (op.attrs, op.context["grid"], op.context["config"]["BLOCK"]) == ({"EVEN": True}, [4], 8)
    assert judged(path).passed


def spoilt(path):
    (op,) = launches(path)
    np.testing.assert_allclose(op.outputs[0].numpy(), 3 * op.inputs[0].numpy().sum(), 1e-5)
    (fault,) = judged(path).faults
    assert "restore_value" in fault.notes[0]
    assert "unrecorded" not in adump.open(path).metadata


def recorded(path):
    assert [op.type for op in adump.open(path).ops] == ["Total"]
    assert judged(path).passed


def test_a_command_that_has_loaded_triton_ends_quietly():
    with adump.capture("run.h5"):
        adump.record("Negate")(lambda x: -x)(np.ones(3))
    code = "import triton; from adump.cli import main; main(['ls', 'run.h5'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
