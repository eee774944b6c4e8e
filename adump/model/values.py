"""Non-tensor arguments, to and from strict JSON. Decoding never runs code from the dump."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from adump.model.errors import AdumpError
from adump.model.frameworks import BUILT_IN
from adump.model.limits import MAX_NESTING
from adump.model.records import TensorType

_TOO_DEEP = f"nested more than {MAX_NESTING} deep"


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A placeholder in an operator's arguments for one of its tensors."""

    type: TensorType
    index: int

    def __repr__(self) -> str:
        return f"<{self.type.word} {self.index}>"


@dataclass(frozen=True, slots=True)
class Opaque:
    """A placeholder for an argument that could not be stored; `text` says what it was."""

    text: str

    @classmethod
    def of(cls, value: Any) -> "Opaque":
        # Not its repr: that runs the user's code, and differs between runs by an address.
        kind = type(value)
        return cls(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))

    def __repr__(self) -> str:
        return f"<not stored: {self.text}>"


@dataclass(frozen=True, slots=True)
class Member:
    """A placeholder for an enum member: the names of its class and of the member."""

    type: str
    name: str

    def __repr__(self) -> str:
        return f"{self.type}.{self.name}"


def encode(value: Any, depth: int = 0) -> Any:
    """`value` as JSON data. What JSON lacks becomes an object with one key that starts with $."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is TensorRef:
        return {"$tensor": [int(value.type), value.index]}
    if kind is int:
        return value if value.bit_length() < 64 else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if depth >= MAX_NESTING and isinstance(value, list | tuple | Mapping):
        raise AdumpError(_TOO_DEEP)
    depth += 1
    match value:
        case Opaque():
            return {"$opaque": value.text}
        case list():
            return [encode(item, depth) for item in value]
        case tuple():
            return {"$tuple": [encode(item, depth) for item in value]}
        case Mapping() if all(type(key) is str and key[:1] != "$" for key in value):
            return {key: encode(item, depth) for key, item in value.items()}
        case Mapping():
            return {"$dict": [[encode(k, depth), encode(v, depth)] for k, v in value.items()]}
        case slice():
            return {"$slice": encode([value.start, value.stop, value.step], depth - 1)}
        case complex():
            return {"$complex": [encode(float(value.real)), encode(float(value.imag))]}
        case bytes() | bytearray():
            return {"$bytes": value.hex()}
        case Enum() if isinstance(value, int | str):
            return encode(value.value, depth)
        case Enum():
            return {"$enum": f"{kind.__name__}.{value.name}"}
        case Member():
            return {"$enum": repr(value)}
        case np.generic() if not isinstance(item := value.item(), np.generic):
            return encode(item, depth)
        case np.dtype() | PurePath() | str():
            return str(value)
        case type() if issubclass(value, np.generic):
            return np.dtype(value).name
        case _ if kind.__module__ in BUILT_IN and kind.__name__ == "dtype":
            return str(value)
    return {"$opaque": Opaque.of(value).text}


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$tensor": lambda pair: TensorRef(TensorType(pair[0]), int(pair[1])),
    "$opaque": lambda text: Opaque(str(text)),
    "$enum": lambda text: Member(*str(text).split(".", 1)),
    "$tuple": tuple,
    "$dict": dict,
    "$slice": lambda parts: slice(*parts),
    "$complex": lambda parts: complex(*parts),
    "$bytes": bytes.fromhex,
}


def decode(data: Any, depth: int = 0) -> Any:
    """The value that `encode` made `data` from."""
    if not isinstance(data, list | dict):
        return data
    if isinstance(data, dict) and len(data) == 1 and (tag := next(iter(data))) in _DECODERS:
        inner = data[tag]
        if isinstance(inner, dict):
            raise AdumpError(f"an argument has a bad {tag}")
        # The lists that only encode these tags do not count towards the nesting limit.
        extra = {"$dict": 1, "$tensor": 1, "$complex": 1}.get(tag, 0)
        try:
            return _DECODERS[tag](decode(inner, depth - extra))
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise AdumpError(f"an argument has a bad {tag}: {error}") from error
    if depth >= MAX_NESTING:
        raise AdumpError(f"an argument is {_TOO_DEEP}")
    if isinstance(data, list):
        return [decode(item, depth + 1) for item in data]
    return {key: decode(item, depth + 1) for key, item in data.items()}


def encode_all(values: Mapping[str, Any]) -> dict[str, Any]:
    """Encode named values. One that cannot be stored becomes an `Opaque`."""
    encoded = {}
    for name, value in values.items():
        try:
            encoded[name] = encode(value)
        except AdumpError as error:
            encoded[name] = {"$opaque": str(error)}
    return encoded


def decode_all(encoded: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decode(data) for name, data in encoded.items()}


def leaves(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not a list, tuple or mapping."""
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """`value` with `function` applied to each of its leaves."""
    if not isinstance(value, list | tuple | Mapping):
        return function(value)
    if depth >= MAX_NESTING:
        raise AdumpError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item, depth + 1) for key, item in value.items()}
    items = [map_leaves(function, item, depth + 1) for item in value]
    return items if isinstance(value, list) else tuple(items)
