"""adump's own files, with tensors that were recorded in a device layout read as logical ones."""

from dataclasses import replace
from pathlib import Path

from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.readers.layouts import to_logical
from adump.readers.overrides import Overrides
from adump.readers.payloads import with_tensors
from adump.storage.reader import StoredDump


class NativeDump(StoredDump):
    def __init__(
        self, path: Path, salvage: bool, overrides: Overrides, keep_open: bool = True
    ) -> None:
        self._axes = overrides.axes
        super().__init__(path, salvage, keep_open)

    def load(self, index: int) -> Operator:
        op = super().load(index)
        if not any(tensor.layout for tensor in op.tensors):
            return op
        return with_tensors(op, [self._logical(tensor) for tensor in op.tensors])

    def _logical(self, tensor: Tensor) -> Tensor:
        logical = to_logical(tensor, f"{tensor.type.word}{tensor.index}", self._axes)
        if tensor.after is None:
            return logical
        return replace(logical, after=self._logical(replace(tensor.after, layout=tensor.layout)))
