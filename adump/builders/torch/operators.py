"""Recording every operator that reaches PyTorch's dispatcher."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch

from adump.builders.recorder import Recorder
from adump.builders.torch import collectives
from adump.builders.torch.modules import ModulePaths, in_loader_worker, user_line
from adump.builders.torch.precision import accumulation, lowered_precision
from adump.builders.torch.schema import schema_of
from adump.builders.torch.tensors import OperatorTensors
from adump.model import torch_adapter
from adump.model.info import (
    OperatorDetails,
    call_info,
)
from adump.model.records import CallSite
from adump.model.traits import Traits
from adump.model.values import leaves

_BOOKKEEPING = ("prim", "profiler")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_REMEMBERED_NODES = 1 << 18


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Record this thread's operators, and their backward passes, until the capture closes."""
    paths = ModulePaths()
    mode = _RecordingMode(recorder, paths)
    mode.__enter__()  # type: ignore[no-untyped-call]
    try:
        with paths.following():
            yield
    finally:
        # The mode cannot be removed from another thread or below a later mode; it just goes idle.
        mode.closed = True
        while isinstance(top := _python_dispatch._get_current_dispatch_mode(), _RecordingMode):
            if not top.closed:
                break
            top.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class _RecordingMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, paths: ModulePaths) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.closed = False
        self._recorder = recorder
        self._sites = _CallSites(paths)
        self._tensors = OperatorTensors(recorder.buffers)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            self.closed
            or not isinstance(func, torch._ops.OpOverload)
            or func.namespace in _BOOKKEEPING
            or in_loader_worker()
        ):
            return func(*args, **kwargs)
        if any(map(torch_adapter.is_wrapper, types)):
            return NotImplemented  # the subclass then dispatches on its inner tensors
        if _is_composite(func) and _only_composite(func, args):
            with self:  # inference mode does not decompose `linear` and the like
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        collective = func.namespace in collectives.NAMESPACES
        schema = collectives.collective_schema(func) if collective else schema_of(func)
        module, site, backward = self._sites.now()
        name = "/".join(filter(None, (module, "backward" if backward else "", schema.name)))
        given = schema.bind(args, kwargs)
        if not self._recorder.wants(schema.type, name):
            returned = func(*args, **kwargs)
            if schema.mutated or schema.uninitialised or collective:
                self._tensors.outputs(schema, given, returned, (), self._tensors.unrecorded_order())
            return returned
        # Run a view before recording it: its size decides whether its base is hashed.
        early = schema.view and not schema.mutated and func.namespace == "aten"
        returned = _attempt(func, args, kwargs) if early else None
        tensors, arguments = self._tensors.inputs(schema, given, returned)
        devices = list(dict.fromkeys(info.tensor.device for info in tensors))
        if isinstance(given.get("device"), torch.device):
            devices.insert(0, given["device"])
        traits = Traits(schema.computes, random=schema.is_random(given), collective=collective)
        context: dict[str, Any] = {"device": str(devices[0])} if devices else {}
        context |= traits.stored() | ({"backward": True} if backward else {})
        context |= accumulation(schema, tensors)
        details = OperatorDetails(lowered_precision(schema, tensors), module, site, context=context)
        launch = self._recorder.op(call_info(schema.type, name, tensors, arguments, details))
        launch.followed = launch.placed = True
        with launch:
            if returned is None:
                returned = func(*args, **kwargs)
            final = not collective or collectives.finished(func, given, returned)
            if final and schema.computes:
                for device in devices:  # so that a device error is raised in this operator
                    torch_adapter.synchronize(device)
            inputs = tuple([info for info in tensors if not info.type])
            outputs = self._tensors.outputs(schema, given, returned, inputs, launch.order, final)
            launch.tensors = (*inputs, *outputs)
        return returned


def _attempt(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a view operator, or return None if it fails. It then fails again while recorded."""
    try:
        return func(*args, **kwargs)
    except Exception:
        return None


@cache
def _is_composite(func: Any) -> bool:
    return bool(
        torch._C._dispatch_has_kernel(func.name())
        and _has_kernel(func, "CompositeImplicitAutograd")
    )


def _has_kernel(func: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


def _only_composite(func: Any, args: Any) -> bool:
    """Whether the composite kernel is the one that would run, as no backend has its own."""
    tensors = [leaf for leaf in leaves(args) if isinstance(leaf, torch.Tensor)]
    if any(t.is_nested or t.is_quantized or t.layout is not torch.strided for t in tensors):
        return False
    keys = {torch._C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    return not any(_has_kernel(func, key) for key in (*keys, "CompositeExplicitAutograd"))


class _CallSites:
    """Finds an operator's module and source line. A backward operator gets its forward one's."""

    def __init__(self, paths: ModulePaths) -> None:
        self._paths = paths
        self._nodes: OrderedDict[int, tuple[str, CallSite | None]] = OrderedDict()
        self._latest = threading.local()

    def now(self) -> tuple[str, CallSite | None, bool]:
        module, node = self._paths.current, torch._C._current_autograd_node()
        origin = None
        if node is not None and not module:  # inside a module, a checkpoint is recomputing
            origin = self._nodes.get(node._sequence_nr())
        origin = origin or (module, user_line())
        # Autograd has numbered this operator's node already, if it has one.
        number = torch._C._autograd._get_sequence_nr() - 1
        if number != getattr(self._latest, "number", None):
            self._latest.number = number
            if node is None or number not in self._nodes:
                self._nodes[number] = origin
            if len(self._nodes) > _REMEMBERED_NODES:
                self._nodes.popitem(last=False)
        return *origin, node is not None
