"""Hooks on Triton's launches: every one under `--torch`, or those of `@adump.record`'s kernels."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from adump.builders.calls import RecordedFunction
from adump.builders.capturing import current_recorder
from adump.builders.harmless import pass_on_interrupt
from adump.builders.launch import call_site
from adump.builders.recorder import Recorder
from adump.builders.torch import internals
from adump.builders.torch.patching import wrapped
from adump.builders.torch.program import Program
from adump.builders.torch.unseen import IN_DEVICE_GRAPH
from adump.builders.triton.accesses import python_function
from adump.builders.triton.operators import KernelCall
from adump.builders.triton.surroundings import Surroundings
from adump.model import torch_adapter
from adump.model.info import OperatorInfo
from adump.model.records import TensorType

_DIRTIED = (
    "the autotuner's trial runs changed {}, which is stored as it was before them; "
    "name it in restore_value or reset_to_zero"
)


@dataclass
class _Tuning:
    tuner: Any
    trial: Any = None  # the configuration that is being tried
    watched: Any = None  # the latest one whose arguments were looked at
    before: dict[str, Any] = field(default_factory=dict)  # copies of what the trial runs may change


_RECORDED: ContextVar[RecordedFunction[Any] | None] = ContextVar("adump.triton", default=None)
_TUNING: ContextVar[_Tuning | None] = ContextVar("adump.tuning", default=None)
_hooked: weakref.WeakSet[Recorder] = weakref.WeakSet()


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def recorded_kernel(kernel: Any, describe: Callable[[Any], RecordedFunction[Any]]) -> Any:
    """A copy of a Triton kernel whose launches are recorded."""
    recorded, marked = describe(python_function(kernel)), copy.copy(kernel)

    @internals.never_compiled
    def run(*args: Any, **kwargs: Any) -> Any:
        if recorder := current_recorder():
            install(recorder)
        with _set(_RECORDED, recorded):
            return type(marked).run(marked, *args, **kwargs)

    marked.run = run
    return marked


def install(recorder: Recorder) -> None:
    if recorder not in _hooked:
        _hooked.add(recorder)
        for owner, name, around in (
            (JITFunction, "run", _launched),
            (InterpretedFunction, "run", _launched),
            (Autotuner, "run", _tuned),
            (Autotuner, "_bench", _tried),
        ):
            recorder.hooks.enter_context(wrapped(owner, name, functools.partial(around, recorder)))


def _tuned(
    recorder: Recorder, run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with _set(_TUNING, _Tuning(tuner)), internals.undispatched():
        return run(tuner, *args, **kwargs)


def _tried(
    recorder: Recorder, bench: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    tuning = _TUNING.get() or _Tuning(tuner)
    tuning.trial = kwargs["config"]
    try:
        return bench(tuner, *args, **kwargs)
    finally:
        tuning.trial = None


def _before_trial(tuning: _Tuning, call: KernelCall) -> None:
    """If a trial run adds to an argument that nothing restores, the result will be wrong."""
    if not (tuning.trial.pre_hook or tuning.tuner.user_defined_pre_hook):
        for name in {*call.updated} - {*tuning.tuner.reset_to_zero, *tuning.before}:
            if isinstance(value := call.arguments[name], torch.Tensor):
                tuning.before[name] = value.clone()


def _call(recorder: Recorder, kernel: Any, args: Any, kwargs: Any) -> KernelCall | None:
    try:
        return KernelCall(kernel, args, kwargs)
    except Exception as error:  # such as wrong arguments, which Triton is about to report
        pass_on_interrupt(error)
        name = getattr(python_function(kernel), "__name__", "")
        recorder.unrecorded(f"a launch of the Triton kernel {name}: {error}")
        return None


def _launched(
    recorder: Recorder, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any
) -> Any:
    recorded, tuning = _RECORDED.get(), _TUNING.get()
    program = recorder.follower if isinstance(recorder.follower, Program) else None
    is_wanted = recorded or "torch" in recorder.settings.frameworks
    is_ours = recorder is current_recorder() and not (program and program.is_idle())
    with internals.undispatched():  # the interpreter copies its arguments in and out
        if not (is_wanted and is_ours) or kwargs.get("warmup"):
            return run(kernel, *args, **kwargs)
        if tuning and tuning.trial:  # only here have all decorators added their arguments
            if tuning.watched is not tuning.trial and (
                call := _call(recorder, kernel, args, kwargs)
            ):
                _before_trial(tuning, call)
            tuning.watched = tuning.trial
            return run(kernel, *args, **kwargs)
        if not (call := _call(recorder, kernel, args, kwargs)):
            return run(kernel, *args, **kwargs)
        devices = {t.device for t in call.tensors if torch_adapter.is_accelerator(t.device)}
        written = call.written(recorded.roles if recorded else ())
        if any(map(torch_adapter.is_capturing_graph, devices)):
            recorder.unrecorded(IN_DEVICE_GRAPH)
            written = {}
        launch = recorder.op(_info(kernel, call, program.running.path if program else ""))
        launch.followed = True
        with launch:
            around = Surroundings(written)
            result = run(kernel, *args, **kwargs)
            for device in devices:  # so that a device error is raised in this operator
                torch_adapter.synchronize(device)
            launch.exception = around.overrun()
        return result


def _info(kernel: Any, call: KernelCall, module: str) -> OperatorInfo:
    recorded, tuning, own_name = _RECORDED.get(), _TUNING.get(), kernel.fn.__name__
    tuned = [*tuning.tuner.best_config.kwargs] if tuning else []
    if recorded:
        roles = {name: role for name, role in recorded.roles.items() if name not in call.updated}
        info = call.info(recorded.type, recorded.name, roles, tuned)
    else:
        info = call.info(f"triton.{own_name}", f"{module}/{own_name}".lstrip("/"), {}, tuned)
    before = tuning.before if tuning else {}
    dirtied = {n: old for n, old in before.items() if not _same(old, call.arguments[n])}
    tensors = tuple(
        t.but(tensor=dirtied[t.name]) if t.type is TensorType.INPUT and t.name in dirtied else t
        for t in info.tensors
    )
    assert info.details is not None
    details = replace(
        info.details,
        precision=(recorded and recorded.details and recorded.details.precision)
        or info.details.precision,
        module=module,
        call_site=call_site(sys._getframe(), outside=("torch", "triton")),
        notes=tuple(map(_DIRTIED.format, dirtied)),
    )
    return info.but(tensors=tensors, details=details)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | ((first != first) & (second != second))).all())
