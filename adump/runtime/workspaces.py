"""Scratch memory for kernels, with guard bytes behind it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adump.model.codes import DEVICE_MEMORY_ERROR
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, invalid
from adump.runtime.config import ExecConfig, as_bytes

GUARD_BYTES = 512

# No byte is 0 or 255, and neighbours differ, so an overrun that writes any one value is detected.
_GUARD = (np.arange(GUARD_BYTES) * 37 % 251 + 2).astype(np.uint8)


class Workspaces:
    """The caller's workspace if there is one, and otherwise one for each stream."""

    def __init__(self, config: ExecConfig, allocator: Callable[[int], Any] | None) -> None:
        self._allocator = allocator
        self._streams: dict[int, Array] = {}
        self._callers: Array | None = None
        self._size = config.workspace_size
        if config.workspace is not None:
            self._callers = as_bytes("workspace", config.workspace)
            self._size = self._size or self._callers.size
        elif self._size:
            raise invalid("workspace", None, f"a buffer, since workspace_size is {self._size}")

    def check(self, node: str, size: int) -> None:
        if self._callers is not None and self._size < size:
            raise invalid("workspace_size", self._size, f"at least {size} bytes for node {node!r}")

    def take(self, node: str, stream: int, size: int) -> tuple[Array, Array]:
        """`size` bytes, and what room there is behind them for guard bytes."""
        self.check(node, size)
        memory = self._streams.get(stream) if self._callers is None else self._callers
        if memory is None or (self._callers is None and memory.size < size + GUARD_BYTES):
            memory = self._streams[stream] = self._allocate(size + GUARD_BYTES)
        return memory[:size], memory[size : size + GUARD_BYTES]

    def _allocate(self, size: int) -> Array:
        if self._allocator is None:
            return np.zeros(size, np.uint8)
        memory = as_bytes("what the allocator returned", self._allocator(size))
        if memory.size < size:
            raise invalid("the size that the allocator returned", memory.size, f"at least {size}")
        return memory


@contextlib.contextmanager
def guarded(size: int, guard: Array) -> Iterator[None]:
    """Fail if the block writes to `guard`. Its bytes may be the caller's, so they are put back."""
    saved, pattern = guard.copy(), _GUARD[: guard.size]
    guard[:] = pattern
    try:
        yield
        if (touched := np.flatnonzero(guard != pattern)).size:
            raise AdumpError(
                f"the kernel overran its workspace of {size:,} bytes: it changed {touched.size} of "
                f"the {guard.size} guard bytes, from offset {size + touched[0]:,} on",
                DEVICE_MEMORY_ERROR,
            )
    finally:
        guard[:] = saved
