"""Imported inside the tests, so that skipping them does not load Triton."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, result, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def product(a, b, result, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(result + at, tl.dot(tl.load(a + at), tl.load(b + at)))
