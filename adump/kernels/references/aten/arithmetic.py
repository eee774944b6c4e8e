"""How a kernel may compute each result of an ATen operator: its kind, precision and sums."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from adump.kernels.bounds.allowance import SINGLE, Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.tolerances import typical_magnitude
from adump.kernels.expected import operator_precision, working_precision
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.calls import AtenCall
from adump.kernels.references.aten.steps import Step
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array, Precision
from adump.model.tensor import Tensor

_TERMS_PER_MMA = 8  # a tensor core adds at least so many products before it rounds
_OUTLIER_FROM = 8  # times the typical magnitude
_SOURCES = ("grad_output", "source", "values", "src")


def arithmetic(call: AtenCall, position: int, exact: Array) -> Arithmetic:
    actual = call.op.results[position]
    kind = Kind.ONE_STEP if _is_plain_arithmetic(call) else call.kind
    how = Arithmetic(kind, _precision(call, actual, exact), dtypes.precision(actual.dtype_name))
    if call.base in catalogue.THROUGH_ONE:
        how = replace(how, operand=np.broadcast_to(1.0, exact.shape))
    elif kind in (Kind.ONE_STEP, Kind.POINTWISE):
        how = replace(how, operand=_operand(call, position, exact, how))
    if kind in (Kind.ONE_STEP, Kind.POINTWISE):
        return how
    if call.definition or call.is_composite:
        return _with_accumulation(call, _with_inner_sums(call, how, actual), exact)
    if call.base in catalogue.SCATTERS:
        additions = _additions(call, actual.name)
        return replace(how, terms=max(float(additions.max()), 1), additions=additions)
    if call.op.precision and kind is Kind.GENERAL:  # it has products inside, in that precision
        how = replace(how, kind=Kind.PRODUCT)
    return _with_accumulation(call, replace(how, terms=max(_terms(call, actual), 1)), exact)


def _with_inner_sums(call: AtenCall, how: Arithmetic, actual: Tensor) -> Arithmetic:
    """A definition states its longest sum. A composite operator has the longest of its steps."""
    if definition := call.definition:
        returns = call.schema.returns
        position = returns.index(actual.name) if actual.name in returns else 0
        terms = definition.terms(call.arguments, position) if definition.terms else 1
        scatters = definition.scatters
        if how.narrow and position < len(definition.multipliers):
            multiplier = call.arguments[definition.multipliers[position]]
            how = replace(how, step_factor=_step_factor(multiplier))
    else:
        terms = max(_step_terms(step, shapes) for step, shapes in call.steps)
        scatters = any(step.base in catalogue.SCATTERS for step, _ in call.steps)
    additions = np.broadcast_to(terms, actual.shape) if scatters else None
    return replace(how, terms=max(terms, 1), additions=additions)


def _step_factor(multiplier: torch.Tensor) -> float:
    """Its largest magnitude, outliers aside: one at a masked position must excuse nothing."""
    if not multiplier.numel():
        return 1.0
    largest = float(multiplier.abs().nan_to_num(0, 0).max())
    typical = typical_magnitude(Tensor.of(torch_adapter.to_numpy(multiplier)))
    return max(min(largest, _OUTLIER_FROM * typical), 1.0)


def _step_terms(step: Step, shapes: dict[str, torch.Size]) -> int:
    results = tuple(
        Tensor.of(np.broadcast_to(0.0, shape), name=name) for name, shape in shapes.items()
    )
    if step.kind in (Kind.ONE_STEP, Kind.POINTWISE) or not results[0].size:
        return 1
    step.op = replace(step.op, outputs=results)
    return _terms(step, results[0])


def _with_accumulation(call: AtenCall, how: Arithmetic, exact: Array) -> Arithmetic:
    """How often a 16-bit product rounds its partial sums, if the capture recorded the switches."""
    switches = call.op.context
    if switches.get("allow_fp16_accumulation") is True:
        return replace(how, additions=np.broadcast_to(how.terms / _TERMS_PER_MMA, exact.shape))
    if switches.get("allow_reduced_precision_reduction") is False:
        return replace(how, additions=np.ones(exact.shape, np.int8))
    return how


def _precision(call: AtenCall, actual: Tensor, exact: Array) -> Precision:
    op, stored = call.op, dtypes.precision(actual.dtype_name)
    computed = working_precision(op, actual)
    if call.arguments.get("dtype") or call.arguments.get("input_dtype"):  # it casts first
        computed = operator_precision(op, actual) or stored
    if call.kind in (Kind.ONE_STEP, Kind.POINTWISE) and not call.schema.outs and stored.bits > 8:
        computed = stored  # type promotion computes in the result's type
    if exact.dtype.kind in "fc":  # integers divide into float32 even in the float64 run
        computed = max(computed, dtypes.precision(exact.dtype.name), key=lambda found: found.unit)
    return computed


def _is_plain_arithmetic(call: AtenCall) -> bool:
    """Whether two real tensors of one type are added or divided as they are, which rounds once."""
    given = call.arguments
    left, right = given.get("self"), given.get("other")
    if not (isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor)):
        return False
    plain = given.get("alpha", 1) == 1 and not given.get("rounding_mode") and not left.is_complex()
    return call.base in ("add", "sub", "div") and plain and left.dtype == right.dtype


def _operand(call: AtenCall, position: int, exact: Array, how: Arithmetic) -> Array | None:
    cancels = call.base in catalogue.CANCELLING or call.base.endswith("_backward")
    if call.definition:
        cancels = call.definition.cancels
    if not (cancels or any(step.base in catalogue.CANCELLING for step, _ in call.steps)):
        return None
    if not call.tensors(first := next(iter(call.arguments))):
        return None

    def argument(name: str) -> Array:
        tensors = call.tensors(name)
        return torch_adapter.to_numpy(tensors[min(position, len(tensors) - 1)])

    operand = argument(first)
    if call.base == "addcdiv":  # its numerator may underflow before the division
        wide = how.computed if how.computed.bits > 32 else SINGLE
        divisor = np.abs(argument("tensor2"))
        operand = np.abs(operand) + wide.tiny / wide.unit / np.where(divisor > 0, divisor, np.inf)
    return np.broadcast_to(operand, exact.shape)


def _terms(call: Step, actual: Tensor) -> int:
    """How many terms the longest sum behind an element has."""
    base, given = call.base, call.arguments
    reduced = math.ceil(max((t.numel() for t in call.tensors()), default=1) / actual.size)
    if base in catalogue.PRODUCTS:
        factors = [t for name in given if name not in call.schema.outs for t in call.tensors(name)]
        return factors[-2].shape[-1] * (len(factors[-2]) if base == "addbmm" else 1)
    if base == "convolution" or (base == "convolution_backward" and actual.name == "result0"):
        return int(given["weight"].numel() // actual.shape[1])
    if base == "convolution_backward":
        return int(given["grad_output"].numel() // given["grad_output"].shape[1])
    if base in ("sum", "mean"):
        return reduced
    if base.startswith("nll_loss"):
        return int(given["target"].numel())
    if base.startswith("_ctc_loss"):
        return len(given["log_probs"])
    first = next(iter(call.tensors()), torch.zeros(1))
    if isinstance(axis := given.get("dim"), int) and -first.dim() <= axis < first.dim():
        return max(reduced, first.shape[axis])
    if call.kind is Kind.SUM:  # windows may overlap
        window = given.get("kernel_size") or [given.get("size", 3)]
        return int(max(reduced, max(window) ** (3 if "3d" in base else 2)))
    if "norm" in base and call.op.results[1:]:  # its statistics say how many elements share one
        statistics = min(tensor.size or first.numel() for tensor in call.op.results)
        return max(reduced, first.numel() // max(statistics, 1), first.shape[-1])
    return max(reduced, *(t.shape[-1] for t in call.tensors() if t.dim()), 1)


def _additions(call: AtenCall, name: str) -> Array:
    """How many terms a scatter adds into each element."""
    given = call.arguments
    changes: dict[str, Any] = {
        source: torch.ones(()).expand(given[source].shape) for source in _SOURCES if source in given
    }
    changes |= {"self": torch.ones(()).expand(given["self"].shape)} if "self" in given else {}
    changes |= {
        key: off for key, off in (("alpha", 1), ("scale_grad_by_freq", False)) if key in given
    }
    return call.run(torch.float32, **changes)[name]
