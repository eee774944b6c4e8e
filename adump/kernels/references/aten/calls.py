"""Making a recorded ATen call again, in a precision of our choice."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from adump.builders.torch.schema import schema_of
from adump.kernels.bounds.sensitivity import Nudge
from adump.kernels.expected import Unchecked
from adump.kernels.references.aten import catalogue
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import Opaque, TensorRef, leaves, map_leaves

_TYPE = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if issubclass(type(value), torch.dtype | torch.layout | torch.memory_format)
}
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_SLAB_ELEMENTS = 1 << 21

# What a call returned, or the errors by which PyTorch refuses one.
NamedArrays = dict[str, Array]
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, OverflowError, AssertionError)


@contextmanager
def quietly() -> Iterator[None]:
    with torch_adapter.unobserved(), torch.no_grad(), np.errstate(all="ignore"):
        yield


def _packet(name: str) -> Any:
    found = getattr(torch.ops.aten, name, None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) else None


def _is_pointwise(base: str) -> bool:
    packet = _packet(base)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


class AtenCall:
    """A recorded call of an allowed operator. Anything else raises `Unchecked`."""

    def __init__(self, op: Operator) -> None:
        parts = _TYPE.fullmatch(op.type)
        packet = parts and _packet(parts[1])
        if not (parts and packet and parts[2] in packet.overloads()):
            raise Unchecked(f"PyTorch {torch.__version__} has no such operator")
        self.op, self.function = op, getattr(packet, parts[2])
        self.schema = schema = schema_of(self.function)
        self.base = schema.base.removeprefix("_foreach_")
        if not schema.computes:
            raise Unchecked("it computes nothing")
        if schema.is_random(op.arguments):
            raise Unchecked("it is random")
        kind = catalogue.kind_of(self.base, _is_pointwise(self.base))
        # The dispatcher does not know TorchScript's overloads for lists and strings.
        if kind is None or not torch._C._dispatch_has_kernel(self.function.name()):
            raise Unchecked("it is not among the ATen operators that adump runs again")
        self.kind = kind
        if unknown := op.arguments.keys() - schema.defaults.keys():
            raise Unchecked(f"in PyTorch {torch.__version__} it has no argument {min(unknown)!r}")
        self.arguments = {
            argument.name: self._load(
                argument, op.arguments.get(argument.name, argument.default_value)
            )
            for argument in self.function._schema.arguments
        }

    def _load(self, argument: Any, value: Any) -> Any:
        kind = str(argument.real_type)
        if "Device" in kind or argument.name == "pin_memory":
            return torch.device("cpu") if "Device" in kind else None
        if any(word in kind for word in ("ScalarType", "Layout", "MemoryFormat")):
            constant = _CONSTANTS.get(value) if isinstance(value, str) else None
            if "Layout" in kind and value is not None and constant is not torch.strided:
                raise Unchecked("its result is not dense")
            if constant is None and value not in (None, argument.default_value):
                raise Unchecked(f"its {argument.name} is unknown to PyTorch")
            return value if constant is None else constant

        def load(leaf: Any) -> Any:
            if isinstance(leaf, Opaque):
                raise Unchecked(f"its argument {argument.name} was not stored")
            if not isinstance(leaf, TensorRef):
                return leaf
            tensors = self.op.inputs if leaf.type is TensorType.INPUT else self.op.outputs
            if not 0 <= leaf.index < len(tensors):
                raise Unchecked(f"its argument {argument.name} names a tensor that it lacks")
            return self._tensor(argument.name, tensors[leaf.index])

        return map_leaves(load, value)

    def _tensor(self, name: str, tensor: Tensor) -> torch.Tensor:
        dtype = _CONSTANTS.get(f"torch.{tensor.dtype_name}")
        if not isinstance(dtype, torch.dtype):
            raise Unchecked(f"its {tensor.label} has a type that PyTorch lacks")
        if name in self.schema.outs:
            return torch.empty(0, dtype=dtype)
        if name in self.schema.unread:  # broadcast, since nothing bounds a shape without data
            return torch.zeros((), dtype=dtype).expand(tensor.shape)
        if not tensor.has_data:
            raise Unchecked(f"its {tensor.label} has no data")
        return torch_adapter.from_numpy(tensor.numpy())

    def tensors(self, name: str | None = None) -> list[torch.Tensor]:
        """The tensors of one argument, or of all."""
        value = self.arguments if name is None else self.arguments.get(name)
        return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]

    def run(
        self, real: torch.dtype | None, /, nudge: Nudge | None = None, **changes: Any
    ) -> NamedArrays:
        """The results with floating types replaced by `real`, or as recorded if it is None.

        With a `real`, inputs are made contiguous, so that a fault of one layout is not shared.
        """

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return _retyped(leaf, real)
            if not isinstance(leaf, torch.Tensor) or real is None:
                return leaf
            converted = leaf.to(_retyped(leaf.dtype, real))
            if nudge and _rounds(leaf.dtype):
                converted = torch.from_numpy(nudge(converted.numpy()))
            keep = self.base in catalogue.PRODUCTS or 0 in converted.stride()
            return converted if keep else converted.contiguous()

        arguments = self.arguments | changes
        if "half_to_float" in arguments:  # only CUDA can, and the result is widened anyway
            arguments["half_to_float"] = False
        if arguments.get("dtype", 0) is None and not self.tensors() and self.op.results:
            # The program's default dtype may not be this process's.
            arguments["dtype"] = _CONSTANTS.get(f"torch.{self.op.results[0].dtype_name}")
        if self.base in ("mm", "addmm") and arguments["mat2"].numel() > 2 * _SLAB_ELEMENTS:
            return self._by_slabs(arguments, convert)
        return self._call(arguments, convert)

    def _call(self, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> NamedArrays:
        given = {name: map_leaves(convert, value) for name, value in arguments.items()}
        for name in {*self.schema.mutated, "running_mean", "running_var"} & given.keys():
            given[name] = map_leaves(_own_copy, given[name])
        returned = self.function(**given)
        return {
            name: torch_adapter.to_numpy(value)
            if isinstance(value, torch.Tensor)
            else np.asarray(value)
            for name, value in self.schema.results(given, returned)
        }

    def _by_slabs(self, arguments: dict[str, Any], convert: Callable[[Any], Any]) -> NamedArrays:
        """A product with a large matrix, such as a vocabulary's, without widening all of it."""
        rows, columns = arguments["mat2"].shape
        step, whole = max(_SLAB_ELEMENTS // rows, 64), NamedArrays()
        for start in range(0, columns, step):
            part = slice(start, start + step)
            slab = {"mat2": arguments["mat2"][:, part]}
            if self.base == "addmm":
                slab["self"] = arguments["self"].expand(len(arguments["mat1"]), columns)[:, part]
            for name, values in self._call(arguments | slab, convert).items():
                if not start:
                    whole[name] = np.empty((len(values), columns), values.dtype)
                whole[name][:, part] = values
        return whole

    def result_sizes(self) -> int:
        """How many elements the call would return, found without computing any."""

        def described(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
            return torch.device("meta") if isinstance(leaf, torch.device) else leaf

        returned = self.function(**map_leaves(described, self.arguments))
        return sum(leaf.numel() for leaf in leaves(returned) if isinstance(leaf, torch.Tensor))


def _own_copy(leaf: Any) -> Any:
    return (
        leaf.clone(memory_format=torch.contiguous_format)
        if isinstance(leaf, torch.Tensor)
        else leaf
    )


def _rounds(dtype: torch.dtype) -> bool:
    return dtypes.is_floating(str(dtype).removeprefix("torch."))


def _retyped(dtype: torch.dtype, real: torch.dtype | None) -> torch.dtype:
    if real is None or not _rounds(dtype):
        return dtype
    return _COMPLEX[real] if dtype.is_complex else real
