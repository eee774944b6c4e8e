"""Parsing CANN's file and folder names, which hold facts that the files themselves lack."""

import csv
import os
import re
from dataclasses import dataclass
from pathlib import Path

from adump.model.errors import AdumpError
from adump.model.limits import MAX_RECORD_BYTES
from adump.model.records import NO_ID
from adump.readers.folders import is_inside
from adump.readers.payloads import opened, parsing

NANO = b"\x5a" * 4  # the signature of CANN's "nano" format, which adump does not read
EXCEPTION_TYPE = "exception_info"
OVERFLOW_TYPE = "Opdebug"

_ID = "[0-9]{1,10}"
_TIME = "(?P<time>[0-9]{16,17})"
_FORMS = [
    re.compile(form, re.DOTALL)
    for form in (
        rf"(?P<type>{EXCEPTION_TYPE})\.(?P<stream>{_ID})\.(?P<task>{_ID})\.{_TIME}",
        rf"(?P<type>[^.]+)\.(?P<name>[^.]*)\.(?P<task>{_ID})(\.(?P<stream>{_ID}))?\.{_TIME}",
        rf"(?P<type>[^.]+)\.(?P<name>[^.]*)\.(?P<task>{_ID})\.(?P<stream>{_ID})\.{_TIME}"
        rf"\.{_ID}\.(?P<context>{_ID})\.(?P<thread>{_ID})\.(?P<device>{_ID})",
    )
]
_EXCEPTION_FOLDER = re.compile(rf"/extra-info/data-dump(/(?P<device>{_ID}))?$")
_RANK_FOLDER = re.compile(rf".*/rank_?(?P<rank>{_ID})(?=/|$)", re.DOTALL)
# Any of model name, model id and step may be missing. A name and one number are name and id.
_STEP = rf"((/[^/]+)?/{_ID})?/(?P<step>{_ID})|(/[^/]+){{0,2}}"
_RUN_FOLDER = re.compile(rf"/(?P<run>[0-9]{{14}})/(?P<device>{_ID})({_STEP})$")
_BARE_FOLDER = re.compile(rf"/((?P<device>{_ID})|rank_?{_ID})/[^/]+/{_ID}/(?P<step>{_ID})$")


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


def is_number(name: str) -> bool:
    """Whether this is a name that CANN put in place of one too long for the file system."""
    return name.isascii() and name.isdigit()


def parse_name(name: str) -> FileName | None:
    match = next(filter(None, (form.fullmatch(name) for form in _FORMS)), None)
    if match is None:
        return None
    parts = match.groupdict()
    keys = ("task", "stream", "context", "thread", "device")
    ids = {key: _id(parts.get(key)) for key in keys}
    return FileName(parts["type"], parts.get("name", ""), **ids, time=int(parts["time"]))


def place_of(folder: Path) -> Place:
    text = os.path.abspath(folder)  # noqa: PTH100 (resolving would lose the names of links)
    exceptions = _EXCEPTION_FOLDER.search(text)
    match = exceptions or _RUN_FOLDER.search(text) or _BARE_FOLDER.search(text)
    parts = match.groupdict() if match else {}
    device, above = _id(parts.get("device")), _RANK_FOLDER.match(text)
    rank = int(above["rank"]) if above else None if device == NO_ID else device
    run, step = (int(parts.get(key) or 0) for key in ("run", "step"))
    return Place(run=run, rank=rank, device=device, step=step, exceptions=bool(exceptions))


def read_mapping(folder: Path) -> dict[str, str]:
    """The original names of a folder's numbered files. They are only parsed, never opened."""
    path = folder / "mapping.csv"
    if not is_inside(path, folder):
        return {}
    with opened(path) as file:
        if file.size > MAX_RECORD_BYTES:
            raise AdumpError(f"{path} is past adump's limit of {MAX_RECORD_BYTES >> 20} MiB")
        text = file.read(0, file.size).decode("utf-8-sig", "replace")
    first = re.search(r'(?:^|[\r\n]) *"?[0-9]+(?:\.csv)?"? *([,;\t|])', text)
    separator = first[1] if first else ","
    with parsing(path, "a CSV file"):
        rows = list(csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True))
    return {row[0].strip(): separator.join(row[1:]).strip(f" {separator}") for row in rows if row}


def _id(digits: str | None) -> int:
    return min(int(digits), NO_ID) if digits else NO_ID
