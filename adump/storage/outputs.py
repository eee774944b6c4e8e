"""Writing output files atomically, and replacing an existing file only when asked to."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from adump.model.errors import AdumpError
from adump.storage.files import exists_error


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that exists, unless asked to replace it, and one that is an input.

    All loaded code counts as an input: a reference, a kernel, and whatever those import.
    """
    if not os.path.lexists(path):
        return
    if any(_is_same(path, source) for source in (*inputs, *_loaded_code())):
        raise AdumpError(f"{path} is also being read; choose another name for the output")
    if path.is_dir():
        raise AdumpError(f"{path} is a folder; give the name of a file")
    if not overwrite:
        raise exists_error(path)


def _loaded_code() -> Iterator[Path]:
    # Not by `getattr`, which makes a lazy module load itself.
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = (vars(module).get("__file__") for module in modules)
    return (Path(file) for file in files if isinstance(file, str))


def _is_same(path: Path, source: Path) -> bool:
    try:
        return path.samefile(source)
    except (OSError, ValueError):  # it names no file
        return False


@contextlib.contextmanager
def new_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path to write, which is renamed to `path` if the block succeeds."""
    check_output(path, overwrite, inputs)
    scratch = path.with_name(f".{os.getpid()}.part{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        check_output(path, overwrite)
        scratch.replace(path)
    except OSError as error:
        raise AdumpError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
