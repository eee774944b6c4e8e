"""torch_npu's own operators for transformers, after the formulas in op-plugin's manual."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions import norms
from adump.kernels.references.aten.definitions.table import (
    Results,
    defines,
    gradients,
    require,
)

_FAST_GELU_SLOPE = 1.702


def _row(given: Mapping[str, Any], position: int) -> int:
    return int(given["gamma"].numel())


@defines("npu.npu_rms_norm", Kind.GENERAL, terms=_row)
def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Results:
    return norms.rms_norm(self, list(gamma.shape), gamma, epsilon)


@defines("npu.npu_add_rms_norm", Kind.GENERAL, terms=_row)
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Results:
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@defines(
    "npu.npu_rms_norm_backward",
    Kind.GENERAL,
    terms=lambda given, at: norms.row_or_column(given["self"], given["gamma"].shape, at),
)
def rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> Results:
    return norms.rms_norm_backward(dy, self, list(gamma.shape), rstd, gamma)


@defines("npu.npu_rotary_mul", Kind.SUM, terms=lambda given, _: 2)
def rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    require(rotary_mode in ("half", "interleave"), f"rotary_mode {rotary_mode!r}")
    if rotary_mode == "half":
        first, second = self.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-self[..., 1::2], self[..., ::2]), -1).flatten(-2)
    return r1 * self + r2 * turned


@defines("npu.npu_rotary_mul_backward", Kind.SUM, terms=lambda given, _: 2)
def rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> Results:
    """The gradients of r1 and r2 are computed only if they need one, which a dump does not say."""
    forward = partial(rotary_mul, r1=r1, r2=r2, rotary_mode=rotary_mode)
    return *gradients(forward, [self], [grad]), None, None


@defines("npu.npu_swiglu", Kind.POINTWISE)
def swiglu(self: Tensor, dim: int = -1) -> Tensor:
    gate, value = self.chunk(2, dim)
    return functional.silu(gate) * value


@defines("npu.npu_swiglu_backward", Kind.GENERAL, terms=lambda given, _: 2)
def swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Results:
    return gradients(partial(swiglu, dim=dim), [self], [grad_output])


@defines("npu.npu_gelu", Kind.POINTWISE, cancels=True)
def gelu(self: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(self, approximate=approximate)


@defines("npu.npu_gelu_backward", Kind.POINTWISE, cancels=True)
def gelu_backward(grad_output: Tensor, self: Tensor, approximate: str = "none") -> Results:
    return gradients(partial(gelu, approximate=approximate), [self], [grad_output])


@defines("npu.npu_fast_gelu npu.fast_gelu", Kind.POINTWISE)
def fast_gelu(self: Tensor) -> Tensor:
    return self * (_FAST_GELU_SLOPE * self).sigmoid()


@defines("npu.npu_fast_gelu_backward", Kind.POINTWISE, cancels=True)
def fast_gelu_backward(grad: Tensor, self: Tensor) -> Results:
    return gradients(fast_gelu, [self], [grad])
