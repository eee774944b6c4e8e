"""What `If`, `Loop` and `Scan` do with their subgraphs, as ONNX defines it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from adump.builders.onnx.model import domain

# Runs the subgraph in this attribute, as this iteration or as no loop, and returns its outputs.
Body = Callable[[str, int | None, Sequence[Any]], list[Any]]

_FIRST_SCAN_WITHOUT_BATCH = 9  # an opset


def can_unroll(node: NodeProto, opset: int) -> bool:
    if node.op_type == "Scan" and opset < _FIRST_SCAN_WITHOUT_BATCH:
        return False
    return node.op_type in ("If", "Loop", "Scan") and not domain(node.domain)


def unrolled(node: NodeProto, inputs: Sequence[Any], body: Body) -> list[Any]:
    """The node's outputs. One that stacks the results of no iteration at all is None."""
    if node.op_type == "If":
        return body("then_branch" if inputs[0].item() else "else_branch", None, ())
    return _loop(node, inputs, body) if node.op_type == "Loop" else _scan(node, inputs, body)


def _loop(node: NodeProto, inputs: Sequence[Any], body: Body) -> list[Any]:
    count, goes_on, *carried = [*inputs] + [None] * (2 - len(inputs))
    declared = next(a.g.input for a in node.attribute if a.name == "body")
    # A body may declare its counter and its condition as vectors of one element.
    counter, flag = ([1] * len(value.type.tensor_type.shape.dim) for value in declared[:2])
    goes_on = np.full(flag, True if goes_on is None else goes_on.item())
    rows = []
    for at in itertools.count() if count is None else range(count.item()):
        if not goes_on.item():
            break
        goes_on, *made = body("body", at, [np.full(counter, at, np.int64), goes_on, *carried])
        carried, rest = made[: len(carried)], made[len(carried) :]
        rows.append(rest)
    scanned = range(len(node.output) - len(carried))
    return [*carried, *(_stacked([row[at] for row in rows]) for at in scanned)]


def _scan(node: NodeProto, inputs: Sequence[Any], body: Body) -> list[Any]:
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def layout(side: str) -> Any:
        """Each tensor's axis, and whether it is taken backwards."""
        lists = (attributes.get(f"scan_{side}_{what}") for what in ("axes", "directions"))
        return zip(*(values or itertools.repeat(0) for values in lists), strict=False)

    states = len(inputs) - attributes["num_scan_inputs"]
    carried, rows = list(inputs[:states]), []
    sources = [
        np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
        for x, (axis, backwards) in zip(inputs[states:], layout("input"), strict=False)
    ]
    for at in range(len(sources[0])):
        made = body("body", at, [*carried, *(np.array(x[at], order="C") for x in sources)])
        carried = made[:states]
        rows.append(made[states:])
    scanned = zip(range(len(node.output) - states), layout("output"), strict=False)
    return carried + [
        _stacked([row[at] for row in rows][:: -1 if backwards else 1], axis)
        for at, (axis, backwards) in scanned
    ]


def _stacked(items: list[Any], axis: int = 0) -> Any:
    return np.ascontiguousarray(np.stack(items, axis)) if items else None
