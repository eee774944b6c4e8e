"""Four Triton kernels, each right and with three bugs, in three precisions, on the interpreter.

    python -m benchmarks.triton_kernels [--verbose]

The kernels and their bugs are model-written. `BUG` chooses one, and 0 is the right kernel.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import itertools
import sys

import torch
import triton
import triton.language as tl

import adump
from benchmarks.harness import figure, scratch


@triton.jit
def softmax(x, y, pitch, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    start = x + row * (n if BUG == 1 else pitch)
    values = tl.load(start + columns, columns < n, other=0.0 if BUG == 2 else -float("inf"))
    values = values.to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    inside = columns < (n - 1 if BUG == 3 else n)
    tl.store(y + row * n + columns, powers / tl.sum(powers, 0), inside)


def run_softmax(dtype, bug):
    x = torch.randn(12, 112).to(dtype)[:, :100]
    softmax[(12,)](x, torch.zeros(12, 100, dtype=dtype), x.stride(0), 100, 128, bug)


@triton.jit
def layer_norm(x, y, w, b, n, eps, BLOCK: tl.constexpr, BUG: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    centred = values - tl.sum(values, 0) / (BLOCK if BUG == 1 else n)
    if BUG != 2:
        centred = tl.where(inside, centred, 0.0)
    variance = tl.sum(centred * centred, 0) / (n - 1 if BUG == 3 else n)
    scale = tl.load(w + columns, inside).to(tl.float32)
    shift = tl.load(b + columns, inside).to(tl.float32)
    tl.store(y + at, centred / tl.sqrt(variance + eps) * scale + shift, inside)


def run_layer_norm(dtype, bug):
    x, (w, b) = (torch.randn(16, 40) + 1).to(dtype), torch.randn(2, 40).to(dtype)
    layer_norm[(16,)](x, torch.zeros_like(x), w, b, 40, 1e-5, 64, bug)


@triton.jit
def matmul(a, b, c, m, n, k, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, BUG: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for tile in range(k // BLOCK_K if BUG == 1 else tl.cdiv(k, BLOCK_K)):
        terms = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * k + terms[None, :], (rows < m) & (terms[None, :] < k), other=0.0)
        at = terms[:, None] + columns * k if BUG == 2 else terms[:, None] * n + columns
        right = tl.load(b + at, (terms[:, None] < k) & (columns < n), other=0.0)
        total += tl.dot(left.to(tl.float32), right.to(tl.float32))
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def run_matmul(dtype, bug):
    a, b = torch.randn(70, 100).to(dtype), torch.randn(100, 48).to(dtype)
    grid = (2 if bug == 3 else 3, 2)
    matmul[grid](a, b, torch.zeros(70, 48, dtype=dtype), 70, 48, 100, 32, 16, bug)


@triton.jit
def attention(q, k, v, o, n, scale, D: tl.constexpr, BLOCK: tl.constexpr, BUG: tl.constexpr):
    head, depth = tl.program_id(1) * n * D, tl.arange(0, D)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    query = tl.load(q + head + rows * D + depth, rows < n, other=0.0).to(tl.float32)
    top, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at, inside = head + keys[:, None] * D + depth, keys[:, None] < n
        scores = tl.dot(query, tl.trans(tl.load(k + at, inside, other=0.0).to(tl.float32)))
        scores *= scale * scale if BUG == 1 else scale
        seen = keys[None, :] <= (rows + 1 if BUG == 2 else rows)
        scores = tl.where(seen & (keys[None, :] < n), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if BUG != 3:
            mixed *= shrink[:, None]
        mixed += tl.dot(weights, tl.load(v + at, inside, other=0.0).to(tl.float32))
    tl.store(o + head + rows * D + depth, mixed / total[:, None], rows < n)


def run_attention(dtype, bug):
    q, k, v = (torch.randn(2, 40, 16).to(dtype) for _ in range(3))
    attention[(3, 2)](q, k, v, torch.zeros_like(q), 40, 0.25, 16, 16, bug)


def layer_norm_reference(x: torch.Tensor, w, b, eps):
    return torch.nn.functional.layer_norm(x, w.shape, w, b, eps)


def attention_reference(q: torch.Tensor, k, v, scale):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)


REFERENCES = {
    "triton.softmax": lambda x: torch.softmax(torch.from_numpy(x), -1),
    "triton.layer_norm": layer_norm_reference,
    "triton.matmul": lambda a, b: a @ b,
    "triton.attention": attention_reference,
}
RUNS = run_softmax, run_layer_norm, run_matmul, run_attention
DTYPES = torch.float32, torch.float16, torch.bfloat16


def main():
    alarms = found = explained = 0
    with scratch() as folder:
        for run, dtype, bug in itertools.product(RUNS, DTYPES, range(4)):
            torch.manual_seed(0)
            with adump.capture(folder / "run.h5", torch=True, overwrite=True):
                run(dtype, bug)
            result = adump.diff(folder / "run.h5", references=REFERENCES)
            (op,) = (op for op in result.ops if op.type.startswith("triton."))
            diagnoses = [r.diagnosis for r in op.results if r.diagnosis]
            alarms += not bug and op.verdict != "match"
            found += bool(bug) and op.verdict == "fault"
            explained += bool(bug) and any(diagnosis.text for diagnosis in diagnoses)
            if "--verbose" in sys.argv:
                told = [(diagnosis.where, diagnosis.text) for diagnosis in diagnoses]
                print(op.type, dtype, bug, op.verdict, *told, flush=True)
    figure("of 12 right kernels, those that do not match", alarms, at_most=0)
    figure("of 36 wrong ones, faults", found, at_least=36)
    figure("those that get an explanation", explained)


if __name__ == "__main__":
    main()
