"""`adump precision` as terminal text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from adump.analysis.precision.results import Kind, ModulePrecision, Precision, TensorNoise
from adump.report import text
from adump.report.text import field, number, plural

Fields = Iterator[tuple[str, str]]

_MODULES, _TENSORS, _NAMED = 15, 8, 20
_NUMBERED = re.compile(r"(\D*)(0|[1-9][0-9]{0,8})(\D.*|)")


def _error(error: float | None) -> str:
    return "not finite" if error == math.inf else f"off by {number(error, 2)}"


def headline(found: Precision) -> str:
    run = f"{found.dump} would be, in {found.range_of}," if found.simulated else f"{found.dump} is"
    against = found.expected or "its evaluation in float64"
    if found.error is None:
        return f"the error of the results of {found.dump} is not known"
    state = f"the worst result of {run} {_error(found.error)}"
    if found.error < math.inf:
        state += f" against {against}"
    if found.keep is None or (found.partial and not found.keep):
        return f"{state}; see the notes for what that leaves out" if found.partial else state
    if not found.keep:
        return f"ENOUGH  {state}, which is within {found.max_error:g}"
    return f"KEEP WIDE  {plural(len(found.keep), 'module')}: {state}"


def _folded(names: Sequence[str]) -> list[str]:
    """Names that differ only in their first number as one, such as `layers.{0-5,9}.norm`."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        found = _NUMBERED.fullmatch(name)
        numbers = groups[(found[1], found[3]) if found else (name, "")]
        numbers += [int(found[2])] if found else []
    return [f"{head}{_spans(sorted(numbers))}{tail}" for (head, tail), numbers in groups.items()]


def _spans(numbers: Sequence[int]) -> str:
    runs = ([*run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)
    return f"{{{spans}}}" if numbers[1:] else spans


def _listed(label: str, lines: Sequence[str], everything: bool) -> Fields:
    shown = lines if everything else lines[:_NAMED]
    for at, line in enumerate(shown):
        yield "" if at else label, line
    if len(lines) > len(shown):
        yield "", f"and {len(lines) - len(shown):,} more; --all lists them"


def _names(label: str, names: Sequence[str], everything: bool) -> Fields:
    return _listed(label, names if everything or not names[_NAMED:] else _folded(names), everything)


def _range_fields(found: Precision, everything: bool) -> Fields:
    overflowing = [row for row in found.modules if row.overflows]
    outside = [row for row in overflowing if not row.only_inside]
    beyond = f"too much for {found.range_of}"
    reaching = [f"{row.module} reaches {number(row.largest, 6)}, {beyond}" for row in outside]
    yield from _listed("overflow", reaching, everything)
    if inside := [row.module for row in overflowing if row.only_inside]:
        yield from _names("inside", inside, everything)
        yield "", f"overflow {found.range_of} only in their inner steps"
    if not overflowing and (measured := [row for row in found.modules if row.headroom]):
        tightest = min(measured, key=lambda row: row.headroom or 0)
        times = f"{number(tightest.headroom, 3)} times the largest value"
        yield "range", f"{found.range_of} has room for {times}, in {tightest.module}"


def _share(share: float | None) -> str:
    return (
        "-" if share is None else f"{number(100 * share, 2)}%" if share < 0.99 else f"{share:.0%}"
    )


def module_cells(row: ModulePrecision) -> tuple[str, ...]:
    """Whether to keep it, its effect, added error, headroom and underflow, and its name."""
    mark = "~" if row.effect is not None and not row.effect_measured else ""
    figures = mark + number(row.effect, 2), number(row.added_error, 2), number(row.headroom, 3)
    return "keep" if row.keep else "", *figures, _share(row.underflow), row.module


def _module_lines(rows: Sequence[ModulePrecision], most: int | None) -> Iterator[str]:
    header = "", "effect", "added", "headroom", "underflow", "module"
    yield ""
    yield from text.table(header, map(module_cells, rows[:most]), (4, 9, 8, 8, 9))
    if most is not None and len(rows) > most:
        yield f"and {len(rows) - most:,} more; --all lists every module"
    if any(row.effect is not None and not row.effect_measured for row in rows[:most]):
        yield "~ estimated from a group of modules; more --trials measure more of them alone"


def decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _tensor_lines(kind: Kind, rows: Sequence[TensorNoise], most: int | None) -> Iterator[str]:
    def name(row: TensorNoise) -> str:
        says_where = row.module in row.name.replace("/", ".")
        return row.name if says_where else f"{row.name} of {row.module}"

    cells = [(decibels(r.sqnr_db), decibels(r.expected_sqnr_db), r.dtype, name(r)) for r in rows]
    yield ""
    yield from text.table(("SQNR dB", "to expected", "dtype", kind), cells[:most], (7, 11, 13))
    if most is not None and len(rows) > most:
        yield f"and {len(rows) - most:,} more; --tensors lists all"


def advice(found: Precision, everything: bool) -> Fields:
    """What follows the headline, as labels and texts."""
    if found.keep:
        yield from _names("keep", found.keep, everything)
        then = f"would be off by about {number(found.error_if_kept, 2)}"
        yield "then", f"the results {then}, for a limit of {found.max_error:g}"
    yield from _range_fields(found, everything)
    yield from (("note", note) for note in found.notes)


def precision_lines(found: Precision, everything: bool, only_tensors: bool) -> Iterator[str]:
    yield from text.paragraph(headline(found))
    for label, value in advice(found, everything):
        yield from field(label, value, wrap=label in ("then", "range", "note"))
    if found.modules:
        yield from _module_lines(found.modules, None if everything else _MODULES)
    # Where nothing is quantised, the table of modules says the same more directly.
    for kind in Kind if found.quantised or only_tensors else ():
        rows = [row for row in found.tensors if row.kind is kind]
        if any(row.sqnr_db is not None or row.expected_sqnr_db is not None for row in rows):
            yield from _tensor_lines(kind, rows, None if only_tensors else _TENSORS)
    if only_tensors and not found.tensors:
        yield from field("note", "no tensor is quantised; give an expected dump to compare with")
