"""Recording every operator that reaches PyTorch's dispatcher."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _python_dispatch

from adump.builders.children.lineage import when_imported
from adump.builders.recorder import Recorder
from adump.builders.torch import collectives, plain_formulas
from adump.builders.torch.compiled import calls as compiled_calls
from adump.builders.torch.markers import ModuleMarkers
from adump.builders.torch.patching import wrapped
from adump.builders.torch.precision import accumulation, lowered_precision
from adump.builders.torch.program import Program
from adump.builders.torch.schema import Schema, schema_of
from adump.builders.torch.sites import CallSites
from adump.builders.torch.threads import Threads, under
from adump.builders.torch.tokens import PICKING
from adump.builders.torch.unseen import IN_DEVICE_GRAPH, Unseen
from adump.model import extensions, torch_adapter
from adump.model.errors import AdumpError
from adump.model.info import OperatorDetails, TensorInfo, call_info
from adump.model.traits import Traits
from adump.model.values import leaves

_BOOKKEEPING = ("prim", "profiler")
_SEQUENCES = (list, tuple)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Record the operators of every thread, and the module calls around them."""
    program, unseen = Program(recorder, sees_operators=True), Unseen(recorder)
    threads = Threads(recorder, lambda: _RecordingMode(recorder, program, unseen))
    markers = ModuleMarkers(recorder, program.tensors, unseen, threads.has_mode)
    plain_formulas.install()
    try:
        _RecordingMode(recorder, program, unseen).__enter__()  # type: ignore[no-untyped-call]
        resizing = wrapped(torch.UntypedStorage, "resize_", program.tensors.storage_resized)
        graphs = compiled_calls.recording(recorder, program)
        with program.following(markers), threads.following(), resizing, graphs:
            recorder.hooks.callback(when_imported("triton", partial(_follow_triton, recorder)))
            yield
        unseen.finish()
    finally:
        # The mode cannot be removed from another thread or below a later mode; it just goes idle.
        program.closed = True
        while isinstance(top := _python_dispatch._get_current_dispatch_mode(), _RecordingMode):
            if not (top.program.closed and top.old_dispatch_mode_flags):  # or `under` set it
                break
            top.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _follow_triton(recorder: Recorder) -> None:
    try:
        extensions.load("adump.builders.triton.launches:install")(recorder)
    except (AdumpError, AttributeError) as error:
        recorder.unrecorded(
            f"Triton's launches, since its version is not as adump expects: {error}"
        )


class _RecordingMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True
    is_adump = True

    def __init__(self, recorder: Recorder, program: Program, unseen: Unseen) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self.program = program
        self._unseen = unseen
        self._sites = CallSites()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would compile nothing while this mode is set."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        program = self.program
        if FakeTensor in types or program.is_idle() or func.namespace in _BOOKKEEPING:
            return func(*args, **kwargs)
        if not isinstance(func, torch._ops.OpOverload):
            self.recorder.unrecorded(f"the operators inside the higher-order {func.name()}")
            return func(*args, **kwargs)
        if types and any(map(torch_adapter.is_wrapper, types)):
            if program.training.attentive:
                self._notice_training(func, args)
            return NotImplemented  # the subclass then dispatches on its inner tensors
        if _is_composite(func) and _only_composite(func, args):
            # Inference mode does not decompose `linear` and the like.
            return under(self, plain_formulas.decomposed, func, *args, **kwargs)
        if program.training.attentive:
            self._notice_training(func, args)
        collective = func.namespace in collectives.NAMESPACES
        schema = collectives.collective_schema(func) if collective else schema_of(func)
        returned = self._run(func, schema, collective, args, kwargs)
        if schema.base in PICKING and func.namespace == "aten" and not program.running.path:
            program.tokens.operator_picked(schema.base, args[0], returned)
        return returned

    def _notice_training(self, func: Any, args: Any) -> None:
        """Without modules, a step begins where autograd first follows the use of a parameter."""
        outside = torch.is_grad_enabled() and not self.program.running.path
        if outside and _has_trained_leaf(args) and "detach" not in func.name():
            self.program.training.work()

    def _run(
        self, func: Any, schema: Schema, collective: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        recorder, described = self.recorder, self.program.tensors
        if self._unseen.held:
            self._unseen.release()
        module, site, backward = self._sites.now(self.program.running.path)
        name = f"backward/{schema.name}" if backward else schema.name
        name = f"{module}/{name}" if module else name
        given = schema.bind(args, kwargs)
        if not recorder.wants(schema.type, name):
            returned = func(*args, **kwargs)
            if schema.mutated or collective or "running_mean" in given:
                described.count_writes(schema, given, returned, final=not collective)
            return returned
        # Run a view before recording it: its size decides whether its base is hashed.
        early = schema.view and not schema.mutated and func.namespace == "aten"
        returned = _attempt(func, args, kwargs) if early else None
        tensors, arguments = described.inputs(schema, given, returned)
        inputs = tuple([info for info in tensors if not info.type]) if schema.outs else tensors
        devices = _devices(tensors, given)
        accelerators = list(filter(torch_adapter.is_accelerator, devices))
        if accelerators and any(map(torch_adapter.is_capturing_graph, accelerators)):
            recorder.unrecorded(IN_DEVICE_GRAPH)
        context = _context(schema.computes, schema.is_random(given), collective, backward)
        if devices:
            context = {"device": torch_adapter.device_name(devices[0])} | context
        if accelerators:
            context = context | accumulation(schema, tensors)
        details = OperatorDetails(lowered_precision(schema, tensors), module, site, context=context)
        launch = recorder.op(call_info(schema.type, name, tensors, arguments, details))
        launch.followed = launch.placed = True
        if schema.computes:
            self._unseen.note_unfilled(schema, given, inputs, name)
        with launch:
            if returned is None:
                returned = func(*args, **kwargs)
            final = not collective or collectives.finished(func, given, returned, accelerators)
            if final and schema.computes:
                for device in accelerators:  # so that a device error is raised in this operator
                    torch_adapter.synchronize(device)
            outputs = described.outputs(schema, given, returned, inputs, launch.order, final)
            launch.tensors = (*inputs, *outputs)
        self._unseen.note_changed(inputs, name)
        if schema.uninitialised:
            self._unseen.hold(outputs)
        elif self._unseen.held:
            self._unseen.release()
        return returned


def _has_trained_leaf(values: Any) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.requires_grad and value.is_leaf:
                return True
        elif isinstance(value, _SEQUENCES) and _has_trained_leaf(value):
            return True
    return False


def _devices(tensors: tuple[TensorInfo, ...], given: dict[str, Any]) -> list[torch.device]:
    """The devices that an operator uses. The first is the one that it runs on."""
    devices = list(dict.fromkeys([info.tensor.device for info in tensors]))
    if isinstance(given.get("device"), torch.device):
        devices.insert(0, given["device"])
    return devices


@cache
def _context(computes: bool, random: bool, collective: bool, backward: bool) -> dict[str, Any]:
    traits = Traits(computes, random=random, collective=collective)
    return traits.stored() | ({"backward": True} if backward else {})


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
