"""Loading the code that a user names on the command line. A dump never names any."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from adump.kernels.user_code.names import lasting_names
from adump.model.errors import AdumpError, suggestion

_PREFIX = "adump_loaded_"


def absolute(spec: str) -> str:
    """`spec` with its file path, if it has one, made absolute."""
    source, colon, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
    local = Path(source if source.endswith(".py") else f"{source}.py")
    is_file = source.endswith(".py") or (source not in sys.modules and local.is_file())
    return f"{local.absolute()}{colon}{name}" if is_file else spec


def load_module(source: str) -> ModuleType:
    """Import `module` or run `file.py`, once."""
    source = absolute(source)
    if source.endswith(".py") and not Path(source).is_file():
        raise AdumpError(f"{source} does not exist; check the path")
    try:
        if source.endswith(".py"):
            return _run_file(Path(source), Path(source).stat().st_mtime_ns)
        if "" not in sys.path:
            sys.path.append("")  # as under `python -m`
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise AdumpError(f"cannot load {source}: {type(error).__name__}: {error}") from error


@cache
def _run_file(path: Path, version: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_PREFIX + path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its neighbours, as under `python file.py`
    spec.loader.exec_module(module)
    return module


def load_function(spec: str) -> Callable[..., Any]:
    """The function named by `module:function` or `file.py:function`."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise AdumpError(f"{spec!r} names no function; write module:function or file.py:function")
    found: Any = load_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            raise AdumpError(f"{source} has no {name!r}.{suggestion(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise AdumpError(f"{spec} is a {type(found).__name__}, not a function")
    function: Callable[..., Any] = found
    return function


def spec_of(function: object) -> str | None:
    """`file.py:function`, if `function` came from a file that `load_module` ran."""
    module = str(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "<")
    if module.startswith(_PREFIX) and "<" not in name:
        return f"{sys.modules[module].__file__}:{name}"
    return None


def name_of(function: Callable[..., Any] | str) -> str | None:
    """The text by which another program can load `function`, if its module has a name for it."""
    if isinstance(function, str):
        return function
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is None or not (source := _source_of(vars(module))):
        return None
    names = [name for name, value in vars(module).items() if value is function]
    if names and source.endswith(".py"):
        lasting = lasting_names(Path(source))
        names = [name for name in names if name in lasting]
    return f"{source}:{names[0]}" if names else None


def being_loaded() -> str:
    """The module or file whose import is calling this; nothing if it is the main program."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    scope = next((frame.f_globals for frame in frames if frame.f_code.co_name == "<module>"), {})
    return "" if scope.get("__name__") == "__main__" else _source_of(scope)


def _source_of(scope: Mapping[str, Any]) -> str:
    """What `load_module` takes for the module with these globals, if it has a file."""
    if not scope.get("__file__"):
        return ""
    in_package = scope.get("__package__") and scope["__name__"] != "__main__"
    return str(scope["__name__" if in_package else "__file__"])
