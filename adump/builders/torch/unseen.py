"""Noticing writes that no recorded operator made, such as those of a Triton or C kernel."""

from collections.abc import Iterable, Mapping
from typing import Any

from adump.builders.recorder import Recorder
from adump.builders.torch.schema import Schema
from adump.builders.torch.unfilled import sample
from adump.model.info import TensorInfo

IN_DEVICE_GRAPH = "the values of what ran while a device graph was captured"
_ADVICE = "wrap the kernel in @adump.record"

# In place, these write some elements and compute nothing from the others.
_PARTLY_WRITING = {
    *("scatter", "index_put", "_index_put_impl", "index_copy", "index_fill", "put"),
    *("masked_fill", "masked_scatter", "fill_diagonal", "triu", "tril"),
}


class Unseen:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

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
        """Say if a buffer from `empty` that no operator has used is no longer as it was."""
        for buffer in self._recorder.buffers.live():
            before = buffer.unfilled.sample if buffer.unfilled and not buffer.lent else ""
            if before and sample(buffer.reference()) not in (before, ""):
                self._recorder.unrecorded(f"the code that filled a buffer from `empty`; {_ADVICE}")


def _reads(schema: Schema, given: Mapping[str, Any], name: str) -> bool:
    """Whether an argument's values count. A custom operator may only fill what it changes."""
    if name in schema.unread or (name == "self" and given.get("beta") == 0):
        return False
    if name not in schema.mutated:
        return True
    return name == "self" and schema.type.startswith("aten.") and schema.base not in _PARTLY_WRITING
