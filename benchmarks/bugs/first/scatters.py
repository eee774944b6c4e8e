"""Kernels that follow indices: embeddings, gathers, scatters and sums over segments."""

from functools import partial
from itertools import product

import numpy as np
import torch

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, bf16, cdiv, lanes, load, memory, store, zeros
from ..words import (
    LAST_ONLY,
    MISSING,
    NARROW,
    SAME,
    SHIFTED,
    STALE,
    STRIDE,
    TRANSPOSED,
    TWICE,
    UNWRITTEN,
)

aten = torch.ops.aten
ROWS, BLOCK = 8, 32


def embedding(bug, weight, indices):
    dim, count = weight.shape[1], indices.size
    index_ptr = indices.ravel().view(np.int32) if bug == "int64_read_as_int32" else indices.ravel()
    pitch = cdiv(dim, BLOCK) * BLOCK if bug == "padded_pitch" else dim
    out = zeros(count * dim)
    blocks = dim // BLOCK if bug == "column_tail" else cdiv(dim, BLOCK)
    for start, block in product(range(0, count, ROWS), range(blocks)):
        i, cols = lanes(start, ROWS)[:, None], lanes(block * BLOCK, BLOCK)
        row = load(index_ptr, i - start if bug == "index_tile_offset" else i, i < count)
        if bug == "index_through_bf16":
            row = bf16(row).astype(np.int64)
        base = (row * pitch).astype(np.int16) if bug == "offset_in_int16" else row * pitch
        live = (i < count) & (cols < dim)
        store(out, i * dim + cols, load(weight.ravel(), base + cols, live), live)
    return out.reshape(*indices.shape, dim)


def gather(bug, x, dim, index):
    """Along the last axis of a matrix."""
    x_ptr, row_stride, col_stride = memory(x)
    count, picks = index.size, index.shape[1]
    if bug == "row_stride_of_index":
        row_stride = picks
    if bug == "assumed_contiguous":
        row_stride, col_stride = x.shape[1], 1
    out = zeros(count)
    for start in range(0, count, BLOCK):
        i = lanes(start, BLOCK)
        col = load(index.ravel(), i, i < count)
        if bug != "negative_not_wrapped":
            col = np.where(col < 0, col + x.shape[1], col)
        store(out, i, load(x_ptr, i // picks * row_stride + col * col_stride), i < count)
    return out.reshape(index.shape)


def index_add(bug, x, dim, index, source, alpha=1):
    """Along the first axis of a matrix."""
    count, n = source.shape
    out = zeros(x.size) if bug == "input_not_copied" else x.ravel().copy()
    end = count // ROWS * ROWS if bug == "index_tail" else count
    for start, left in product(range(0, end, ROWS), range(0, n, BLOCK)):
        i, cols = lanes(start, ROWS)[:, None], lanes(left, BLOCK)
        if bug == "clamped_not_masked":
            i = np.minimum(i, count - 1)
        live = (i < count) & (cols < n)
        row = load(index, i, i < count)
        values = load(source.ravel(), (row if bug == "source_by_index" else i) * n + cols, live)
        if bug != "alpha_ignored":
            values *= alpha
        at = row * n + cols
        if bug == "not_atomic":
            store(out, at, load(out, at, live) + values, live)
        else:
            (store if bug == "store_for_add" else atomic_add)(out, at, values, live)
    return out.reshape(x.shape)


def embedding_backward(bug, grad, indices, num_weights, padding_idx, scale_grad_by_freq):
    """The indices are sorted, and a program sums the runs of equal ones among its 16."""
    count, dim = grad.shape
    order, cols = np.argsort(indices, kind="stable"), np.arange(dim)
    out = zeros(num_weights * dim)
    for start in range(0, count, 16):
        acc, end = zeros(dim), min(start + 16, count)
        for i in range(start, end):
            row = indices[order[i]]
            acc += load(
                grad.ravel(), (i if bug == "permutation_not_applied" else order[i]) * dim + cols
            )
            last = i + 1 == end
            if (bug != "last_run_not_flushed") if last else (indices[order[i + 1]] != row):
                atomic_add(
                    out, row * dim + cols, acc, row != padding_idx or bug == "padding_idx_ignored"
                )
                acc = zeros(dim)
    return out.reshape(num_weights, dim)


def segment_sum(bug, x, offsets):
    segments, n = offsets.size - 1, x.shape[1]
    out, cols, acc = zeros(segments * n), np.arange(n), zeros(n)
    for segment in range(segments):
        begin, end = offsets[segment], offsets[segment + 1] + (bug == "end_inclusive")
        if bug != "accumulator_kept" or segment % 4 == 0:  # a program takes 4 segments
            acc = zeros(n)
        for start in range(begin, end, ROWS):
            i = lanes(start, ROWS)[:, None]
            acc += load(x.ravel(), i * n + cols, i < end).sum(0)
        store(out, segment * n + cols, acc)
    return out.reshape(segments, n)


def combine_experts(bug, y, slots, gates):
    """Each token's output is the gated sum of its experts' rows of y."""
    (tokens, top), n = slots.shape, y.shape[1]
    out = zeros(tokens * n)
    for token, left in product(range(tokens), range(0, n, BLOCK)):
        cols, acc = lanes(left, BLOCK), zeros(BLOCK)
        for k in range(top):
            slot = load(slots.ravel(), token * top + k)
            gate = load(gates.ravel(), slot if bug == "gate_by_slot" else token * top + k)
            acc += gate * load(y.ravel(), slot * n + cols, cols < n)
        store(out, token * n + cols, acc, cols < n)
    return out.reshape(tokens, n)


def embedding_reference(weight, indices):
    return weight[indices]


def gather_reference(x, dim, index):
    return np.take_along_axis(x, index, dim)


def index_add_reference(x, dim, index, source):
    out = x.copy()
    np.add.at(out, index, source)
    return out


def segment_reference(x, offsets):
    return np.add.reduceat(x, offsets[:-1])


def experts_reference(y, slots, gates):
    return (y[slots] * gates[..., None]).sum(1)


def table(rows, dim, *shape):
    return lambda rng: {
        "weight": rng.normal(size=(rows, dim)),
        "indices": rng.integers(rows, size=shape),
    }


def picks(rows, n, count, lowest=0, view=False):
    def make(rng):
        x = rng.normal(size=(n, rows)).T if view else rng.normal(size=(rows, n))
        return {"x": x, "dim": 1, "index": rng.integers(lowest, n, (rows, count))}

    return make


def updates(rows, n, count, **named):
    def make(rng):
        x, source = rng.normal(size=(rows, n)), rng.normal(size=(count, n))
        return {
            "x": x,
            "dim": 0,
            "index": rng.integers(rows, size=count),
            "source": source,
            **named,
        }

    return make


def gradient(rows, dim, count, padding_idx=-1):
    def make(rng):
        indices = rng.integers(rows, size=count)
        if padding_idx >= 0:
            indices[-count // 5 :] = padding_idx
        rest = {"num_weights": rows, "padding_idx": padding_idx, "scale_grad_by_freq": False}
        return {"grad": rng.normal(size=(count, dim)), "indices": indices, **rest}

    return Aten(aten.embedding_dense_backward.default, embedding_backward, make)


def segmented(segments, n):
    def make(rng):
        offsets = np.cumsum([0, *rng.integers(1, 20, segments)])
        return {"x": rng.normal(size=(offsets[-1], n)), "offsets": offsets}

    return Recorded(segment_reference, segment_sum, make)


def routed(rng):
    slots = rng.permutation(54).reshape(27, 2)
    return {"y": rng.normal(size=(54, 72)), "slots": slots, "gates": rng.dirichlet([1, 1], 27)}


embedded = partial(Aten, aten.embedding.default, embedding)
own_embedding = partial(Recorded, embedding_reference, embedding)
gathered = partial(Aten, aten.gather.default, gather)
added = partial(Aten, aten.index_add.default, index_add)
own_add = partial(Recorded, index_add_reference, index_add)
RACE = r"atomic|race|duplicat|colli[ds]|repeated|same (index|row)|lost"
bug = partial(Bug, "scatters")
BUGS = [
    bug(
        embedded(table(120, 48, 3, 14)),
        "int64_read_as_int32",
        F32,
        "the int64 indices are read as int32, "
        "so position 2i gets index i and odd positions get row 0",
        r"int32|int64|32.bit|64.bit|width|stride",
    ),
    bug(
        embedded(table(90, 50, 37)),
        "padded_pitch",
        BF16,
        "rows of the table are read with a pitch of 64, but they are 50 apart",
        rf"\b64\b|{STRIDE}",
    ),
    bug(
        own_embedding(table(70, 76, 2, 15)),
        "column_tail",
        F32,
        "the grid is rounded down to blocks of 32, so columns 64..75 are never written",
        UNWRITTEN,
    ),
    bug(
        embedded(table(100, 40, 45)),
        "index_tile_offset",
        BF16,
        "the index load lacks the tile's offset, so every 8 positions repeat the first 8",
        SAME,
    ),
    bug(
        embedded(table(1000, 24, 4, 13)),
        "index_through_bf16",
        BF16,
        "the indices pass through bfloat16, so those above 256 are rounded to a nearby row",
        f"{NARROW}|256|nearby|neighbo",
    ),
    bug(
        own_embedding(table(900, 56, 50)),
        "offset_in_int16",
        F32,
        "a row's offset is an int16, "
        "so it overflows for indices from 586 on, which read outside the table",
        r"overflow|wrap|int16|16.bit|3276[78]|58[56]",
    ),
    bug(
        gathered(picks(21, 60, 12)),
        "row_stride_of_index",
        F32,
        "x is read with the row stride of the index, 12, but its rows are 60 apart",
        STRIDE,
    ),
    bug(
        gathered(picks(26, 44, 10, view=True)),
        "assumed_contiguous",
        BF16,
        "x is a transposed view, but is read as if it were contiguous",
        f"{STRIDE}|{TRANSPOSED}|contiguous",
    ),
    bug(
        Recorded(gather_reference, gather, picks(18, 50, 15, lowest=-20)),
        "negative_not_wrapped",
        F32,
        "negative indices are not wrapped, so they read from the row before",
        r"negative|wrap|previous row|row before",
    ),
    bug(
        added(updates(30, 45, 52)),
        "input_not_copied",
        BF16,
        "the output starts as zeros and not as the input, so it holds the updates alone",
        rf"\bself\b|initial|alone|{MISSING}",
    ),
    bug(
        added(updates(25, 70, 61)),
        "index_tail",
        F32,
        "the grid is rounded down to tiles of 8, so updates 56..60 are missing",
        rf"\b56\b|{MISSING}",
    ),
    bug(
        added(updates(28, 36, 43)),
        "clamped_not_masked",
        BF16,
        "lanes past the end are clamped and not masked, so the last update, 42, is added 6 times",
        f"6 times|clamp|extra|{TWICE}",
    ),
    bug(
        own_add(updates(32, 40, 48)),
        "source_by_index",
        F32,
        "the source is read at row index[i] and not at row i",
        r"source|gather|wrong rows?",
    ),
    bug(
        added(updates(22, 55, 35, alpha=0.5)),
        "alpha_ignored",
        BF16,
        "alpha = 0.5 is ignored, so the updates count double",
        r"alpha|twice|doubl",
    ),
    bug(
        added(updates(20, 50, 75)),
        "not_atomic",
        F32,
        "the add is not atomic, so of equal indices in a tile of 8 only the last counts",
        RACE,
    ),
    bug(
        own_add(updates(16, 38, 60)),
        "not_atomic",
        BF16,
        "the add is not atomic, so of equal indices in a tile of 8 only the last counts",
        RACE,
    ),
    bug(
        added(updates(35, 42, 58)),
        "store_for_add",
        F32,
        "updates are stored and not added, so each row that is hit holds only its last update",
        f"{LAST_ONLY}|assign|replac|cop(y|ie)",
    ),
    bug(
        gradient(40, 30, 70),
        "permutation_not_applied",
        BF16,
        "the indices are sorted but the gradients are not, "
        "so rows get the gradients of other tokens",
        r"sort|permut|order|wrong (row|ind)",
    ),
    bug(
        gradient(36, 44, 90),
        "last_run_not_flushed",
        F32,
        "each program of 16 sorted indices never writes its last run, "
        "so those gradients are missing",
        f"flush|{MISSING}",
    ),
    bug(
        gradient(50, 28, 65, padding_idx=0),
        "padding_idx_ignored",
        BF16,
        "padding_idx is ignored, so row 0 gets a gradient",
        r"padding",
    ),
    bug(
        segmented(17, 34),
        "end_inclusive",
        F32,
        "a segment's end is inclusive, so each sum also has the first row of the next",
        f"inclusive|extra|one (more|too many)|{SHIFTED}",
    ),
    bug(
        segmented(22, 26),
        "accumulator_kept",
        BF16,
        "the accumulator is not cleared between a program's 4 segments, "
        "so each includes those before",
        f"accumul|cumul|{STALE}",
    ),
    bug(
        Recorded(experts_reference, combine_experts, routed),
        "gate_by_slot",
        BF16,
        "the gates are indexed by the expert's slot and not by the token, "
        "so each row has another's weight",
        r"gate|weight",
    ),
]
