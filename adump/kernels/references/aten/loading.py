"""A recorded operator's arguments, as PyTorch takes them."""

from typing import Any

import torch

from adump.builders.torch.schema import Schema
from adump.kernels.expected import Unchecked
from adump.model import torch_adapter
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import Opaque, TensorRef, map_leaves

CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if issubclass(type(value), torch.dtype | torch.layout | torch.memory_format)
}


def load_argument(op: Operator, schema: Schema, argument: Any) -> Any:
    """The value of one argument of PyTorch's schema."""
    kind, value = str(argument.real_type), op.arguments.get(argument.name, argument.default_value)
    if kind == "Tensor" and argument.name not in op.arguments:
        raise Unchecked(f"its argument {argument.name} was not recorded")
    if "Device" in kind or argument.name == "pin_memory":
        return torch.device("cpu") if "Device" in kind else None
    if any(word in kind for word in ("ScalarType", "Layout", "MemoryFormat")):
        constant = CONSTANTS.get(value) if isinstance(value, str) else None
        if "Layout" in kind and value is not None and constant is not torch.strided:
            raise Unchecked("its result is not dense")
        if constant is None and value not in (None, argument.default_value):
            raise Unchecked(f"its {argument.name} is unknown to PyTorch")
        return value if constant is None else constant
    return load_value(op, schema, argument.name, value)


def load_value(op: Operator, schema: Schema, name: str, value: Any) -> Any:
    def load(leaf: Any) -> Any:
        if isinstance(leaf, Opaque):
            raise Unchecked(f"its argument {name} was not stored")
        if not isinstance(leaf, TensorRef):
            return leaf
        tensors = op.inputs if leaf.type is TensorType.INPUT else op.outputs
        if not 0 <= leaf.index < len(tensors):
            raise Unchecked(f"its argument {name} names a tensor that it lacks")
        return _tensor(schema, name, tensors[leaf.index])

    return map_leaves(load, value)


def _tensor(schema: Schema, name: str, tensor: Tensor) -> torch.Tensor:
    dtype = CONSTANTS.get(f"torch.{tensor.dtype_name}")
    if not isinstance(dtype, torch.dtype):
        raise Unchecked(f"its {tensor.label} has a type that PyTorch lacks")
    if name in schema.outs:
        return torch.empty(0, dtype=dtype)
    if name in schema.unread:  # broadcast, since nothing bounds a shape without data
        return torch.zeros((), dtype=dtype).expand(tensor.shape)
    if not tensor.has_data:
        raise Unchecked(f"its {tensor.label} has no data")
    return torch_adapter.from_numpy(tensor.numpy())


def defaults_by_type(base: str, given: dict[str, Any]) -> dict[str, Any]:
    """Defaults that follow the input's type, and must not change when it is widened."""
    if base.endswith("rms_norm") and given.get("eps", 0) is None:
        return {"eps": torch.finfo(torch.promote_types(given["input"].dtype, torch.float32)).eps}
    return {}
