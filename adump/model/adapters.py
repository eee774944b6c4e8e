"""A common interface to every framework's tensors. It never imports a framework first."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol, cast

import numpy as np

from adump.model import dtypes, extensions, numpy_adapter
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.frameworks import frameworks
from adump.model.limits import MAX_NESTING
from adump.model.location import Location


class Adapter(Protocol):
    """Reads tensors that have `__array__`. Missing functions default to NumPy's."""

    def to_numpy(self, tensor: Any) -> Array:
        """The tensor's values on the host, once the device is done with them; may share memory."""

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...], str]:
        """The dtype name, shape and device, without reading any data."""

    def can_change(self, tensor: Any) -> bool:
        """Whether a kernel could change the tensor in place."""

    def overlaps(self, tensor: Any, other: Any) -> bool:
        """Whether two tensors of this framework may share memory."""

    def locate(self, tensor: Any) -> tuple[Any, Location] | None:
        """The object that owns the tensor's memory, and where the tensor lies in it."""

    def held_bytes(self, tensor: Any) -> int:
        """How much memory a reference to the tensor keeps alive."""

    def fill(self, tensor: Any, element: bytes) -> None:
        """Set every element to these bytes."""

    def restore(self, array: Array, device: str) -> Any:
        """`array` as this framework's tensor, if it was recorded from one on `device`; or None."""


@cache
def _adapter(kind: type) -> Adapter | None:
    """The adapter of the framework that defines a class or one of its bases."""
    if kind is np.ndarray:
        return numpy_adapter
    if issubclass(kind, np.generic) or not hasattr(kind, "__array__"):
        return None
    known = (frameworks().get(base.__module__.partition(".")[0]) for base in kind.__mro__)
    module = next((found.adapter for found in known if found and found.adapter), "")
    if module and not issubclass(kind, np.ndarray):
        return _loaded(module)
    return numpy_adapter if hasattr(kind, "dtype") else None


@cache
def _loaded(module: str) -> Adapter:
    return cast(Adapter, SimpleNamespace(**vars(numpy_adapter) | vars(extensions.load(module))))


def is_tensor(value: Any) -> bool:
    """Whether `value` is an array of some framework. NumPy's scalars are plain values."""
    return _adapter(value.__class__) is not None


def adapter_for(value: Any) -> Adapter:
    """The adapter of `value`'s framework, or NumPy's, which also takes scalars and lists."""
    return _adapter(value.__class__) or numpy_adapter


def to_numpy(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        return adapter_for(value).to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdumpError(f"a {type(value).__name__} cannot be read as an array: {error}") from error


def locate(value: Any) -> tuple[Any, Location] | None:
    """As `Adapter.locate`. An array that views another framework's tensor has that one's owner."""
    found = adapter_for(value).locate(value)
    if found is None or not (found[1].borrowed and isinstance(found[0], np.ndarray)):
        return found
    lender, inner = found[0].base, found[1]
    if not is_tensor(lender) or (outer := adapter_for(lender).locate(lender)) is None:
        return found
    shift = inner.base - outer[1].base
    inner.base, inner.size = outer[1].base, outer[1].size
    inner.offset, inner.start = inner.offset + shift, inner.start + shift
    inner.stop += shift
    return (outer[0], inner) if inner.start >= 0 and inner.stop <= inner.size else None


def restored(array: Array, device: str) -> Any:
    """`array` as the kind of tensor that it was recorded from, if that framework is imported."""
    for framework in reversed(frameworks().values()):
        if framework.adapter and framework.package in sys.modules:
            tensor = _loaded(framework.adapter).restore(array, device)
            if tensor is not None:
                return tensor
    return array


def named_parts(result: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each leaf of a function's result but None, named by the keys and fields that lead to it.

    In a sequence that holds None the name has the position too, as in "[1]".
    """
    if (
        dataclasses.is_dataclass(result)
        and not isinstance(result, type | Mapping)
        and not is_tensor(result)
    ):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    result = vars(result) if isinstance(result, SimpleNamespace) else result
    if isinstance(result, Mapping) and depth < MAX_NESTING:
        for key, item in result.items():
            yield from named_parts(item, f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(result, list | tuple) and depth < MAX_NESTING:
        has_gaps = any(item is None for item in result)
        for at, item in enumerate(result):
            yield from named_parts(item, f"{name}[{at}]" if has_gaps else name, depth + 1)
    elif result is not None:
        yield name, result


def in_other_places(names: Iterable[str], others: Iterable[str]) -> bool:
    """Whether two results both hold None, and their other parts are not at the same positions."""
    ours, theirs = ({name for name in side if name.endswith("]")} for side in (names, others))
    return bool(ours and theirs) and ours != theirs


def is_number(value: Any) -> bool:
    """Python's or NumPy's, or a scalar of a type such as bfloat16."""
    if isinstance(value, np.generic):
        return value.dtype.name in dtypes.ITEMSIZES
    return isinstance(value, int | float | complex)


def is_status(part: Any) -> bool:
    """Whether a number is the 0 by which a kernel that fills its outputs reports success."""
    return isinstance(part, int | np.integer | np.bool) and not part


def overlaps(tensor: Any, other: Any) -> bool:
    """Whether two tensors may share memory, even across frameworks."""
    adapter = adapter_for(tensor)
    if adapter is adapter_for(other):
        return adapter.overlaps(tensor, other)
    return np.may_share_memory(to_numpy(tensor), to_numpy(other))
