"""Interpolation by coefficients, on interleaved real and imaginary floats."""

from functools import partial

import numpy as np

from ..bug import C32, C64, Bug, Interp, Recorded
from ..device import cdiv, empty, fp16, lanes, load, store, zeros
from ..words import LAST_ONLY, MISSING, NARROW, SAME, STALE, STRIDE, TRANSPOSED, UNWRITTEN

CORES, TILE, ALIGN = 8, 128, 8


def floats(z):
    return z.ravel().view(np.float32)


def copy_in(buffer, start, count):
    at = 2 * lanes(start, count)
    return load(buffer, at), load(buffer, at + 1)


def interp_cores(slip, x, coefficient):
    """In the manner of Ascend C: each core takes some batches, and streams tiles through."""
    batch, refs, width = x.shape
    length = coefficient.shape[1]
    x_gm, c_gm, out = floats(x), floats(coefficient), zeros(2 * batch * length * width)
    per_core = batch // CORES if slip == "batch_remainder" else cdiv(batch, CORES)
    tiles = width // TILE if slip == "floor_tiles" else cdiv(width, TILE)
    pitch = cdiv(width, ALIGN) * ALIGN if slip == "aligned_pitch" else width
    out_rows = 12 if slip == "twelve_symbols" else length
    for core in range(CORES):
        queue = np.zeros((2, refs, 2, TILE), np.float32)
        turn = 0
        for local in range(min(per_core, batch - core * per_core)):
            b = core * per_core + local
            c_batch = local if slip == "local_batch" else b
            c_re, c_im = copy_in(c_gm, c_batch * length * refs, length * refs)
            for tile in range(tiles):
                start = tile * TILE
                count = min(TILE, width - start)
                if slip == "copy_rounded_down":
                    count = count // ALIGN * ALIGN
                if slip == "copy_rounded_up":
                    count = cdiv(count, ALIGN) * ALIGN
                for r in range(refs):
                    queue[turn, r] = copy_in(x_gm, (b * refs + r) * pitch + start, TILE)
                ready = queue[1 - turn if slip == "wrong_buffer" else turn]
                turn = 1 - turn
                re, im = zeros(TILE), zeros(TILE)
                for symbol in range(length):
                    if slip != "not_cleared":
                        re, im = zeros(TILE), zeros(TILE)
                    for r in range(2 if slip == "two_references" else refs):
                        i = r * length + symbol if slip == "transposed" else symbol * refs + r
                        x_re, x_im = ready[r]
                        re += c_re[i] * x_re
                        re += c_im[i] * x_im if slip == "real_sign" else -c_im[i] * x_im
                        im += c_re[i] * x_im + c_im[i] * x_re
                    at = 2 * lanes((b * out_rows + symbol) * width + start, count)
                    store(out, at, re[:count])
                    store(out, at + 1, im[:count])
    return out.view(np.complex64).reshape(batch, length, width)


def interp_grid(slip, x, coefficient):
    """In the manner of Triton: one program for each batch and tile, with all symbols at once."""
    batch, refs, width = x.shape
    length = coefficient.shape[1]
    x_ptr, c_ptr, out = floats(x), floats(coefficient), empty(2 * batch * length * width)
    symbols = lanes(0, 16)[:, None]
    for b, pid in np.ndindex(batch, cdiv(width, TILE)):
        columns = lanes(pid * TILE, TILE)
        inside = columns < (width - 1 if slip == "mask_short" else width)
        source = lanes(0, TILE) if slip == "no_tile_offset" else columns
        re, im = zeros((16, TILE)), zeros((16, TILE))
        for r in range(refs):
            base = (b * (2 if slip == "batch_stride" else refs) + r) * width
            at = (base if slip == "offset_in_floats" else 2 * base) + 2 * source
            x_re, x_im = load(x_ptr, at, inside), load(x_ptr, at + 1, inside)
            at = 2 * ((b * length + symbols) * refs + r)
            c_re, c_im = load(c_ptr, at, symbols < length), load(c_ptr, at + 1, symbols < length)
            if slip == "conjugate":
                c_im = -c_im
            if slip == "half_coefficients":
                c_re, c_im = fp16(c_re), fp16(c_im)
            p_re = c_re * x_re - c_im * x_im
            p_im = c_re * x_im + c_im * (x_im if slip == "cross_term" else x_re)
            re, im = (p_re, p_im) if slip == "assigned" else (re + p_re, im + p_im)
        at = 2 * ((b * length + symbols) * width + columns)
        store(out, at, re, inside & (symbols < length))
        store(out, at + 1, im, inside & (symbols < length))
    return out.view(np.complex64).reshape(batch, length, width)


def reference(x, coefficient):
    return coefficient @ x


def call(route, kernel, batch, refs, length, width):
    def make(rng):
        def normal(*shape):
            return rng.normal(size=shape) + 1j * rng.normal(size=shape)

        return {"x": normal(batch, refs, width), "coefficient": normal(batch, length, refs) / 2}

    return route(reference, kernel, make)


bug = partial(Bug, "interpolation")
BUGS = [
    bug(
        call(Interp, interp_cores, 8, 2, 12, 300),
        "floor_tiles",
        C64,
        "The tile count is 300 // 128, so the last 44 subcarriers are never written.",
        rf"{UNWRITTEN}|tail|remainder|\b44\b",
    ),
    bug(
        call(Interp, interp_cores, 11, 2, 12, 156),
        "batch_remainder",
        C32,
        "Each of 8 cores takes 11 // 8 batches, so batches 8 to 10 are never written.",
        rf"{UNWRITTEN}|remainder|last 3\b",
    ),
    bug(
        call(Interp, interp_cores, 5, 4, 10, 276),
        "aligned_pitch",
        C64,
        "The rows of x are read with the aligned pitch 280 instead of 276.",
        rf"{STRIDE}|align|\b280\b",
    ),
    bug(
        call(Interp, interp_cores, 6, 4, 10, 132),
        "twelve_symbols",
        C32,
        "The output's batch stride is fixed at 12 symbols although there are 10, so later batches "
        "land too far on.",
        rf"{STRIDE}|\b12\b|shift|offset|misplac|displac",
    ),
    bug(
        call(Interp, interp_cores, 20, 2, 12, 72),
        "local_batch",
        C64,
        "Coefficients are indexed by the batch's number within its core, so batch b uses those of "
        "batch b % 3.",
        r"(coefficient|weight).*(batch|core)|(batch|core).*(coefficient|weight)",
    ),
    bug(
        call(Interp, interp_cores, 4, 2, 12, 612),
        "copy_rounded_down",
        C32,
        "The tail's copy of 100 subcarriers is rounded down to 96, so the last 4 are never "
        "written.",
        rf"{UNWRITTEN}|align|tail|last 4\b",
    ),
    bug(
        call(Interp, interp_cores, 3, 4, 10, 204),
        "copy_rounded_up",
        C64,
        "The tail's copy of 76 subcarriers is rounded up to 80, and overwrites the first 4 of the "
        "next symbol.",
        r"overw|overr[ua]n|spill|clobber|align|(past|beyond) the end|(next|previous) (row|"
        r"symbol)",
    ),
    bug(
        call(Interp, interp_cores, 4, 2, 12, 420),
        "wrong_buffer",
        C32,
        "It computes from the other half of the double buffer, so each tile of 128 uses the "
        "previous tile's x.",
        r"stale|previous|buffer|shift|earlier|\b128\b",
    ),
    bug(
        call(Recorded, interp_cores, 3, 2, 12, 180),
        "not_cleared",
        C64,
        "The accumulator is not cleared between symbols, so each symbol also holds the sum of "
        "those before it.",
        rf"{STALE}|cumul|prefix",
    ),
    bug(
        call(Interp, interp_cores, 7, 4, 10, 144),
        "two_references",
        C32,
        "The loop over reference symbols is fixed at 2, so references 2 and 3 of the 4 are left "
        "out.",
        rf"{MISSING}|first (2|two)",
    ),
    bug(
        call(Interp, interp_cores, 5, 4, 10, 168),
        "transposed",
        C64,
        "Each batch's [10, 4] coefficients are read as [4, 10] transposed.",
        TRANSPOSED,
    ),
    bug(
        call(Recorded, interp_cores, 4, 2, 12, 228),
        "real_sign",
        C32,
        "The real part of each product adds im * im instead of subtracting it.",
        r"\bsign|plus|negat|instead of subtract|\bi\W*2\b",
    ),
    bug(
        call(Interp, interp_grid, 6, 2, 12, 333),
        "mask_short",
        C32,
        "The mask is column < 332 instead of 333, so the last subcarrier is never written.",
        rf"{UNWRITTEN}|off.by.one|uninit|garbage|last (subcarrier|column|element)",
    ),
    bug(
        call(Recorded, interp_grid, 3, 4, 10, 396),
        "no_tile_offset",
        C64,
        "The load of x lacks the tile's offset, so every tile repeats subcarriers 0 to 127.",
        rf"{SAME}|\b128\b",
    ),
    bug(
        call(Recorded, interp_grid, 5, 4, 10, 150),
        "batch_stride",
        C32,
        "The batch stride of x is fixed at 2 reference symbols although there are 4.",
        rf"{STRIDE}|offset|(wrong|another|other) batch",
    ),
    bug(
        call(Interp, interp_grid, 4, 2, 12, 264),
        "offset_in_floats",
        C64,
        "The row offset of x counts complex numbers but is applied to floats, so the row pitch is "
        "132 instead of 264.",
        rf"{STRIDE}|offset|\bhalf\b|\b132\b",
    ),
    bug(
        call(Interp, interp_grid, 9, 2, 12, 108),
        "conjugate",
        C32,
        "The coefficients are conjugated.",
        r"conj|\bsign.*imag|imag.*(sign|negat)",
    ),
    bug(
        call(Interp, interp_grid, 4, 4, 10, 540),
        "half_coefficients",
        C64,
        "The complex64 coefficients are rounded to float16 before the products.",
        rf"{NARROW}|complex32",
    ),
    bug(
        call(Recorded, interp_grid, 5, 2, 7, 190),
        "cross_term",
        C64,
        "The imaginary part uses c.im * x.im where it needs c.im * x.re.",
        r"imag|cross",
    ),
    bug(
        call(Recorded, interp_grid, 6, 4, 10, 252),
        "assigned",
        C32,
        "Each product overwrites the accumulator, so only the last of 4 reference symbols counts.",
        rf"{LAST_ONLY}|{MISSING}",
    ),
]
