"""The metadata that describes the capturing process."""

import contextlib
import os
import platform
import sys
import time
from typing import Any

from adump.builders.settings import Settings
from adump.model.errors import AdumpError, invalid
from adump.model.frameworks import frameworks


def number_variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not (value.isascii() and value.removeprefix("-").isdigit()):
        raise invalid(f"the environment variable {name}", value, "an integer")
    return int(value) if value and int(value) >= 0 else None  # launchers use -1 for "none"


def found_rank() -> int | None:
    """The rank that a launcher has given this process, or that it has taken in a process group."""
    return _number("RANK", "get_rank")


def world_size() -> int | None:
    return _number("WORLD_SIZE", "get_world_size")


def _number(variable: str, question: str) -> int | None:
    if variable in os.environ:
        with contextlib.suppress(AdumpError):
            return number_variable(variable)
    distributed: Any = sys.modules.get("torch.distributed")
    initialized = getattr(distributed, "is_initialized", None)
    return int(getattr(distributed, question)()) if initialized and initialized() else None


def versions() -> dict[str, str]:
    """The versions of the libraries that the program has imported so far."""
    names = ["adump", "h5py", "ml_dtypes"]
    names += [name for f in frameworks().values() for name in (f.package, *f.companions)]
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    known = {name: str(version) for name, version in found.items() if version}
    return {"python": platform.python_version(), **known}


def describe(settings: Settings) -> dict[str, Any]:
    system = os.uname()
    return {
        "host": system.nodename,
        "platform": f"{system.sysname} {system.release} {system.machine}",
        "pid": os.getpid(),
        "rank": settings.rank,
        "world_size": number_variable("WORLD_SIZE"),
        "program": sys.argv[0] if sys.argv else "",
        "created_ns": time.time_ns(),
        "versions": versions(),
        "capture": {
            "mode": settings.mode,
            "tensors": settings.tensors,
            "poison": settings.poison,
            **settings.filters(),
        },
    }
