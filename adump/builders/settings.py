"""What a capture keeps, and of which operators."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from adump.model.selection import Numbers, Patterns


class Mode(StrEnum):
    FULL = "full"
    STATISTICS = "statistics"
    EXCEPTIONS = "exceptions"
    FLIGHT = "flight"


class Sides(StrEnum):
    """Which tensors keep their data. The others keep their digests."""

    ALL = "all"
    INPUTS = "inputs"
    OUTPUTS = "outputs"


@dataclass(frozen=True, slots=True)
class Settings:
    path: str  # with {rank} and {pid} still in it
    overwrite: bool
    mode: Mode
    last: int
    memory: int
    names: Patterns | None
    types: Patterns | None
    steps: Numbers | None
    ranks: Numbers | None
    tensors: Sides
    poison: bool
    sync: bool
    max_bytes: int | None
    rank: int
    train_steps: Numbers | None = None  # `Recorder.follower` applies these two
    tokens: Numbers | None = None
    frameworks: tuple[str, ...] = ()  # those whose hooks record

    @property
    def has_file_for_each(self) -> bool:
        """Whether child processes can be given files of their own."""
        return "{pid}" in self.path or "{rank}" in self.path

    def filled_path(self) -> Path:
        return Path(self.path.replace("{rank}", str(self.rank)).replace("{pid}", str(os.getpid())))

    def options(self) -> dict[str, Any]:
        """These settings as JSON, for a child process."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        typed = {name: _typed(name, options.get(name)) for name in cls.__dataclass_fields__}
        typed |= {"mode": Mode(options["mode"]), "tensors": Sides(options["tensors"])}
        typed["frameworks"] = tuple(options["frameworks"])
        return cls(**typed)

    def filters(self) -> dict[str, str]:
        """The filters in force, as text."""
        given = {"names": self.names, "types": self.types, "steps": self.steps, "ranks": self.ranks}
        given |= {"train_steps": self.train_steps, "tokens": self.tokens}
        return {name: str(chosen) for name, chosen in given.items() if chosen is not None}

    def excluding(self, op_type: str, name: str, step: int) -> Iterable[str]:
        """The filters that exclude such an operator."""
        if self.ranks is not None and self.rank not in self.ranks:
            yield "ranks"
        if self.steps is not None and step not in self.steps:
            yield "steps"
        if self.types is not None and op_type not in self.types:
            yield "types"
        if self.names is not None and name not in self.names:
            yield "names"


def _plain(value: Any) -> Any:
    if isinstance(value, Patterns):
        return {"patterns": value.patterns}
    return {"numbers": str(value) or []} if isinstance(value, Numbers) else value


def _typed(name: str, value: Any) -> Any:
    match value:
        case {"patterns": patterns}:
            return Patterns(name, patterns)
        case {"numbers": numbers}:
            return Numbers(name, numbers)
    return value
