"""The arithmetic that all fused attentions share. Tensors are (..., heads, length, features)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from adump.kernels.references.aten.definitions.table import require

_SCORES_AT_A_TIME = 1 << 20  # a long sequence's scores would not fit in memory all at once


class Attended(NamedTuple):
    output: Tensor
    logsumexp: Tensor
    empty: Tensor  # the rows whose keys are all masked; their output is zero here
    may_be_nan: Tensor  # where a kernel may give NaN instead: those rows, and behind a masked NaN


@dataclass(frozen=True)
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None = None
    mask: Tensor | None = None  # added to the scores or, if boolean, true for the keys that count
    ahead: int | None = None  # query i sees keys up to i + ahead
    behind: int | None = None  # and from i - behind

    def forward(self) -> Attended:
        """A NaN in a query, or in a key or value that is not masked, reaches the output."""
        key, value = self._per_query_head(self.key), self._per_query_head(self.value)
        spoilt = None if _is_finite(value) else (~value.isfinite()).to(value.dtype)
        finite = _is_finite(self.query) and _is_finite(key)
        parts = []
        for _, scores, hidden in self._blocks(key):
            empty = may_be_nan = hidden.all(-1, keepdim=True)
            if not finite:
                may_be_nan = empty | (hidden & ~(scores < math.inf)).any(-1, keepdim=True)
            scores = scores.masked_fill(hidden, -math.inf)
            weights = scores.softmax(-1).masked_fill(empty, 0)
            output = weights @ value
            if spoilt is not None:  # kernels either skip a masked value or multiply it by zero
                seen = (~hidden).to(value.dtype) @ spoilt > 0
                output = torch.where(seen, output, weights @ value.nan_to_num(0, 0, 0))
                may_be_nan = may_be_nan | (hidden.to(value.dtype) @ spoilt > 0)
            parts.append(
                (
                    output,
                    scores.logsumexp(-1, keepdim=True),
                    empty.expand(*output.shape[:-1], 1),
                    may_be_nan.expand(output.shape),
                )
            )
        output, logsumexp, empty, may_be_nan = (torch.cat(p, -2) for p in zip(*parts, strict=True))
        return Attended(output, logsumexp.squeeze(-1), empty.squeeze(-1), may_be_nan)

    def backward(
        self, grad: Tensor, output: Tensor, logsumexp: Tensor | None, of_mask: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of the query, key, value and mask, from what the forward pass saved."""
        key, value = self._per_query_head(self.key), self._per_query_head(self.value)
        finite = all(map(_is_finite, (self.query, key, value, grad, output)))
        of_key, of_value = torch.zeros_like(key), torch.zeros_like(value)
        of_query, of_scores = [], []
        for rows, scores, hidden in self._blocks(key):
            # How far a NaN spreads through masked places depends on the kernel's block size.
            require(finite or not hidden.any(), "NaN or infinity together with a mask")
            scores, seed = scores.masked_fill(hidden, -math.inf), grad[..., rows, :]
            if logsumexp is None:
                weights = scores.softmax(-1)
            else:
                weights = (scores - logsumexp[..., rows, None]).exp()
            weights = weights.masked_fill(hidden, 0)
            mean = (seed * output[..., rows, :]).sum(-1, keepdim=True)
            slopes = weights * (seed @ value.mT - mean)
            of_query.append(slopes @ key * self._factor)
            of_key += slopes.mT @ self.query[..., rows, :] * self._factor
            of_value += weights.mT @ seed
            if of_mask:
                of_scores.append(slopes)
        of_key, of_value = (
            torch.unflatten(found, -3, (self.key.shape[-3], -1)).sum(-3)
            for found in (of_key, of_value)
        )
        of_bias = torch.cat(of_scores, -2) if of_mask else None
        return torch.cat(of_query, -2), of_key, of_value, of_bias

    @property
    def _factor(self) -> float:
        return 1 / math.sqrt(max(self.query.shape[-1], 1)) if self.scale is None else self.scale

    def _per_query_head(self, tensor: Tensor) -> Tensor:
        """In grouped-query attention, neighbouring query heads share a key head."""
        if (
            min(tensor.dim(), self.query.dim()) < 3
            or not 0 < tensor.shape[-3] < self.query.shape[-3]
        ):
            return tensor
        return tensor.repeat_interleave(self.query.shape[-3] // tensor.shape[-3], -3)

    def _blocks(self, key: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each run of queries: its rows, its scores, and which of those are masked."""
        queries, keys = self.query.shape[-2], key.shape[-2]
        step = max(_SCORES_AT_A_TIME // max(math.prod(self.query.shape[:-2]) * keys, 1), 1)
        for start in range(0, max(queries, 1), step):
            rows = slice(start, min(start + step, queries))
            scores = self.query[..., rows, :] @ key.mT * self._factor
            distance = torch.arange(keys) - torch.arange(rows.start, rows.stop)[:, None]
            hidden = distance > (keys if self.ahead is None else self.ahead)
            if self.behind is not None:
                hidden = hidden | (distance < -self.behind)
            if self.mask is not None:
                mask = self.mask.expand(*self.mask.shape[:-2], queries, keys)[..., rows, :]
                if mask.dtype is torch.bool:
                    hidden = hidden | ~mask
                else:
                    scores, hidden = scores + mask, hidden | (mask == -math.inf)
            yield rows, scores, hidden


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum(dtype=torch.float64).isfinite())
