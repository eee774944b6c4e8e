"""Finding training steps in a program that does not announce them.

A step begins with the first work that autograd follows. It is over once an optimizer has stepped,
or its parameters have changed, or their gradients were dropped; but it lasts until the next work
begins. So gradient accumulation, and several optimizers in a row, make one step.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from adump.builders.recorder import Recorder
from adump.builders.torch import frames
from adump.builders.torch.variables import gradient_of, parameters_of
from adump.builders.weak import hidden_reference
from adump.model import torch_adapter
from adump.model.structure import StepKind
from adump.storage.records import Progress

_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


class TrainingSteps:
    def __init__(self, recorder: Recorder, new_id: Callable[[], int]) -> None:
        self._recorder = recorder
        self._new_id = new_id
        self._step: _Step | None = None
        self._count = 0  # of the steps that have ended
        self.attentive = True  # the next work may begin a step
        self.loss_scale = 1.0  # what a GradScaler has multiplied the coming loss by

    @property
    def number(self) -> int | None:
        return None if self._step is None else self._count

    def work(self, followed: bool = True) -> None:
        """A model is called, or an operator reads a parameter; `followed` by autograd or not."""
        if torch._C._current_autograd_node() is not None:  # a checkpoint is recomputing
            return
        if self.attentive and self._step and not optimizer_depth():
            if self._is_over(self._step):
                self.end()
            elif followed:
                self._step.resumed = self._recorder.position
        if followed:
            self._current()
            self.attentive = False

    def backward_began(self, roots: Sequence[Any]) -> None:
        step = self._step
        if step and not optimizer_depth() and self._is_over(step):
            self.end(step.resumed)
            self._current(step.resumed)
        step = self._current()
        scale, self.loss_scale = self.loss_scale, 1.0
        losses = [root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1]
        # An optimizer's closure, as for L-BFGS, evaluates the same loss again.
        step.repeating = step.loss is not None and optimizer_depth() > 0
        if self._recorder.writes_markers and losses and not step.repeating:
            values = [torch_adapter.scalar(loss) for loss in losses]
            if None not in values:
                step.loss = (step.loss or 0.0) + sum(filter(None, values)) / scale
        step.scale, step.resumed = scale, None
        self._write(step)

    def backward_ended(self, leaves: Iterable[torch.Tensor], last: bool) -> None:
        """A checkpoint may run a pass inside another, and then it is not the `last`."""
        step = self._current()
        trained = [leaf for leaf in leaves if leaf.grad is not None]
        trained = [leaf for leaf in trained if isinstance(leaf, torch.nn.Parameter)] or trained
        step.trained |= {id(leaf): (hidden_reference(leaf), self._writes(leaf)) for leaf in trained}
        if last and not step.repeating:
            self._measure(step, [reference() for reference, _ in step.trained.values()], step.scale)
        self.attentive = True

    def optimizer_began(self, optimizer: Any) -> None:
        if self._step and id(optimizer) in self._step.optimizers:
            self.end()
        step = self._current()
        if step.grad_norm is None:  # FSDP's leaves, for one, hand their gradients on
            self._measure(step, parameters_of(optimizer), 1.0)

    def optimizer_ended(self, optimizer: Any) -> None:
        step = self._current()
        step.optimizers.add(id(optimizer))
        step.resumed = None
        self.attentive = True
        if not step.found:
            self._write(step)

    def end(self, stop: int | None = None) -> None:
        step = self._step
        if step and step.found:
            self._write(step, self._recorder.position if stop is None else stop)
            self._step, self._count = None, self._count + 1
        self.attentive = True

    def _current(self, start: int | None = None) -> "_Step":
        if self._step is None:
            self._step = _Step(self._new_id(), self._recorder.position if start is None else start)
        return self._step

    def _is_over(self, step: "_Step") -> bool:
        if step.optimizers:
            return True
        leaves = [(reference(), writes) for reference, writes in step.trained.values()]
        if leaves and all(leaf is None or leaf.grad is None for leaf, _ in leaves):
            return True
        return any(leaf is not None and self._writes(leaf) != writes for leaf, writes in leaves)

    def _writes(self, leaf: torch.Tensor) -> tuple[int, int | None]:
        """Two counts of its writes: autograd's misses those through `.data`."""
        spot = self._recorder.buffers.spot(leaf)
        return leaf._version, spot.buffer.writer if spot else None

    def _measure(self, step: "_Step", parameters: Iterable[Any], scale: float) -> None:
        if self._recorder.writes_markers:
            held = (gradient_of(p) for p in parameters if p is not None)
            gradients = [gradient for gradient in held if gradient is not None]
            norms = list(map(torch_adapter.norm, gradients))
            if norms and None not in norms:
                known = list(filter(None, norms))
                total = math.nan if any(map(math.isnan, known)) else math.hypot(*known)
                step.grad_norm = total / scale
                step.sharded = any(map(torch_adapter.is_sharded, gradients))
                self._write(step)

    def _write(self, step: "_Step", stop: int | None = None) -> None:
        step.found = True
        loss, norm = Progress.figure(step.loss), Progress.figure(step.grad_norm)
        marker = Progress(step.id, StepKind.TRAINING, self._count, step.start, stop, loss, norm)
        marker.sharded = step.sharded
        self._recorder.mark(marker)


class _Step:
    found = False  # it has had a backward pass or an optimizer's step; until then it is a guess
    repeating = False
    resumed: int | None = None  # where work went on after its latest backward pass
    loss: float | None = None
    grad_norm: float | None = None
    sharded = False
    scale = 1.0

    def __init__(self, number: int, start: int) -> None:
        self.id = number
        self.start = start
        self.optimizers: set[int] = set()
        self.trained: dict[int, tuple[weakref.ref[torch.Tensor], object]] = {}


def optimizer_depth() -> int:
    """How many optimizers' steps are running. One may wrap another, or call its base class."""
    return sum(frame.f_code is _OPTIMIZER_STEP for frame in frames.outwards())
