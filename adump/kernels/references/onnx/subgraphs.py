"""`If`, `Loop` and `Scan`, against what the nodes of their subgraphs gave one by one."""

import math

import numpy as np

from adump.kernels.bounds.tolerances import typical_magnitude
from adump.kernels.expected import IS_RANDOM, Expected, Unchecked, operator_precision
from adump.kernels.references.inputs import widened
from adump.model import dtypes
from adump.model.operator import Operator
from adump.model.tensor import Tensor

# Inside one session a kernel may pass its 16-bit result on in float32, so each may round otherwise.
_UNITS_PER_NODE = 4


def as_unrolled(op: Operator) -> list[Expected | None]:
    """Those nodes have verdicts of their own. This judges the choosing, repeating and stacking."""
    if op.traits.random:
        raise Unchecked(IS_RANDOM)
    family = op.family() if op.family else [op]
    unit = max((found.unit for found in map(operator_precision, family) if found), default=0)
    unrolled = {t.name.removesuffix(" unrolled"): t for t in op.workspaces if t.has_data}
    expected: list[Expected | None] = []
    for output in op.outputs:
        # Where no iteration ran, only the model's declarations give the shape of an empty stack.
        due = unrolled.get(output.name, None if output.size else output)
        if due is None:
            raise Unchecked(f"the dump lacks what its subgraph gave for {output.name}")
        bound = None
        if dtypes.is_floating(due.dtype_name):
            size = np.fmax(np.nan_to_num(np.abs(widened(due)), posinf=0), typical_magnitude(due))
            bound = Tensor.of(np.asarray(_UNITS_PER_NODE * unit * math.sqrt(len(family)) * size))
        expected.append(Expected(Tensor.of(due.numpy()), bound))
    return expected
