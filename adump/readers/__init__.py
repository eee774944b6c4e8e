"""The way out: `open_dump(path)` reads any supported source as a `Dump`."""

from adump.readers.opening import open_dump

__all__ = ["open_dump"]
