"""What other packages add to adump through entry points. docs/architecture.md lists the groups."""

import contextlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any

from adump.model.errors import AdumpError


@cache
def installed(group: str) -> dict[str, str]:
    """The entry points of the group `adump.<group>`, by name. None of them is imported yet."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=f"adump.{group}")}


@cache
def load(target: str) -> Any:
    """Import `module` or `module:name`."""
    try:
        return pkgutil.resolve_name(target if ":" in target else f"{target}:")
    except Exception as error:
        raise AdumpError(f"cannot load {target}: {error}; mend or uninstall its package") from error


@contextlib.contextmanager
def running(target: str, passing: type[Exception] = AdumpError) -> Iterator[None]:
    """Name the extension in any error that its code raises."""
    try:
        yield
    except (AdumpError, passing):
        raise
    except Exception as error:
        raise AdumpError(f"{target} raised {error!r}; mend or uninstall its package") from error
