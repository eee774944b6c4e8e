"""An ATen operator's overloads, for a kernel that is judged by the operator's name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from adump.builders.torch.schema import schema_of
from adump.kernels.references.aten.catalogue import USERS_KERNEL
from adump.kernels.references.aten.steps import packet_of
from adump.kernels.references.signatures import LEFT_OUT, Parameter, Signature, Takes
from adump.model.operator import Operator
from adump.model.tensor import Tensor

# By the first of these words in the argument's type: what it takes alone, and in a list.
_TAKES = {
    "Tensor": (Takes.TENSOR, Takes.TENSORS),
    "int": (Takes.INTEGER, Takes.INTEGERS),
    "number": (Takes.NUMBER, Takes.NUMBERS),
    "float": (Takes.NUMBER, Takes.NUMBERS),
    "bool": (Takes.FLAG, Takes.INTEGERS),
}
_USUAL: dict[str, Callable[[Operator], Any]] = {
    "dim": lambda op: -1,
    "normalized_shape": lambda op: op.inputs[1].shape if op.inputs[1:] else op.inputs[0].shape[-1:],
    "half_to_float": lambda op: False,
}


def names() -> list[str]:
    listed: list[str] = torch._C._dispatch_get_all_op_names()
    return sorted(
        {n.partition(".")[0].replace("::", ".") for n in listed if n.startswith("aten::")}
    )


def signatures(name: str) -> list[Signature]:
    """Of "aten.add", every overload that returns its result; of "aten.add.Tensor", that one."""
    namespace, base, wanted = (*name.split(".", 2), "", "")[:3]
    packet = namespace == "aten" and base.isidentifier() and packet_of(base)
    overloads = (
        [getattr(packet, o) for o in packet.overloads() if wanted in ("", o)] if packet else []
    )
    views = any(overload.is_view for overload in overloads)  # which a kernel has to copy
    if views and (copies := signatures(name.replace(f".{base}", f".{base}_copy", 1))):
        return copies
    return [
        Signature(str(o), [*map(_parameter, o._schema.arguments)], partial(_recorded, o))
        for o in overloads
        if not schema_of(o).outs and any("Tensor" in str(r.type) for r in o._schema.returns)
    ]


def _parameter(argument: Any) -> Parameter:
    kind, is_constant = str(argument.type), str(argument.real_type) != str(argument.type)
    takes = next((t["List" in kind] for word, t in _TAKES.items() if word in kind), Takes.TEXT)
    if is_constant and "Sym" not in str(argument.real_type):  # a dtype, which is recorded as text
        takes = Takes.TEXT
    usual = None if argument.has_default_value() else _USUAL.get(argument.name)
    return Parameter(
        argument.name,
        takes,
        required=not (argument.has_default_value() or kind.startswith("Optional")),
        by_position=not argument.kwarg_only and takes is not Takes.TEXT,
        usual=(lambda op: [-1]) if usual and argument.name == "dim" and "List" in kind else usual,
    )


def _recorded(overload: Any, op: Operator, arguments: Mapping[str, Any]) -> Operator:
    schema = schema_of(overload)
    returns = list(schema.returns)
    if "List" in str(overload._schema.returns[0].type):
        returns = [f"{returns[0]}[{at}]" for at in range(len(op.outputs))]
    absent = [Tensor.of([], index=at, note=LEFT_OUT) for at in range(len(op.outputs), len(returns))]
    outputs = (replace(t, name=n) for t, n in zip((*op.outputs, *absent), returns, strict=False))
    return replace(
        op,
        type=schema.type,
        arguments={**schema.defaults, **arguments},
        outputs=tuple(outputs),
        context={USERS_KERNEL: True},
    )
