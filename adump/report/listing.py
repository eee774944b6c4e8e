"""`adump ls`: a dump's operators as terminal text and as rows."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from adump.analysis.nonfinite import Count, Role, Sighting
from adump.model.dump import Dump
from adump.model.operator import Operator
from adump.model.records import Status
from adump.model.structure import Step, StepKind
from adump.model.summary import Summary
from adump.model.tensor import Tensor
from adump.report import text
from adump.report.text import command, field, plural
from adump.storage import unrecorded

_MOST_NAMED = 3
_SEARCHED_TAIL = 1000  # how many of a rank's last operators are searched for an unfinished one


class Row(Struct, gc=False):
    """An operator in a listing."""

    index: int
    type: str
    name: str
    status: str
    step: int
    rank: int | None
    inputs: str
    outputs: str
    exception: str


COLUMNS = Row.__struct_fields__
SIGHTING_COLUMNS = "nonfinite", "input_nan", "input_inf", "output_nan", "output_inf"


def op_rows(ops: Iterable[Summary]) -> Iterator[Row]:
    """The rows of one form share their texts."""
    forms: dict[int, tuple[str, str, str, str, str]] = {}
    for op in ops:
        if not (op.form and (texts := forms.get(op.form))):
            like = op.like
            tensors = _signatures(like.inputs), _signatures(like.outputs)
            texts = like.type, str(like.status), *tensors, str(like.exception or like.damage)
            forms[op.form] = texts
        kind, status, inputs, outputs, exception = texts
        yield Row(op.index, kind, op.name, status, op.step, op.rank, inputs, outputs, exception)


def _signatures(tensors: Sequence[Tensor]) -> str:
    return " ".join(tensor.signature.replace(" ", "") for tensor in tensors)


def op_row(op: Operator) -> Row:
    return next(op_rows([Summary.of(op)]))


def step_rows(steps: Sequence[Step]) -> list[dict[str, Any]]:
    return [
        {
            "kind": step.kind,
            "number": step.number,
            "rank": step.rank,
            "first_op": step.ops.start if step.ops else None,
            "operators": len(step.ops),
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "sharded": step.sharded,
            "ids": step.ids,
        }
        for step in steps
    ]


def _step_lines(dump: Dump, rows: Sequence[Row]) -> Iterator[str]:
    """A table of the training steps and one of the tokens; under a filter, of those in `rows`."""
    steps = dump.steps
    if len(rows) != len(dump.ops):
        indices = [row.index for row in rows]
        steps = [
            s for s in steps if bisect_left(indices, s.ops.start) < bisect_left(indices, s.ops.stop)
        ]
    ranked = any(step.rank is not None for step in steps)

    def about(step: Step) -> tuple[object, ...]:
        ops = f"{step.ops[0]}-{step.ops[-1]}" if step.ops else "none"
        return (step.number, step.rank, ops) if ranked else (step.number, ops)

    def figure(value: float | None, sharded: bool = False) -> str:
        if value is None:
            return ""
        return f"{value:.6g} (this rank's shards)" if sharded else f"{value:.6g}"

    columns, widths = (("rank", "ops"), (10, 6, 20)) if ranked else (("ops",), (10, 20))
    if training := [step for step in steps if step.kind is StepKind.TRAINING]:
        figures = [(*about(s), figure(s.loss), figure(s.grad_norm, s.sharded)) for s in training]
        yield from text.table(("train step", *columns, "loss", "grad norm"), figures, (*widths, 13))
        yield ""
    if tokens := [step for step in steps if step.kind is StepKind.TOKEN]:
        ids = [(*about(step), " ".join(map(str, step.ids))) for step in tokens]
        yield from text.table(("token", *columns, "ids"), ids, widths)
        yield ""


def sighting_row(sighting: Sighting) -> dict[str, Any]:
    counts = {
        f"{side}_{kind}": sum(getattr(count, kind) for count in found)
        for side, found in (("input", sighting.inputs), ("output", sighting.outputs))
        for kind in ("nan", "inf")
    }
    return {**asdict(op_row(sighting.op)), "nonfinite": str(sighting.origin), **counts}


def _named(row: Row) -> str:
    rank = "" if row.rank is None else f"  (rank {row.rank})"
    return f"op {row.index}  {row.name}  {row.type}{rank}"


def _state(dump: Dump) -> Iterator[str]:
    if dump.incomplete:
        yield from field("incomplete", dump.incomplete)
    missed = [what for part in dump.parts() for what in unrecorded.read(part.metadata)]
    yield from text.first_fields("unrecorded", list(dict.fromkeys(missed)), "see `adump ls --json`")
    yield from text.first_fields("damaged", dump.problems, "see `adump verify`")


def rank_rows(dump: Dump) -> list[dict[str, Any]]:
    """Where each rank of a run stopped: in its innermost unfinished operator, or after its last."""
    rows, offset = [], 0
    for part in dump.parts() if dump.parts() != [dump] else ():
        tail = part.ops[-_SEARCHED_TAIL:] if part.incomplete else part.ops[-1:]
        last = next((op for op in reversed(tail) if op.status is Status.UNFINISHED), None)
        last = last or next(reversed(tail), None)
        rows.append(
            {
                "rank": part.metadata["rank"],
                "file": part.path.name,
                "operators": len(part.ops),
                "last": last and {**asdict(op_row(last)), "index": last.index + offset},
                "incomplete": part.incomplete,
            }
        )
        offset += len(part.ops)
    return rows


def _rank_lines(ranks: list[dict[str, Any]]) -> Iterator[str]:
    def stopped(rank: dict[str, Any]) -> str:
        if not (last := rank["last"]):
            return "before any operator"
        where = "inside" if last["status"] == Status.UNFINISHED else "after"
        failed = " (failed)" if last["status"] == Status.FAILED else ""
        return f"{where} op {last['index']}  {last['name']}{failed}, step {last['step']}"

    def file(rank: dict[str, Any]) -> str:
        return f"  ({rank['file']})" if processes[rank["rank"]] > 1 else ""

    processes = Counter(rank["rank"] for rank in ranks)
    rows = [
        (r["rank"], r["operators"], "no" if r["incomplete"] else "yes", stopped(r) + file(r))
        for r in ranks
    ]
    yield from text.table(("rank", "operators", "complete", "stopped"), rows, (8, 12, 8))
    yield ""


def listing_lines(dump: Dump, rows: Sequence[Row]) -> Iterator[str]:
    statuses = Counter(row.status for row in rows)
    shown = f"{len(rows):,} of " if len(rows) != len(dump.ops) else ""
    bad = "".join(f", {count:,} {status}" for status, count in statuses.items() if status != "ok")
    yield from text.paragraph(
        f"{dump.path}: {shown}{plural(len(dump.ops), 'operator')}{bad}  ({dump.format})"
    )
    yield from _state(dump)
    troubled = [row for row in rows if row.status != "ok"]
    for row in troubled[:_MOST_NAMED]:
        why = row.exception.strip().partition("\n")[0][:300]
        yield from field(row.status, f"{_named(row)}: {why}" if why else _named(row))
    damaged = [f"{_named(r)}: {r.exception}" for r in rows if r.exception and r.status == "ok"]
    yield from text.first_fields("damaged", damaged, "see `adump verify`")
    if troubled:
        yield from _show_next(dump, troubled[0].index)
    yield ""
    if ranks := rank_rows(dump):
        yield from _rank_lines(ranks)
    yield from _step_lines(dump, rows)
    if rows:
        yield from _table(rows, "outputs", [row.outputs for row in rows])


def _show_next(dump: Dump, index: int) -> Iterator[str]:
    words = text.source_words(dump.options)
    return field("next", command("show", dump.path, index, *words), wrap=False)


def _table(rows: Sequence[Row], last: str, cells: Sequence[str]) -> Iterator[str]:
    optional = [name for name in ("rank", "step") if any(map(attrgetter(name), rows))]
    columns = {"index": 9, **dict.fromkeys(optional, 6), "status": 10, "type": 24, "name": 34}
    header = ["op", *list(columns)[1:], last]
    body = [*(list(map(attrgetter(name), rows)) for name in columns), cells]
    yield from text.table_of_columns(header, body, list(columns.values()))


def _counts(counts: Sequence[Count]) -> str:
    def words(count: Count) -> str:
        found = [f"{n:,} {kind}" for n, kind in ((count.nan, "NaN"), (count.inf, "inf")) if n]
        return f"{count.title}: {' and '.join(found)}"

    return "; ".join(map(words, counts))


def nonfinite_lines(
    dump: Dump, sightings: Sequence[Sighting], firsts: Sequence[Sighting], unseen: int
) -> Iterator[str]:
    """The text of `ls --nonfinite`. `firsts` is the result of `nonfinite.firsts`."""
    if not sightings:
        yield from text.paragraph(f"{dump.path}: no NaN or infinity found")
    for first in firsts:
        made = first.origin is Role.MADE
        kind = "NaN" if first.has_nan else "infinity"
        yield from text.paragraph(f"FIRST {kind}  {_named(op_row(first.op))}")
        how = "made it" if made else "received it: no recorded operator before it holds any"
        yield from field("cause", f"this operator {how}")
        if first.from_uninitialised_memory:
            yield from field("cause", "it read memory that was allocated and never filled")
        yield from field("inputs", _counts(first.inputs) or "all finite")
        yield from field("outputs", _counts(first.outputs) or "all finite")
        if first.op.train_step is not None:
            yield from field("when", f"in training step {first.op.train_step}")
        if first.op.call_site:
            yield from field("source", first.op.call_site)
        yield from _show_next(dump, first.op.index)
    if unseen:
        yield from field("note", f"{plural(unseen, 'tensor')} had no readable data to search")
    yield from _state(dump)
    if sightings:
        yield ""
        cells = [f"{s.origin}: {_counts(s.outputs or s.inputs)}" for s in sightings]
        yield from _table([op_row(sighting.op) for sighting in sightings], "NaN or infinity", cells)
