"""Sorting ATB's files and rows of statistics into rounds, and those into operations."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from adump.readers.atb import names
from adump.readers.atb.names import Slot
from adump.readers.atb.statistics import Listed

Name = tuple[str, ...]  # an operation's folders, from its layer down


@dataclass(slots=True)
class Operation:
    files: set[Slot] = field(default_factory=set)
    rows: dict[Slot, Listed] = field(default_factory=dict)


@dataclass(slots=True)
class Round:
    folder: Path
    process: str  # DEVICE_PID, or nothing
    step: int
    has_files: bool = False
    operations: dict[Name, Operation] = field(default_factory=lambda: defaultdict(Operation))

    @property
    def device_and_pid(self) -> tuple[int, ...]:
        return tuple(map(int, self.process.split("_"))) if self.process else ()


class Rounds:
    """Add all statistics, and then the tensors' files. Paths are absolute."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, list[Round]] = defaultdict(list)
        self._round_of = cache(names.round_of)

    def add_rows(self, folder: Path, rows: Iterable[Listed]) -> None:
        """A file lists one round, which its folder names, unless several files were merged."""
        found: dict[tuple[str, int | None], Round] = {}
        for row in rows:
            if (key := (row.process, row.round)) not in found:
                found[key] = Round(folder, row.process, row.round or 0)
            slot = Slot.usual(row.tensor.type, row.tensor.index)
            found[key].operations[row.operation].rows[slot] = row
        if len(found) == 1 and (named := names.process_and_round(folder)):
            (only,) = found.values()
            only.process, only.step = named
        self._by_folder[folder] += found.values()

    def add_file(self, operation: Path, slot: Slot, problems: list[str]) -> None:
        folder = self._round_of(operation)
        if len(listed := self._by_folder[folder]) != 1:
            if listed:
                problems.append(
                    f"{folder} has the tensors of one round but statistics of several; keep only "
                    "its own"
                )
            number = int(folder.name) if re.fullmatch("[0-9]{1,18}", folder.name) else 0
            named = names.process_and_round(folder) or ("", number)
            own = (found for found in listed if (found.process, found.step) == named)
            listed[:] = [next(own, Round(folder, *named))]
        listed[0].has_files = True
        listed[0].operations[operation.parts[len(folder.parts) :]].files.add(slot)

    def in_order(self) -> list[Round]:
        every = (found for group in self._by_folder.values() for found in group)
        return sorted(every, key=lambda found: (found.device_and_pid, found.step))
