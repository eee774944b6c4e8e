"""What a capture keeps, and of which operators."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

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
