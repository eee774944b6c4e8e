"""PyTorch's decomposition of an operator, as a check on faults that its float64 kernel shares."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.tolerances import typical_magnitude
from adump.kernels.expected import Expected, Unchecked
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.agreement import agree, passes
from adump.kernels.references.aten.calls import AtenCall, NamedArrays
from adump.kernels.references.aten.steps import Step
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import Caveat
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_MOST_ELEMENTS = 1 << 18  # a decomposition makes many temporaries; most faults show at any size
# Two float64 formulas may differ by this share of the results, or of the inputs if those cancel.
_OF_RESULTS, _OF_INPUTS = 2.0**-24, 2.0**-40
_ROUNDINGS = 16  # a result within so many of the decomposition's follows it
_SHARED = "PyTorch's own CPU kernel has this fault too: it disagrees with PyTorch's decomposition"
_UNDECIDED = "PyTorch's CPU kernel and its decomposition disagree, and it follows the decomposition"

# Their decompositions call the same kernel, or do too little to go wrong in another way.
_PLAIN = catalogue.PRODUCTS | {"_to_copy", "add", "clone", "copy", "div", "neg", "sub"}
# Operators for which the decomposition is no witness, each with the reason.
_NO_WITNESS = {
    "multilabel_margin_loss_forward": "it counts the padding after a row's targets as class 0",
    "nll_loss_backward": "it gives 0 / 0 if every target is ignored",
    "nll_loss2d_backward": "it gives 0 / 0 if every target is ignored",
}
_NO_WITNESS_FOR_NON_FINITE = {
    "grid_sampler_2d": "it reads outside the image, and multiplies that by zero",
    "hardtanh_backward": "the gradient at NaN is unspecified",
}


def results(call: AtenCall, run: Callable[..., NamedArrays]) -> NamedArrays:
    """What `run` gives with decompositions for kernels. Empty if there is no second opinion."""
    steps = [step for step, _ in call.steps] if call.is_composite else [call]
    if call.definition or not any(map(_has_witness, steps)):
        return {}
    finite = all(_is_finite(tensor) for tensor in call.tensors())
    if finite and max((t.size for t in call.op.tensors), default=0) > _MOST_ELEMENTS:
        return {}

    def kernels(step: Step) -> Any:
        if _has_witness(step) and (finite or step.base not in _NO_WITNESS_FOR_NON_FINITE):
            return decomposition_table[step.function]
        return step.function

    try:
        return run(kernels=kernels)
    except Exception:  # decompositions refuse arguments in many ways of their own
        return {}


def _has_witness(step: Step) -> bool:
    plain = step.base in _PLAIN and not step.arguments.get("rounding_mode")
    if plain or step.kind is Kind.ONE_STEP or step.base in _NO_WITNESS:
        return False
    return step.function in decomposition_table


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype.itemsize > 1):
        return bool(tensor.sum().isfinite() or tensor.isfinite().all())
    return True


def reviewed(
    op: Operator,
    actual: Tensor,
    expected: Expected,
    exact: Array,
    other: Array | None,
    judge: Callable[..., Expected] | None = None,
) -> Expected:
    """`expected`, which the kernel's `exact` values gave, in the light of the `other` ones.

    Where they disagree, a result that follows the CPU's kernel is a fault. One that follows the
    decomposition, and is right everywhere else, is unchecked. `judge` bounds a result that rounds.
    """
    if other is None or other.shape != exact.shape:
        return expected
    if judge is None and dtypes.is_floating(actual.dtype_name):
        other = dtypes.round_to(other, actual.dtype_name)
    disputed = ~agree(other, exact)
    if disputed.any() and exact.dtype.kind not in "biu":
        disputed &= np.isfinite(exact) | np.isfinite(other)  # NaN or infinity: formulas differ
    if judge and disputed.any():
        disputed &= ~agree(other, exact, _OF_RESULTS * np.abs(exact))
    if judge and disputed.any():
        disputed &= ~agree(other, exact, np.asarray(_float64_noise(op, exact)))
    if disputed.any():
        disputed &= ~passes(Tensor.of(other), judge(actual=Tensor.of(other)) if judge else expected)
    if not disputed.any():
        return expected
    bound = None
    if expected.bound is not None:
        rounding = _ROUNDINGS * dtypes.precision(actual.dtype_name).unit if judge else 0
        bound = np.fmax(expected.bound.numpy(), rounding * np.abs(dtypes.widen(other)))
        bound = np.where(disputed, np.nan_to_num(bound, posinf=0), expected.bound.numpy())
    follows_kernel, given = passes(actual, expected), actual.numpy()
    follows_other = agree(given, other, bound)
    if judge:  # it may overflow
        follows_other |= agree(given, dtypes.round_to(other, actual.dtype_name))
    if (shared := disputed & follows_kernel & ~follows_other & _convicts(op, exact, other)).any():
        return replace(
            expected,
            values=Tensor.of(np.where(shared, other, expected.values.numpy())),
            bound=None if bound is None else Tensor.of(bound),
            notes=(*expected.notes, Caveat(_SHARED)),
        )
    if not follows_kernel.all() and (follows_kernel | (disputed & follows_other)).all():
        raise Unchecked(_UNDECIDED)
    return expected


def _convicts(op: Operator, exact: Array, other: Array) -> Array:
    """Where the decomposition's word counts against the kernel's.

    A kernel may pass on a NaN that it was given. And a decomposition that selects by multiplying
    with zero makes NaN of an infinity, which a kernel need not.
    """
    given = [dtypes.widen(t.numpy()) for t in _floating_inputs(op)]
    if any(np.isnan(values).any() for values in given):
        return np.asarray(~np.isnan(exact))
    if any(np.isinf(values).any() for values in given):
        return np.asarray(~np.isnan(other))
    return np.ones((), bool)


def _floating_inputs(op: Operator) -> list[Tensor]:
    return [t for t in op.inputs if t.has_data and t.size and dtypes.is_floating(t.dtype_name)]


def _float64_noise(op: Operator, exact: Array) -> float:
    given = min(map(typical_magnitude, _floating_inputs(op)), default=0.0)
    return max(_OF_RESULTS * typical_magnitude(Tensor.of(exact)), _OF_INPUTS * given)
