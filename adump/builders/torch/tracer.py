"""Recorded functions under `torch.compile`. In a capture, each call ends a graph.

The function itself is compiled on its own, and Dynamo stays out of the code that records it.
"""

from collections.abc import Callable
from typing import Any

from adump.builders import tracing
from adump.builders.recorder import Recorder
from adump.builders.torch import internals

_inlined: set[str] = set()  # operator types, which compiled code may run from now on


def inlines(op_type: str) -> bool:
    if whole := internals.allows_no_graph_break():
        _inlined.add(op_type)
    return whole


def settle(recorder: Recorder) -> None:
    for op_type in sorted(_inlined):
        recorder.unrecorded(f"any calls of {op_type} in code that was compiled with fullgraph=True")


@internals.untraced
def call(
    resume: Callable[..., Any],
    proceed: Callable[..., Any],
    recorded: Any,
    function: Callable[..., Any],
    *arguments: Any,
) -> Any:
    return proceed(recorded, resume(function), *arguments)


internals.run_while_tracing(tracing.is_inlined)
internals.run_while_tracing(tracing.tell_listeners)
internals.break_graph_at(tracing.call)
internals.never_compiled_inside(tracing.wrap)
