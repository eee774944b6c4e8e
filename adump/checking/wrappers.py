"""A kernel or a reference in another guise: on a device, or on JAX's arrays."""

import functools
from collections.abc import Callable
from typing import Any

from adump.model import adapters
from adump.model.values import map_leaves

Function = Callable[..., Any]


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
