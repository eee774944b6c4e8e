"""Following a PyTorch program: its module calls, backward passes, optimizers and steps."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import get_worker_info

from adump.builders import active
from adump.builders.capturing import current_recorder
from adump.builders.launch import Launch
from adump.builders.recorder import Recorder
from adump.builders.torch import graph, internals, plain_formulas
from adump.builders.torch.backward import BackwardPass
from adump.builders.torch.calls import CallStack, CallWriter, LiveCall, tensors_in
from adump.builders.torch.patching import unwrapped, wrapped
from adump.builders.torch.tensors import OperatorTensors
from adump.builders.torch.tokens import Tokens
from adump.builders.torch.training import TrainingSteps, optimizer_depth
from adump.builders.torch.variables import VariableNames
from adump.model import torch_adapter

_FAKE = torch._C._TorchDispatchModeKey.FAKE


class Program:
    """The recorder's `Follower`, in both ways of capturing PyTorch."""

    _writer: CallWriter
    closed = False

    def __init__(self, recorder: Recorder, sees_operators: bool) -> None:
        self._recorder = recorder
        self._sees_operators = sees_operators
        self.variables = VariableNames(recorder)
        self.tensors = OperatorTensors(
            recorder.buffers, self.variables.of_parameter, sees_operators
        )
        self.running = self.variables.paths.running
        self._stack = CallStack()
        self._key = object()  # of this capture's tags on autograd's nodes
        self._opener = get_ident()
        self._process = 0
        self._count_in_this_process()

    def _count_in_this_process(self) -> None:
        """A forked child has a dump of its own, whose steps start again."""
        if self._process != (process := os.getpid()):
            new_id = itertools.count().__next__
            self.training = TrainingSteps(self._recorder, new_id)
            self.tokens = Tokens(self._recorder, new_id, self._sees_operators)
            self._process = process

    @contextmanager
    def following(self, writer: CallWriter) -> Iterator[None]:
        self._writer = writer
        self._recorder.follower = self
        with ExitStack() as hooks:
            hooks.enter_context(wrapped(*internals.tracer(), unwrapped, while_compiling=True))
            # PyTorch's global module hooks would not see keyword arguments.
            hooks.enter_context(wrapped(torch.nn.Module, "_call_impl", self._module_called))
            hooks.enter_context(wrapped(torch.autograd, "_engine_run_backward", self._backward))
            hooks.enter_context(wrapped(torch.amp.GradScaler, "scale", self._loss_scaled))
            hooks.enter_context(wrapped(torch.cuda.CUDAGraph, "replay", self._graph_replayed))
            if npu_graph := getattr(getattr(torch, "npu", None), "NPUGraph", None):
                hooks.enter_context(wrapped(npu_graph, "replay", self._graph_replayed))
            before, after = map(internals.untraced, (self._before_step, self._after_step))
            hooks.enter_context(optimizers.register_optimizer_step_pre_hook(before))
            hooks.enter_context(optimizers.register_optimizer_step_post_hook(after))
            yield
        if self._process == os.getpid():
            self.variables.finish()
        self._count_in_this_process()
        self.training.end()

    def entered(self, launch: Launch) -> None:
        if not self._recorder.writes_markers:
            launch.train_step, launch.token_number = self.training.number, self.tokens.found_number

    def left(self, launch: Launch) -> None:
        pass

    def excluding(self) -> Iterator[str]:
        settings = self._recorder.settings
        if settings.train_steps is not None and self.training.number not in settings.train_steps:
            yield "train_steps"
        if settings.tokens is not None and self.tokens.number not in settings.tokens:
            yield "tokens"

    def is_idle(self) -> bool:
        """Whether what runs now computes no values, or is no part of this dump."""
        if (
            self.closed
            or torch._C._get_dispatch_mode(_FAKE) is not None
            or internals.is_compiling()
        ):
            return True
        if len(active.OPEN) > 1 and get_ident() != self._opener:
            # Another thread records into the capture that it opened, or else into the newest.
            in_backward = torch._C._current_autograd_node() is not None
            if not in_backward and current_recorder() is not self._recorder:
                return True
        # A DataLoader's workers inherit the hooks by forking.
        in_worker = get_worker_info() is not None
        return in_worker and "{pid}" not in self._recorder.settings.path

    def innermost_path(self) -> str:
        """That of the module whose call, forward or backward, is running."""
        top = self._stack.top
        return self.running.path or (top.path if top and not top.ended else "")

    def _module_called(
        self, original: Callable[..., Any], called: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A compiled module's call and that of its wrapper count as one."""
        running = self.running
        if self.is_idle() or called is running.awaited:
            running.awaited = None
            return original(called, *args, **kwargs)
        module = internals.uncompiled(called)
        outer, outer_path, top = running.module, running.path, self._stack.top
        path = self.variables.paths.called(module).path
        # Positional names let a diff pair two implementations of a module.
        given = {f"args[{position}]": value for position, value in enumerate(args)} | kwargs
        traced = torch._C._get_tracing_state() is not None  # then even a shape is a tensor
        outermost = outer is None and not traced and torch._C._current_autograd_node() is None
        if outermost:
            self._count_in_this_process()
            self.variables.of_module(module)
            self.training.work(torch.is_grad_enabled())
            self.tokens.model_called(module, given)
        try:
            running.module, running.path = module, path
            running.awaited = None if module is called else module
            call = self._stack.push(path, type(module).__qualname__)
            call.recorded = not (traced and self._sees_operators) and self._writer.wants(path)
            result = self._call(call, called, given, lambda: original(called, *args, **kwargs))
        finally:
            running.module, running.path, running.awaited = outer, outer_path, None
            self._stack.unwind(top)
        if outermost:
            self.tokens.model_returned(result)
        return result

    def _call(
        self, call: LiveCall, module: Any, given: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Make a forward call, and note what its backward pass will need."""
        followed = call.recorded and torch.is_grad_enabled()
        swapping = None
        if followed:
            own = _own_parameters(module)
            call.inputs = graph.edges_of(tensors_in([*given.items(), *own]))
            if module._forward_pre_hooks and any(torch_adapter.local(p) is not p for _, p in own):
                swapping = module.register_forward_pre_hook(
                    internals.untraced(partial(self._parameters_gathered, call))
                )
        first = graph.next_node_number()
        try:
            result = self._writer.forward(call, module, given, run) if call.recorded else run()
        finally:
            if swapping:
                swapping.remove()
        if followed:
            results = tensors_in([("result", result)])
            call.outputs = graph.edges_of(results)
            call.nodes = range(first, graph.next_node_number())
            graph.tag(call, (tensor for _, tensor in results), self._key)
        call.ended = True
        return result

    def _parameters_gathered(self, call: LiveCall, _: Any, module: Any, args: Any) -> None:
        """FSDP's hook has put whole parameters in their shards' places. Those get the gradients."""
        call.inputs |= graph.edges_of(tensors_in(_own_parameters(module)))
        self.variables.of_module(module)

    def _backward(
        self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Both `backward` and `autograd.grad` end here. Only the first can be a step's."""
        if self.is_idle() or torch._C._are_functorch_transforms_active():
            return run(roots, *args, **kwargs)
        self._count_in_this_process()
        accumulates = kwargs.get("accumulate_grad", False)
        nested = torch._C._current_autograd_node() is not None
        if accumulates and not nested:
            self.tokens.forget()
            self.training.backward_began(roots)
        reached = graph.Graph(roots)
        chains = reached.calls(self._key)
        if chains is None and not self._sees_operators:
            self._recorder.unrecorded("a backward pass whose modules ran in several threads")
        following = BackwardPass(self._stack, self._writer, self.tensors.passed)
        top = self._stack.top
        try:
            if chains:
                following.attach(reached, chains, args[0] if args else ())
            if accumulates:
                following.after_accumulating(reached, self.variables.of_gradient)
            with plain_formulas.in_backward(reached.edges):
                gradients = run(roots, *args, **kwargs)
            following.detach(None)
        except BaseException as error:
            following.detach(error)
            raise
        finally:
            self._stack.unwind(top)
        if accumulates:
            self.variables.of_gradients((leaf, leaf.grad) for leaf in reached.leaves.values())
            self.training.backward_ended(reached.leaves.values(), last=not nested)
        elif len(args) > 3:
            self.variables.of_gradients(zip(args[3], gradients, strict=False))
        return gradients

    def _before_step(self, _: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._follows_step():
            self._count_in_this_process()
            self.variables.of_optimizer(optimizer)
            self.training.optimizer_began(optimizer)

    def _after_step(self, _: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._follows_step():
            self.variables.of_optimizer(optimizer)
            self.training.optimizer_ended(optimizer)

    def _follows_step(self) -> bool:
        return not self.is_idle() and optimizer_depth() == 1

    def _loss_scaled(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled() and scaler._scale is not None:
            self.training.loss_scale = torch_adapter.scalar(scaler._scale) or 1.0
        return scaled

    def _graph_replayed(self, replay: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._recorder.unrecorded("the kernels of a device graph that was replayed")
        return replay(*args, **kwargs)


def _own_parameters(module: Any) -> list[tuple[str, Any]]:
    return [(f"self.{name}", p) for name, p in internals.uncompiled(module)._parameters.items()]
