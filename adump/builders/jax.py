"""Recorded functions that JAX traces: a callback records each call when the traced code runs."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import jax
from jax._src.core import trace_state_clean

from adump.builders import active, tracing
from adump.builders.calls import RecordedFunction, add_parts
from adump.builders.capturing import current_recorder
from adump.builders.children.lineage import when_imported
from adump.builders.launch import call_site
from adump.builders.recorder import Recorder
from adump.model import adapters
from adump.model.info import OperatorDetails, OperatorInfo

_traced = False  # JAX's caches hold a recorded function, with its callback or without
_hooked: weakref.WeakSet[Recorder] = weakref.WeakSet()
# What is being traced, if that can hold no callback. JAX keeps its traces apart by this value.
_NO_CALLBACKS = jax.make_user_context("")  # type: ignore[no-untyped-call]
_AHEAD = "recorded functions in JAX code that was compiled ahead of time, outside the capture"


def _notice() -> bool:
    global _traced
    is_tracing = not trace_state_clean()
    _traced |= is_tracing
    return is_tracing


tracing.LISTENERS.append(_notice)


def settle(recorder: Recorder) -> None:
    """Wait for the callbacks, and have JAX trace again, so that they exist only in a capture."""
    global _traced
    _install(recorder)
    if _traced:
        _traced = False
        try:
            jax.effects_barrier()  # type: ignore[no-untyped-call]
        except RuntimeError:  # the program's own error, which it gets where it reads the result
            recorder.unrecorded("the rest of a JAX computation that failed")
        jax.clear_caches()  # type: ignore[no-untyped-call]


def _install(recorder: Recorder) -> None:
    def wrap(module: str, name: str, around: Callable[..., Any], owner: str = "") -> None:
        def now() -> None:
            with contextlib.suppress(AttributeError):  # another version of JAX
                found = getattr(sys.modules[module], owner) if owner else sys.modules[module]
                recorder.hooks.enter_context(_wrapped(found, name, around))

        recorder.hooks.callback(when_imported(module, now))

    if recorder not in _hooked:
        _hooked.add(recorder)
        wrap("jax._src.pallas.core", "tracing_grid_env", _in_pallas)
        wrap("jax._src.export._export", "_export_internal", _exporter)
        seen: weakref.WeakSet[Any] = weakref.WeakSet()
        wrap("jax._src.stages", "__call__", partial(_compiled_ahead, recorder, seen), "Compiled")


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    wrapper = wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


@contextlib.contextmanager
def _in_pallas(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with _NO_CALLBACKS("a Pallas kernel"), original(*args, **kwargs) as entered:
        yield entered


def _exporter(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    export = original(*args, **kwargs)

    def without_callbacks(*args: Any, **kwargs: Any) -> Any:
        with _NO_CALLBACKS("code for jax.export"):
            return export(*args, **kwargs)

    return without_callbacks


def _compiled_ahead(
    recorder: Recorder, seen: Any, run: Any, compiled: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Its text names the files that were running as it was traced, and so tells of our wrapper."""
    if compiled not in seen:
        seen.add(compiled)
        text = compiled.as_text() or ""
        if tracing.__file__ in text and __file__ not in text:
            recorder.unrecorded(_AHEAD)
    return run(compiled, *args, **kwargs)


def inlines(op_type: str) -> bool:
    return False


def call(
    proceed: Callable[..., Any],
    recorded: RecordedFunction[Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if not _notice():
        return proceed(recorded, function, args, kwargs)
    result, recorder = function(*args, **kwargs), current_recorder()
    if recorder is None:
        return result
    if {"names", "types"} & {*recorder.excluding(recorded.type, recorded.name)}:
        recorder.wants(recorded.type, recorded.name)  # which counts it, for a warning
        return result
    info = recorded.info(args, kwargs)
    parts = list(adapters.named_parts(result))
    values = [tensor.tensor for tensor in info.tensors]
    values += [part for _, part in parts if adapters.is_tensor(part)]
    if any(isinstance(value, jax.Ref) for value in values):
        what = f"{recorded.name}, which takes references; record the function that calls it"
        recorder.unrecorded(what)
        return result
    if inside := _NO_CALLBACKS.value:
        recorder.unrecorded(f"the calls of {recorded.name} inside {inside}")
        return result
    site = call_site(sys._getframe(), outside=("jax",))
    # The callback must hold no traced value.
    blank = info.but(
        tensors=tuple(tensor.but(tensor=None) for tensor in info.tensors),
        details=replace(info.details or OperatorDetails(), call_site=site),
    )
    gaps = [(name, None if adapters.is_tensor(part) else part) for name, part in parts]
    # JAX keeps callbacks in order only on one device.
    jax.debug.callback(partial(_record, blank, gaps), *values, ordered=jax.device_count() == 1)
    return result


def _record(blank: OperatorInfo, gaps: Sequence[tuple[str, Any]], *values: Any) -> None:
    if recorder := current_recorder():
        given = iter(values)
        tensors = tuple(tensor.but(tensor=next(given)) for tensor in blank.tensors)
        with recorder.op(blank.but(tensors=tensors)) as launch:
            add_parts(launch, [(name, next(given) if at is None else at) for name, at in gaps])


for _recorder in active.OPEN:  # the program may import JAX inside a capture
    _install(_recorder)
