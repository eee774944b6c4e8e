"""Slips in the mask of softmax or attention, whose last two axes are queries and keys."""

from collections.abc import Iterator

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.kinds.steps import Steps
from adump.model.dtypes import Array


def visible(steps: Steps, right: Array) -> Array:
    """The mask that the kernel applies, given the right one."""
    if right.ndim < 2:
        return right
    if not right.all() and steps.slip("mask ignored", "the mask is ignored"):
        return np.ones_like(right)
    wrong = steps.choice("mask changed", "{}", lambda: _changed(right))
    return right if wrong is None else wrong(right)


class _Edges:
    """Each row sees the keys from `low` to just before `high`."""

    def __init__(self, mask: Array) -> None:
        self.mask, (queries, self.length) = mask, mask.shape[-2:]
        self.row, self.key = np.arange(queries)[:, None], np.arange(self.length)
        self.low = mask.argmax(-1)[..., None]
        self.high = self.length - mask[..., ::-1].argmax(-1)[..., None]

    def between(self, low: Array | int, high: Array | int) -> Array:
        holes = ~self.mask & (self.key >= self.low) & (self.key < self.high)
        return np.asarray((self.key >= low) & (self.key < high) & ~holes)


def _changed(right: Array) -> Iterator[tuple[str, "_Mask"]]:
    edges, (queries, length) = _Edges(right), right.shape[-2:]
    causal = bool(np.diff(edges.high, axis=-2).any())
    name = "the causal mask" if causal else "the mask"
    if right.all():
        for shift in dict.fromkeys((0, length - queries)):
            yield "a causal mask is applied where none is asked for", _Mask("diagonal", shift)
        return
    yield f"{name} is inverted", _Mask("inverted")
    yield f"{name} is transposed: each query sees the future keys", _Mask("transposed")
    for shift in (1, -1, 2, -2):
        more = f"{abs(shift)} {'more' if shift > 0 else 'fewer'}"
        off = "off by one" if abs(shift) == 1 else f"off by {abs(shift)}"
        yield f"{name} is {off}: each row sees {more} at its end", _Mask("high", shift)
        if edges.low.any():
            yield (
                f"the mask's window is {off}: each row sees {more} at its start",
                _Mask("low", shift),
            )
    if causal and queries != length:
        yield f"{name} is aligned top left: the queries' offset is missing", _Mask("diagonal", 0)
        yield f"{name} is aligned bottom right, not top left", _Mask("diagonal", length - queries)
    if edges.low.any():
        yield "the mask's window is ignored: each row sees back to the start", _Mask("low", length)
        yield "the causal side of the mask is ignored", _Mask("high", length)
    for size in indexing.tiles(max(queries, length)):
        tile = f"tile of {size}"
        for way, text in {
            "high up": f"{name} works by whole tiles: the diagonal or last {tile} is not masked",
            "high down": f"{name} works by whole tiles: the diagonal or last {tile} is missing",
            "high before": f"the loop over keys misses {name}'s diagonal {tile}",
            "low down": f"the mask's window starts at a whole {tile}: that tile is not masked",
            "low up": f"the mask's window skips its first, partial {tile}",
            "rows together": f"{name} is that of the last query in each {tile}",
            "rows first": f"{name} is that of the first query in each {tile}",
            "local rows": f"{name} uses the row within its {tile}, without the tile's offset",
            "local keys": f"{name} uses the key within its {tile}, without the tile's offset",
            "local both": f"{name} uses rows and keys within their {tile}, without offsets",
            "local diagonal": f"{name}'s diagonal is also applied to every earlier {tile}",
        }.items():
            if edges.low.any() or not way.startswith("low"):
                yield text, _Mask(way, size)


class _Mask:
    """One way to change a mask, by `n` keys or with tiles of `n`."""

    def __init__(self, way: str, n: int = 0) -> None:
        self.way, self.n = way, n

    def __call__(self, mask: Array) -> Array:
        e, n = _Edges(mask), self.n
        last = len(e.row) - 1
        match self.way:
            case "inverted":
                return ~mask
            case "transposed":
                return np.asarray(e.key >= e.high - 1)
            case "diagonal":
                return e.between(
                    np.maximum(e.low - (e.high - e.row - 1 - n) * e.low.any(), 0), e.row + n + 1
                )
            case "high":
                return e.between(e.low, e.high + n)
            case "low":
                return e.between(
                    e.low - n * ((e.low > 0) | (e.high >= (e.high - e.low).max())), e.high
                )
            case "high up":
                return e.between(e.low, -(-e.high // n) * n)
            case "high down":
                return e.between(e.low, e.high // n * n)
            case "high before":
                return e.between(e.low, (e.high - 1) // n * n)
            case "low down":
                return e.between(e.low // n * n, e.high)
            case "low up":
                return e.between(-(-e.low // n) * n, e.high)
            case "rows together":
                return mask[..., np.minimum(e.row[:, 0] // n * n + n - 1, last), :]
            case "rows first":
                return mask[..., e.row[:, 0] // n * n, :]
            case "local rows":
                return mask[..., e.row[:, 0] % n, :]
            case "local keys":
                return mask[..., e.key % n]
            case "local both":
                return mask[..., e.row[:, 0] % n, :][..., e.key % n]
        return np.asarray(mask & (e.key % n <= (e.high - 1) % n))
