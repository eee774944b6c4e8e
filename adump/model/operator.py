"""An operator of a dump."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from adump.model.records import CallSite, DeviceInfo, ExceptionInfo, Status, Task
from adump.model.tensor import Tensor
from adump.model.traits import Traits
from adump.model.values import TensorRef, leaves

# The type of an operator that stands for a plain array, such as a .npy file.
ARRAY = "Array"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Operator:
    index: int
    type: str
    name: str
    status: Status = Status.OK
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    workspaces: tuple[Tensor, ...] = ()
    step: int = 0
    rank: int | None = None
    parent: int | None = None  # the index of the operator that this one ran inside
    task: Task | None = None
    aging: bool = True
    arguments: Mapping[str, Any] = field(default_factory=dict)  # with a TensorRef for each tensor
    additional_info: Mapping[str, str] = field(default_factory=dict)
    device_infos: tuple[DeviceInfo, ...] = ()
    exception: ExceptionInfo | None = None
    start_ns: int | None = None  # since the epoch
    end_ns: int | None = None
    thread: int | None = None
    call_site: CallSite | None = None
    module: str = ""
    precision: str = ""  # the lower precision that the kernel computes in on purpose
    context: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    damage: str = ""  # why part of this operator could not be read
    unstored: tuple[str, ...] = ()  # the parts of its result that are neither arrays nor numbers
    train_step: int | None = None  # as capture found it; `step` is set by the program
    token: int | None = None  # the generated token that it worked on
    # Where the traits ask for it: loads the operator that they are judged with, and its children.
    family: Callable[[], Sequence["Operator"]] | None = None
    # Where it has workspaces: loads the earlier operators of these names that share its parent.
    earlier: Callable[[Collection[str]], Sequence["Operator"]] | None = None

    @property
    def traits(self) -> Traits:
        return Traits.read(self.type, self.context)

    @property
    def attrs(self) -> dict[str, Any]:
        """The arguments that hold no tensor."""
        return {
            name: value
            for name, value in self.arguments.items()
            if not any(isinstance(leaf, TensorRef) for leaf in leaves(value))
        }

    @property
    def changed_inputs(self) -> tuple[Tensor, ...]:
        """The inputs that the kernel wrote to, as it left them."""
        return tuple(tensor.after for tensor in self.inputs if tensor.after is not None)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """What the kernel computed: its outputs or, if it works in place, the inputs it changed."""
        return self.outputs or self.changed_inputs

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs, *self.workspaces)

    def __repr__(self) -> str:
        return f"<Operator {self.index} {self.type!r} {self.name!r} {self.status}>"
