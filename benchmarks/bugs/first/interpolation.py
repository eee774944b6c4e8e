"""Interpolation by coefficients, in the manner of Ascend C: copy in, compute, copy out."""

from functools import partial

import numpy as np

from ..bug import C32, C64, Bug, Interp
from ..device import cdiv, fp16, lanes, load, store, zeros
from ..words import LAST_ONLY, MISSING, NARROW, SAME, SHIFTED, STALE, STRIDE, TRANSPOSED, UNWRITTEN

CORES, TILE = 4, 128


def multiply(bug, c_re, c_im, x_re, x_im):
    if bug == "coefficient_conjugated":
        c_im = -c_im
    if bug == "coefficient_taken_as_real":
        c_im = 0
    if bug == "coefficient_in_half":
        c_re, c_im = fp16(c_re), fp16(c_im)
    if bug == "lanewise_product":
        return c_re * x_re, c_im * x_im
    re = c_re * x_re + c_im * x_im if bug == "real_part_sign" else c_re * x_re - c_im * x_im
    im = c_re * x_im if bug == "cross_term_missing" else c_re * x_im + c_im * x_re
    return re, im


def copy_in(bug, x_gm, b, start, count, refs, width):
    """One tile of every reference symbol, as interleaved floats."""
    pitch = cdiv(width, 8) * 8 if bug == "aligned_pitch" else width
    base = b * (2 if bug == "batch_stride_for_two" else refs) * pitch
    step = start if bug == "tile_offset_in_floats" else 2 * start
    offsets = 2 * (base + np.arange(refs)[:, None] * pitch) + step + np.arange(2 * TILE)
    if bug == "offset_in_uint16":
        offsets %= 2**16
    return load(x_gm, offsets, np.arange(2 * TILE) < 2 * count)


def copy_out(bug, out_gm, row, start, count, re, im):
    lane = np.arange(TILE)
    if bug == "copy_in_whole_blocks":
        count = count // 8 * 8
    mask = True if bug == "tail_overrun" else lane < count
    at = 2 * (row + start)
    if bug == "parts_swapped":
        re, im = im, re
    if bug == "not_interleaved":
        store(out_gm, at + lane, re, mask)
        store(out_gm, at + count + lane, im, mask)
    else:
        store(out_gm, at + 2 * lane, re, mask)
        store(out_gm, at + 2 * lane + 1, im, mask)


def interp(bug, x, coefficient):
    batch, refs, width = x.shape
    length = coefficient.shape[1]
    x_gm, c_gm = x.view(np.float32).ravel(), coefficient.view(np.float32).ravel()
    out_gm = zeros(2 * batch * length * width)
    per_core = batch // CORES if bug == "batch_remainder" else cdiv(batch, CORES)
    tiles = width // TILE if bug == "tail_tile" else cdiv(width, TILE)
    out_length = 14 if bug == "out_stride_of_slot" else length
    for core in range(CORES):
        first = core * per_core
        for b in range(first, min(first + per_core, batch)):
            c_batch = {"coefficient_batch_offset": 0, "coefficient_once_per_core": first}.get(
                bug, b
            )
            c_ub = load(c_gm, lanes(2 * c_batch * length * refs, 2 * length * refs))
            x_ub = zeros((2, refs, 2 * TILE))
            for tile in range(tiles):
                start, count = tile * TILE, min(TILE, width - tile * TILE)
                x_ub[tile % 2] = copy_in(bug, x_gm, b, start, count, refs, width)
                ready = x_ub[0 if bug == "pong_never_read" else tile % 2]
                acc = zeros((2, TILE))
                for symbol in range(length):
                    if bug != "accumulator_kept":
                        acc = zeros((2, TILE))
                    for r in range(2 if bug == "two_references_only" else refs):
                        at = (
                            r * length + symbol
                            if bug == "coefficient_transposed"
                            else symbol * refs + r
                        )
                        term = multiply(
                            bug, c_ub[2 * at], c_ub[2 * at + 1], ready[r, ::2], ready[r, 1::2]
                        )
                        acc = np.array(term) if bug == "mul_for_mla" else acc + term
                    copy_out(bug, out_gm, (b * out_length + symbol) * width, start, count, *acc)
    return out_gm.view(np.complex64).reshape(batch, length, width)


def reference(x, coefficient):
    return np.einsum("blr,brs->bls", coefficient, x)


def call(batch, refs, length, width):
    def make(rng):
        def normal(*shape):
            return rng.normal(size=shape) + 1j * rng.normal(size=shape)

        return {"x": normal(batch, refs, width), "coefficient": normal(batch, length, refs) / refs}

    return Interp(reference, interp, make)


bug = partial(Bug, "interpolation")
BUGS = [
    bug(
        call(3, 2, 12, 300),
        "tail_tile",
        C64,
        "the tile count is rounded down, so subcarriers 256..299 are never written",
        UNWRITTEN,
    ),
    bug(
        call(6, 2, 12, 156),
        "batch_remainder",
        C32,
        "each of 4 cores takes 6 // 4 batches, so batches 4 and 5 are never written",
        UNWRITTEN,
    ),
    bug(
        call(5, 4, 10, 204),
        "coefficient_batch_offset",
        C64,
        "the coefficient pointer lacks its batch offset, so every batch uses those of batch 0",
        rf"batch.*\b0\b|{SAME}",
    ),
    bug(
        call(7, 2, 12, 132),
        "coefficient_once_per_core",
        C32,
        "a core loads coefficients once, so batches 1, 3 and 5 use those of the batch before",
        rf"coefficient.*batch|batch.*coefficient|{STALE}|{SHIFTED}",
    ),
    bug(
        call(2, 4, 10, 276),
        "coefficient_transposed",
        C64,
        "the [10, 4] coefficients of a batch are indexed as [4, 10]",
        f"{TRANSPOSED}|{STRIDE}",
    ),
    bug(
        call(4, 2, 12, 180),
        "coefficient_conjugated",
        C32,
        "the coefficients are conjugated, as in a Hermitian dot product",
        r"conj|imaginary.*(sign|negat)",
    ),
    bug(
        call(3, 4, 10, 144),
        "coefficient_taken_as_real",
        C64,
        "the imaginary part of the coefficients is ignored",
        r"imag|real",
    ),
    bug(
        call(2, 2, 12, 420),
        "coefficient_in_half",
        C64,
        "the coefficients pass through float16",
        f"{NARROW}|complex32",
    ),
    bug(
        call(3, 2, 11, 228),
        "lanewise_product",
        C32,
        "a real multiply runs on the interleaved floats, giving re*re and im*im with no "
        "cross terms",
        r"cross|(lane|component|part|element).?wise|separately|real.*imag",
    ),
    bug(
        call(4, 4, 10, 168),
        "real_part_sign",
        C64,
        "the real part of each product is re*re + im*im, where it should subtract",
        r"\bsign|\bplus|subtract|negat|\+",
    ),
    bug(
        call(2, 4, 9, 312),
        "cross_term_missing",
        C32,
        "the imaginary part of each product lacks the term im(coefficient) * re(x)",
        r"cross|imag",
    ),
    bug(
        call(3, 2, 12, 300),
        "aligned_pitch",
        C32,
        "rows of x are read with a pitch of 304, the width rounded up to 8, but they are 300 apart",
        f"304|{STRIDE}",
    ),
    bug(
        call(4, 4, 10, 156),
        "batch_stride_for_two",
        C64,
        "the batch stride of x assumes 2 reference symbols and there are 4, "
        "so batch b starts at row 2b",
        f"{STRIDE}|offset|(wrong|other|another) batch",
    ),
    bug(
        call(2, 2, 12, 396),
        "tile_offset_in_floats",
        C64,
        "the tile offset into x is not doubled for complex numbers, "
        "so tile t reads from subcarrier 64t and not 128t",
        rf"\b64\b|{SHIFTED}|{STRIDE}",
    ),
    bug(
        call(3, 4, 10, 3276),
        "offset_in_uint16",
        C32,
        "the float offset into x is a uint16, "
        "so elements from 32768 on are read from the start of x",
        r"wrap|overflow|16.bit|int16|65536|32768",
    ),
    bug(
        call(3, 2, 12, 252),
        "copy_in_whole_blocks",
        C32,
        "the copy out is rounded down to blocks of 8 elements, "
        "so subcarriers 248..251 are never written",
        UNWRITTEN,
    ),
    bug(
        call(2, 2, 12, 228),
        "tail_overrun",
        C64,
        "the last tile is stored whole, "
        "so its 28 lanes of zero padding overwrite the start of the next symbol",
        r"overr[au]n|overwr|spill|clobber|past the end|padd|mask",
    ),
    bug(
        call(5, 2, 12, 108),
        "parts_swapped",
        C32,
        "the real and imaginary parts are stored in each other's place",
        r"swap|exchang|real.*imag",
    ),
    bug(
        call(2, 4, 10, 192),
        "not_interleaved",
        C64,
        "each tile is stored as all its real parts and then all its imaginary parts, not "
        "interleaved",
        r"interleav|planar|planes|layout|real.*imag",
    ),
    bug(
        call(3, 2, 12, 144),
        "out_stride_of_slot",
        C32,
        "the output's batch stride is 14 symbols and not 12, so batch b lands 2b symbols late",
        rf"\b14\b|{STRIDE}|{SHIFTED}",
    ),
    bug(
        call(2, 2, 12, 540),
        "pong_never_read",
        C64,
        "compute always reads the first of the two buffers, "
        "so odd tiles of 128 repeat the tile before",
        f"128|buffer|repeat|cop(y|ies)|{STALE}",
    ),
    bug(
        call(3, 4, 10, 140),
        "accumulator_kept",
        C32,
        "the accumulator is not cleared between symbols, "
        "so each also holds the sum of those before",
        f"accumul|cumul|{STALE}",
    ),
    bug(
        call(4, 4, 10, 216),
        "two_references_only",
        C64,
        "the loop over reference symbols is fixed at 2, so terms 2 and 3 are missing",
        MISSING,
    ),
    bug(
        call(5, 4, 8, 264),
        "mul_for_mla",
        C32,
        "each product replaces the accumulator, so only reference symbol 3 counts",
        f"{LAST_ONLY}|{MISSING}",
    ),
]
