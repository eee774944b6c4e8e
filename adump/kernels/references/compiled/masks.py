"""A mask of random numbers, such as a dropout's, cannot be computed again. Its rate can be."""

import math

import numpy as np

from adump.builders.torch.compiled.graph import Node
from adump.kernels.expected import Violation
from adump.kernels.references.compiled.evaluation import Evaluator
from adump.model.tensor import Tensor

_IS_ABOVE = {f"aten.{how}.Scalar": how[0] == "g" for how in ("gt", "ge", "lt", "le")}
_CHANCE = 1e-10  # that a right mask is refused, on each side
_ROUNDING = 2.0**-8  # by which the rate moves if the numbers are compared in 16 bits


def check_rate(evaluator: Evaluator, name: str, mask: Tensor) -> None:
    """Raises `Violation` if this node compares uniform numbers with a limit, at another rate.

    By Chernoff's bound, n draws stray so far with a chance of at most exp(-n * divergence).
    """
    node = evaluator.nodes[name]
    match node.args:
        case [{"node": str(drawn)}, int(limit) | float(limit)] if node.target in _IS_ABOVE:
            if not (_is_uniform(evaluator, evaluator.nodes[drawn]) and mask.size):
                return
        case _:
            return
    due = min(max(1 - limit if _IS_ABOVE[node.target] else limit, 0), 1)
    rate = int(np.count_nonzero(mask.numpy())) / mask.size
    nearest = min(max(rate, due - _ROUNDING), due + _ROUNDING)
    if mask.size * _divergence(rate, nearest) > -math.log(_CHANCE):
        raise Violation(
            f"its random mask keeps {rate:.1%} of {mask.size:,} elements, "
            f"where the graph keeps {due:.1%}"
        )


def _is_uniform(evaluator: Evaluator, node: Node) -> bool:
    if node.target == "prims.convert_element_type.default" and "float" in str(node.args[-1]):
        return any(_is_uniform(evaluator, evaluator.nodes[n]) for n in evaluator.reads[node.name])
    return node.target == "prims.inductor_random.default" and "rand" in node.args


def _divergence(rate: float, due: float) -> float:
    """Kullback and Leibler's, between two coins."""
    return sum(p * math.log(p / q) for p, q in ((rate, due), (1 - rate, 1 - due)) if p)
