"""What each result of an ATen operator should be."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.sensitivity import Arrays, Nudge
from adump.kernels.expected import Expected, Unchecked, Violation, operator_precision
from adump.kernels.references.aten import devices, linalg, second_opinion, ties, unspecified
from adump.kernels.references.aten.agreement import agree
from adump.kernels.references.aten.arithmetic import arithmetic
from adump.kernels.references.aten.calls import REFUSALS, AtenCall, NamedArrays, quietly
from adump.kernels.references.aten.catalogue import USERS_KERNEL
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import Caveat
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_SHARED_FAULT = "PyTorch's own CPU kernel has this fault too, so it is not the port's"


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        with quietly():
            yield
    # A stranger's arguments may be of any kind, and not only of a kind that PyTorch refuses.
    except (*REFUSALS, AttributeError, KeyError, ArithmeticError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise Unchecked(f"it cannot be run again on the CPU: {cause}") from error


def expectations(op: Operator) -> list[Expected | None]:
    """One entry for each of the operator's results."""
    with _running():
        call = AtenCall(op)
        if linalg.judges(call):
            _check_width(call)
            return linalg.expectations(call)
        evaluation = _Evaluation(call)
        made = evaluation.native if call.kind is Kind.EXACT else evaluation.exact
        if missing := made.keys() - {tensor.name for tensor in op.results}:
            raise Violation(f"it did not return its {min(missing)}")
        _check_width(call)
        runs = cache(evaluation.runs)
        found = [evaluation.expected(at, tensor, runs) for at, tensor in enumerate(op.results)]
        if not any(found) and any(tensor.size for tensor in op.results):
            raise Unchecked("none of its results can be judged")
        unspecified.check_decided(call, found)
        return _noting_unjudged(call, found)


def exact_results(op: Operator) -> list[Tensor | None]:
    with _running():
        made = AtenCall(op).exact
    return [Tensor.of(made[t.name]) if t.name in made else None for t in op.results]


def _noting_unjudged(call: AtenCall, found: list[Expected | None]) -> list[Expected | None]:
    """A pass says which results it does not cover, apart from sizes and seeds."""
    left = [
        tensor.name
        for tensor, entry in zip(call.op.results, found, strict=True)
        if entry is None and tensor.size
        if (call.definition and dtypes.is_floating(tensor.dtype_name))
        or devices.is_pool_mask(call, tensor.dtype_name)
    ]
    if not (left and found[0]):
        return found
    note = Caveat(f"its {' and '.join(left)} cannot be judged")
    return [replace(found[0], notes=(*found[0].notes, note)), *found[1:]]


def _check_width(call: AtenCall) -> None:
    """A result narrower than every input would otherwise buy itself a wider bound."""
    op, chosen = call.op, any(map(call.arguments.get, ("dtype", "input_dtype", "out_dtype")))
    declared = op.precision if USERS_KERNEL in op.context else ""
    given = operator_precision(replace(op, outputs=(), precision=declared))
    if given is None or chosen or call.schema.mutated or call.kind is Kind.EXACT:
        return
    for tensor in op.outputs:
        floating = dtypes.is_floating(tensor.dtype_name)
        narrower = floating and dtypes.precision(tensor.dtype_name).bits < min(given.bits, 32)
        if narrower and not any("float8" in other.dtype_name for other in op.inputs):
            text = f"its {tensor.label} is {tensor.dtype_name}, narrower than its inputs"
            if USERS_KERNEL in op.context:
                text += "; if that is meant, declare it as its precision, or write a reference"
            raise Violation(text)


class _Evaluation:
    """The call in each of the precisions that judging it takes, run when first needed."""

    def __init__(self, call: AtenCall) -> None:
        self.call, self.op = call, call.op
        self.precision = operator_precision(call.op)

    def _in_recorded_types(self, **how: Any) -> NamedArrays:
        try:
            results = self.call.run(None, **how)
        except REFUSALS:  # the CPU lacks many kernels for the narrowest types
            results = self.call.run(torch.float32, kernels=how.get("kernels"))
        return ties.in_recorded_order(self.call, results)

    @cached_property
    def native(self) -> NamedArrays:
        return self._in_recorded_types()

    @cached_property
    def as_recorded(self) -> NamedArrays:
        """What the CPU gives for the recorded types and layouts; nothing if it refuses them."""
        with contextlib.suppress(*REFUSALS, Unchecked):
            return self._in_recorded_types(keep_layout=True)
        return {}

    @cached_property
    def exact(self) -> NamedArrays:
        if self.precision is None:
            return self.native
        return ties.in_recorded_order(self.call, self.call.exact)

    def runs(self) -> Runs:
        """The ways to run the call again.

        The caller caches this. Storing it on `self` would make a reference cycle, which keeps
        the call's large arrays alive until the next garbage collection.
        """

        def nudged(nudge: Nudge) -> Arrays:
            with contextlib.suppress(*REFUSALS):
                return self.call.run(torch.float64, nudge)
            return {}

        def trusted() -> Arrays:
            with contextlib.suppress(*REFUSALS, Unchecked):
                return self.call.run(torch.float32) if double else self.as_recorded
            return {}

        double = self.precision is not None and self.precision.bits == 64
        on_cpu = self.call.listed or not self.call.definition
        note = _SHARED_FAULT if on_cpu and not double else ""
        return Runs(self.op.inputs, self.exact, nudged, trusted, note)

    @cached_property
    def decomposed_exactly(self) -> NamedArrays:
        return second_opinion.results(self.call, partial(self.call.run, torch.float64))

    @cached_property
    def decomposed_natively(self) -> NamedArrays:
        return second_opinion.results(self.call, self._in_recorded_types)

    def expected(self, position: int, actual: Tensor, runs: Callable[[], Runs]) -> Expected | None:
        call, name = self.call, actual.name
        rounds = call.kind is not Kind.EXACT and dtypes.is_floating(actual.dtype_name)
        values = (self.exact if rounds else self.native).get(name)
        # Batch norm's saved statistics are empty on the CPU outside training, but not elsewhere.
        if values is None or (position and not values.size):
            return None
        if position and devices.is_pool_mask(call, actual.dtype_name):
            return None
        if values.shape != actual.shape or not values.size:
            return Expected(Tensor.of(values))
        if not rounds:
            return self._unrounded(actual, values)
        judge = partial(rounded, runs(), name, how=arithmetic(call, position, values))
        other = self.decomposed_exactly.get(name)
        return second_opinion.reviewed(self.op, actual, judge(actual=actual), values, other, judge)

    def _unrounded(self, actual: Tensor, values: Array) -> Expected:
        call, name, bound = self.call, actual.name, None
        if dtypes.is_floating(actual.dtype_name):
            if dtypes.name_of(values.dtype) != actual.dtype_name:  # `native` widened, or an item
                values = dtypes.round_to(values, actual.dtype_name)
            subnormal = 2.0**-126 if dtypes.precision(actual.dtype_name).bits <= 32 else 0.0
            bound = Tensor.of(np.broadcast_to(subnormal, values.shape))
        expected = Expected(Tensor.of(ties.with_ties(call, actual, values)), bound)
        if ties.may_tie(call, actual):
            return expected
        if self._is_fault_of_layout(actual, expected):
            return replace(expected, notes=(Caveat(_SHARED_FAULT),))
        other = self.decomposed_natively.get(name)
        return second_opinion.reviewed(self.op, actual, expected, values, other)

    def _is_fault_of_layout(self, actual: Tensor, expected: Expected) -> bool:
        """Whether the result is wrong, as the CPU's is for inputs that are not contiguous."""
        if all(tensor.is_contiguous() for tensor in self.call.tensors()):
            return False
        given = actual.numpy()
        if agree(given, expected.values.numpy()).all():
            return False
        theirs = self.as_recorded.get(actual.name)
        alike = theirs is not None and theirs.shape == given.shape and agree(given, theirs).all()
        return bool(alike)
