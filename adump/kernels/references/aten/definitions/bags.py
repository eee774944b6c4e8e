"""Embedding bags. Their CPU kernels trust their offsets, and backends save different results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.table import defines, require

_SUM, _MEAN, _MAX = range(3)
_ELEMENTS_AT_A_TIME = 1 << 21  # all the rows that the bags look up may be far larger than the table


def _members(
    indices: Tensor, offsets: Tensor, bags: int, padding_idx: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The positions in `indices` that count, the bag of each, and the size of each bag."""
    require((offsets[1:] >= offsets[:-1]).all(), "offsets that decrease")
    positions = torch.arange(len(indices))
    bag = torch.searchsorted(offsets.long(), positions, right=True) - 1
    require((bag < bags).all(), "indices after the last offset")  # backends differ in those
    counted = indices != padding_idx
    bag = bag[counted]
    sizes = torch.zeros(bags, dtype=torch.long).index_add(0, bag, torch.ones_like(bag))
    return positions[counted], bag, sizes


def _runs(count: int, width: int) -> list[slice]:
    step = max(_ELEMENTS_AT_A_TIME // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _largest_bag(given: Mapping[str, Any], position: int) -> int:
    ends = torch.tensor([0, len(given["indices"])])
    return int(torch.cat([ends[:1], given["offsets"], ends[1:]]).diff().max())


def _commonest_index(given: Mapping[str, Any], position: int) -> int:
    return int(max(given["indices"].unique(return_counts=True)[1].tolist(), default=1))


@defines("aten._embedding_bag aten._embedding_bag_forward_only", Kind.SUM, terms=_largest_bag)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Tensor]:
    require(mode in (_SUM, _MEAN, _MAX), f"mode {mode}")
    bags = len(offsets) - bool(include_last_offset)
    positions, bag, sizes = _members(indices, offsets, bags, padding_idx)
    result = weight.new_full((bags, weight.shape[1]), -torch.inf if mode == _MAX else 0)
    for run in _runs(len(bag), weight.shape[1]):
        rows = weight.index_select(0, indices[positions[run]])
        if per_sample_weights is not None:
            rows = rows * per_sample_weights[positions[run], None]
        if mode == _MAX:
            result.scatter_reduce_(0, bag[run, None].expand(rows.shape), rows, "amax")
        else:
            result.index_add_(0, bag[run], rows)
    if mode == _MEAN:
        result = result / sizes.clamp(min=1)[:, None]
    return (result.masked_fill(sizes[:, None] == 0, 0),)


@defines("aten._embedding_bag_backward", Kind.SUM, terms=_commonest_index, scatters=True)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
) -> Tensor:
    require(mode in (_SUM, _MEAN, _MAX), f"mode {mode}")
    positions, bag, sizes = _members(indices, offsets, len(grad), padding_idx)
    result = grad.new_zeros(num_weights, grad.shape[1])
    if mode == _MAX:
        return result.scatter_add(
            0, maximum_indices[: len(grad)][sizes > 0].long(), grad[sizes > 0]
        )
    rows, factors = indices[positions].long(), grad.new_ones(len(bag))
    if per_sample_weights is not None:
        factors = factors * per_sample_weights[positions]
    if mode == _MEAN:
        factors = factors / sizes[bag]
    if scale_grad_by_freq:
        counts = rows.new_zeros(num_weights).index_add(0, rows, torch.ones_like(rows))
        factors = factors / counts[rows]
    for run in _runs(len(bag), grad.shape[1]):
        result.index_add_(0, rows[run], grad[bag[run]] * factors[run, None])
    return result


@defines(
    "aten._embedding_bag_per_sample_weights_backward",
    Kind.SUM,
    terms=lambda given, _: given["grad"].shape[1],
)
def sample_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, padding_idx: int
) -> Tensor:
    positions, bag, _ = _members(indices, offsets, len(grad), padding_idx)
    result = grad.new_zeros(len(indices))
    for run in _runs(len(bag), grad.shape[1]):
        rows = weight.index_select(0, indices[positions[run]])
        result[positions[run]] = (grad[bag[run]] * rows).sum(1)
    return result
