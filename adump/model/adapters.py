"""One view of every framework's tensors. A framework is touched only once the user imported it."""

import dataclasses
import importlib
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from adump.model.dtypes import Array
from adump.model.errors import AdumpError


class Adapter(Protocol):
    def to_numpy(self, tensor: Any) -> Array:
        """The tensor's values on the host, once the device is done with them; may share memory."""

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...], str]:
        """The dtype name, shape and device, without reading any data."""

    def overlaps(self, tensor: Any, other: Any) -> bool:
        """Whether two tensors of this framework may share memory."""

    def held_bytes(self, tensor: Any) -> int:
        """How much memory a reference to the tensor keeps alive."""

    def fill(self, tensor: Any, element: bytes) -> None:
        """Set every element to these bytes."""


# The module that adapts each framework, by the top-level package of a tensor's class or its base.
_MODULES = {"torch": "adump.model.torch_adapter", "numpy": "adump.model.numpy_adapter"}


@cache
def _adapter(kind: type) -> Adapter | None:
    if issubclass(kind, np.generic) or not (hasattr(kind, "__array__") and hasattr(kind, "dtype")):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    package = next((package for package in packages if package in _MODULES), "numpy")
    adapter: Adapter = importlib.import_module(_MODULES[package])
    return adapter


def is_tensor(value: Any) -> bool:
    """Whether `value` is an array of some framework. NumPy's scalars are plain values."""
    return _adapter(value.__class__) is not None


def adapter_for(value: Any) -> Adapter:
    """The adapter of `value`'s framework; NumPy's takes scalars and lists as well."""
    adapter = _adapter(value.__class__) or _adapter(np.ndarray)
    assert adapter is not None
    return adapter


def to_numpy(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        return adapter_for(value).to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdumpError(f"a {type(value).__name__} cannot be read as an array: {error}") from error


def unpacked(result: Any) -> Any:
    """A function's result, with a dataclass or namespace turned into a mapping of its fields."""
    if dataclasses.is_dataclass(result) and not isinstance(result, type | Mapping):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return vars(result) if isinstance(result, SimpleNamespace) else result


def overlaps(tensor: Any, other: Any) -> bool:
    """Whether two tensors may share memory, even across frameworks."""
    adapter = adapter_for(tensor)
    if adapter is adapter_for(other):
        return adapter.overlaps(tensor, other)
    return np.may_share_memory(to_numpy(tensor), to_numpy(other))
