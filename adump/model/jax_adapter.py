"""The adapter for JAX's arrays. Only `to_numpy` copies one to the host."""

from typing import Any

import jax
import numpy as np

from adump.model.dtypes import Array, name_of

_DEVICE = "jax:"


def _numbers(tensor: Any) -> Any:
    """A random key is stored as the integers that it holds."""
    is_key = jax.numpy.issubdtype(tensor.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(tensor) if is_key else tensor


def to_numpy(tensor: Any) -> Array:
    return np.asarray(_numbers(tensor))


def describe(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    tensor = _numbers(tensor)
    device = min(tensor.sharding.device_set, key=lambda device: device.id)
    return name_of(tensor.dtype), tensor.shape, f"{_DEVICE}{device.platform}:{device.id}"


def can_change(tensor: Any) -> bool:
    return not isinstance(tensor, jax.Array)


def overlaps(tensor: Any, other: Any) -> bool:
    return tensor is other


def restore(array: Array, device: str) -> jax.Array | None:
    return jax.numpy.array(array) if device.startswith(_DEVICE) else None
