"""`mapping.csv`: the original names of files that CANN numbered because theirs were too long."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from adump.model.errors import DamageError
from adump.readers import payloads
from adump.readers.cann.names import parse_name

# What a spreadsheet makes of a long number: 1.23457E+18, or digits in groups.
_REWRITTEN = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+?[0-9]+|[0-9]{1,3}([., '][0-9]{3}){2,}")
_KEY = r'(?:^|[\r\n]) *"?[0-9]+(?:\.csv|[.,][0-9]+(?:[eE]\+?[0-9]+)?)?"? *([,;\t|])'


class NameMapping:
    """The names are only parsed, and never opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        text = payloads.small_file(path).decode("utf-8-sig", "replace")
        separator = first[1] if (first := re.search(_KEY, text)) else ","
        self._names: dict[str, set[str]] = defaultdict(set)
        with payloads.parsing(path, "a CSV file"):
            for row in csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True):
                if cells := [cell.strip() for cell in row if cell.strip()]:
                    number = cells[0].removesuffix(".csv")
                    self._names[number].add(separator.join(cells[1:]).removesuffix(".csv"))
        self._rewritten = next(filter(_REWRITTEN.fullmatch, self._names), "")

    def original(self, number: str) -> str:
        """The name that the file with this number would have had."""
        names = sorted(self._names.get(number, ()))
        if len(names) == 1 and parse_name(names[0]):
            return names[0]
        if len(names) > 1:
            cause = "it gives that number several names"
        elif names:
            cause = f"{names[0]!r} is not a name that CANN writes"
        elif self._rewritten:
            cause = f"a spreadsheet has rewritten its numbers, as in {self._rewritten!r}"
        else:
            cause = "no row has that number; a spreadsheet may have rounded it, or saved no UTF-8"
        raise DamageError(
            f"{self._path} does not name the file {number}, whose type and ids are thus unknown: "
            f"{cause}; use the mapping.csv that CANN wrote"
        )
