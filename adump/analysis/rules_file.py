"""A diff's rules file: explicit pairs, tolerances by name, and names to ignore."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adump.analysis.compare.tolerance import Override
from adump.model.errors import AdumpError, suggestion
from adump.model.selection import Patterns

_LARGEST_FILE = 16 << 20


@dataclass(frozen=True)
class RulesFile:
    path: Path | None = None
    pairs: Mapping[str, str] = field(default_factory=dict)  # an actual name to an expected one
    tolerances: tuple[tuple[Patterns, Override], ...] = ()
    ignore: Patterns | None = None

    def override(self, name: str, default: Override) -> Override:
        """The first tolerance whose pattern fits `name`."""
        return next((found for names, found in self.tolerances if name in names), default)

    def ignores(self, name: str) -> bool:
        return self.ignore is not None and name in self.ignore


def read_rules_file(path: Path) -> RulesFile:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise AdumpError("it is past the limit of 16 MiB")
        table = tomllib.loads(path.read_text("utf-8-sig"))
        _only(table, "the file", ("pairs", "tolerances", "ignore"))
        pairs = _table(table, "pairs")
        for name, partner in pairs.items():
            if not isinstance(partner, str):
                raise AdumpError(f'[pairs] {name} must be "actual name" = "expected name"')
        tolerances = []
        for pattern in (given := _table(table, "tolerances")):
            limits = _only(_table(given, pattern), f"[tolerances] {pattern}", ("rtol", "atol"))
            tolerances.append((Patterns("a name", pattern), Override(**limits)))
        ignore = Patterns("ignore", table["ignore"]) if "ignore" in table else None
    except OSError as error:
        raise AdumpError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise AdumpError(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError, AdumpError) as error:
        raise AdumpError(f"{path} is not a valid rules file: {error}") from error
    return RulesFile(path, pairs, tuple(tolerances), ignore)


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    found = parent.get(key, {})
    if not isinstance(found, dict):
        raise AdumpError(f"{key} is {found!r}, but must be a table")
    return found


def _only(table: dict[str, Any], where: str, allowed: tuple[str, ...]) -> dict[str, Any]:
    for key in table.keys() - set(allowed):
        near = suggestion(key.lower(), allowed) or " Put a name that has dots in quotes."
        raise AdumpError(f"{where} has {key!r}, but takes only {', '.join(allowed)}.{near}")
    return table
