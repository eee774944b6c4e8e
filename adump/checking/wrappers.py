"""A kernel or a reference in another guise: on a device, on JAX's arrays, or differentiated."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from adump.builders.calls import split_arguments
from adump.checking.cases import NORMAL, draw
from adump.kernels.user_code.binding import call_with
from adump.model import adapters, dtypes
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves, map_leaves

Function = Callable[..., Any]
_OUTPUT_GRADIENTS = "output_gradients"


def _converting(kernel: Function, convert: Function, after: Function) -> Function:
    @functools.wraps(kernel)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(
            lambda x: convert(x) if adapters.is_tensor(x) else x, (args, kwargs)
        )
        return after(kernel(*args, **kwargs))

    return wrapper


def on_jax(kernel: Function) -> Function:
    import jax

    return _converting(kernel, jax.numpy.asarray, jax.block_until_ready)


def on_device(kernel: Function, device: str) -> Function:
    """Each tensor's whole buffer goes to the device and back, with its gaps and its last band."""
    import torch

    moved: dict[int, tuple[Any, Any]] = {}

    def there(tensor: Any) -> Any:
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        if whole.data_ptr() not in moved:
            moved[whole.data_ptr()] = whole, whole.to(device, copy=True)
        storage = moved[whole.data_ptr()][1].untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def home(leaf: Any) -> Any:
        """A result that is one of the arguments must be seen as that argument."""
        for host, copy in moved.values() if isinstance(leaf, torch.Tensor) else ():
            if leaf.untyped_storage().data_ptr() == copy.data_ptr():
                empty = torch.empty(0, dtype=leaf.dtype)
                place = leaf.storage_offset(), leaf.shape, leaf.stride()
                return empty.set_(host.untyped_storage(), *place)
        return leaf

    def back(result: Any) -> Any:
        for host, copy in moved.values():
            host.copy_(copy)
        return map_leaves(home, result)

    converted = _converting(kernel, there, back)

    @functools.wraps(kernel)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        moved.clear()
        return converted(*args, **kwargs)

    return wrapper


def backward_call(forward: Operator, seed: int) -> Operator:
    """The call of a function from `differentiated`: the same inputs, and random gradients."""
    random, count = np.random.default_rng([seed, 1]), len(forward.inputs)
    outputs = [tensor for tensor in forward.outputs if dtypes.is_floating(tensor.dtype_name)]
    gradients = [
        Tensor.of(
            draw(random, tensor.shape, tensor.dtype_name, NORMAL),
            type=TensorType.INPUT,
            index=count + at,
            name=_OUTPUT_GRADIENTS,
            device=forward.inputs[0].device,
        )
        for at, tensor in enumerate(outputs)
    ]
    refs = [TensorRef(TensorType.INPUT, tensor.index) for tensor in gradients]
    return replace(
        forward,
        type=f"{forward.type}.backward",
        status=Status.FAILED,
        inputs=(*(replace(tensor, after=None) for tensor in forward.inputs), *gradients),
        outputs=(),
        arguments={**forward.arguments, _OUTPUT_GRADIENTS: refs},
    )


def differentiated(function: Function, framework: str) -> Function:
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

        pull = _by_jax if framework == "jax" else _by_torch
        found = pull(forward, [inputs[at] for at in slots], list(leaves(output_gradients)))
        names = [infos[at].name for at in slots]
        return {
            f"gradient of {name}" + (f" {at}" if names.count(name) > 1 else ""): gradient
            for at, (name, gradient) in enumerate(zip(names, found, strict=True))
        }

    backward.__name__ = f"the gradient of {getattr(function, '__name__', 'a function')}"
    return backward


def _is_floating(tensor: Any) -> bool:
    return dtypes.is_floating(adapters.adapter_for(tensor).describe(tensor)[0])


def _by_torch(forward: Function, inputs: list[Any], gradients: list[Any]) -> list[Any]:
    import torch

    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [p for p in zip(forward(*inputs), gradients, strict=True) if p[0].requires_grad]
        if not pairs:
            return [torch.zeros_like(tensor) for tensor in inputs]
        outputs, weights = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, inputs, weights, materialize_grads=True))


def _by_jax(forward: Function, inputs: list[Any], gradients: list[Any]) -> list[Any]:
    import jax

    outputs, pull = jax.vjp(forward, *inputs)
    return list(pull([g.astype(y.dtype) for g, y in zip(gradients, outputs, strict=True)]))
