"""One launch of a Triton kernel, described as an operator."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction

from adump.builders.calls import split_arguments
from adump.builders.triton.accesses import Accesses, Block, accesses, python_function
from adump.model.info import OperatorDetails, OperatorInfo, TensorDetails, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.values import leaves, map_leaves

_NOT_SETTINGS = ("grid", "warmup")


class KernelCall:
    """A launch's arguments by name, and what the kernel does with each."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        function = python_function(kernel)
        assert function is not None
        self._is_interpreted = isinstance(kernel, InterpretedFunction)
        signature = inspect.signature(function)
        bound = signature.bind(
            *args, **{k: v for k, v in kwargs.items() if k in signature.parameters}
        )
        bound.apply_defaults()
        self._given = bound.arguments
        self._grid = kwargs["grid"]
        self.arguments = {name: map_leaves(_plain, value) for name, value in self._given.items()}
        self.options = {
            name: value
            for name, value in kwargs.items()
            if name not in (*self._given, *_NOT_SETTINGS) and value is not None
        }
        self.pointers = [name for name, value in self.arguments.items() if _tensors(value)]
        # Of a tensor, the kernel's conditions can only ask whether it is None.
        known = self._given | {name: object() for name in self.pointers}
        self.accesses: Accesses = accesses(function, self.pointers, known)

    @property
    def updated(self) -> list[str]:
        """The arguments that the kernel both loads from and stores to."""
        found = self.accesses
        return [name for name in self.pointers if name in found.stored and name in found.loaded]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors(self.arguments)

    def written(self, declared: Iterable[str]) -> dict[str, list[torch.Tensor]]:
        """The tensors that the kernel stores to, or is declared to, by their arguments."""
        names = {*self.accesses.stored, *declared}
        return {name: _tensors(self.arguments[name]) for name in self.pointers if name in names}

    def info(
        self, op_type: str, name: str, roles: Mapping[str, TensorType], tuned: Sequence[str]
    ) -> OperatorInfo:
        """`tuned` names the constants that the autotuner chose, which are no part of the task."""
        stored = self.accesses.stored
        roles = {name: TensorType.OUTPUT for name in stored if name not in self.updated} | {**roles}
        # Tensors come first, since a reference takes the arguments in order.
        order = [*self.pointers, *(n for n in self.arguments if n not in (*self.pointers, *tuned))]
        tensors, arguments = split_arguments({n: self.arguments[n] for n in order}, roles)
        tensors += tuple(
            TensorInfo(tensor, TensorType.OUTPUT, name)
            for name in self.updated
            if name not in roles
            for tensor in _tensors(self.arguments[name])
        )
        grid = [*map(int, self._grid(self._given) if callable(self._grid) else self._grid)]
        tensors = tuple(self._described(info, grid) if info.type else info for info in tensors)
        config = {name: self.arguments[name] for name in tuned if name in self.arguments}
        context = {"grid": grid, "config": config | self.options}
        details = OperatorDetails(self._precision(), context=context)
        return call_info(op_type, name, tensors, arguments, details)

    def _described(self, output: TensorInfo, grid: list[int]) -> TensorInfo:
        blocks = _blocks(self.accesses.stored.get(output.name, ()), output.tensor.shape, grid)
        # The interpreter's cast to bfloat16 truncates, where a device's rounds.
        truncated = self._is_interpreted and output.tensor.dtype is torch.bfloat16
        attrs = {"blocks": blocks, "truncated": truncated}
        return output.but(details=TensorDetails(attrs={k: v for k, v in attrs.items() if v}))

    def _precision(self) -> str:
        """On NVIDIA's devices, `dot` rounds float32 operands to TF32 unless it is told not to."""
        wide = any(t.is_cuda and t.dtype is torch.float32 for t in self.tensors)
        return "tf32" if wide and self.accesses.has_tf32_product and torch.version.cuda else ""


def _plain(value: Any) -> Any:
    """The tensor inside a descriptor, the value of a constant, or the name of a type."""
    if not type(value).__module__.startswith("triton."):
        return value
    if isinstance(getattr(value, "base", None), torch.Tensor):
        return value.base
    return {"constexpr": getattr(value, "value", None), "dtype": str(value)}.get(
        type(value).__name__, value
    )


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _blocks(stored: Iterable[Block], shape: torch.Size, grid: list[int]) -> list[list[Any]]:
    """The name, size and axis of each side of a stored block, taken to span the last axes."""
    blocks = sorted(stored)
    if not (blocks and shape) or len({block.axis for block in blocks}) < len(blocks):
        return []
    _, name, size = blocks[-1]
    if_flat, if_by_rows = -(-shape.numel() // size), math.prod(shape[:-1]) * -(-shape[-1] // size)
    programs = math.prod(grid)  # the nearer count decides, since a wrong grid is a common fault
    if len(blocks) == 1 and abs(programs - if_flat) < abs(programs - if_by_rows):
        return [[name, size, None]]
    return [[b.name, b.size, len(shape) + b.axis] for b in blocks if -b.axis <= len(shape)]
