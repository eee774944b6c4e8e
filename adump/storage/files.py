"""Positioned reads and writes, and creating a file without overwriting one by accident."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adump.model.digests import Bytes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError

_SMALL_READ, _FAR = 1 << 16, 1 << 62
_LONGEST_WAIT = 5.0  # seconds for a folder's lock, which some other program may hold for good


def write_at(fd: int, data: Bytes, address: int) -> None:
    done = os.pwrite(fd, data, address)
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], address + done)


def redirect_to_null(fd: int) -> None:
    """Let go of a file and its lock, while its descriptor stays valid for whoever still has it."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, fd, inheritable=False)
    os.close(nowhere)


class InputFile:
    """A file that any thread may read, and that refuses a range beyond its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise AdumpError(f"cannot read {path}: {error.strerror}") from error
        self.close = weakref.finalize(self, os.close, self._fd)
        self.close.atexit = False  # exit handlers may still need it

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor()).st_size

    def check_open(self) -> None:
        if not self.close.alive:
            raise AdumpError(f"{self.path} is closed; read its tensors inside the `with` block")

    def _descriptor(self) -> int:
        self.check_open()
        return self._fd

    def read(self, address: int, length: int) -> bytes:
        """Up to `length` bytes; fewer where the file ends."""
        if length > _SMALL_READ or address > _FAR:  # never allocate for bytes that are not there
            length = min(length, self.size - address)
        return os.pread(self._descriptor(), length, address) if length > 0 else b""

    def read_array(self, address: int, length: int) -> Array:
        """Exactly `length` bytes, as a fresh array."""
        if address + length <= self.size:
            array = np.empty(length, np.uint8)
            done = 0
            while done < length and (n := os.preadv(self._fd, [array[done:].data], address + done)):
                done += n
            if done == length:
                return array
        raise DamageError(f"{self.path} ends before byte {address + length:,}: it was cut short")

    def has_writer(self) -> bool:
        """Whether a live capture holds the file."""
        try:
            fcntl.flock(self._descriptor(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # any other error: the file system has no locks
            return isinstance(error, BlockingIOError)
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False


class ReopenedFile(InputFile):
    """Takes over from `file`, but holds no descriptor between reads: a process has too few."""

    def __init__(self, file: InputFile) -> None:
        self.path, self.absolute_path = file.path, file.path.absolute()
        self._status = os.stat(self.absolute_path)  # noqa: PTH116
        self.close = weakref.finalize(self, lambda fd: None, -1)  # only says if this is closed
        self.close.atexit = False
        file.close()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[InputFile]:
        self.check_open()
        with contextlib.closing(InputFile(self.absolute_path)) as file:
            if not os.path.samestat(self._status, os.fstat(file._fd)):
                raise AdumpError(f"{self.path} was replaced while it was being read; open it again")
            yield file

    @property
    def size(self) -> int:
        with self._opened() as file:
            return file.size

    def read(self, address: int, length: int) -> bytes:
        with self._opened() as file:
            return file.read(address, length)

    def read_array(self, address: int, length: int) -> Array:
        with self._opened() as file:
            return file.read_array(address, length)

    def has_writer(self) -> bool:
        with self._opened() as file:
            return file.has_writer()


def exists_error(path: Path) -> AdumpError:
    return AdumpError(
        f"{path} already exists; choose another name, or pass --overwrite (overwrite=True)"
    )


def create(path: Path, overwrite: bool) -> int:
    """Create `path` and its folders, and hold its lock for as long as this process lives."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with folder_locked(path.parent):
            if overwrite and path.is_file():
                if InputFile(path).has_writer():
                    raise AdumpError(
                        f"another capture is writing {path}; put {{rank}} or {{pid}} in the path"
                    )
                path.unlink()  # truncating would break a process that is reading it
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.suppress(OSError):  # without locks, a live dump reads as interrupted
                fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.is_file():
            raise exists_error(path) from None
        raise AdumpError(f"cannot create {path}: {error.strerror}") from error
    return fd


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Keep other captures from creating files here, if the file system can lock a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fd = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, fd)
            deadline = time.monotonic() + _LONGEST_WAIT
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # a fork may share `fd` by then
                    break
                time.sleep(0.001)
        yield
