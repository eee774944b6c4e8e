"""Scatters and gathers."""

from functools import partial

import numpy as np
from torch import ops

from ..bug import BF16, F32, Aten, Bug, Recorded
from ..device import atomic_add, cdiv, empty, lanes, load, memory, store, zeros
from ..words import LAST_ONLY, MISSING, PADDING, SAME, STALE, STRIDE, TRANSPOSED, UNWRITTEN

ROWS, BLOCK = 16, 64


def racing_add(buffer, offsets, values, mask):
    """Load, add and store: of the lanes that share an address, only one is kept."""
    store(buffer, offsets, load(buffer, offsets, mask) + values, mask)


def index_add(slip, base, dim, index, source, alpha=1):
    count, n = source.shape
    out = zeros(base.size) if slip == "base_not_copied" else base.ravel().copy()
    grid = count // ROWS if slip == "floor_grid" else cdiv(count, ROWS)
    for pid_m, pid_n in np.ndindex(grid, cdiv(n, BLOCK)):
        rows, columns = lanes(pid_m * ROWS, ROWS)[:, None], lanes(pid_n * BLOCK, BLOCK)
        mask = (rows < count) & (columns < n)
        values = load(source.ravel(), rows * n + columns, mask)
        if slip != "alpha_ignored":
            values *= alpha
        add = racing_add if slip == "not_atomic" else atomic_add
        add(out, load(index, rows, rows < count) * n + columns, values, mask)
    return out


def scatter_add(slip, base, dim, index, source):
    out, width = base.ravel().copy(), index.shape[1]
    for pid in range(cdiv(index.size, BLOCK)):
        at = lanes(pid * BLOCK, BLOCK)
        mask, (row, column) = at < index.size, divmod(at, width)
        pitch = width if slip == "index_stride_for_source" else source.shape[1]
        values = load(source.ravel(), row * pitch + column, mask)
        write = store if slip == "plain_store" else atomic_add
        write(out, row * base.shape[1] + load(index.ravel(), at, mask), values, mask)
    return out


def gather(slip, x, dim, index):
    x_ptr, row_stride, step = memory(x)
    if slip == "assumes_contiguous":
        row_stride, step = x.shape[1], 1
    if slip == "index_stride_for_input":
        row_stride = index.shape[1]
    out = empty(index.size)
    for pid in range(cdiv(index.size, BLOCK)):
        at = lanes(pid * BLOCK, BLOCK)
        mask = at < index.size
        source = at // index.shape[1] * row_stride + load(index.ravel(), at, mask) * step
        store(out, at, load(x_ptr, source, mask), mask)
    return out


def embedding(slip, table, index):
    n, count = table.shape[1], index.size
    ids = index.ravel().view(np.int32) if slip == "int32_pointer" else index.ravel()
    out = zeros(count * n)
    for pid in range(cdiv(count, ROWS)):
        rows = lanes(pid * ROWS, ROWS)[:, None]
        chosen = load(ids, rows, rows < count)
        for start in range(0, BLOCK if slip == "one_block" else n, BLOCK):
            columns = lanes(start, BLOCK)
            mask = (rows < count) & (columns < n)
            store(out, rows * n + columns, load(table.ravel(), chosen * n + columns, mask), mask)
    return out


def embedding_backward(slip, grad, index, vocabulary, padding_idx, scale_grad_by_freq):
    count, n = grad.shape
    out = empty(vocabulary * n) if slip == "not_zeroed" else zeros(vocabulary * n)
    for pid_m, pid_n in np.ndindex(cdiv(count, ROWS), cdiv(n, BLOCK)):
        rows, columns = lanes(pid_m * ROWS, ROWS)[:, None], lanes(pid_n * BLOCK, BLOCK)
        chosen = load(index, rows, rows < count)
        mask = rows < count if slip == "no_column_mask" else (rows < count) & (columns < n)
        if slip != "padding_idx_ignored":
            mask = mask & (chosen != padding_idx)
        atomic_add(out, chosen * n + columns, load(grad.ravel(), rows * n + columns, mask), mask)
    return out


def write_cache(slip, cache, keys, slots):
    """The cache is [page, head, slot in page, d]. A slot of -1 marks a padding token."""
    _, heads, page_size, d = cache.shape
    out, hs, ds = cache.ravel().copy(), lanes(0, heads)[:, None], lanes(0, d)
    for token in range(len(slots)):
        slot = int(load(slots, token))
        if slot < 0 and slip != "padding_written":
            continue
        page, within = divmod(max(slot, 0), page_size)
        inner = within * heads + hs if slip == "page_layout" else hs * page_size + within
        values = load(keys.ravel(), (token * heads + hs) * d + ds)
        store(out, (page * heads * page_size + inner) * d + ds, values)
    return out.reshape(cache.shape)


def combine_experts(slip, outputs, positions, weights):
    """Each token gathers its experts' rows, and adds them up by the router's weights."""
    (tokens, top_k), n = positions.shape, outputs.shape[1]
    out = empty(tokens * n)
    for token, pid in np.ndindex(tokens, cdiv(n, BLOCK)):
        columns, acc = lanes(pid * BLOCK, BLOCK), zeros(BLOCK)
        for j in range(top_k):
            entry = token * top_k + j
            position = load(positions.ravel(), entry)
            weight = load(weights.ravel(), position if slip == "weight_by_position" else entry)
            source = lanes(0, BLOCK) if slip == "no_tile_offset" else columns
            part = weight * load(outputs.ravel(), position * n + source, columns < n)
            acc = part if slip == "assigned" else acc + part
        store(out, token * n + columns, acc, columns < n)
    return out.reshape(tokens, n)


def scatter_mean(slip, source, index, size):
    count, n = source.shape
    out, counts = zeros(size * n), zeros(size)
    for pid_m, pid_n in np.ndindex(cdiv(count, ROWS), cdiv(n, BLOCK)):
        rows, columns = lanes(pid_m * ROWS, ROWS)[:, None], lanes(pid_n * BLOCK, BLOCK)
        chosen, mask = load(index, rows, rows < count), (rows < count) & (columns < n)
        atomic_add(out, chosen * n + columns, load(source.ravel(), rows * n + columns, mask), mask)
        if pid_n == 0 or slip == "counted_each_tile":
            atomic_add(counts, chosen, 1, slip == "count_unmasked" or rows < count)
    for pid in range(cdiv(out.size, BLOCK)):
        at = lanes(pid * BLOCK, BLOCK)
        store(out, at, load(out, at) / np.maximum(load(counts, at // n), 1), at < out.size)
    return out.reshape(size, n)


def index_add_call(size, count, n, **options):
    def make(rng):
        base, source = rng.normal(size=(size, n)), rng.normal(size=(count, n))
        index = rng.integers(size, size=count)
        return {"base": base, "dim": 0, "index": index, "source": source, **options}

    return Aten(ops.aten.index_add.default, index_add, make)


def scatter_add_call(rows, size, width, source_width):
    def make(rng):
        base, source = rng.normal(size=(rows, size)), rng.normal(size=(rows, source_width))
        index = rng.integers(size, size=(rows, width))
        return {"base": base, "dim": 1, "index": index, "source": source}

    return Aten(ops.aten.scatter_add.default, scatter_add, make)


def gather_call(rows, n, width, order="C"):
    def make(rng):
        x = rng.normal(size=(rows, n)).copy(order)
        return {"x": x, "dim": 1, "index": rng.integers(n, size=(rows, width))}

    return Aten(ops.aten.gather.default, gather, make)


def embedding_call(vocabulary, n, *shape):
    def make(rng):
        table = rng.normal(size=(vocabulary, n))
        return {"table": table, "index": rng.integers(vocabulary, size=shape)}

    return Aten(ops.aten.embedding.default, embedding, make)


def backward_call(vocabulary, n, count):
    def make(rng):
        index = np.where(rng.uniform(size=count) < 0.15, 1, rng.integers(vocabulary, size=count))
        options = {"vocabulary": vocabulary, "padding_idx": 1, "scale_grad_by_freq": False}
        return {"grad": rng.normal(size=(count, n)), "index": index, **options}

    return Aten(ops.aten.embedding_dense_backward.default, embedding_backward, make)


def cache_call(pages, heads, d, tokens, padding):
    def reference(cache, keys, slots):
        out, real = cache.copy(), slots >= 0
        out[slots[real] // 16, :, slots[real] % 16] = keys[real]
        return out

    def make(rng):
        return {
            "cache": rng.normal(size=(pages, heads, 16, d)),
            "keys": rng.normal(size=(tokens + padding, heads, d)),
            "slots": np.append(rng.permutation(pages * 16)[:tokens], np.full(padding, -1)),
        }

    return Recorded(reference, write_cache, make)


def combine_call(tokens, top_k, n):
    def reference(outputs, positions, weights):
        return (outputs[positions] * weights[..., None]).sum(axis=1)

    def make(rng):
        return {
            "outputs": rng.normal(size=(tokens * top_k, n)),
            "positions": rng.permutation(tokens * top_k).reshape(tokens, top_k),
            "weights": rng.dirichlet(np.ones(top_k), tokens),
        }

    return Recorded(reference, combine_experts, make)


def mean_call(groups, count, n):
    def reference(source, index, size):
        sums = np.zeros((size, n))
        np.add.at(sums, index, source)
        return sums / np.bincount(index, minlength=size).clip(min=1)[:, None]

    def make(rng):
        index = rng.integers(groups, size=count)
        return {"source": rng.normal(size=(count, n)), "index": index, "size": groups}

    return Recorded(reference, scatter_mean, make)


bug = partial(Bug, "scatters")
BUGS = [
    bug(
        index_add_call(30, 50, 70),
        "base_not_copied",
        BF16,
        "The output starts from zeros instead of a copy of the input.",
        r"\bself\b|\bbase\b|(input|original|initial).*(miss|lost|drop|ignor|not )|"
        r"(without|lacks?|miss\w*) .*(input|original|initial)|from zero",
    ),
    bug(
        index_add_call(25, 75, 40),
        "floor_grid",
        F32,
        "The grid has 75 // 16 tiles, so the last 11 source rows are never added.",
        rf"{MISSING}|tail|\b11\b|\b64\b",
    ),
    bug(
        index_add_call(40, 33, 90, alpha=0.25),
        "alpha_ignored",
        BF16,
        "The source is added in full, although alpha is 0.25.",
        r"alpha|\b4 times|factor of 4",
    ),
    bug(
        index_add_call(20, 90, 50),
        "not_atomic",
        F32,
        "The add is not atomic, so of the equal indices in a tile of 16 only one is counted.",
        r"atomic|race|duplicat|repeat|colli[ds]|lost|overwr",
    ),
    bug(
        scatter_add_call(18, 40, 25, 32),
        "index_stride_for_source",
        F32,
        "The source is read with the index's row stride of 25 instead of its own 32.",
        rf"{STRIDE}|\b25\b",
    ),
    bug(
        scatter_add_call(21, 30, 45, 45),
        "plain_store",
        BF16,
        "It stores instead of adding, so each target holds only its last source.",
        rf"{LAST_ONLY}|assign|replac|atomic",
    ),
    bug(
        gather_call(35, 60, 14, order="F"),
        "assumes_contiguous",
        BF16,
        "The input is a transposed view, but is read as if it were contiguous.",
        rf"{TRANSPOSED}|stride|contiguous",
    ),
    bug(
        gather_call(27, 100, 12),
        "index_stride_for_input",
        F32,
        "The input is read with the index's row stride of 12 instead of its own 100.",
        rf"{STRIDE}|\b12\b",
    ),
    bug(
        embedding_call(120, 48, 3, 15),
        "int32_pointer",
        F32,
        "The int64 indices are read as int32, so even tokens take index t / 2 and odd ones take "
        "row 0.",
        r"int32|int64|32.bit|64.bit|index (type|width|dtype)|row 0",
    ),
    bug(
        embedding_call(90, 100, 2, 21),
        "one_block",
        BF16,
        "There is no loop over the row, so only the first 64 of 100 columns are written.",
        rf"{UNWRITTEN}|tail|\b64\b|\b36\b",
    ),
    bug(
        backward_call(60, 72, 55),
        "not_zeroed",
        BF16,
        "The gradients are added into an output that was never zeroed.",
        rf"{STALE}|garbage|old (content|value)",
    ),
    bug(
        backward_call(45, 50, 70),
        "no_column_mask",
        F32,
        "There is no column mask, so each token adds 14 elements of the next token's gradient to "
        "the next row.",
        rf"{PADDING}|spill|overr[ua]n|next row|\b14\b",
    ),
    bug(
        backward_call(80, 36, 66),
        "padding_idx_ignored",
        BF16,
        "Row 1 gathers gradients, although it is the padding index.",
        r"padd",
    ),
    bug(
        cache_call(6, 3, 24, 20, 4),
        "padding_written",
        F32,
        "Padding tokens, with the slot -1, are clamped and written to slot 0 instead of skipped.",
        r"padd|-1\b|negative|slot 0|clamp|overwr",
    ),
    bug(
        cache_call(5, 4, 16, 27, 0),
        "page_layout",
        BF16,
        "A page is [4 heads, 16 slots, d], but is written in the layout [slot, head, d].",
        rf"{TRANSPOSED}|stride|misplac|wrong (place|position|slot)",
    ),
    bug(
        combine_call(26, 2, 80),
        "weight_by_position",
        F32,
        "The router's weight is indexed by the sorted position instead of by the token and choice.",
        r"weight",
    ),
    bug(
        combine_call(19, 2, 150),
        "no_tile_offset",
        BF16,
        "The gather lacks the tile's offset, so every tile repeats columns 0 to 63.",
        rf"{SAME}|\b64\b",
    ),
    bug(
        combine_call(23, 4, 56),
        "assigned",
        F32,
        "Each expert overwrites the accumulator, so only the last of 4 counts.",
        rf"{LAST_ONLY}|{MISSING}",
    ),
    bug(
        mean_call(17, 85, 130),
        "counted_each_tile",
        BF16,
        "Each of the 3 column tiles adds to the counts, so the means are a third of what they "
        "should be.",
        r"count|third|0\.33|1/3|\b3 times|factor of 3",
    ),
    bug(
        mean_call(12, 70, 44),
        "count_unmasked",
        F32,
        "The count's add has no mask, so the last tile's 10 spare lanes are counted in group 0.",
        rf"{PADDING}|count|divis|divid",
    ),
]
