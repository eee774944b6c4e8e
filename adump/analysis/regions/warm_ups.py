"""Finding calls of the model that one run makes before those that both make, to warm up."""

from collections.abc import Sequence

from adump.analysis.regions.likeness import gap
from adump.analysis.regions.program import Program
from adump.model import dtypes
from adump.model.structure import ModuleCall

_SAME_INPUT = 2.0**-7  # the relative error of an input that was rounded to bfloat16, and then some


def warm_up_of(
    program: Program, calls: Sequence[ModuleCall], others: Sequence[ModuleCall]
) -> set[int]:
    """The operators of a run's extra first calls, and those around them, that nothing later needs.

    `calls` and `others` are the two runs' outermost calls. Extra calls are a warm-up if the next
    one is given what the other run's first is. What they leave behind, such as weights that they
    have trained, is still compared.
    """
    counts = range(len(calls) - len(others), 0, -1) if others else ()
    real = next((calls[count] for count in counts if _same_inputs(calls[count], others[0])), None)
    if real is None:
        return set()
    needed = _with_sources(program, {at for at in program.ops if at >= real.ops.start})
    extra = {at for at in program.ops if calls[0].ops.start <= at < real.ops.start}
    return _with_sources(program, extra) - needed


def _with_sources(program: Program, ops: set[int]) -> set[int]:
    """These operators, and all that they read from, be it a value or a view."""
    found = set(ops)
    for index in reversed(program.ops):
        for sources in program.sources[index] if index in found else ():
            found.update(use.op for use in (*sources.writers, sources.view) if use)
    return found


def _same_inputs(call: ModuleCall, other: ModuleCall) -> bool:
    """Only what both are given counts, since one may be passed a mask or positions too."""
    theirs = {(tensor.name, tensor.shape): tensor for tensor in other.inputs if tensor.size}
    both = [(t, theirs[t.name, t.shape]) for t in call.inputs if (t.name, t.shape) in theirs]
    return bool(both) and all(
        a.same_content(e)
        or (
            a.has_data
            and e.has_data
            and dtypes.is_floating(e.dtype_name)
            and gap(dtypes.widen(a.numpy()), dtypes.widen(e.numpy())).error <= _SAME_INPUT
        )
        for a, e in both
    )
