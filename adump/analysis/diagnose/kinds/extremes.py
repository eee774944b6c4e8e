"""Reductions that are not sums: maximum and minimum, their indices, products and norms."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing, words
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis
from adump.analysis.diagnose.kinds import moments, reducing
from adump.analysis.diagnose.kinds.moments import Layout
from adump.analysis.diagnose.kinds.steps import Formula, Steps, is_formula, slips
from adump.model.dtypes import Array

# What is done to each element, the reduction, and what is done to its result.
_REDUCTIONS = {
    "the maximum": (np.positive, np.maximum, np.positive),
    "the minimum": (np.positive, np.minimum, np.positive),
    "the largest absolute value": (np.abs, np.maximum, np.positive),
    "the product": (np.positive, np.multiply, np.positive),
    "the sum of absolute values": (np.abs, np.add, np.positive),
    "the sum of squares": (np.square, np.add, np.positive),
    "the L2 norm": (np.square, np.add, np.sqrt),
    "the sum": (np.positive, np.add, np.positive),
}


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    formula = next((one for one in _formulas(call) if is_formula(call, one)), None)
    return slips(call, formula) if formula else iter(())


def _formulas(call: Call) -> Iterator[Formula]:
    x = call.operands[0] if call.operands else None
    if x is None or x.values.dtype.kind == "c":
        return
    for layout in moments.layouts(x.shape):
        if not layout.groups and layout.rows(x.values)[..., 0].size == call.actual.size:
            # The weights of a plain sum's terms are found by regression.
            if not is_formula(call, partial(_value, x.slot, layout, "the sum")):
                yield from (partial(_value, x.slot, layout, name) for name in _REDUCTIONS)
            yield from (partial(_index, x.slot, layout, sign) for sign in (1, -1))


def _value(slot: int, layout: Layout, name: str, call: Call, steps: Steps) -> Array:
    rows = layout.rows(call.inputs[slot].values).astype(float)
    others = [(other, other) for other in _REDUCTIONS if other != name]
    text = f"it computes {{}}, not {name}"
    before, how, after = _REDUCTIONS[steps.choice("wrong step", text, lambda: others) or name]
    terms = steps.value("each term", before(rows))
    sizes = indexing.tiles(rows.shape[-1])
    text = f"{name} of each block of {{}} is taken, and the blocks' results are added"
    if size := steps.sized("wrong step", text, sizes):
        return np.asarray(after(reducing.by_block(how, terms, size)).sum(-1))
    text = f"{name} of blocks of {{}} is merged by an integer atomic on the floats' bits"
    text += ", which reverses the order of negative values"
    if how in (np.maximum, np.minimum) and (size := steps.sized("wrong step", text, [1, *sizes])):
        bits = reducing.by_block(how, terms, size).astype("f4").view("i4")
        return np.asarray(how.reduce(bits, axis=-1).view("f4"), float)
    return np.asarray(after(steps.reduce([name], how, terms)))


def _index(slot: int, layout: Layout, sign: int, call: Call, steps: Steps) -> Array:
    rows = sign * layout.rows(call.inputs[slot].values).astype(float)
    length, best = rows.shape[-1], "maximum" if sign > 0 else "minimum"
    sizes = indexing.tiles(length)

    def subsets() -> Iterator[tuple[str, Array]]:
        for kept in indexing.subsets(length):
            yield f"{words.spans(~kept)} are missing from the {best}{words.role(~kept)}", kept

    if (kept := steps.choice("dropped term", "elements {}", subsets)) is not None:
        rows = np.where(kept, rows, -np.inf)
    found, top = rows.argmax(-1), rows.max(-1)
    if steps.slip("wrong step", f"it finds the opposite of the {best}: the comparison is reversed"):
        return np.asarray(rows.argmin(-1))
    if steps.slip("wrong step", "it compares absolute values"):
        return np.asarray(np.abs(rows).argmax(-1))
    if steps.slip("wrong tie", "of tied elements the last wins, not the first"):
        return np.asarray(length - 1 - rows[..., ::-1].argmax(-1))
    if steps.slip("wrong start", f"the running {best} starts at 0, its initial value, not at inf"):
        return np.asarray(np.where(top > 0, found, 0))
    if steps.slip("padding counted", f"padding, loaded as zero, wins the {best}"):
        return np.asarray(np.where(top >= 0, found, length))
    if size := steps.sized("wrong tie", "of tied blocks of {} the last wins, not the first", sizes):
        block = (length - 1 - rows[..., ::-1].argmax(-1, keepdims=True)) // size
        return np.asarray(np.where(np.arange(length) // size == block, rows, -np.inf).argmax(-1))
    text = "of tied elements the lowest of {} lanes wins, not the first index"
    if size := steps.sized("wrong tie", text, sizes):
        order = np.argsort(np.arange(length) % size, kind="stable")
        return np.asarray(order[rows[..., order].argmax(-1)])
    if size := steps.sized("wrong index", "the index is the start of its block of {}", sizes):
        return np.asarray(found // size * size)
    text = "the index adds its block's number, not the block's offset (blocks of {})"
    if size := steps.sized("wrong index", text, sizes):
        return np.asarray(found // size + found % size)
    if steps.slip("wrong index", "the index is a flat offset: it includes the row's"):
        return np.asarray(found + length * np.arange(found.size).reshape(found.shape))
    return np.asarray(found)
