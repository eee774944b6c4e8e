"""What a backward pass loses in the kernel's own types, measured on the reference's.

Gradients cancel inside, and start from saved values that were rounded. Neither shows when only the
inputs are nudged, so the reference is differentiated in those types, on inputs near the given ones.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from adump.checking import gradients, wrappers
from adump.checking.gradients import Function
from adump.kernels.bounds.sensitivity import Arrays
from adump.kernels.expected import operator_precision
from adump.kernels.references.function import FunctionReference
from adump.model import dtypes
from adump.model.dtypes import Array, Precision
from adump.model.operator import Operator
from adump.model.records import Status
from adump.model.tensor import Tensor
from adump.runtime import memory, rerun

_MARGIN = 1.5  # over the RMS of a few samples, as for the trusted kernel
_LAST_PLACE = 2  # units of roundoff: the least change that survives rounding


@dataclass(frozen=True, kw_only=True)
class GradientReference(FunctionReference):
    forward: Function

    @classmethod
    def of(cls, forward: Function, framework: str) -> "GradientReference":
        backward = gradients.differentiated(forward, gradients.PULLS[framework])
        return cls(backward, framework, forward=forward)

    def losses(self, op: Operator) -> Callable[[int], Arrays]:
        errors = cache(partial(self._errors, replace(op, outputs=(), status=Status.FAILED)))

        def noise(count: int) -> Arrays:
            if not (samples := [*filter(None, map(errors, range(count)))]):
                return {}
            return {
                (False, at): np.maximum(_MARGIN * np.sqrt(np.mean(np.square(each), 0)), each[0])
                for at, each in enumerate(zip(*samples, strict=True))
            }

        return noise

    def _errors(self, op: Operator, sample: int) -> list[Array]:
        """Of each gradient, where finite. The first sample is the very call that is judged."""
        random, pull = np.random.default_rng(sample), gradients.PULLS[self.prefers]
        if sample:
            op = replace(op, inputs=tuple(_nearby(tensor, random) for tensor in op.inputs))
            if self.prefers == "torch" and (precision := operator_precision(op)):
                pull = partial(_rounding_each_step, precision, random)
        backward = gradients.differentiated(self.forward, pull)
        backward = wrappers.on_jax(backward) if self.prefers == "jax" else backward
        with contextlib.suppress(Exception):  # the user's function may need float64
            arrays, _ = memory.rebuild(op.inputs, poisoned=False)
            own = rerun.on_arrays(op, backward, arrays, (), lambda call: call()).outputs
            pairs = zip(own, filter(None, self.compute(op)), strict=True)
            errors = (np.abs(dtypes.widen(ours.numpy()) - exact.numpy()) for ours, exact in pairs)
            return [np.nan_to_num(error, posinf=0) for error in errors]
        return []


def _jitter(random: np.random.Generator, shape: tuple[int, ...], unit: float) -> Array:
    return np.asarray(1 + _LAST_PLACE * unit * random.uniform(-1, 1, shape))


def _nearby(tensor: Tensor, random: np.random.Generator) -> Tensor:
    if not dtypes.is_floating(tensor.dtype_name):
        return tensor
    factors = _jitter(random, tensor.shape, dtypes.precision(tensor.dtype_name).unit)
    values = np.asarray(dtypes.widen(tensor.numpy()) * factors).astype(tensor.dtype)
    return replace(rerun.holding(tensor, values), memory_strides=None, place=None)


def _rounding_each_step(
    precision: Precision,
    random: np.random.Generator,
    forward: Function,
    inputs: list[Any],
    weights: list[Any],
) -> list[Any]:
    """PyTorch's backward pass, as another kernel for the same function might round it.

    Saved tensors are kept in the inputs' type, and no two steps err alike. So what cancels
    exactly in the reference, as the terms of a layer norm over one element do, need not.
    """
    import torch

    floats = [tensor.dtype for tensor in inputs if tensor.is_floating_point()]
    kept = max(floats, key=lambda dtype: dtype.itemsize, default=None)

    def saved(tensor: Any) -> Any:
        return tensor.to(kept).to(tensor.dtype) if kept and tensor.is_floating_point() else tensor

    def jittered(step: Any) -> Any:
        if step is None:
            return None
        factors = torch.from_numpy(_jitter(random, tuple(step.shape), precision.unit))
        return (step * factors).to(step.dtype)

    def hooked(*arguments: Any) -> list[Any]:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), saved):
            outputs: list[Any] = forward(*arguments)
        nodes, seen = [output.grad_fn for output in outputs], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                if len(node.next_functions) > 1:  # where paths part, to be added up later
                    node.register_hook(lambda steps, _: tuple(map(jittered, steps)))
                nodes += (earlier for earlier, _ in node.next_functions)
        return outputs

    return gradients.by_torch(hooked, inputs, weights)
