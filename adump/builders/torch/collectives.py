"""torch.distributed's operators, which return before their work is done."""

import time
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from adump.builders.torch.schema import Schema, schema_of
from adump.model import torch_adapter
from adump.model.values import leaves

NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")

# Waiting without a limit could deadlock: a peer may join only after this rank has moved on.
PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.0002
_POINT_TO_POINT = ("send", "recv", "recv_any_source")


@cache
def collective_schema(operator: Any) -> Schema:
    """c10d's schemas do not mark what is written, but their argument names do."""
    schema = schema_of(operator)
    if schema.base == "wait_tensor":
        return replace(schema, unread=tuple(schema.defaults))
    if schema.base == "_wrap_tensor_autograd":  # around a result that is still to come
        return replace(schema, unread=tuple(schema.defaults), computes=False)
    if operator.namespace != "c10d":
        return schema
    outs = tuple(
        name for name in schema.defaults if name.startswith("output") and "size" not in name
    )
    written = outs or (("tensors",) if schema.name != schema.base else ())
    reads_nothing = schema.base.startswith("recv") or "barrier" in schema.base
    unread = ("tensors", "tensor") if reads_nothing else ()
    return replace(schema, returns=(), outs=outs, written=written, mutated=written, unread=unread)


def finished(
    operator: Any, arguments: dict[str, Any], returned: Any, devices: list[torch.device]
) -> bool:
    """Wait for a collective where that cannot deadlock, and say whether its outputs are final."""
    base = schema_of(operator).base
    if any(map(torch_adapter.is_capturing_graph, devices)):
        return False
    if operator.namespace != "c10d":
        return base == "wait_tensor"
    if base in _POINT_TO_POINT:  # gloo allows only one wait, which the program needs
        return False
    for leaf in leaves(returned):
        work = torch.distributed.Work.unbox(leaf) if isinstance(leaf, torch.ScriptObject) else None
        if work is None:
            continue
        deadline = time.monotonic() + PATIENCE_SECONDS
        while arguments.get("async_op", True) and not work.is_completed():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        work.wait()
    return True
