"""The length of the longest sum in a node, which its bound follows."""

import math

from adump.kernels.references.onnx import catalogue
from adump.model.operator import Operator


def longest_sum(op: Operator, outputs: int) -> int:
    """How many terms go into one of the `outputs` elements of a result, or a little more."""
    shapes = [tensor.shape for tensor in op.inputs] or [()]
    first = shapes[0] or (1,)
    match op.type:
        case "MatMul" | "MatMulNBits" | "MatMulBnb4":
            return first[-1]
        case "Gemm" | "FusedGemm":
            return first[0 if op.arguments.get("transA") else -1]
        case "FusedMatMul" | "TransposeMatMul":
            rows = 0 if op.arguments.get("transBatchA") else -min(len(first), 2)
            return first[rows if op.arguments.get("transA") else -1]
        case "Conv" | "FusedConv":
            return math.prod(shapes[1][1:])
        case "ConvTranspose":
            return math.prod(shapes[1][:1] + shapes[1][2:])
        case "AveragePool" | "LpPool":
            return math.prod(op.arguments["kernel_shape"])
        case "Sum" | "Mean":
            return len(shapes)
        case "CumSum":
            return max(first)
        case "Einsum":
            return max(max(math.prod(shape) // max(outputs, 1), *shape, 1) for shape in shapes)
        case "EmbedLayerNormalization" | "QEmbedLayerNormalization":
            return op.results[0].shape[-1] if op.results[0].shape else 1
        case "Attention" | "GroupQueryAttention" | "MultiHeadAttention" | "QAttention":
            # Over the features, or over the keys of a cache, which has four axes or five.
            return max(*first[-2:], *(shape[-2] for shape in shapes if len(shape) > 3), 1)
    if op.type in catalogue.TWO_TERMS:
        return 2
    if op.type in catalogue.OVER_IMAGES:
        return math.prod(first[2:])
    reduced = math.prod(first) // max(outputs, 1)
    return reduced if op.type in catalogue.SUMS else max(reduced, *first[-2:])
