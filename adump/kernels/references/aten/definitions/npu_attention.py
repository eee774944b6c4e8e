"""torch_npu's `npu_fusion_attention` and its gradient: five layouts, and masks by `sparse_mode`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.softmax_attention import Attention
from adump.kernels.references.aten.definitions.table import (
    Recorded,
    Results,
    defines,
    kernels_own,
    require,
)

_ALL_TOKENS = 2**31 - 1
_DEFAULT_MASK, _ALL_MASK, _UPPER_LEFT, _LOWER_RIGHT, _BAND = range(5)  # values of sparse_mode
# The axes of each layout as batch, heads and sequence, once H is split into heads and features.
_AXES = {"BNSD": (0, 1, 2), "BSND": (0, 2, 1), "BSH": (0, 2, 1), "SBH": (1, 2, 0), "TND": (0, 2, 1)}
_IGNORED = (
    *("inner_precise", "gen_mask_parallel", "sync", "softmax_layout", "seed", "offset", "numels"),
    *("softmax_max", "softmax_sum", "softmax_in"),
)


@dataclass(frozen=True)
class _Problem:
    layout: str
    heads: int
    tensors: tuple[Tensor, Tensor, Tensor]  # query, key and value
    scale: float
    mask: Tensor | None  # true, or 1, for the keys that do not count
    mode: int
    window: tuple[int, int]  # how many keys before and after its own place a query sees
    ends: tuple[list[int] | None, list[int] | None]  # of each sequence in TND: queries, keys

    def view(self, tensor: Tensor, of_keys: bool = False) -> Tensor:
        """As (batch, heads, sequence, features). Writing to the view writes to `tensor`."""
        require(self.layout in _AXES, f"the layout {self.layout!r}")
        if self.layout == "TND":
            tensor = tensor.unsqueeze(0)
        elif self.layout.endswith("H"):
            query, key, _ = self.tensors
            heads = self.heads * key.shape[-1] // query.shape[-1] if of_keys else self.heads
            tensor = torch.unflatten(tensor, -1, (heads, -1))
        return tensor.permute(*_AXES[self.layout], 3)

    def sequences(self) -> Iterator[tuple[slice, slice, Attention]]:
        """The queries and keys of each sequence that TND packs, or of the whole batch."""
        query, key, value = (self.view(t, of_keys=at > 0) for at, t in enumerate(self.tensors))
        ends = [[query.shape[2]], [key.shape[2]]]
        if self.layout == "TND":
            for side, given in enumerate(self.ends):
                whole = given and given == sorted(given) and given[-1:] == ends[side]
                require(whole, "sequences that do not fill their tensor")
                ends[side] = given or []
        for of_queries, of_keys in zip(*(pairwise([0, *side]) for side in ends), strict=True):
            rows, keys = slice(*of_queries), slice(*of_keys)
            plain = Attention(query[:, :, rows], key[:, :, keys], value[:, :, keys], self.scale)
            yield rows, keys, self._masked(plain)

    def _masked(self, attention: Attention) -> Attention:
        """Without a mask every key counts. From mode 2 on, the mask tensor is a fixed pattern."""
        if self.mask is None:
            return attention
        require(self.mode in range(_BAND + 1), f"sparse_mode {self.mode}")
        queries, keys = attention.query.shape[2], attention.key.shape[2]
        before, after = self.window
        if self.mode == _BAND:
            return replace(attention, ahead=keys - queries + after, behind=queries - keys + before)
        if self.mode in (_UPPER_LEFT, _LOWER_RIGHT):
            return replace(attention, ahead=0 if self.mode == _UPPER_LEFT else keys - queries)
        seen = self.mask[..., :queries, :keys] == 0
        if self.mode == _DEFAULT_MASK:
            outside = seen.triu(after + 1).any() or seen.tril(-before - 1).any()
            require(not outside, "a mask that disagrees with pre_tockens or next_tockens")
        return replace(attention, mask=seen)


def _terms(given: Mapping[str, Any], position: int) -> int:
    layout = given["input_layout"]
    axis = 0 if layout == "TND" else layout.index("S")
    features = given["query"].shape[-1] // (given["head_num"] if layout.endswith("H") else 1)
    return int(max(given["query"].shape[axis], given["key"].shape[axis], features))


@defines("npu.npu_fusion_attention", Kind.PRODUCT, terms=_terms, ignored=_IGNORED)
def fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    recorded: Recorded,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL_TOKENS,
    next_tockens: int = _ALL_TOKENS,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = _DEFAULT_MASK,
) -> Results:
    """The softmax's saved maximum and sum are not judged here, but through the gradient."""
    require(keep_prob == 1, "dropout")
    problem = _Problem(
        layout=input_layout,
        heads=head_num,
        tensors=(query, key, value),
        scale=scale,
        mask=atten_mask,
        mode=sparse_mode,
        window=(pre_tockens, next_tockens),
        ends=(actual_seq_qlen, actual_seq_kvlen),
    )
    width = query.shape[-1] * value.shape[-1] // key.shape[-1]
    result = kernels_own(recorded, 0, query.new_zeros(*query.shape[:-1], width)).clone()
    for rows, _, attention in problem.sequences():
        found, part = attention.forward(), problem.view(result)[:, :, rows]
        # The manual promises nothing for a row whose keys are all masked.
        free = found.empty[..., None] | (found.may_be_nan & part.isnan())
        part.copy_(torch.where(free, part, found.output))
    return result, None


@defines(
    "npu.npu_fusion_attention_grad",
    Kind.PRODUCT,
    terms=_terms,
    multipliers=("key", "query", "dy"),
    ignored=_IGNORED,
)
def fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    atten_mask: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL_TOKENS,
    next_tockens: int = _ALL_TOKENS,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = _DEFAULT_MASK,
) -> Results:
    require(keep_prob == 1, "dropout")
    problem = _Problem(
        layout=input_layout,
        heads=head_num,
        tensors=(query, key, value),
        scale=scale_value,
        mask=atten_mask,
        mode=sparse_mode,
        window=(pre_tockens, next_tockens),
        ends=(actual_seq_qlen, actual_seq_kvlen),
    )
    results = tuple(torch.zeros_like(tensor) for tensor in problem.tensors)
    for rows, keys, attention in problem.sequences():
        forward = attention.forward()
        require(not forward.empty.any(), "rows whose keys are all masked")
        saved = forward.output if attention_in is None else problem.view(attention_in)[:, :, rows]
        found = attention.backward(problem.view(dy)[:, :, rows], saved, None)
        for at, part in enumerate(found[:3]):
            problem.view(results[at], of_keys=at > 0)[:, :, keys if at else rows] = part
    return results
