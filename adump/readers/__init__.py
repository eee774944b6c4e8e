"""Reading dumps: `open_dump(path)` opens any supported format as a `Dump`."""

from adump.readers.opening import open_dump

__all__ = ["open_dump"]
