"""The structure of a run around its operators: module calls, training steps and tokens."""

from dataclasses import dataclass
from enum import StrEnum

from adump.model.records import Status
from adump.model.tensor import Tensor


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ModuleCall:
    """One call of a module, or the backward pass of one. A backward call's tensors are gradients.

    Its operators are those of `ops` that ran in its `thread`.
    """

    index: int  # in `Dump.modules`
    path: str
    type: str  # the module's class
    ops: range
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    status: Status = Status.OK
    parent: int | None = None  # the index of the call that this one ran inside
    backward: bool = False
    forward: int | None = None  # of a backward call: the index of the call that it belongs to
    thread: int | None = None
    rank: int | None = None

    @property
    def name(self) -> str:
        return f"{self.path}/backward" if self.backward else self.path

    def __repr__(self) -> str:
        return f"<ModuleCall {self.index} {self.name!r} {self.type}>"


class StepKind(StrEnum):
    TRAINING = "train_step"
    TOKEN = "token"


@dataclass(frozen=True, slots=True)
class Step:
    """A training step or a generated token, as capture found it."""

    kind: StepKind
    number: int  # tokens count from 0 in each generation
    ops: range
    loss: float | None = None
    grad_norm: float | None = None
    ids: tuple[int, ...] = ()  # the token that each sequence of the batch got
    thread: int | None = None  # of a token; a training step takes in every thread
    rank: int | None = None
    sharded: bool = False  # `grad_norm` is that of this rank's shards alone
