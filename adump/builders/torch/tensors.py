"""The tensors that a PyTorch operator reads and writes, and how much of each is worth keeping."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from adump.builders.buffers import Buffers, write
from adump.builders.torch import frames
from adump.builders.torch.schema import Schema, named_leaves
from adump.builders.torch.unfilled import Unfilled, sample
from adump.model import torch_adapter
from adump.model.info import Keep, TensorDetails, TensorInfo
from adump.model.location import Buffer, Spot
from adump.model.records import AddressType, TensorType
from adump.model.tensor import UNINITIALISED
from adump.model.values import TensorRef, leaves

_VIEW = TensorDetails(keep=Keep.DIGEST, note="a view stores no data")
_LARGE_BASE = replace(_VIEW, keep=Keep.SHAPE)
_UNREAD = TensorDetails(keep=Keep.SHAPE, note="the operator does not read its values")
_UNWRITTEN = TensorDetails(keep=Keep.SHAPE, note="uninitialised")
_PARTLY = TensorDetails(attrs={UNINITIALISED: True})
_PENDING = TensorDetails(keep=Keep.SHAPE, note="the transfer was still under way")

# Hashing a large tensor for each small slice that a loop takes of it would take quadratic time.
_SMALL_BASE, _SMALL_SHARE = 1 << 18, 16
_INPUT, _OUTPUT, _ADDRESS = TensorType.INPUT, TensorType.OUTPUT, AddressType.TRADITIONAL
_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES = (list, tuple)
_reference = lru_cache(maxsize=1 << 10)(TensorRef)


class OperatorTensors:
    def __init__(
        self, buffers: Buffers, unnamed: Callable[[torch.Tensor, Spot], None], sees_writes: bool
    ) -> None:
        """`unnamed` is told of each parameter that has no name."""
        self._sees_writes = sees_writes
        self._buffers = buffers
        self._unnamed = unnamed
        # Stands for the `order` of an operator that has no launch.
        self._unrecorded_order = itertools.count(-2, -1).__next__

    def spot(self, tensor: torch.Tensor) -> Spot | None:
        found = torch_adapter.locate(tensor)
        if found is None:
            return None
        spot = self._buffers.spot_at(*found)
        if self._sees_writes:
            spot.buffer.watched = True
        else:
            spot.version = None
        if not spot.variable and type(tensor) is torch.nn.Parameter:
            self._unnamed(tensor, spot)
        return spot

    def passed(self, name: str, tensor: torch.Tensor, role: TensorType) -> TensorInfo:
        """A tensor that goes into a module, or comes out of it."""
        tensor = torch_adapter.local(tensor)
        spot = self.spot(tensor)
        unwritten = spot and spot.buffer.unfilled and not role
        return TensorInfo(tensor, role, name, _ADDRESS, 0, _UNWRITTEN if unwritten else None, spot)

    def count_writes(
        self, schema: Schema, given: dict[str, Any], returned: Any, final: bool
    ) -> None:
        """For an operator that the filters exclude."""
        if not schema.uninitialised:
            self.outputs(schema, given, returned, (), self._unrecorded_order(), final)

    def inputs(
        self, schema: Schema, given: dict[str, Any], view: Any
    ) -> tuple[tuple[TensorInfo, ...], dict[str, Any]]:
        """The tensors of a call, and its arguments with a `TensorRef` in each one's place.

        `view` is the result of a view operator that has run already.
        """
        tensors: list[TensorInfo] = []
        counts = [0, 0]

        def stored(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                role = _OUTPUT if name in schema.outs else _INPUT
                spot = self.spot(value)
                details = None if role else _input_details(schema, name, value, spot, view)
                tensors.append(TensorInfo(value, role, name, _ADDRESS, 0, details, spot))
                counts[role] += 1
                return _reference(role, counts[role] - 1)
            return _portable(value)

        arguments = dict(given)
        for name, value in given.items():
            if type(value) not in _PLAIN:
                arguments[name] = _mapped(stored, name, value)
        if "pin_memory" in arguments:
            arguments["pin_memory"] = None
        return tuple(tensors), arguments

    def outputs(
        self,
        schema: Schema,
        given: dict[str, Any],
        returned: Any,
        inputs: Sequence[TensorInfo],
        order: int,
        final: bool = True,
    ) -> list[TensorInfo]:
        """The results of a call, whose writes it counts. Without `final` they are still to come."""
        # The `out` arguments come first, where the recorded arguments expect them.
        results: dict[str, Any] = {}
        for name in schema.outs:
            results.update(named_leaves(name, given[name]))
        results.update(schema.results(given, returned))
        outputs = []
        for name, value in results.items():
            details, spot = None if final else _PENDING, None
            if not isinstance(value, torch.Tensor):
                value = np.asarray(value)
            elif schema.uninitialised:
                details, spot = _UNWRITTEN, self._allocated(value, inputs)
            elif schema.view:
                spot = self.spot(value)
                details = _UNWRITTEN if spot and spot.buffer.unfilled else _VIEW
            elif spot := self.spot(value):
                write(spot, order)
                if not final:
                    _expect(schema, spot)
                elif schema.base == "wait_tensor":
                    spot.buffer.unfilled = None
            outputs.append(TensorInfo(value, _OUTPUT, name, _ADDRESS, 0, details, spot))
        return outputs

    def _allocated(self, tensor: torch.Tensor, inputs: Sequence[TensorInfo]) -> Spot | None:
        """The spot of a new or resized tensor. A resized one keeps the bytes that it had."""
        if spot := self.spot(tensor):
            buffer, size = spot.buffer, spot.location.size
            before = [info.spot for info in inputs if info.spot and info.spot.buffer is buffer]
            kept = before[0].location.size if before else size if buffer.version else 0
            if kept < size:
                _grown(buffer, tensor.untyped_storage(), kept)
        return spot

    def storage_resized(self, resize: Callable[..., Any], storage: Any, size: int) -> Any:
        """No operator shows this. FSDP frees and allocates its parameters' memory with it."""
        kept, result = storage.nbytes(), resize(storage, size)
        if size != kept and (buffer := self._buffers.of(storage)):
            buffer.digest = ""
            if size > kept:
                _grown(buffer, storage, kept)
            elif not size:
                buffer.unfilled = None
        return result


def _grown(buffer: Buffer, storage: torch.UntypedStorage, kept: int) -> None:
    """All but the first `kept` bytes of a buffer are new, and hold no values."""
    missing, start, stop, _ = buffer.unfilled or Unfilled(0, 0, kept)
    buffer.unfilled = Unfilled(missing + storage.nbytes() - kept, start, stop, sample(storage))
    buffer.digest = ""
    # DDP and FSDP fill their lists of sizes and their buckets in C++, which no user can wrap.
    buffer.lent |= frames.called_by_distributed()


def _expect(schema: Schema, spot: Spot) -> None:
    """A collective will write this later. For a functional one, `wait_tensor` shows when."""
    spot.buffer.lent = True
    if schema.type.startswith("_c10d_functional") and spot.location.nbytes == spot.location.size:
        spot.buffer.unfilled = Unfilled(spot.location.size)


def _mapped(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """Apply `function` to an argument, or to the items of a list.

    A closure that called itself would be a cycle, which keeps the tensors alive. Autograd would
    then copy a gradient that it otherwise takes over, and so run other operators.
    """
    if isinstance(value, _SEQUENCES):
        items = [item if type(item) in _PLAIN else _mapped(function, name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(name, value)


def _input_details(
    schema: Schema, name: str, tensor: torch.Tensor, spot: Spot | None, view: Any
) -> TensorDetails | None:
    if name in schema.unread:
        return _UNREAD
    if spot and spot.buffer.unfilled:  # a digest of it would differ between two equal runs
        return _UNWRITTEN if schema.view else _PARTLY
    if not schema.view:
        return None
    if view is not None and tensor.numel() > _SMALL_BASE:
        shown = sum(leaf.numel() for leaf in leaves(view) if isinstance(leaf, torch.Tensor))
        if tensor.numel() > _SMALL_BASE + _SMALL_SHARE * shown:
            return _LARGE_BASE
    return _VIEW


def _portable(value: Any) -> Any:
    """An argument as it is stored. Two runs on different devices must get the same ones."""
    if isinstance(value, torch.device):
        return None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.qscheme):
        return str(value)
    if isinstance(
        value, torch.Generator | torch.ScriptObject | torch.Stream | torch.UntypedStorage
    ):
        return type(value).__name__
    return value
