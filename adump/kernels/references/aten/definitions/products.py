"""Matrix products that are scaled, grouped or in integers, and the backward pass of `matmul`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.table import (
    Recorded,
    Results,
    defines,
    kernels_own,
    require,
)


def _inner_length(given: Mapping[str, Any], position: int) -> int:
    return int(given["self"].shape[-1])


@defines("aten._int_mm", Kind.EXACT)
def integer_product(self: Tensor, mat2: Tensor) -> Tensor:
    """Sums of 8-bit products are exact in float64."""
    return (self.double() @ mat2.double()).long().int()


@defines("aten._scaled_mm", Kind.PRODUCT, terms=_inner_length)
def scaled_product(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
) -> Tensor:
    by_tensor = scale_a.numel() == scale_b.numel() == 1
    by_row = scale_a.shape == (len(self), 1) and scale_b.shape == (1, mat2.shape[1])
    require(by_tensor or by_row, "scales for blocks")
    require(scale_result is None or (scale_result == 1).all(), "a scale_result other than 1")
    product = self @ mat2 * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return product if bias is None else product + bias


@defines("aten._grouped_mm", Kind.PRODUCT, terms=_inner_length)
def grouped_product(
    self: Tensor, mat2: Tensor, offs: Tensor | None, bias: Tensor | None, recorded: Recorded
) -> Tensor:
    """`offs` ends each group along the axis that a 2-D operand has for all groups together."""
    require(bias is None, "a bias")
    if offs is None:
        return torch.bmm(self, mat2)
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    require(all(group.start <= group.stop for group in groups), "offsets that decrease")
    if self.dim() == mat2.dim() == 2:
        result = self.new_zeros(len(groups), len(self), mat2.shape[1])
        for at, group in enumerate(groups):
            result[at] = self[:, group] @ mat2[group]
        return result
    # What lies beyond the last group is never written.
    result = kernels_own(recorded, 0, self.new_zeros(self.shape[-2], mat2.shape[-1])).clone()
    for at, group in enumerate(groups):
        if self.dim() == 2:
            result[group] = self[group] @ mat2[at]
        else:
            result[:, group] = self[at] @ mat2[:, group]
    return result


def _gradient_terms(given: Mapping[str, Any], position: int) -> int:
    products = given["grad"].numel() * given["self"].shape[-1]
    return int(products // max(given["other" if position else "self"].numel(), 1))


@defines("aten.matmul_backward", Kind.PRODUCT, terms=_gradient_terms)
def matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, mask: list[bool], recorded: Recorded
) -> Results:
    if other.dim() == 1:
        grad = grad.unsqueeze(-1)
    if self.dim() == 1:
        grad = grad.unsqueeze(-2)
    left = self.unsqueeze(0) if self.dim() == 1 else self
    right = other.unsqueeze(-1) if other.dim() == 1 else other

    def gradient(position: int, first: Tensor, second: Tensor) -> Tensor:
        """torch_npu may leave the sum over broadcast axes to autograd."""
        operand, matrix = ((self, left), (other, right))[position]
        theirs = recorded.get(position, operand)
        if theirs.numel() != operand.numel():
            product = first @ second
            return product.squeeze(-1) if position and other.dim() == 1 else product
        if matrix.shape[:-2].numel() == 1 and first.dim() > 2:  # one product over all batches
            batch = grad.shape[:-2]
            first = first.expand(*batch, -1, -1).movedim(-2, 0).flatten(1)
            second = second.expand(*batch, -1, -1).flatten(0, -2)
            product = first @ second
        else:
            product = (first @ second).sum_to_size(matrix.shape)
        same = theirs.squeeze().shape == operand.squeeze().shape
        return product.reshape(theirs.shape if same else operand.shape)

    return (
        gradient(0, grad, right.mH) if mask[0] else None,
        gradient(1, left.mH, grad) if mask[1] else None,
    )
