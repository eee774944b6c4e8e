"""Walking a tensor block by block, so that it may be larger than memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # one slice per axis, each with a start and a stop and no step

BLOCK_ELEMENTS = 1 << 19
COMPARED_ELEMENTS = 1 << 18  # fewer, since comparing makes several temporaries in float64


def whole(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def enclosing(first: Box, second: Box) -> Box:
    sides = zip(first, second, strict=True)
    return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in sides)


def overlap(first: Box, second: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


@lru_cache(1024)
def c_strides(shape: Shape) -> Shape:
    """Strides in elements, for C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def memory_order(strides: Sequence[int]) -> Shape:
    """The axes from the slowest to the fastest; broadcast axes count as slowest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(abs(strides[axis]) or math.inf)))


def dense_strides(shape: Shape, strides: Shape) -> Shape:
    """The strides of a dense copy that keeps an array's axis order and its broadcast axes."""
    dense, step = [0] * len(shape), 1
    for axis in reversed(memory_order(strides)):
        if strides[axis]:
            dense[axis] = step
            step *= shape[axis]
    return tuple(dense)


def sides_within(shape: Shape, elements: int) -> Shape:
    """The sides of a box of at most `elements`, as long as possible in the last axes."""
    sides: list[int] = []
    for length in reversed(shape):
        sides.insert(0, side := min(length, elements))
        elements //= side
    return tuple(sides)


def window(shape: Shape, index: Sequence[int], sides: Sequence[int]) -> Box:
    """The box with these sides that is centred on `index`, as far as `shape` allows."""
    starts = (
        min(max(at - side // 2, 0), n - side)
        for at, side, n in zip(index, sides, shape, strict=True)
    )
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def boxes(
    shape: Shape, orders: Sequence[Shape] = (), elements: int = BLOCK_ELEMENTS
) -> Iterator[Box]:
    """Cover `shape` with boxes of at most `elements`, which are cheap to read in all `orders`.

    With one order (C order, if none is given) the boxes are consecutive runs of memory. With
    several they are tiles, long in the fastest axis of each.
    """
    if math.prod(shape) <= elements:
        if all(shape):
            yield whole(shape)
        return
    orders = list(dict.fromkeys(orders)) or [tuple(range(len(shape)))]
    sides = [1] * len(shape)
    for order in itertools.cycle(orders):
        axis = next(axis for axis in reversed(order) if sides[axis] < shape[axis])
        room = elements // (math.prod(sides) // sides[axis])
        grown = min(2 * sides[axis], shape[axis], room)
        if grown == sides[axis]:
            break
        sides[axis] = grown
    counts = [-(-length // side) for length, side in zip(shape, sides, strict=True)]
    for number in range(math.prod(counts)):  # itertools.product would first list every range
        box = list(whole(shape))
        for axis in reversed(orders[0]):
            number, at = divmod(number, counts[axis])
            box[axis] = slice(at * sides[axis], min((at + 1) * sides[axis], shape[axis]))
        yield tuple(box)
