"""The ONNX node that an operator stands for, from what its capture left in `context`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from adump.kernels.expected import Unchecked
from adump.model.operator import Operator

# Which of the operator's tensors make up one of the node's values: one, a sequence of them, or
# none where the value is left out. Text names the kind of a value that could not be stored.
Slot = int | tuple[int, ...] | str | None


@dataclass(frozen=True, slots=True)
class OnnxNode:
    opset: int
    domain: str
    inputs: tuple[Slot, ...]
    outputs: tuple[bool, ...]  # whether the node asks for each


@dataclass(frozen=True, slots=True)
class NodeRequest:
    """One node, and its inputs: arrays, lists of arrays or None."""

    type: str
    domain: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[Any]
    outputs: Sequence[bool]
    elements: int  # in the operator's recorded tensors, which set the limits
    wide: bool  # its floating inputs were widened, so all of it should run in float64


def read(op: Operator) -> OnnxNode:
    try:
        node = msgspec.convert(op.context["onnx"], OnnxNode)
    except msgspec.ValidationError as error:
        raise Unchecked(f"its description as an ONNX node is not valid: {error}") from error
    used = [at for slot in node.inputs for at in positions(slot)]
    if used != list(range(len(used))) or len(used) > len(op.inputs):
        raise Unchecked("its description as an ONNX node does not fit its inputs")
    return node


def positions(slot: Slot) -> tuple[int, ...]:
    return (slot,) if isinstance(slot, int) else slot if isinstance(slot, tuple) else ()
