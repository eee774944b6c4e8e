"""Tables of tensors' statistics in CSV, as tools write them and as spreadsheets save them again."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from adump.model.blocks import Shape
from adump.model.errors import AdumpError, DamageError
from adump.model.records import TensorType
from adump.readers import payloads

T = TypeVar("T")

_SYNONYMS = {
    "inputoutput": "io",
    "index": "slot",
    "avg": "mean",
    "l2norm": "norm",
    "dtype": "datatype",
}
_REQUIRED = {"io": "Input/Output (or IO)", "slot": "Index (or Slot)", "datatype": "Data Type"}
_REQUIRED |= {"shape": "Shape"}
_ROLES = {role.word: role for role in TensorType}
_BLANK = ("", "-", "na", "n/a", "null", "none")
_TITLE_LINES = 50


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANK


@dataclass(frozen=True, slots=True)
class Row:
    """One tensor. Columns go by their titles, in lower case and without spaces or signs.

    A cell that cannot be read raises ValueError.
    """

    cells: Mapping[str, str]
    decimal_comma: bool  # whether a comma may be one

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def slot(self) -> tuple[TensorType, int]:
        role, index = _ROLES.get(self.text("io").lower()), self.count("slot")
        if role is None or index is None or index >> 31:
            found = f"{self.text('io')!r} {self.text('slot')!r}"
            raise ValueError(f"{found} is not an input or output and its index")
        return role, index

    def shape(self) -> Shape:
        lengths = re.split(r"\s*[xX,]\s*", self.text("shape").strip("()[], "))
        lengths = [] if lengths in ([""], ["-"]) else lengths
        if not all(re.fullmatch("[0-9]{1,18}", length) for length in lengths):
            raise ValueError(f"{self.text('shape')!r} is not a shape")
        return payloads.checked_shape([int(length) for length in lengths], "the tensor")

    def count(self, column: str) -> int | None:
        if is_blank(cell := self.text(column)):
            return None
        if not (match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", cell)):
            raise ValueError(f"{cell!r} is not a whole number; write it in plain digits")
        return int(match[1])

    def number(self, column: str) -> int | float | None:
        cell = self.text(column)
        if is_blank(word := cell.lower()):
            return None
        if word in ("true", "false"):
            return int(word == "true")
        if re.fullmatch(r"[-+]?[0-9]{1,20}", word):
            return int(word) if -(2**63) <= int(word) < 2**64 else float(word)
        if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", word):
            raise ValueError(f"the comma in {cell!r} may mark decimals or thousands; use a point")
        try:
            return float(word.replace(",", ".") if self.decimal_comma else word)
        except ValueError:
            raise ValueError(f"{cell!r} is not a number") from None


def read_rows(
    path: Path,
    parse: Callable[[Row], T],
    mend: Callable[[list[str], list[str]], list[str]],
    problems: list[str],
    also_required: Mapping[str, str] | None = None,
) -> Iterator[T]:
    """What `parse` makes of each row. A bad row goes to `problems`, with its line.

    `mend` takes the cells and the columns, and undoes the ways in which one writer miscounts cells.
    """
    required = {**(also_required or {}), **_REQUIRED}

    def is_header(cells: list[str]) -> bool:
        return required.keys() <= set(map(_column, cells))

    with (
        payloads.parsing(path, "a statistics CSV"),
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        for skipped, text in enumerate(itertools.islice(file, _TITLE_LINES), 1):  # noqa: B007
            separator = max(",;\t|", key=text.count)
            columns = [_column(title) for title in text.split(separator)]
            if is_header(columns):
                break
        else:
            raise DamageError(
                f"{path} is not a statistics CSV in UTF-8: no header names the columns "
                f"{', '.join(required.values())}; save it as CSV UTF-8, with its header"
            )
        while not columns[-1]:
            columns.pop()
        if twice := [name for name in columns if name and columns.count(name) > 1]:
            raise DamageError(f"{path} has two columns called {twice[0]!r}; remove one")
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if not any(cells) or (_column(cells[0]) == columns[0] and is_header(cells)):
                continue
            try:
                cells = mend(cells, columns)
                if len(cells) < len(columns) or any(cells[len(columns) :]):
                    raise ValueError(f"{len(cells)} cells for {len(columns)} columns")
                yield parse(Row(dict(zip(columns, cells, strict=False)), separator != ","))
            except (ValueError, AdumpError) as error:
                way_out = "" if ";" in str(error) else "; correct or delete the row"
                problems.append(f"{path}, line {skipped + reader.line_num}: {error}{way_out}")


def _column(title: str) -> str:
    """NUL is kept, so that UTF-16, which is full of it, does not pass for a header in UTF-8."""
    word = re.sub(r"[^a-z0-9\0]", "", title.lower()).removesuffix("value")
    return _SYNONYMS.get(word, word)
