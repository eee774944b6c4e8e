"""What the figures leave out or may mistake. Each function gives its notes, or none."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from adump.analysis.precision.run import Run, is_narrow
from adump.model import dtypes

_NAMED = 3
# In units of roundoff. No module of all-MiniLM-L6-v2 in bfloat16 adds more than 1.2.
_MOST_ROUNDINGS = 100
_CANCELLING = 4  # an effect so many times the whole run's error is undone by other modules


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else ""
    return ", ".join(names[:_NAMED]) + more


def of_dump(run: Run) -> Iterator[str]:
    dump = run.dump
    if dump.incomplete or dump.stopped:
        yield f"{dump.path} is incomplete: {dump.incomplete or 'its capture stopped'}"
    yield from (f"{dump.path} is damaged: {problem}" for problem in dump.problems)
    options = dump.metadata.get("capture")
    if isinstance(options, dict) and any(options.get(key) for key in ("names", "types")):
        yield f"{dump.path} holds only some operators, and no error passes through the others"


def of_narrow_weights(run: Run) -> Iterator[str]:
    if any(is_narrow(t) and t.size > 1 for index in run.modules for t in run.source_data(index)):
        yield (
            "its weights and inputs were rounded before the run, which only the float32 run's dump "
            "can show; give that too, to count it"
        )


def of_unevaluated(run: Run, reasons: Mapping[int, str], has_expected: bool) -> Iterator[str]:
    if reasons:
        types = Counter(run.program.ops[index].type for index in reasons)
        named = _some([f"{count:,} {name}" for name, count in types.most_common()])
        own = "is judged by how the difference grows" if has_expected else "is unknown"
        yield (
            f"{len(reasons):,} of {len(run.modules):,} operators cannot be evaluated ({named}; "
            f"{next(iter(reasons.values()))}). Their own error {own}, the advice leaves them out, "
            "and their inputs count as results"
        )


def of_unseen(actual: Run, unseen: Mapping[str, Collection[str]]) -> Iterator[str]:
    if modules := sorted(set().union(*unseen.values())):
        yield (
            f"{actual.dump.path} shows no result of {_some(modules)}. "
            f"Any error made there counts as that of {_some([*unseen])}, and they are kept together"
        )


def of_inner_overflow(only_inside: Collection[str]) -> Iterator[str]:
    if only_inside:
        yield (
            "a wide run does not show casts to float32, such as most norms make for their inner "
            "steps. Modules that make them need not stay wide; a dump of the narrow run settles it"
        )


def of_large_errors(actual: Run, added: Mapping[str, float]) -> Iterator[str]:
    types = {tensor.dtype_name for tensor in actual.floats.values()} | actual.lowered_to
    coarsest = max(map(dtypes.precision, types), key=lambda found: found.unit)
    most = _MOST_ROUNDINGS * coarsest.unit
    if large := [module for module, error in added.items() if most < error < math.inf]:
        yield (
            f"rounding to {coarsest.name} seldom adds as much error as there is in {_some(large)}. "
            "If that is a fault, a wider type will not mend it; `adump diff` tells them apart"
        )


def of_cancelling(effects: Mapping[str, float], error: float) -> Iterator[str]:
    if undone := [m for m, effect in effects.items() if _CANCELLING * error < effect < math.inf]:
        yield (
            f"other modules undo the error of {_some(undone)}, as when one run fuses them or moves "
            "a scale between them; their figures mean little alone"
        )
