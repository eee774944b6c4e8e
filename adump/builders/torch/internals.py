"""Every private name of Dynamo and Inductor that capture relies on. They are those of 2.13."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_FRAMES = torch._C._dynamo.eval_frame
_NOTES = "adump_notes_2"  # an attribute of a compiled graph, which its cache keeps too
_ORIGINAL = "_orig_mod"
_FEW = 8  # Inductor writes a constant of so few elements into its code, and keeps no tensor
_KERNEL = re.compile(
    r"^(\w+) = async_compile\.\w+\("  # its name
    r"(?:(?!^\w+ = async_compile).)*?"
    r"(?:void\s+kernel|def \w+)\((.*?)\)",  # its parameters, in C++ or in Triton
    re.M | re.S,
)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with Dynamo switched off while it runs.

    It gets a first argument that turns any function into one that runs with Dynamo as it was.
    """

    def shielded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a hook, it is then no part of the program
            return None
        before = _FRAMES.set_eval_frame(None)
        try:
            return function(functools.partial(_resuming, before), *args, **kwargs)
        finally:
            _FRAMES.set_eval_frame(before)

    return never_compiled(shielded)


def _resuming(callback: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    if callback is None:
        return function

    def resumed(*args: Any, **kwargs: Any) -> Any:
        before = _FRAMES.set_eval_frame(callback)
        try:
            return function(*args, **kwargs)
        finally:
            _FRAMES.set_eval_frame(before)

    return resumed


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo lets this function's own frame pass. Those that it calls are treated as usual."""
    _skip(function.__code__, "DEFAULT")
    return function


def _skip(code: CodeType, inner_frames: str) -> None:
    actions = _FRAMES._FrameAction
    strategy = _FRAMES._FrameExecStrategy(actions.SKIP, getattr(actions, inner_frames))
    _FRAMES.set_code_exec_strategy(code, strategy)


def never_compiled_inside(function: Callable[..., Any]) -> None:
    """As `never_compiled`, for the functions that this one defines."""
    for constant in function.__code__.co_consts:
        if isinstance(constant, CodeType):
            _skip(constant, "DEFAULT")


def run_while_tracing(function: Callable[..., Any]) -> None:
    """Dynamo calls this function instead of tracing it, and keeps its result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    _skip(function.__code__, "SKIP")


def break_graph_at(function: Callable[..., Any]) -> None:
    vars(function)["_torchdynamo_disable"] = True
    never_compiled(function)


def allows_no_graph_break() -> bool:
    """Whether Dynamo is tracing in this thread, and would raise at a graph break."""
    if not is_compiling() or not (module := sys.modules.get("torch._dynamo.symbolic_convert")):
        return False
    tracing = getattr(module.tls, "current_tx", None)
    return bool(tracing and (tracing.one_graph or tracing.error_on_graph_break))


def is_compiling() -> bool:
    """Whether this thread is tracing, or generating code."""
    return torch._guards.TracingContext.try_get() is not None


def undispatched() -> Any:
    """A context in which no dispatch mode sees PyTorch's operators."""
    return torch._C._DisableTorchDispatch()


def tracer() -> tuple[Any, str]:
    """The owner and the name of the function in which Dynamo traces a frame."""
    return importlib.import_module("torch._dynamo.convert_frame"), "_compile"


GRAPH_MODULE = "torch._inductor.output_code"


def graph_class() -> Any:
    """Each call of a graph that Inductor compiled goes through this class's `__call__`."""
    return importlib.import_module(GRAPH_MODULE).CompiledFxGraph


def created(original: Callable[..., None], compiled: Any, /, *args: Any, **kwargs: Any) -> None:
    """Keep what only the live graph knows: its nodes' modules, and its small constants."""
    original(compiled, *args, **kwargs)
    for live in (a for a in (*args, *kwargs.values()) if isinstance(a, torch.fx.GraphModule)):
        attributes = (node.target for node in live.graph.nodes if node.op == "get_attr")
        constants = {
            name: value
            for name in attributes
            if type(value := getattr(live, name, None)) is torch.Tensor and value.numel() <= _FEW
        }
        setattr(compiled, _NOTES, (modules_of(live), constants))


def modules_of(live: torch.fx.GraphModule) -> dict[str, tuple[str, str]]:
    """By node: the path of its module, and the name of that module's class."""
    modules = {}
    for node in live.graph.nodes:
        if stack := node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack"):
            source, kind = [*stack.values()][-1]
            name = kind.__name__ if isinstance(kind, type) else str(kind).rpartition(".")[2]
            modules[node.name] = _module_path(str(source)), name
    return modules


LOWERING_MODULE = "torch._inductor.compile_fx"


def lowering() -> tuple[Any, str]:
    """The owner and the name of the function that takes Dynamo's graph, before any pass."""
    return importlib.import_module(LOWERING_MODULE), "_compile_fx_main"


def copied(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A graph that no pass will change. It shares the tensors, and keeps no example values."""
    copy = torch.fx.GraphModule(module, deepcopy(module.graph))
    for node in copy.graph.nodes:
        node.meta = {k: v for k, v in node.meta.items() if k in ("stack_trace", "nn_module_stack")}
    for name, inner in list(copy.named_children()):
        if isinstance(inner, torch.fx.GraphModule):
            setattr(copy, name, copied(inner))
    return copy


def in_aten(module: torch.fx.GraphModule, given: Sequence[Any]) -> torch.fx.GraphModule:
    """Dynamo's graph as pure ATen operators, for tensors like those `given`. Nothing is computed.

    It takes only the tensors, and ends with a `copy_` to each one that it changes.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses import fake_tensor, functional_tensor
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import _disable_current_modes

    def returning_inputs(*tensors: Any) -> Any:
        rest = iter(tensors)
        arguments = [next(rest) if torch.is_tensor(value) else value for value in given]
        return torch.fx.Interpreter(module).run(*arguments), tensors

    def pure(*tensors: Any) -> Any:
        mode = functional_tensor.FunctionalTensorMode()
        results, after = functional_tensor.dispatch_functionalize(returning_inputs, mode)(*tensors)
        for old, new in zip(tensors, after, strict=True):
            if new is not old:
                old.copy_(new)
        return tuple(results)

    with _disable_current_modes(), _modes_restored(), torch.fx.traceback.preserve_node_meta():
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                for t in filter(torch.is_tensor, given)
            ]
        with enable_python_dispatcher():
            return make_fx(pure, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)


@contextlib.contextmanager
def _modes_restored() -> Iterator[None]:
    """A graph may switch modes, and leave them so, above all if tracing it fails halfway."""
    functorch = torch._C._functorch
    depth = functorch.get_dynamic_layer_stack_depth()
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    grad = torch.is_grad_enabled()  # which leaving inference mode would switch on
    with (
        torch._C._PreserveDispatchKeyGuard(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
    ):
        try:
            yield
        finally:
            functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
            for device, enabled, dtype in casts:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)


def _module_path(source: str) -> str:
    """From an expression such as "L['self']._modules['layers'][0].norm"."""
    words = re.findall(r"\w+", source.partition("]")[2])
    return plain_path(".".join(word for word in words if word != "_modules"))


def plain_path(path: str) -> str:
    """The path of a module or a parameter, as it is without `torch.compile`."""
    return ".".join(name for name in path.split(".") if name != _ORIGINAL)


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` has wrapped in this one, or else itself."""
    while _ORIGINAL in module._modules:
        module = module._modules[_ORIGINAL]
    return module


def is_generated(frame: FrameType) -> bool:
    """Whether it runs code that Inductor or FX has written."""
    if frame.f_code.co_filename.startswith("<eval_with_key>"):
        return True
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.runtime.compile_tasks")


class Compiled(NamedTuple):
    code: str  # the ATen graph, before Inductor's own passes
    annotated: str  # the graph after them, with source lines
    modules: Mapping[str, tuple[str, str]]  # by node: a path, and the name of its class
    constants: Mapping[str, torch.Tensor]
    kernels: Mapping[str, list[str]]  # the parameters of each generated kernel
    scope: dict[str, Any]  # the globals of the generated code, which hold those kernels
    backward: bool


def inspect(compiled: Any) -> Compiled:
    """Raises AttributeError where a version of PyTorch lacks one of the names."""
    modules, small = getattr(compiled, _NOTES, (dict[str, Any](), dict[str, torch.Tensor]()))
    runner = compiled.compiled_fn_runner
    scope = getattr(runner.call if runner else compiled.current_callable, "__globals__", {})
    kernels = {
        name: [_parameter_name(part) for part in listed.split(",")]
        for name, listed in _KERNEL.findall(compiled.source_code)
        if name in scope and listed.strip()
    }
    return Compiled(
        compiled.runnable_graph_str,
        compiled.inductor_post_grad_graph_str,
        modules,
        {**small, **(compiled.constants or {})},
        kernels,
        scope,
        bool(compiled.fx_kwargs.get("is_backward")),
    )


def _parameter_name(declared: str) -> str:
    """From "const at::Half* in_ptr0" or "XBLOCK : tl.constexpr"."""
    return str(re.findall(r"\w+", declared.removesuffix("tl.constexpr"))[-1])


def is_written(parameter: str) -> bool:
    return "out_ptr" in parameter or parameter == "Y"  # the second is a C++ template's result


class _Intercepted:
    """A C++ kernel is called, and a Triton kernel is `run`."""

    def __init__(self, kernel: Any, around: Callable[..., Any]) -> None:
        self._kernel, self._around = kernel, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._kernel, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._kernel.run, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


@contextlib.contextmanager
def intercepting(found: Compiled, around: Callable[..., Any]) -> Iterator[None]:
    """Turn each call of a generated kernel into `around(name, kernel, *args, **kwargs)`."""
    kernels = {name: found.scope[name] for name in found.kernels}
    kernels = {name: k for name, k in kernels.items() if not isinstance(k, _Intercepted)}
    try:
        for name, kernel in kernels.items():
            found.scope[name] = _Intercepted(kernel, functools.partial(around, name))
        yield
    finally:
        found.scope.update(kernels)
