"""An ONNX node against its reference, run in float64 on the node's recorded inputs."""

import contextlib
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from adump.kernels.expected import IS_RANDOM, Expected, Reference, Unchecked
from adump.kernels.references.inputs import widened
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx import node as onnx_node
from adump.kernels.references.onnx.bounds import (
    cast_to_integers,
    exactly_one_of,
    quantized,
    top_k,
    with_rounding,
)
from adump.kernels.references.onnx.calls import element_count, native, outputs_of, run
from adump.kernels.references.onnx.definitions.blocked import BLOCK_SIZES
from adump.kernels.references.onnx.definitions.table import BLOCKED, DEFINITIONS
from adump.kernels.references.onnx.subgraphs import as_unrolled
from adump.model import dtypes
from adump.model.operator import Operator
from adump.model.optimised import RANDOM
from adump.model.tensor import Tensor
from adump.model.values import Opaque, leaves

MAX_ELEMENTS = 1 << 28


class OnnxReference(Reference):
    def expect(self, op: Operator) -> Sequence[Expected | None]:
        node = onnx_node.read(op)
        _refuse(op, node)
        if op.traits.with_children:
            return as_unrolled(op)
        op = _with_block_size(op, node)
        floating = any(dtypes.is_floating(result.dtype_name) for result in op.results)
        if op.type in catalogue.QUANTIZERS or op.type == "DynamicQuantizeLinear":
            return quantized(op, node)
        if op.type == "TopK":
            return top_k(op, node)
        scatters = (
            op.type in catalogue.SCATTERS
            and op.arguments.get("reduction") not in catalogue.COMBINING
        )
        if op.type in ("Cast", "CastLike") and not floating:
            return [cast_to_integers(op, values) for values in run(op, node, native)]
        if op.type in catalogue.EXACT or scatters or not floating:
            outputs = outputs_of(op, node, native)
            pairs = zip_longest(outputs, op.results[: len(outputs)])
            expected: list[Expected | None] = [exactly_one_of(*pair) for pair in pairs]
            if op.type == "Dropout" and node.opset < 12:  # its mask was undefined in inference
                expected[1:] = [None] * (len(expected) - 1)
            return expected
        return with_rounding(op, node)

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        _refuse(op, node := onnx_node.read(op))
        keeps_types = op.type in catalogue.KEEP_TYPES or op.type in catalogue.QUANTIZERS
        convert = native if keeps_types else widened
        return [*map(Tensor.of, run(_with_block_size(op, node), node, convert))]

    def evaluate(self, op: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        casts = op.type in ("Cast", "CastLike") and inputs and op.results
        if casts and all(dtypes.is_floating(t.dtype_name) for t in (inputs[0], op.results[0])):
            return [inputs[0]]
        # These need their recorded types, which say how to quantise.
        typed = op.type in catalogue.KEEP_TYPES or op.type in catalogue.QUANTIZERS
        typed = (typed or op.type.startswith("DynamicQuantize")) and not casts
        given = [
            new if new is old else Tensor.of(new.numpy().astype(old.dtype if typed else new.dtype))
            for old, new in zip(op.inputs, inputs, strict=True)
        ]
        return super().evaluate(op, given)


def reference_for(op: Operator) -> Reference | None:
    domain = onnx_node.read(op).domain
    if domain not in catalogue.DOMAINS and (domain, op.type) not in DEFINITIONS | catalogue.ADOPTED:
        return None
    if importlib.util.find_spec("onnx") is None:
        raise Unchecked("its reference needs onnx: pip install 'adump[onnx]'")
    return OnnxReference()


def _with_block_size(op: Operator, node: onnx_node.OnnxNode) -> Operator:
    """A blocked layout's block size follows the processor. Take the one that fits the result."""
    if node.domain != BLOCKED:
        return op
    actual = widened(op.results[0])

    def misfits(candidate: Operator) -> float:
        with contextlib.suppress(Unchecked):
            exact = run(candidate, node, widened)[0]
            if exact.shape == actual.shape:
                return int(np.count_nonzero(~np.isclose(actual, exact, 1e-2, 0, equal_nan=True)))
        return math.inf

    sized = [replace(op, arguments={**op.arguments, "block": size}) for size in BLOCK_SIZES]
    return min(sized, key=misfits)


def _refuse(op: Operator, node: onnx_node.OnnxNode) -> None:
    if op.type in catalogue.SUMS and not (
        op.inputs and all(isinstance(s, int | None) for s in node.inputs)
    ):
        raise Unchecked("its inputs are not plain tensors")
    tensors = (*op.inputs, *op.results)
    if kinds := [slot for slot in node.inputs if isinstance(slot, str)]:
        raise Unchecked(f"an input was not stored: it is {kinds[0]}")
    if not op.results or any(isinstance(leaf, Opaque) for leaf in leaves(op.arguments)):
        raise Unchecked("an attribute was not stored" if op.results else "it has no numeric output")
    if not all(tensor.has_data and tensor.dtype_name != dtypes.BYTES for tensor in tensors):
        raise Unchecked("the dump lacks the values of its tensors")
    # The limits follow the tensors' sizes, which a broadcast tensor could claim at no cost.
    if any(tensor.size > 1 << 16 and tensor.packed_shape != tensor.shape for tensor in tensors):
        raise Unchecked("it has a large broadcast tensor, which ONNX never makes")
    if (elements := element_count(op)) > MAX_ELEMENTS:
        raise Unchecked(f"its tensors have {elements:,} elements, past the limit of 2^28")
    mode = node.inputs[2] if op.type == "Dropout" and len(node.inputs) > 2 else None
    if op.type in RANDOM or (isinstance(mode, int) and op.inputs[mode].numpy().any()):
        raise Unchecked(IS_RANDOM)
    if op.type == "ImageDecoder":
        raise Unchecked("its reference would hand the dump's bytes to an image library")
