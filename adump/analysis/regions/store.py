"""Evaluated values. The latest are in memory, and the rest in a temporary file."""

import math
import tempfile
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import IO

import numpy as np

from adump.model.blocks import Shape
from adump.model.dtypes import Array, DType
from adump.model.dump import Use
from adump.model.errors import AdumpError

MEMORY_BYTES = 64 << 20
# A small value that is kept splits the hole that a widened weight has left in the heap, so that the
# next weight needs a new one. With all of them kept, a model of 0.5 GB took 3.5 GB.
_MOST_HELD = 64


class Store(MutableMapping[Use, Array]):
    """`closing` closes the file, which the system then deletes."""

    def __init__(self, closing: ExitStack) -> None:
        self._closing = closing
        self._held: dict[Use, Array] = {}  # the oldest first
        self._elsewhere: dict[Use, Callable[[], Array]] = {}
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def link(self, use: Use, load: Callable[[], Array]) -> None:
        """Let a value be one that is kept elsewhere."""
        self.discard(use)
        self._elsewhere[use] = load

    def discard(self, use: Use) -> None:
        self._elsewhere.pop(use, None)
        if use in self._held:
            self._bytes -= self._held.pop(use).nbytes

    def __setitem__(self, use: Use, array: Array) -> None:
        self.discard(use)
        self._held[use] = array
        self._bytes += array.nbytes
        while len(self._held) > (1 if self._bytes > MEMORY_BYTES else _MOST_HELD):
            oldest = next(iter(self._held))
            self.link(oldest, self._written(self._held[oldest]))

    def __getitem__(self, use: Use) -> Array:
        return self._held[use] if use in self._held else self._elsewhere[use]()

    def __delitem__(self, use: Use) -> None:
        if use not in self:
            raise KeyError(use)
        self.discard(use)

    def __contains__(self, use: object) -> bool:
        return use in self._held or use in self._elsewhere

    def __iter__(self) -> Iterator[Use]:
        return iter([*self._held, *self._elsewhere])

    def __len__(self) -> int:
        return len(self._held) + len(self._elsewhere)

    def _written(self, array: Array) -> Callable[[], Array]:
        try:
            if self._file is None:
                self._file = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            start = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise AdumpError(
                f"cannot keep evaluated tensors in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from error
        return partial(_read, self._file, start, array.shape, array.dtype)


def _read(file: IO[bytes], start: int, shape: Shape, dtype: DType) -> Array:
    array = np.empty(math.prod(shape), dtype)
    file.seek(start)
    file.readinto(array.view(np.uint8))  # type: ignore[attr-defined]
    return array.reshape(shape)
