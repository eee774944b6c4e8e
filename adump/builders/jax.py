"""Recorded functions that JAX traces: a callback records each call when the traced code runs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax._src.core import trace_state_clean

from adump.builders import tracing
from adump.builders.calls import RecordedFunction, add_parts
from adump.builders.capturing import current_recorder
from adump.builders.launch import call_site
from adump.builders.recorder import Recorder
from adump.model import adapters
from adump.model.info import OperatorDetails, OperatorInfo

_traced = False  # JAX's caches hold a recorded function, with its callback or without


def _notice() -> bool:
    global _traced
    is_tracing = not trace_state_clean()
    _traced |= is_tracing
    return is_tracing


tracing.LISTENERS.append(_notice)


def settle(recorder: Recorder) -> None:
    """Wait for the callbacks, and have JAX trace again, so that they exist only in a capture."""
    global _traced
    if _traced:
        _traced = False
        try:
            jax.effects_barrier()  # type: ignore[no-untyped-call]
        except RuntimeError:  # the program's own error, which it gets where it reads the result
            recorder.unrecorded("the rest of a JAX computation that failed")
        jax.clear_caches()  # type: ignore[no-untyped-call]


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
