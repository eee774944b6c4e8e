"""Noticing writes that no recorded operator made, such as those of a Triton or C kernel."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from adump.builders.recorder import Recorder
from adump.builders.torch.schema import Schema
from adump.builders.torch.unfilled import sample
from adump.model.info import TensorInfo
from adump.model.location import Buffer

IN_DEVICE_GRAPH = "the values of what ran while a device graph was captured"
_ADVICE = "wrap the kernel in @adump.record"
_MOST_HELD = 32  # each operator looks at all of them

# In place, these write some elements and compute nothing from the others.
_PARTLY_WRITING = {
    *("scatter", "index_put", "_index_put_impl", "index_copy", "index_fill", "put"),
    *("masked_fill", "masked_scatter", "fill_diagonal", "triu", "tril"),
}


class Unseen:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Buffers from `empty` that no operator has written. Once freed they could not be read.
        self.held: dict[Buffer, torch.UntypedStorage] = {}

    def hold(self, allocated: Iterable[TensorInfo]) -> None:
        """Keep new buffers until an operator writes them, or follows the program's last use."""
        if self._recorder.in_operator:
            return
        for info in allocated:
            if info.spot and _untouched(buffer := info.spot.buffer):
                self.held[buffer] = buffer.reference()
        for buffer in list(self.held)[:-_MOST_HELD]:
            self.held.pop(buffer, None)

    def release(self) -> None:
        """Let go of the buffers that are written by now, and after a last look, of the unused."""
        for buffer, storage in self.held.copy().items():
            if not _untouched(buffer) or torch._C._storage_Use_Count(storage._cdata) == 1:
                self._note_filled(buffer)
                self.held.pop(buffer, None)

    def note_unfilled(
        self, schema: Schema, given: Mapping[str, Any], inputs: Iterable[TensorInfo], name: str
    ) -> None:
        """Say if an operator computes with memory from `empty` that no recorded one has filled."""
        for info in inputs:
            spot = info.spot
            if not (spot and spot.buffer.unfilled) or spot.buffer.lent:
                continue
            if not _reads(schema, given, info.name):
                continue
            if spot.buffer.unfilled.lacks(spot.location) and not self._recorder.in_operator:
                self._recorder.unrecorded(
                    f"the code, if any, that filled a buffer from `empty` before {name} read it; "
                    f"{_ADVICE}"
                )
                spot.buffer.lent = True

    def note_changed(self, tensors: Iterable[TensorInfo], name: str) -> None:
        """Say if recording these tensors showed that one has changed behind PyTorch's back.

        Memory that PyTorch has only borrowed and never written is the program's source data.
        """
        for info in tensors:
            spot = info.spot
            if not (spot and spot.changed_unseen) or spot.buffer.unfilled:
                continue
            if not self._recorder.in_operator and (
                spot.buffer.written or not spot.location.borrowed
            ):
                what = spot.variable or "a tensor"
                self._recorder.unrecorded(
                    f"the code that changed {what} in place before {name} used it; {_ADVICE}"
                )

    def finish(self) -> None:
        for buffer in self._recorder.buffers.live():
            self._note_filled(buffer)
        self.held.clear()

    def _note_filled(self, buffer: Buffer) -> None:
        """Say if a buffer from `empty` that no operator has used is no longer as it was."""
        before = _untouched(buffer)
        if before and sample(buffer.reference()) not in (before, ""):
            self._recorder.unrecorded(f"the code that filled a buffer from `empty`; {_ADVICE}")


def _untouched(buffer: Buffer) -> str:
    """The sample of a buffer from `empty`, as long as nothing is known to have written it."""
    unfilled = buffer.unfilled
    return unfilled.sample if unfilled and not buffer.lent else ""


def _reads(schema: Schema, given: Mapping[str, Any], name: str) -> bool:
    """Whether an argument's values count. A custom operator may only fill what it changes."""
    if name in schema.unread or (name == "self" and given.get("beta") == 0):
        return False
    if name not in schema.mutated:
        return True
    return name == "self" and schema.type.startswith("aten.") and schema.base not in _PARTLY_WRITING
