"""Reductions and scans."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, bf16, cdiv, empty, full, lanes, load, memory, store, zeros
from ..words import LAST_ONLY, MISSING, NARROW, PADDING, SHIFTED, STALE, TRANSPOSED

BLOCK = 64


def tree_sum(slip, shared):
    """The halving reduction in shared memory."""
    step = BLOCK // 2
    while step > (1 if slip == "tree_stops_early" else 0):
        shared[:step] += shared[step : 2 * step]
        step //= 2
    return shared[0]


def row_sum(slip, x, dim, keepdim=False):
    rows, n = x.shape
    x_ptr, row_stride, step = memory(x)
    if slip == "assumes_contiguous":
        row_stride, step = n, 1
    out = empty(rows)
    for row in range(rows):
        acc = zeros(BLOCK)
        for tile in range(n // BLOCK if slip == "floor_tiles" else cdiv(n, BLOCK)):
            columns = lanes(tile * BLOCK, BLOCK)
            mask = columns <= n if slip == "inclusive_mask" else columns < n
            acc += load(x_ptr, row * row_stride + columns * step, mask)
        store(out, row, tree_sum(slip, acc))
    return out


def column_mean(slip, x, dim, keepdim=False):
    """Each program adds up 256 rows, and adds its share to the output."""
    rows, n = x.shape
    out = empty(n) if slip == "not_zeroed" else zeros(n)
    count = cdiv(rows, 256) * 256 if slip == "padded_count" else rows
    for chunk, pid in np.ndindex(cdiv(rows, 256), cdiv(n, BLOCK)):
        at, columns = lanes(chunk * 256, 256)[:, None], lanes(pid * BLOCK, BLOCK)
        part = load(x.ravel(), at * n + columns, (at < rows) & (columns < n)).sum(axis=0)
        (store if slip == "plain_store" else atomic_add)(out, columns, part / count, columns < n)
    return out


def amax(slip, x, dim, keepdim=False):
    rows, n = x.shape
    out = empty(rows)
    for row in range(rows):
        best = full(BLOCK, 0 if slip == "starts_at_zero" else -np.inf)
        for start in range(0, n, BLOCK):
            columns = lanes(start, BLOCK)
            best = np.maximum(best, load(x.ravel(), row * n + columns, columns < n, -np.inf))
        store(out, row, best.max())
    return out


def argmax(slip, x, dim, keepdim=False):
    rows, n = x.shape
    out = np.zeros(rows, np.int64)
    for row in range(rows):
        best, where = -np.inf, 0
        for start in range(0, n, BLOCK):
            columns = lanes(start, BLOCK)
            tile = load(x.ravel(), row * n + columns, columns < n, -np.inf)
            if tile.max() > best:
                best, where = tile.max(), tile.argmax() + (0 if slip == "local_index" else start)
        store(out, row, where)
    return out


def variance(slip, x, dim, correction=1, keepdim=False):
    """Merges the tiles' means and squared deviations, by Chan's formula."""
    rows, n = x.shape
    out = empty(rows)
    for row in range(rows):
        count, mean, m2 = 0, np.float32(0), np.float32(0)
        for start in range(0, n, BLOCK):
            columns, size = lanes(start, BLOCK), min(BLOCK, n - start)
            tile = load(x.ravel(), row * n + columns, columns < n)
            tile_mean = tile.sum() / size
            m2 += (np.where(columns < n, tile - tile_mean, 0) ** 2).sum()
            if slip != "no_merge_term":
                m2 += (tile_mean - mean) ** 2 * count * size / (count + size)
            count += size
            mean += (tile_mean - mean) * size / count
        store(out, row, m2 / (n if slip == "correction_ignored" else n - correction))
    return out


def cumsum(slip, x, dim):
    rows, n = x.shape
    out, carry = empty(x.size), np.float32(0)
    for row in range(rows):
        if slip != "carry_not_reset":
            carry = np.float32(0)
        for start in range(0, n, BLOCK):
            columns = lanes(start, BLOCK)
            tile = load(x.ravel(), row * n + columns, columns < n)
            scan = np.cumsum(tile) - tile if slip == "exclusive" else np.cumsum(tile)
            store(out, row * n + columns, carry + scan, columns < n)
            carry = tile.sum() if slip == "carry_assigned" else carry + tile.sum()
    return out


def segment_sum(slip, x, offsets):
    segments, n = len(offsets) - 1, x.shape[1]
    out = empty(segments * n)
    for segment, pid in np.ndindex(segments, cdiv(n, BLOCK)):
        columns, acc = lanes(pid * BLOCK, BLOCK), zeros(BLOCK)
        begin, end = load(offsets, lanes(segment, 2))
        for row in range(begin, end + 1 if slip == "inclusive_end" else end):
            acc += load(x.ravel(), row * n + columns, columns < n)
            if slip == "narrow_accumulator":
                acc = bf16(acc)
        store(out, segment * n + columns, acc, columns < n)
    return out.reshape(segments, n)


def l2_norm(slip, x):
    """Two stages: the tiles' sums of squares go to a workspace, and one program a row ends it."""
    rows, n = x.shape
    tiles = cdiv(n, BLOCK)
    workspace, out = empty(rows * tiles), empty(rows)
    for row, pid in np.ndindex(rows, tiles):
        columns = lanes(pid * BLOCK, BLOCK)
        tile = load(x.ravel(), row * n + columns, slip == "no_mask" or columns < n)
        store(workspace, row * tiles + pid, tree_sum(slip, tile * tile))
    for row in range(rows):
        at = lanes(0, 32 if slip == "one_warp_of_partials" else tiles)
        store(out, row, np.sqrt(load(workspace, row * tiles + at, at < tiles).sum()))
    return out


def recurrence(slip, gate, x):
    """h[t] = gate[t] * h[t - 1] + x[t], by a doubling scan within each chunk."""
    rows, n = x.shape
    out = empty(x.size)
    for row in range(rows):
        state = np.float32(0)
        for start in range(0, n, BLOCK):
            ts = lanes(start, BLOCK)
            a, h = (
                load(gate.ravel(), row * n + ts, ts < n, 1),
                load(x.ravel(), row * n + ts, ts < n),
            )
            for step in (1, 2, 4, 8, 16, 32):
                h[step:] += a[step:] * h[:-step]
                a[step:] = a[step:] * a[:-step]
            h += state if slip == "state_not_decayed" else a * state
            store(out, row * n + ts, h, ts < n)
            if slip != "state_not_carried":
                state = h[-1]
    return out.reshape(x.shape)


OPERATORS = {
    row_sum: (ops.aten.sum.dim_IntList, [1]),
    column_mean: (ops.aten.mean.dim, [0]),
    amax: (ops.aten.amax.default, [1]),
    argmax: (ops.aten.argmax.default, 1),
    variance: (ops.aten.var.correction, [1]),
    cumsum: (ops.aten.cumsum.default, 1),
}


def call(kernel, rows, n, centre=0.0, order="C", **options):
    operator, dim = OPERATORS[kernel]

    def make(rng):
        return {"x": rng.normal(centre, 1, (rows, n)).copy(order), "dim": dim, **options}

    return Aten(operator, kernel, make)


def segment_call(segments, rows, n, centre=0.0):
    def reference(x, offsets):
        return np.add.reduceat(x, offsets[:-1])

    def make(rng):
        cuts = np.sort(rng.choice(np.arange(1, rows), segments - 1, replace=False))
        return {"x": rng.normal(centre, 1, (rows, n)), "offsets": np.array([0, *cuts, rows])}

    return Recorded(reference, segment_sum, make)


def norm_call(rows, n):
    def reference(x):
        return np.linalg.norm(x, axis=1)

    return Recorded(reference, l2_norm, lambda rng: {"x": rng.normal(size=(rows, n))})


def recurrence_call(rows, n):
    def reference(gate, x):
        h = x.copy()
        for t in range(1, n):
            h[:, t] += gate[:, t] * h[:, t - 1]
        return h

    def make(rng):
        return {"gate": rng.uniform(0.8, 1, (rows, n)), "x": rng.normal(size=(rows, n))}

    return Recorded(reference, recurrence, make)


bug = partial(Bug, "reductions")
BUGS = [
    bug(
        call(row_sum, 35, 300),
        "floor_tiles",
        BF16,
        "The loop runs 300 // 64 times, so the last 44 terms are left out.",
        rf"{MISSING}|tail|\b256\b|\b44\b",
    ),
    bug(
        call(row_sum, 42, 170),
        "inclusive_mask",
        F32,
        "The mask is column <= 170, so each sum also takes the first element of the next row.",
        rf"{PADDING}|next row|off.by.one|one more|\b171\b",
    ),
    bug(
        call(row_sum, 50, 90, order="F"),
        "assumes_contiguous",
        BF16,
        "The input is a transposed view, but is read as if it were contiguous.",
        rf"{TRANSPOSED}|stride|contiguous",
    ),
    bug(
        call(row_sum, 28, 200),
        "tree_stops_early",
        F32,
        "The tree reduction skips its last step, so the odd columns are left out.",
        rf"{MISSING}|\bodd\b|\beven\b|\bhalf\b|every (other|second)",
    ),
    bug(
        call(column_mean, 600, 75),
        "not_zeroed",
        F32,
        "The programs add atomically into an output that was never zeroed.",
        rf"{STALE}|garbage|old (content|value)",
    ),
    bug(
        call(column_mean, 330, 100, centre=0.5),
        "padded_count",
        BF16,
        "The sum is divided by the padded count 512 instead of 330.",
        r"\b512\b|padd|count|divis|divid|0\.64",
    ),
    bug(
        call(column_mean, 700, 50),
        "plain_store",
        BF16,
        "The 3 programs store their shares instead of adding them, so only the last 188 of 700 "
        "rows count.",
        rf"{LAST_ONLY}|{MISSING}|atomic",
    ),
    bug(
        call(amax, 40, 110, centre=-2.5),
        "starts_at_zero",
        BF16,
        "The maximum starts at 0 instead of -inf, so rows of negative values give 0.",
        r"init|start|identity|clamp|relu|-inf|negative",
    ),
    bug(
        call(argmax, 33, 250),
        "local_index",
        F32,
        "The index lacks its tile's offset, so it is the right one modulo 64.",
        r"offset|modulo|local|within|\b64\b",
    ),
    bug(
        call(variance, 30, 220, correction=1),
        "no_merge_term",
        F32,
        "Merging the tiles of 64 leaves out the term for the difference between their means.",
        r"merg|welford|between|(tile|block|chunk).*mean|mean.*(tile|block|chunk)",
    ),
    bug(
        call(variance, 45, 80, correction=1),
        "correction_ignored",
        F32,
        "It divides by 80 instead of 79, although the correction is 1.",
        r"correction|bessel|biased|n ?- ?1|\b79\b|0\.987",
    ),
    bug(
        call(cumsum, 12, 150),
        "carry_not_reset",
        BF16,
        "The carry is not reset between rows, so each row starts from the total of those before "
        "it.",
        STALE,
    ),
    bug(
        call(cumsum, 15, 100),
        "exclusive",
        BF16,
        "The scan is exclusive, so each sum lacks its own element.",
        rf"exclusive|{SHIFTED}|own element",
    ),
    bug(
        call(cumsum, 9, 290),
        "carry_assigned",
        F32,
        "The carry is set to the last tile's sum instead of adding it, so from column 128 on the "
        "earlier tiles are lost.",
        rf"carr[yi]|{MISSING}|restart",
    ),
    bug(
        segment_call(14, 130, 70),
        "inclusive_end",
        F32,
        "Each segment also adds the first row of the next.",
        r"off.by.one|extra|next|inclusive|one more|boundar",
    ),
    bug(
        segment_call(3, 3000, 20, centre=1.0),
        "narrow_accumulator",
        BF16,
        "The running sum, of about 1000 rows a segment, is kept in bfloat16 and stalls.",
        rf"{NARROW}|accumulat",
    ),
    bug(
        norm_call(26, 140),
        "no_mask",
        BF16,
        "The last tile has no mask, so 52 elements from past the row's end are counted.",
        rf"{PADDING}|next row|\b52\b|\b192\b",
    ),
    bug(
        norm_call(10, 2500),
        "one_warp_of_partials",
        F32,
        "The second stage adds only 32 of the 40 partial sums, so the elements from 2048 on are "
        "left out.",
        rf"{MISSING}|\b2048\b",
    ),
    bug(
        recurrence_call(11, 180),
        "state_not_decayed",
        F32,
        "The state from the previous chunk of 64 is added without the product of the gates.",
        r"decay|gate|carr[yi]|state",
    ),
    bug(
        recurrence_call(13, 150),
        "state_not_carried",
        BF16,
        "The state is not carried over, so the scan restarts from zero every 64 steps.",
        r"carr[yi]|restart|reset|state|\b64\b",
    ),
]
