"""Where a live tensor lies in memory, and what a capture knows about that memory."""

from typing import Any

import msgspec

from adump.model.blocks import Shape


class Location(msgspec.Struct, gc=False):
    """A tensor's bytes in the buffer that holds them. It keeps nothing alive."""

    base: int  # the buffer's address
    size: int  # of the buffer
    offset: int  # of the first element; this and the rest count bytes from `base`
    start: int  # the lowest byte
    stop: int  # the one after the highest
    nbytes: int  # of all elements, counting those again that share memory
    strides: Shape | None = None  # None for C order
    packed: bool = True  # its digest is that of the bytes from `start` to `stop`
    on_host: bool = True
    borrowed: bool = False  # another object may own the same memory

    @classmethod
    def strided(
        cls, base: int, size: int, offset: int, shape: Shape, strides: Shape, itemsize: int
    ) -> "Location":
        start, stop, nbytes, packed = offset, offset + itemsize, itemsize, True
        for step, length in sorted(zip(strides, shape, strict=True)):
            if length > 1:
                packed = packed and step == nbytes
                nbytes *= length
                if step < 0:
                    start += (length - 1) * step
                else:
                    stop += (length - 1) * step
        return cls(base, size, offset, start, stop, nbytes, strides, packed)

    @property
    def whole(self) -> bool:
        """Whether the tensor's digest is that of its buffer."""
        return self.packed and self.nbytes == self.size

    def overlaps(self, other: "Location") -> bool:
        mine, theirs = self.base, other.base
        return mine + self.start < theirs + other.stop and theirs + other.start < mine + self.stop


class Buffer:
    """One allocation of the program, for as long as it lives."""

    # Class-level defaults, since most buffers leave most of these alone.
    version = 0  # how many writes it has had
    writer = -1  # the `order` of the launch that made this version
    digest = ""  # of all its bytes in this version, if that is known
    parts: dict[tuple[Any, ...], str] | None = None  # digests of views, by version and location
    watched = False  # a framework's hooks see its writes
    lent = False  # to code that is known to write it unseen
    recorded = False  # the dump has a tensor in it
    searched = False  # for the name of the parameter that it holds
    names: tuple[tuple[int, int, str], ...] = ()  # the variables in it, each after its byte range
    unfilled: Any = None  # what is known of its filling, if it was allocated without values
    reference: Any = None  # a weak one to its owner

    def __init__(self, number: int) -> None:
        self.number = number

    @property
    def written(self) -> bool:
        """Whether an operator has written it, recorded or not."""
        return self.writer != Buffer.writer


class Spot(msgspec.Struct, gc=False):
    """A tensor's place at one moment of the run."""

    buffer: Buffer
    location: Location
    version: int | None  # None if the buffer's number holds only within one call
    variable: str = ""
    written: bool = False
    past: bool = False  # the tensor is a copy, and its buffer may have changed or gone since
    changed_unseen: bool = False  # recording it showed a write that nobody had counted
