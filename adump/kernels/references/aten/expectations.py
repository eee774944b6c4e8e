"""What each result of an ATen operator should be."""

import contextlib
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from adump.kernels.expected import Expected, Unchecked, Violation, operator_precision
from adump.kernels.references.aten import bounds as aten_bounds
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten import guards as aten_guards
from adump.kernels.references.aten.bounds import ExactResult
from adump.kernels.references.aten.calls import REFUSALS, AtenCall, NamedArrays, quietly
from adump.kernels.references.aten.catalogue import Family
from adump.model import dtypes, torch_adapter
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_SOURCES = ("grad_output", "source", "values", "src")


def expectations(op: Operator) -> list[Expected | None]:
    """One entry for each of the operator's results."""
    with quietly():
        try:
            call = AtenCall(op)
            aten_guards.check(call)
            runs = _Runs(call)
            made = runs.native if call.family is Family.EXACT else runs.exact
            if missing := made.keys() - {tensor.name for tensor in op.results}:
                raise Violation(f"it did not return its {min(missing)}")
            _check_width(call)
            return [runs.expected(position, tensor) for position, tensor in enumerate(op.results)]
        # A stranger's arguments may be of any kind, and not only of a kind that PyTorch refuses.
        except (*REFUSALS, AttributeError, KeyError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise Unchecked(f"it cannot be run again on the CPU: {cause}") from error


def exact_results(op: Operator) -> list[Tensor | None]:
    with quietly():
        try:
            aten_guards.check(call := AtenCall(op))
            made = call.run(torch.float64)
        except (*REFUSALS, AttributeError, KeyError) as error:
            raise Unchecked(f"it cannot be run again on the CPU: {error}") from error
    return [Tensor.of(made[t.name]) if t.name in made else None for t in op.results]


def _check_width(call: AtenCall) -> None:
    """A result narrower than every input would otherwise buy itself a wider bound."""
    op, chosen = call.op, call.arguments.get("dtype") or call.arguments.get("input_dtype")
    given = operator_precision(replace(op, outputs=(), precision=""))
    if given is None or chosen or call.schema.mutated or call.family is Family.EXACT:
        return
    for tensor in op.outputs:
        floating = dtypes.is_floating(tensor.dtype_name)
        narrower = floating and dtypes.precision(tensor.dtype_name).bits < min(given.bits, 32)
        if narrower and not any("float8" in other.dtype_name for other in op.inputs):
            raise Violation(f"its {tensor.label} is {tensor.dtype_name}, narrower than its inputs")


class _Runs:
    """The call in each of the precisions that judging it takes, run when first needed."""

    def __init__(self, call: AtenCall) -> None:
        self.call, self.op = call, call.op
        self.precision = operator_precision(call.op)
        self.double = self.precision is not None and self.precision.bits == 64

    @cached_property
    def native(self) -> NamedArrays:
        try:
            return self.call.run(None)
        except REFUSALS:  # the CPU lacks many kernels for the narrowest types
            return self.call.run(torch.float32)

    @cached_property
    def exact(self) -> NamedArrays:
        return self.native if self.precision is None else self.call.run(torch.float64)

    @cached_property
    def trusted(self) -> NamedArrays:
        with contextlib.suppress(*REFUSALS):
            return self.call.run(torch.float32) if self.double else self.native
        return {}

    @cached_property
    def magnitudes(self) -> NamedArrays:
        return self.call.run(torch.float64 if self.double else torch.float32, absolute=True)

    def expected(self, position: int, actual: Tensor) -> Expected | None:
        call, name = self.call, actual.name
        rounds = call.family is not Family.EXACT and dtypes.is_floating(actual.dtype_name)
        values = (self.exact if rounds else self.native).get(name)
        # Batch norm's saved statistics are empty on the CPU outside training, but not elsewhere.
        if values is None or (position and not values.size):
            return None
        if values.shape != actual.shape or not values.size:
            return Expected(Tensor.of(values))
        if not rounds:
            return self._unrounded(actual, values)
        result = self._result(actual, dtypes.widen(values), dtypes.name_of(values.dtype))
        bound = self._bound(position, name, result)
        return Expected(_with_overflow(result, bound, actual), bound)

    def _unrounded(self, actual: Tensor, values: Array) -> Expected:
        if not dtypes.is_floating(actual.dtype_name):
            return Expected(Tensor.of(self._with_ties(actual, values)))
        if dtypes.name_of(values.dtype) != actual.dtype_name:  # `native` had to widen, or an item
            values = dtypes.round_to(values, actual.dtype_name)
        subnormal = 2.0**-126 if dtypes.precision(actual.dtype_name).bits <= 32 else 0.0
        return Expected(Tensor.of(values), Tensor.of(np.broadcast_to(subnormal, values.shape)))

    def _with_ties(self, actual: Tensor, indices: Array) -> Array:
        """The expected indices, or the kernel's own where they point at an equal value."""
        call = self.call
        searches = call.base in catalogue.SEARCHES | catalogue.POOL_SEARCHES
        gives_values = actual is self.op.results[0] and not call.base.startswith("arg")
        if not searches or gives_values or call.arguments.get("stable"):
            return indices
        given = actual.numpy()
        if np.array_equal(given, indices) or given.dtype != indices.dtype:
            return indices
        source, axis = dtypes.widen(torch_adapter.to_numpy(call.arguments["self"])), -1
        if call.base in catalogue.POOL_SEARCHES:
            source = source.reshape(*source.shape[: -3 if "3d" in call.base else -2], -1)
        elif call.arguments.get("dim") is None or not source.ndim:
            source = source.reshape(-1)
        else:
            source = np.moveaxis(source, axis := call.arguments["dim"], -1)

        def along_last(array: Array) -> Array:
            moved = np.moveaxis(array, axis, -1) if array.ndim == source.ndim else array
            return moved.reshape(*source.shape[:-1], -1)

        theirs, ours = along_last(given), along_last(indices)
        inside = theirs.clip(0, source.shape[-1] - 1)
        found, wanted = (np.take_along_axis(source, at, -1) for at in (inside, ours))
        tied = (theirs == inside) & ((found == wanted) | ((found != found) & (wanted != wanted)))
        if call.base not in catalogue.POOL_SEARCHES:  # no place may be given twice
            tied &= (np.diff(np.sort(theirs), axis=-1) != 0).all(axis=-1, keepdims=True)
        chosen = np.where(tied, theirs, ours)
        moved = np.moveaxis(chosen, -1, axis) if indices.ndim == source.ndim else chosen
        return moved.reshape(indices.shape)

    def _result(self, actual: Tensor, exact: Array, made_in: str) -> ExactResult:
        stored = dtypes.precision(actual.dtype_name)
        computed = operator_precision(self.op, actual) or stored
        family = self.call.family
        if family is Family.POINTWISE:  # type promotion computes in the result's type
            narrow = [
                dtypes.precision(t.dtype_name)
                for t in self.op.results
                if dtypes.is_floating(t.dtype_name)
            ]
            in_place = bool(self.call.schema.outs)
            computed = computed if in_place else max(narrow, key=lambda found: found.unit)
        if dtypes.is_floating(made_in):  # integers divide into float32 even in the float64 run
            computed = max(computed, dtypes.precision(made_in), key=lambda found: found.unit)
        # Other sums in a narrow type often round as they go, which only running them can tell.
        one_sum = self.call.base in catalogue.PRODUCTS - {"addbmm"}
        if family is Family.SUM and (one_sum or computed.bits >= 32 or self.op.precision):
            return ExactResult(exact, stored, computed)
        trusted = self.trusted.get(actual.name)
        if trusted is None or trusted.shape != exact.shape:
            return ExactResult(exact, stored, computed)
        return ExactResult(exact, stored, computed, trusted, 2.0**-29 if self.double else 1.0)

    def _bound(self, position: int, name: str, result: ExactResult) -> Tensor:
        call = self.call
        if call.family is Family.POINTWISE:
            return aten_bounds.pointwise(result, self._operand(position, result))
        if call.family is Family.SUM:
            terms = self._counts(name) if call.base in catalogue.SCATTERS else self._terms(name)
            bias, declared = self._bias(result), bool(self.op.precision)
            return aten_bounds.summed(result, self.magnitudes[name], terms, bias, declared=declared)
        last = max((tensor.shape[-1] for tensor in call.tensors() if tensor.dim()), default=1)
        return aten_bounds.general(result, max(self._reduction(name), last))

    def _operand(self, position: int, result: ExactResult) -> Array | None:
        call = self.call
        if call.base not in catalogue.CANCELLING and not call.base.endswith("_backward"):
            return None
        first = call.tensors(next(iter(call.arguments)))
        if not first or (call.base in ("add", "sub") and _is_plain_sum(call.arguments)):
            return None
        operand = torch_adapter.to_numpy(first[min(position, len(first) - 1)])
        return np.broadcast_to(operand, result.exact.shape)

    def _bias(self, result: ExactResult) -> Array | None:
        given, shape = self.call.arguments, result.exact.shape
        if result.narrow and given.get("beta"):
            return np.broadcast_to(torch_adapter.to_numpy(given["self"] * given["beta"]), shape)
        if result.narrow and given.get("bias") is not None:
            by_channel = torch_adapter.to_numpy(given["bias"]).reshape(-1, *[1] * (len(shape) - 2))
            return np.broadcast_to(by_channel, shape)
        return None

    def _reduction(self, name: str) -> int:
        """How many input elements there are to each element of a result."""
        largest = max((tensor.numel() for tensor in self.call.tensors()), default=1)
        return max(math.ceil(largest / self.exact[name].size), 1)

    def _terms(self, name: str) -> int:
        """How many terms each element of a sum has, at most."""
        base, given = self.call.base, self.call.arguments
        if base in catalogue.PRODUCTS:
            factors = [
                t for n in given if n not in self.call.schema.outs for t in self.call.tensors(n)
            ]
            count = factors[-2].shape[-1] * (len(factors[-2]) if base == "addbmm" else 1)
        elif base == "convolution" or (base == "convolution_backward" and name == "result0"):
            count = given["weight"].numel() // self.exact[name].shape[1]
        elif base == "convolution_backward":
            count = given["grad_output"].numel() // given["grad_output"].shape[1]
        elif base == "cumsum":
            count = given["self"].shape[given["dim"]] if given["self"].dim() else 1
        elif base in ("sum", "mean"):
            count = self._reduction(name)
        elif base.startswith("nll_loss"):
            count = given["target"].numel()
        else:  # windows may overlap
            window = given.get("kernel_size") or [given.get("size", 3)]
            count = max(self._reduction(name), max(window) ** (3 if "3d" in base else 2))
        return max(int(count), 1)

    def _counts(self, name: str) -> Array:
        """How many terms a scatter adds into each element."""
        given = self.call.arguments
        changes: dict[str, Any] = {
            source: torch.ones(()).expand(given[source].shape)
            for source in _SOURCES
            if source in given
        }
        changes |= {"self": torch.zeros(()).expand(given["self"].shape)} if "self" in given else {}
        changes |= {
            key: off for key, off in (("alpha", 1), ("scale_grad_by_freq", False)) if key in given
        }
        return self.call.run(torch.float32, absolute=True, **changes)[name]


def _is_plain_sum(arguments: dict[str, Any]) -> bool:
    """Whether two tensors of one type are added as they are, which rounds only once."""
    left, right = arguments.get("self"), arguments.get("other")
    tensors = isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor)
    return tensors and arguments.get("alpha", 1) == 1 and left.dtype == right.dtype  # type: ignore[union-attr]


def _with_overflow(result: ExactResult, bound: Tensor, actual: Tensor) -> Tensor:
    """The exact values, but with the actual infinities and NaNs that a correct kernel makes too."""
    exact = Tensor.of(result.exact)

    def read(box: Box) -> Array:
        values = exact.read(box)
        with np.errstate(all="ignore"):
            reach = (
                max(abs(values.max()), abs(values.min())) if values.dtype.kind == "f" else np.inf
            )
            trusted = (
                None if result.trusted is None or result.noise != 1 else result.trusted[box or ...]
            )
            if reach < result.stored.largest / 2 and (
                trusted is None or np.isfinite(trusted).all()
            ):
                return values
            got = dtypes.widen(actual.read(box))
            beyond = np.abs(values) + bound.read(box) > result.stored.largest
            rounded = dtypes.round_to(values * 2, actual.dtype_name)
            right = beyond & _same(got, rounded)
            if trusted is not None:
                right |= _same(got, dtypes.widen(trusted))
            return np.where(right & ~np.isfinite(got), got, values)

    return replace(exact, source=read)


def _same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | (np.isnan(left) & np.isnan(right)))
