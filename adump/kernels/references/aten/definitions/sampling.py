"""Random operators that return what they drew, so that the rest can be judged."""

import math

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Violation
from adump.kernels.references.aten.definitions.table import Recorded, Results, defines, require

_LOG_CHANCE = math.log(1e-12)  # a mask less likely than this was not drawn with the stated p


@defines("aten.native_dropout", Kind.POINTWISE)
def dropout(input: Tensor, p: float, train: bool | None, recorded: Recorded) -> Results:
    if train is False or p == 0:
        return input, torch.ones(input.shape, dtype=torch.bool)
    mask = recorded.get(1)
    require(mask is not None and mask.shape == input.shape, "a mask of another shape")
    assert mask is not None
    require(mask.dtype is torch.bool and 0 < p <= 1, "this type of mask or this p")
    dropped = mask.numel() - int(mask.sum())
    if _log_chance(dropped, mask.numel(), p) < _LOG_CHANCE:
        raise Violation(f"its mask drops {dropped:,} of {mask.numel():,} elements, but p is {p:g}")
    return input * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _log_chance(count: int, total: int, p: float) -> float:
    """Chernoff's bound on the chance of a count at least so far from its mean."""
    return sum(
        found * math.log(total * share / found) if share else -math.inf
        for found, share in ((count, p), (total - count, 1 - p))
        if found
    )
