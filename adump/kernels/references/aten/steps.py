"""One call of a PyTorch operator with real arguments: a recorded one, or one inside another."""

from functools import cache, cached_property
from typing import Any

import torch

from adump.builders.torch.schema import Schema
from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Unchecked
from adump.kernels.references.aten import catalogue
from adump.model.operator import Operator
from adump.model.values import leaves, map_leaves

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
NOT_LISTED = "it is not among the ATen operators that adump runs again"


def packet_of(name: str) -> Any:
    found = getattr(torch.ops.aten, name, None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) else None


@cache
def listed_kind(function: Any, base: str) -> Kind | None:
    """None unless the operator's own kernel may be called."""
    # The dispatcher does not know TorchScript's overloads for lists and strings.
    if function is None or not torch._C._dispatch_has_kernel(function.name()):
        return None
    packet = packet_of(base)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return catalogue.kind_of(base, any(torch.Tag.pointwise in one.tags for one in overloads))


class Step:
    def __init__(
        self, op: Operator, function: Any, schema: Schema, arguments: dict[str, Any]
    ) -> None:
        self.op, self.function, self.schema, self.arguments = op, function, schema, arguments
        self.base = schema.base.removeprefix("_foreach_")
        self.listed = listed_kind(function, self.base)

    @cached_property
    def kind(self) -> Kind:
        if self.listed is None:
            raise Unchecked(NOT_LISTED)
        return self.listed

    @property
    def is_composite(self) -> bool:
        """Whether PyTorch defines it in terms of other operators, and we evaluate it so."""
        if self.function is None or self.base.startswith(catalogue.UNSAFE_COMPOSITES):
            return False
        name, has = self.function.name(), torch._C._dispatch_has_kernel_for_dispatch_key
        if not (torch._C._dispatch_has_kernel(name) and has(name, COMPOSITE)):
            return False
        return not (self.listed and has(name, "CPU"))

    def tensors(self, name: str | None = None) -> list[torch.Tensor]:
        """The tensors of one argument, or of all."""
        value = self.arguments if name is None else self.arguments.get(name)
        return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]

    def result_sizes(self) -> int:
        """How many elements the call would return, found without computing any."""

        def described(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
            return torch.device("meta") if isinstance(leaf, torch.device) else leaf

        arguments = map_leaves(described, self.arguments)
        if "device" in arguments:
            arguments["device"] = torch.device("meta")
        returned = self.function(**arguments)
        return sum(leaf.numel() for leaf in leaves(returned) if isinstance(leaf, torch.Tensor))
