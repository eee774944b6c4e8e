"""The backward pass of a kernel or a reference, as a function that can be judged like any other."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from adump.builders.calls import split_arguments
from adump.checking.cases import BROADCAST, CONTIGUOUS, NORMAL, Case, draw, dtype_name, laid_out
from adump.kernels.user_code.binding import call_with
from adump.model import adapters, dtypes
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves

Function = Callable[..., Any]
# From a function, its inputs and its outputs' gradients to the inputs' gradients.
Pull = Callable[[Function, list[Any], list[Any]], list[Any]]
OUTPUT_GRADIENTS = "output_gradients"


def backward_call(forward: Operator, case: Case) -> Operator:
    """The call of a function from `differentiated`: the same inputs, and random gradients."""
    random, count = np.random.default_rng([case.seed, 1]), len(forward.inputs)
    outputs = [tensor for tensor in forward.outputs if dtypes.is_floating(tensor.dtype_name)]
    layout, gradients = case.layouts.get(OUTPUT_GRADIENTS, CONTIGUOUS), []
    for slot, output in enumerate(outputs, count):
        values = draw(random, output.shape, output.dtype_name, NORMAL)
        if layout == BROADCAST and values.ndim:
            values[...] = values[..., :1]
        device = forward.inputs[0].device
        tensor = Tensor.of(
            values, type=TensorType.INPUT, index=slot, name=OUTPUT_GRADIENTS, device=device
        )
        gradients.append(laid_out(tensor, layout, slot))
    refs = [TensorRef(TensorType.INPUT, tensor.index) for tensor in gradients]
    return replace(
        forward,
        type=f"{forward.type}.backward",
        status=Status.FAILED,
        inputs=(*(replace(tensor, after=None) for tensor in forward.inputs), *gradients),
        outputs=(),
        arguments={**forward.arguments, OUTPUT_GRADIENTS: refs},
    )


def differentiated(function: Function, pull: Pull) -> Function:
    """From the arguments and the outputs' gradients to those of the floating inputs, by name."""

    def backward(output_gradients: list[Any], **arguments: Any) -> dict[str, Any]:
        infos, plain = split_arguments(arguments, {})
        shells = tuple(Tensor("float32", (), name=info.name) for info in infos)
        op, inputs = Operator(0, "", "", inputs=shells, arguments=plain), [i.tensor for i in infos]
        slots = [at for at, tensor in enumerate(inputs) if _is_floating(tensor)]

        def forward(*floating: Any) -> list[Any]:
            given = dict(enumerate(inputs)) | dict(zip(slots, floating, strict=True))
            parts = adapters.named_parts(call_with(function, op, list(given.values())))
            return [part for _, part in parts if adapters.is_tensor(part) and _is_floating(part)]

        found = pull(forward, [inputs[at] for at in slots], list(leaves(output_gradients)))
        names = [infos[at].name for at in slots]
        return {
            f"gradient of {name}" + (f" {at}" if names.count(name) > 1 else ""): gradient
            for at, (name, gradient) in enumerate(zip(names, found, strict=True))
        }

    backward.__name__ = f"the gradient of {getattr(function, '__name__', 'a function')}"
    return backward


def _is_floating(tensor: Any) -> bool:
    """By its dtype alone, since a traced array has no values."""
    return dtypes.is_floating(dtype_name(tensor.dtype))


def by_torch(forward: Function, inputs: list[Any], gradients: list[Any]) -> list[Any]:
    import torch

    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [p for p in zip(forward(*inputs), gradients, strict=True) if p[0].requires_grad]
        if not pairs:
            return [torch.zeros_like(tensor) for tensor in inputs]
        outputs, weights = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, inputs, weights, materialize_grads=True))


def by_jax(forward: Function, inputs: list[Any], gradients: list[Any]) -> list[Any]:
    import jax

    outputs, pull = jax.vjp(forward, *inputs)
    return list(pull([g.astype(y.dtype) for g, y in zip(gradients, outputs, strict=True)]))


PULLS: dict[str, Pull] = {"torch": by_torch, "jax": by_jax}
