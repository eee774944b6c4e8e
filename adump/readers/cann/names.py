"""Parsing CANN's file and folder names, which hold facts that the files themselves lack."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from adump.model.records import NO_ID

NANO = b"\x5a" * 4  # the signature of CANN's "nano" format, which adump does not read
EXCEPTION_TYPE = "exception_info"
OVERFLOW_TYPE = "Opdebug"
SLICE_SUFFIX = re.compile(
    "_lxslice([0-9]{1,10})"
)  # in the names of slices that are nodes of their own

_ID = "[0-9]{1,10}"
_TIME = "(?P<time>[0-9]{16,17})"
_OPERATOR = r"(?P<type>[^.]+)\.(?P<name>[^.]*)"
_SLICE = rf"\.({_ID}|FFTSPLUS)\.(?P<context>{_ID})\.(?P<thread>{_ID})\.(?P<device>{_ID})"
_EXCEPTION_FORMS = [
    re.compile(form, re.DOTALL)
    for form in (
        rf"(?P<type>{EXCEPTION_TYPE})\.(?P<stream>{_ID})\.(?P<task>{_ID})\.{_TIME}",
        rf"(?P<type>(?P<name>[^.]+))\.(?P<stream>{_ID})\.(?P<task>{_ID})"
        rf"\.(?P<core_type>{_ID})\.(?P<core_id>{_ID})\.{_TIME}",
        rf"(?P<type>(?P<name>.+))\.custom\.{_TIME}",
    )
]
_DATA_FORMS = [
    re.compile(form, re.DOTALL)
    for form in (
        rf"{_OPERATOR}\.(?P<task>{_ID})\.{_TIME}({_SLICE})?",
        rf"{_OPERATOR}(\.(?P<dump_number>[0-9]{{1,20}}))?\.(?P<task>{_ID})\.(?P<stream>{_ID})"
        rf"\.{_TIME}({_SLICE})?",
    )
]
_DETAILS = ("dump_number", "core_type", "core_id")
_RANK = rf"(?:worldsize{_ID}_global_)?rank_?"
_EXCEPTION_FOLDER = re.compile(rf"/extra-info/data-dump(/(?P<device>{_ID}))?$")
_RANK_FOLDER = re.compile(rf".*/{_RANK}(?P<rank>{_ID})(?=/|$)", re.DOTALL)
_STEP_FOLDER = re.compile(rf"step_?({_ID})")
_PROCESS_FOLDER = re.compile(rf"({_RANK}|proc)[0-9]*")
# Any of model name, model id and step may be missing. A name and one number are name and id.
_STEP = rf"((/[^/]+)?/{_ID})?/(?P<step>{_ID})|(/[^/]+){{0,2}}"
_RUN_FOLDER = re.compile(rf"/(?P<run>[0-9]{{14}})/(?P<device>{_ID})({_STEP})$")
_BARE_FOLDER = re.compile(rf"/((?P<device>{_ID})|{_RANK}{_ID})/[^/]+/{_ID}/(?P<step>{_ID})$")


@dataclass(frozen=True, slots=True)
class FileName:
    type: str
    name: str = ""
    task: int = NO_ID
    stream: int = NO_ID
    context: int = NO_ID
    thread: int = NO_ID
    device: int = NO_ID
    time: int = 0  # microseconds since the epoch, or a date of 17 digits
    from_exception: bool = False  # only exception dumps have names of its form
    details: tuple[tuple[str, str], ...] = ()

    @property
    def is_exception(self) -> bool:
        return self.from_exception or self.is_dated

    @property
    def slice_number(self) -> int:
        """Which of an FFTS+ operator's slices this is."""
        return int(match[1]) if (match := SLICE_SUFFIX.search(self.name)) else self.thread

    @property
    def is_dated(self) -> bool:
        """Whether the time is a date, as only exception dumps write it."""
        return self.time >= 10**16


@dataclass(frozen=True, slots=True)
class Place:
    """What a folder's path says about the dump files in it."""

    run: int = 0
    rank: int | None = None
    device: int = NO_ID
    step: int = 0
    exceptions: bool = False
    outer_rank: int | None = None  # the numbers of the `rankN` and `stepN` folders above, if any
    outer_step: int | None = None


def is_number(name: str) -> bool:
    """Whether this is a name that CANN put in place of one too long for the file system."""
    return name.isascii() and name.isdigit()


def parse_name(name: str, op_name: str = "") -> FileName | None:
    """`op_name` is the header's. It tells a number that is an operator's name from a stream's."""
    is_data = bool(op_name) and name.split(".")[1:2] == [op_name]
    for form in _DATA_FORMS if is_data else _EXCEPTION_FORMS + _DATA_FORMS:
        if match := form.fullmatch(name):
            parts = match.groupdict()
            keys = ("task", "stream", "context", "thread", "device")
            return FileName(
                parts["type"],
                parts.get("name", ""),
                **{key: _id(parts.get(key)) for key in keys},
                time=int(parts["time"]),
                from_exception=form in _EXCEPTION_FORMS,
                details=tuple((key, parts[key]) for key in _DETAILS if parts.get(key)),
            )
    return None


def place_of(folder: Path) -> Place:
    """The same, whichever folder was opened. A `rankN` folder above counts unless it holds several
    devices, and a `stepN` folder unless it holds several iterations or is far above a numbered one.
    """
    text = os.path.abspath(folder)  # noqa: PTH100 (resolving would lose the names of links)
    exceptions = _EXCEPTION_FOLDER.search(text)
    match = exceptions or _RUN_FOLDER.search(text) or _BARE_FOLDER.search(text)
    parts = match.groupdict() if match else {}

    def is_one_of_several(key: str) -> bool:
        return bool(match and parts.get(key) and _has_numbered_sibling(text[: match.end(key)]))

    device, above = _id(parts.get("device")), _RANK_FOLDER.match(text)
    rank = outer_rank = int(above["rank"]) if above else None
    if device != NO_ID and (rank is None or is_one_of_several("device")):
        rank = device
    run, step = (int(parts.get(key) or 0) for key in ("run", "step"))
    outer_step, adjacent = _outer_step(text[: match.start() if match else None].split("/"))
    if outer_step is not None and (adjacent or not parts.get("step")):
        step = step if is_one_of_several("step") else outer_step
    return Place(run, rank, device, step, bool(exceptions), outer_rank, outer_step)


def merged_folders(places: Mapping[Path, Place]) -> Iterator[str]:
    """Name two folders that are of different devices or steps, but get the same numbers."""
    first: dict[tuple[int | None, int], tuple[Path, Place]] = {}
    for folder, place in places.items():
        if place.exceptions or place.device == NO_ID:
            continue
        other, known = first.setdefault((place.rank, place.step), (folder, place))
        if len({(p.device, p.outer_rank, p.outer_step) for p in (place, known)}) > 1:
            yield (
                f"{other} and {folder} are both read as step {place.step} of rank {place.rank}; "
                "open a folder that holds only one of them"
            )
            return


def _outer_step(folders: list[str]) -> tuple[int | None, bool]:
    """The number of the last `stepN` folder, and whether only those of processes follow it."""
    adjacent = True
    for folder in reversed(folders):
        if match := _STEP_FOLDER.fullmatch(folder):
            return int(match[1]), adjacent
        adjacent &= bool(_PROCESS_FOLDER.fullmatch(folder))
    return None, False


def _has_numbered_sibling(folder: str) -> bool:
    path = Path(folder)
    with contextlib.suppress(OSError), os.scandir(path.parent) as entries:
        return any(e.name != path.name and is_number(e.name) and e.is_dir() for e in entries)
    return False


def _id(digits: str | None) -> int:
    return min(int(digits), NO_ID) if digits else NO_ID
