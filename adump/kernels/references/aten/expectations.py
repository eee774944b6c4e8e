"""What each result of an ATen operator should be."""

import contextlib
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.orders import kernel_order
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.sensitivity import Arrays, Nudge
from adump.kernels.expected import Expected, Unchecked, Violation, operator_precision
from adump.kernels.references.aten import guards as aten_guards
from adump.kernels.references.aten.arithmetic import arithmetic
from adump.kernels.references.aten.calls import REFUSALS, AtenCall, NamedArrays, quietly
from adump.kernels.references.aten.ties import with_ties
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_SHARED_FAULT = "PyTorch's own CPU kernel has this fault too, so it is not the port's"


def expectations(op: Operator) -> list[Expected | None]:
    """One entry for each of the operator's results."""
    with quietly():
        try:
            call = AtenCall(op)
            aten_guards.check(call)
            runs = _Evaluation(call)
            made = runs.native if call.kind is Kind.EXACT else runs.exact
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
    if given is None or chosen or call.schema.mutated or call.kind is Kind.EXACT:
        return
    for tensor in op.outputs:
        floating = dtypes.is_floating(tensor.dtype_name)
        narrower = floating and dtypes.precision(tensor.dtype_name).bits < min(given.bits, 32)
        if narrower and not any("float8" in other.dtype_name for other in op.inputs):
            raise Violation(f"its {tensor.label} is {tensor.dtype_name}, narrower than its inputs")


class _Evaluation:
    """The call in each of the precisions that judging it takes, run when first needed."""

    def __init__(self, call: AtenCall) -> None:
        self.call, self.op = call, call.op
        self.precision = operator_precision(call.op)

    @cached_property
    def native(self) -> NamedArrays:
        try:
            results = self.call.run(None)
        except REFUSALS:  # the CPU lacks many kernels for the narrowest types
            results = self.call.run(torch.float32)
        return self._in_recorded_order(results)

    @cached_property
    def exact(self) -> NamedArrays:
        return self.native if self.precision is None else self.call.run(torch.float64)

    @cached_property
    def runs(self) -> Runs:
        def nudged(nudge: Nudge) -> Arrays:
            with contextlib.suppress(*REFUSALS):
                return self.call.run(torch.float64, nudge)
            return {}

        def trusted() -> Arrays:
            with contextlib.suppress(*REFUSALS):
                return self.call.run(torch.float32) if double else self.native
            return {}

        double = self.precision is not None and self.precision.bits == 64
        return Runs(self.op.inputs, self.exact, nudged, trusted, "" if double else _SHARED_FAULT)

    def _in_recorded_order(self, results: NamedArrays) -> NamedArrays:
        call = self.call
        if call.base != "topk" or call.arguments["sorted"] or not self.op.results:
            return results
        axis, given = call.arguments["dim"], self.op.results[0].numpy()
        order = kernel_order([results["values"]], [given], axis)
        if order is None:
            return results
        return {name: np.take_along_axis(array, order, axis) for name, array in results.items()}

    def expected(self, position: int, actual: Tensor) -> Expected | None:
        call, name = self.call, actual.name
        rounds = call.kind is not Kind.EXACT and dtypes.is_floating(actual.dtype_name)
        values = (self.exact if rounds else self.native).get(name)
        # Batch norm's saved statistics are empty on the CPU outside training, but not elsewhere.
        if values is None or (position and not values.size):
            return None
        if values.shape != actual.shape or not values.size:
            return Expected(Tensor.of(values))
        if not rounds:
            return self._unrounded(actual, values)
        return rounded(self.runs, name, actual, arithmetic(call, position, values))

    def _unrounded(self, actual: Tensor, values: Array) -> Expected:
        if not dtypes.is_floating(actual.dtype_name):
            return Expected(Tensor.of(with_ties(self.call, actual, values)))
        if dtypes.name_of(values.dtype) != actual.dtype_name:  # `native` had to widen, or an item
            values = dtypes.round_to(values, actual.dtype_name)
        subnormal = 2.0**-126 if dtypes.precision(actual.dtype_name).bits <= 32 else 0.0
        return Expected(Tensor.of(values), Tensor.of(np.broadcast_to(subnormal, values.shape)))
