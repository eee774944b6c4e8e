"""The eight options of an execution."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from adump.model.dtypes import Array
from adump.model.errors import AdumpError, invalid
from adump.model.validation import integer

FOR_EVER = -1
INT32_MAX = 2**31 - 1


def timeout(field: str, value: Any) -> int:
    try:
        # No kernel finishes in no time, so 0 could only raise false alarms.
        if number := integer(field, value, FOR_EVER, INT32_MAX):
            return number
    except AdumpError:
        pass
    raise invalid(field, value, f"-1 (wait for ever) or whole milliseconds from 1 to {INT32_MAX}")


def as_bytes(field: str, buffer: Any) -> Array:
    """A buffer's own memory, as an array of bytes."""
    try:
        memory = np.frombuffer(buffer, np.uint8)
        if memory.flags.writeable and memoryview(buffer).format != "O":  # those are pointers
            return memory
    except (TypeError, ValueError, BufferError):
        pass
    shown = buffer if buffer is None or isinstance(buffer, int | float) else type(buffer).__name__
    raise invalid(field, shown, "a writable, contiguous buffer, such as an array or a bytearray")


def _buffer(field: str, value: Any) -> Any:
    as_bytes(field, value)
    return value


_size_t = functools.partial(integer, low=0, high=2**64 - 1)

# In the order of CANN's ids: each option's check, and its default.
_OPTIONS: dict[str, tuple[Callable[[str, Any], Any], Any]] = {
    "stream_sync_timeout": (timeout, FOR_EVER),
    "event_sync_timeout": (timeout, FOR_EVER),
    "workspace": (_buffer, None),
    "workspace_size": (_size_t, 0),
    "mpam_id": (_size_t, 0),
    "aic_qos": (_size_t, 0),
    "aic_ost": (_size_t, 0),
    "mec_time_threshold": (_size_t, 0),
}


class ExecConfig:
    """Options given by keyword, with `set` or by assignment. An invalid value changes nothing."""

    stream_sync_timeout: int
    event_sync_timeout: int
    workspace: Any
    workspace_size: int
    mpam_id: int
    aic_qos: int
    aic_ost: int
    mec_time_threshold: int

    def __init__(self, **options: Any) -> None:
        vars(self).update({name: default for name, (_, default) in _OPTIONS.items()})
        for name, value in options.items():
            if name != "workspace" or value is not None:
                self.set(name, value)

    def set(self, option: str | int, value: Any = None) -> None:
        """Set one option, named as in the constructor or by CANN's id."""
        name = _name(option)
        changed = {**vars(self), name: _OPTIONS[name][0](name, value)}
        if changed["workspace"] is not None:
            size = as_bytes("workspace", changed["workspace"]).size
            claimed = changed["workspace_size"]
            if claimed > size:
                raise invalid("workspace_size", claimed, f"at most the workspace's {size} bytes")
        vars(self).update(changed)

    __setattr__ = set

    def to_dict(self) -> dict[str, Any]:
        """The options as a dump stores them, with the workspace replaced by its size in bytes."""
        size = None if self.workspace is None else as_bytes("workspace", self.workspace).size
        return {**vars(self), "workspace": size}

    def __repr__(self) -> str:
        return f"ExecConfig({', '.join(f'{k}={v}' for k, v in self.to_dict().items())})"


def _name(option: Any) -> str:
    names = list(_OPTIONS)
    if isinstance(option, str) and option in names:
        return option
    try:
        return names[integer("the option", option, 0, len(names) - 1)]
    except AdumpError:
        raise invalid("the option", option, f"an id from 0 to 7, or {', '.join(names)}") from None
