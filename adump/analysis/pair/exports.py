"""Finding the operators that exported arrays belong to, in a run that may number them otherwise."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from adump.analysis.pair.alignment import align, in_order
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.model.tensor import Tensor
from adump.readers.arrays.exported import Exports, Slots, safe_name

_SAMPLE = 256  # leading elements, by which the same tensor is known in two runs

Call = tuple[int, str]  # an operator's index and name


def place_exports(source: Dump, exports: Exports) -> dict[int, Slots]:
    """The arrays of each operator of `source`, by its index.

    If both have a name equally often, its order decides. Otherwise operators with equal values pair
    first, and the rest by their indices, if those fit, or else by their order between these pairs.
    """
    indices: dict[str, list[int]] = defaultdict(list)
    for op in source.ops:
        if any(t.has_data or t.recorded_statistics or t.digest for t in op.tensors):
            indices[safe_name(op.name)].append(op.index)
    names = exports.keys() & indices.keys()
    uneven = {name for name in names if len(exports[name]) != len(indices[name])}
    found = {
        index: exports[name][exported]
        for name in names - uneven
        for index, exported in zip(indices[name], sorted(exports[name]), strict=True)
    }
    if not uneven:
        return found
    ours, theirs = (sorted((at, n) for n in names for at in by[n]) for by in (indices, exports))
    posts = _with_equal_values(source, exports, ours, theirs)
    if set(theirs) <= set(ours) and all(ours[x] == theirs[y] for x, y in posts):
        pairs = [(call, call) for call in theirs]
    else:
        pairs = [*((ours[x], theirs[y]) for x, y in posts), *_between(posts, ours, theirs)]
    return found | {at: exports[name][key] for (at, name), (key, _) in pairs if name in uneven}


def _with_equal_values(
    source: Dump, exports: Exports, ours: Sequence[Call], theirs: Sequence[Call]
) -> list[tuple[int, int]]:
    """Positions of the calls whose name and first exported tensor occur once on each side."""
    slots = {name: min(exports[name][index]) for index, name in theirs}
    samples: tuple[list[Hashable], list[Hashable]] = [], []
    for index, name in ours:
        tensors = {f"{t.type.word}{t.index}": t for t in source.ops[index].tensors}
        samples[0].append(_sample(name, tensors.get(slots[name])))
    for index, name in theirs:
        array = exports[name][index].get(slots[name])
        samples[1].append(_sample(name, array.outputs[0] if array else None))
    here, there = (
        {key: at for at, key in enumerate(keys) if key and counts[key] == 1}
        for keys, counts in zip(samples, map(Counter, samples), strict=True)
    )
    return in_order([(at, there[key]) for key, at in here.items() if key in there])


def _sample(name: str, tensor: Tensor | None) -> Hashable:
    """A tensor's leading values, in one type, since an export may have widened them."""
    if tensor is not None and tensor.has_data and tensor.size:
        box = [slice(0, 1) for _ in tensor.shape[:-1]]
        box += [slice(0, min(length, _SAMPLE)) for length in tensor.shape[-1:]]
        with contextlib.suppress(AdumpError):  # the diff reports a tensor that cannot be read
            return name, hash(tensor.read(tuple(box)).astype(complex).tobytes())
    return None


def _between(
    posts: Sequence[tuple[int, int]], ours: Sequence[Call], theirs: Sequence[Call]
) -> Iterator[tuple[Call, Call]]:
    """Pair by name and order around the `posts`. Before the first, count back from it."""
    for (x0, y0), (x1, y1) in itertools.pairwise([(-1, -1), *posts, (len(ours), len(theirs))]):
        way = -1 if posts and x0 < 0 else 1
        xs, ys = ours[x0 + 1 : x1][::way], theirs[y0 + 1 : y1][::way]
        aligned = align([name for _, name in xs], [name for _, name in ys])
        yield from ((xs[i], ys[j]) for i, j in aligned)
