"""ATB's folders: `DEVICE_PID/ROUND/ID_Name/ID_Name/before/intensorN.bin`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from adump.model.records import TensorType

FORMAT = "ATB"
SIGNATURE = b"$Version="
STATISTICS = "statistic.csv"
PROCESS = re.compile("(?P<device>[0-9]{1,9})_(?P<pid>[0-9]{1,18})")
OPERATION = re.compile("(?P<id>[0-9]{1,18})_(?P<type>.+)", re.DOTALL)
_TENSOR = re.compile(r"(?P<role>in|out)tensor(?P<index>[0-9]{1,9})\.bin")


class Slot(NamedTuple):
    role: TensorType
    index_: int
    after: bool  # it was saved once the operation had run

    @classmethod
    def usual(cls, role: TensorType, index: int) -> "Slot":
        return cls(role, index, after=role is TensorType.OUTPUT)

    @property
    def file(self) -> str:
        """Its path in its operation's folder."""
        role = "in" if self.role is TensorType.INPUT else "out"
        return f"{'after' if self.after else 'before'}/{role}tensor{self.index_}.bin"


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolving would lose the names of links)


def slot_of(path: Path) -> Slot | None:
    """Which tensor of an operation a file is, if it lies where ATB puts one."""
    if not (match := _TENSOR.fullmatch(path.name)):
        return None
    operation, moment, _ = ("", "", *absolute(path).parts)[-3:]
    if moment not in ("before", "after") or not OPERATION.fullmatch(operation):
        return None
    role = TensorType.INPUT if match["role"] == "in" else TensorType.OUTPUT
    return Slot(role, int(match["index"]), after=moment == "after")


def round_of(operation: Path) -> Path:
    """The folder above an operation's layer. One with the statistics is that, whatever its name."""
    folder = operation.parent
    while OPERATION.fullmatch(folder.name) and not (folder / STATISTICS).exists():
        folder = folder.parent
    return folder


def process_and_round(folder: Path) -> tuple[str, int] | None:
    """What a round's folder is named for, unless it was renamed."""
    if re.fullmatch("[0-9]{1,18}", folder.name) and PROCESS.fullmatch(folder.parent.name):
        return folder.parent.name, int(folder.name)
    return None


def names_statistics(path: Path) -> bool:
    return path.name == STATISTICS and bool(process_and_round(absolute(path).parent))
