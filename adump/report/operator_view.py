"""`adump show`: one operator in full, as JSON data and as terminal text."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from msgspec import structs

from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Dump, Use
from adump.model.errors import AdumpError, DamageError, invalid, suggestion
from adump.model.flow import Sources, flow_of
from adump.model.operator import Operator
from adump.model.records import NO_ID, DeviceInfo, ExceptionInfo, Statistics
from adump.model.statistics import histogram
from adump.model.tensor import Tensor
from adump.report import text
from adump.report.text import field, number, safe

_BINS = 16
_BARS = "▁▂▃▄▅▆▇█"
MOST_VALUES = 100_000
_MOST_USES, _MOST_USES_PRINTED = 1000, 8
_MOST_MESSAGE_LINES, _MOST_TRACEBACK_LINES = 200, 60
_MOST_WORDS, _MOST_CHANGES = 20, 10  # of a device buffer, in 8-byte words
_LONGEST_VALUE = 400
# The JSON has every field of an operator or a tensor but these, which it presents in other forms.
_HIDDEN = {"arguments", "dtype_name", "source", "stored", "strides", "recorded_statistics"}
_HIDDEN |= {"surroundings"}
_OP_FIELDS = [f.name for f in fields(Operator) if f.name not in _HIDDEN] + ["attrs"]
_TENSOR_FIELDS = [f.name for f in fields(Tensor) if f.name not in {*_HIDDEN, "type"}] + ["has_data"]

Key = tuple[Any, ...]


def find_tensor(op: Operator, word: str) -> Tensor:
    """The tensor called `input0`, `output 1`, `workspace:0`, or by its name or variable."""
    labels = {tensor.label.replace(" ", ""): tensor for tensor in op.tensors}
    named = {name: t for t in reversed(op.tensors) for name in (t.variable, t.name) if name}
    found = named.get(word) or labels.get(re.sub(r"[\s:_.]", "", word.lower()))
    if found is None:
        have = ", ".join([*labels, *named][:20]) or "none"
        near = suggestion(word, [*labels, *named])
        raise AdumpError(f"op {op.index} has no tensor {word!r}; it has {have}.{near}")
    return found


def parse_slice(spec: str) -> Key:
    """`0, :, 2:10:2` as an index."""

    def item(part: str) -> Any:
        if ":" in part:
            return slice(*(int(end) if end.strip() else None for end in part.split(":")))
        return ... if part.strip() == "..." else int(part)

    try:
        return tuple(item(part) for part in spec.strip("[]() ").split(",") if part.strip())
    except (ValueError, TypeError):
        raise invalid("--slice", spec, "indices and ranges, such as 0,:,0:8") from None


def _corner(tensor: Tensor) -> Key:
    rank = len(tensor.shape)
    width = 4 if dtypes.is_complex(tensor.dtype_name) else 6
    return (*[0] * (rank - 2), slice(0, 3), slice(0, width))[-rank:] if rank and tensor.size else ()


def spelled(key: Key) -> str:
    def word(item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is ... else str(item)
        ends = (item.start, item.stop, item.step)[: 2 if item.step is None else 3]
        return ":".join("" if end is None else str(end) for end in ends)

    return f"[{', '.join(map(word, key))}]"


def sliced(tensor: Tensor, key: Key, most: int) -> Array:
    try:
        if (size := np.broadcast_to(0, tensor.shape)[key].size) > most:
            raise IndexError(f"it has {size:,} elements, and the limit is {most:,}")
        return tensor[key]
    except (IndexError, ValueError) as error:
        raise AdumpError(
            f"--slice {spelled(key)} does not fit {tensor.title}, {tensor.signature}: {error}"
        ) from error


def _tensor_data(tensor: Tensor, key: Key | None) -> dict[str, Any]:
    found: dict[str, Any] = {"label": tensor.label, "dtype": tensor.dtype_name}
    found |= {name: getattr(tensor, name) for name in _TENSOR_FIELDS}
    found["place"] = tensor.place and structs.asdict(tensor.place)
    found["stored_shape"] = (tensor.stored or tensor).shape
    found |= {"statistics": None, "histogram": None, "slice": None, "values": None, "damage": ""}
    try:
        found["statistics"] = statistics = tensor.statistics()
        if tensor.has_data:
            if statistics and statistics.min is not None and statistics.max is not None:
                found["histogram"] = histogram(
                    tensor.blocks(), statistics.min, statistics.max, _BINS
                )
            key = _corner(tensor) if key is None else key
            values = sliced(tensor, key, MOST_VALUES)
            wide = "c16" if dtypes.is_complex(tensor.dtype_name) else "f8"
            with np.errstate(all="ignore"):
                values = values.astype(wide) if dtypes.is_floating(tensor.dtype_name) else values
            found["slice"], found["values"] = spelled(key), values.tolist()
    except DamageError as error:
        found["damage"] = str(error)
    found["after"] = tensor.after and _tensor_data(tensor.after, key)
    return found


def operator_data(
    dump: Dump, op: Operator, only: Tensor | None = None, key: Key | None = None
) -> dict[str, Any]:
    """An operator as JSON data. `key` slices the tensor `only`, or else each one that it fits."""
    flow = flow_of(dump, op)
    misfits = []

    def tensor_data(tensor: Tensor) -> dict[str, Any]:
        try:
            return _tensor_data(tensor, key)
        except AdumpError as error:
            misfits.append(error)
            return _tensor_data(tensor, None)

    def use(found: Use) -> dict[str, Any]:
        label = f"{found.type.word} {found.slot}"
        return {"index": found.op, "name": dump.ops[found.op].name, "tensor": label}

    def origin(tensor: Tensor, sources: Sources) -> dict[str, Any]:
        # A parameter of zeros is no copy of some earlier result of zeros.
        likely = sources.writers if tensor.variable else sources.likely
        return {
            "producer": use(likely[0]) if likely else None,
            "writers": [*map(use, sources.writers[:_MOST_USES])],
            "through": sources.view and use(sources.view),
            "whole": sources.whole,
            "exact": sources.exact,
        }

    data = {name: getattr(op, name) for name in _OP_FIELDS}
    if raised := op.exception:
        data["exception"] = asdict(raised) | {"kind": raised.kind, "meaning": raised.meaning}
    data["inputs"] = [
        {**tensor_data(tensor), **origin(tensor, sources)}
        for tensor, sources in zip(op.inputs, flow.sources, strict=True)
        if only in (None, tensor)
    ]
    data["outputs"] = [
        {**tensor_data(tensor), "consumers": [*map(use, consumers[:_MOST_USES])]}
        for tensor, consumers in zip(op.outputs, flow.consumers, strict=True)
        if only in (None, tensor)
    ]
    data["workspaces"] = [tensor_data(t) for t in op.workspaces if only in (None, t)]
    if misfits and len(misfits) >= sum(t.has_data for t in op.tensors if only in (None, t)):
        raise misfits[0]
    about = {"path": dump.path, "format": dump.format, "incomplete": dump.incomplete}
    return {**data, "dump": {**about, "metadata": dump.metadata}}


def named_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_repr(value)}" for name, value in values.items())


def _repr(value: Any) -> str:
    try:
        return text.clip(repr(value), _LONGEST_VALUE)
    except ValueError:  # Python refuses to print a huge integer
        return "(too long to show)"


def _time(op: Operator) -> str:
    if op.start_ns is None or not 0 <= op.start_ns < 2**63:
        return ""
    start = datetime.datetime.fromtimestamp(op.start_ns / 1e9, datetime.UTC)
    took = "" if op.end_ns is None else f", took {(op.end_ns - op.start_ns) / 1e6:,.3f} ms"
    thread = f", thread {op.thread}" if op.thread else ""
    return f"{start:%Y-%m-%d %H:%M:%S.%f} UTC{took}{thread}"


def metadata_fields(op: Operator) -> Iterator[tuple[str, str]]:
    site = op.call_site
    entries = {
        "damaged": op.damage,
        "task": op.task and f"{op.task}{'' if op.aging else ', resident'}",
        "step": str(op.step) + ("" if op.rank is None else f", rank {op.rank}"),
        "inside": op.parent is not None and f"op {op.parent}",
        "module": op.module,
        "source": site,
        "code": site and site.code,
        "time": _time(op),
        "arguments": named_values(op.attrs),
        "precision": op.precision,
        "info": named_values(op.additional_info),
        "context": named_values(op.context),
    }
    yield from ((label, str(value)) for label, value in entries.items() if value)
    yield from (("note", note) for note in op.notes)


def traceback_lines(exception: ExceptionInfo) -> list[str]:
    return exception.traceback.splitlines()[-_MOST_TRACEBACK_LINES:]


def _exception_lines(exception: ExceptionInfo) -> Iterator[str]:
    first, *rest = str(exception).splitlines() or [""]
    yield from field("exception", first)
    for line in rest[:_MOST_MESSAGE_LINES]:
        yield from field("", line)
    if exception.task_id != NO_ID and (exception.return_code or not exception.type):
        thread = f", thread {exception.thread_id}" if exception.thread_id != NO_ID else ""
        yield from field("reported", f"{exception.kind} on {exception.task}{thread}")
    for line in traceback_lines(exception):
        yield f"    {safe(line)}"


def device_fields(infos: tuple[DeviceInfo, ...]) -> Iterator[tuple[str, str]]:
    """Each range of device memory, and the slots that changed while the kernel ran."""

    def words(info: DeviceInfo) -> list[str]:
        data = info.data or b""
        return [
            f"{int.from_bytes(data[at : at + 8], 'little'):016x}" for at in range(0, len(data), 8)
        ]

    by_name = {info.name: info for info in infos}
    for info in infos:
        yield "device", f"{info.name}: address {info.address:#x}, {info.length:,} bytes"
        if shown := words(info):
            more = " ..." if len(shown) > _MOST_WORDS else ""
            yield "", " ".join(shown[:_MOST_WORDS]) + more
        earlier = by_name.get(info.name.replace("after", "before")) or by_name.get(info.name[:-6])
        if shown and earlier and earlier is not info and earlier.data:
            pairs = enumerate(zip(words(earlier), shown, strict=False))
            changes = [f"slot {at}: {old} became {new}" for at, (old, new) in pairs if old != new]
            for change in changes[:_MOST_CHANGES] or ["nothing"]:
                yield "changed", change


def statistics_text(statistics: Statistics) -> str:
    names = {"nan": "NaN", "posinf": "+inf", "neginf": "-inf", "zeros": "zero"}
    figures = [
        f"{name} {number(value)}"
        for name in ("min", "max", "mean", "norm")
        if (value := getattr(statistics, name)) is not None
    ]
    counts = [f"{n:,} {word}" for name, word in names.items() if (n := getattr(statistics, name))]
    return ", ".join(figures + counts) or "empty"


def _value_lines(values: Any) -> Iterator[str]:
    array = np.array(values, object)
    for row in array.reshape(-1, array.shape[-1] if array.ndim else 1) if array.size else ():
        yield from field("", "  ".join(f"{number(value):>9}" for value in row))


def _uses_text(uses: Sequence[Mapping[str, Any]]) -> str:
    named = [f"op {use['index']} {use['name']} ({use['tensor']})" for use in uses]
    more = f" and {len(named) - _MOST_USES_PRINTED} more" if named[_MOST_USES_PRINTED:] else ""
    return ", ".join(named[:_MOST_USES_PRINTED]) + more


def _origin_text(data: Mapping[str, Any]) -> str:
    """Where an input came from, and how sure that is."""
    producer, writers, place = data["producer"], data["writers"], data["place"]
    if not producer:
        if place and place["version"]:
            return "code that was not recorded wrote it"
        return "source data: no recorded operator made it" if data["digest"] or place else ""
    if producer not in writers:
        return f"no recorded operator wrote it; it may be a copy of {_uses_text([producer])}"
    text = _uses_text(writers) + ("" if data["whole"] else ", and partly no recorded operator")
    if place and place["version"] is not None and not data["exact"]:
        return f"{text}; its buffer also had a write that was not recorded"
    return text


def _tensor_lines(data: Mapping[str, Any], suffix: str = "") -> Iterator[str]:
    names = "".join(f"  {name}" for name in (data["name"], data["variable"]) if name)
    yield ""
    yield from text.paragraph(
        f"{data['label']}{suffix}{names}  {data['dtype']} {list(data['shape'])}"
    )
    layout, batch, place = data["layout"], data["batch"], data["place"]
    stored = [
        layout and f"{layout.format} {list(data['stored_shape'])}",
        data["device"] and f"on {data['device']}",
        place and f"buffer {place['buffer']} at byte {place['offset']:,}",
        data["memory_strides"] and f"strides {list(data['memory_strides'])} bytes",
        data["big_endian"] and "big-endian",
        data["poisoned"] and "poisoned first",
        f"{data['address_type'].name} address in slot {data['args_offset']}",
    ]
    entries = {
        "damaged": data["damage"],
        "axes": ", ".join(data["axes"]),
        "from": "producer" in data and _origin_text(data),
        "through": data.get("through") and _uses_text([data["through"]]),
        "read by": _uses_text(data.get("consumers", ())),
        "memory": ", ".join(filter(None, stored)),
        "digest": data["digest"],
        "messages": batch and f"{_repr(list(batch.messages))} along axis {batch.axis}",
        "attributes": named_values(data["attrs"]),
        "note": data["note"] or (not data["has_data"] and "its data is not in the dump"),
        "modulus" if "complex" in data["dtype"] else "statistics": (
            data["statistics"] and statistics_text(data["statistics"])
        ),
    }
    for label, value in entries.items():
        yield from field(label, value) if value else ()
    if counts := data["histogram"]:
        bars = "".join(_BARS[(8 * n - 1) // max(counts)] if n else "_" for n in counts)
        low, high = number(data["statistics"].min), number(data["statistics"].max)
        yield from field("histogram", f"{low} {bars} {high}")
    if data["slice"]:
        yield from field("values", data["slice"])
        yield from _value_lines(data["values"])
    if data["after"]:
        yield from _tensor_lines(data["after"], " after the kernel changed it")


def operator_lines(dump: Dump, op: Operator, data: Mapping[str, Any]) -> Iterator[str]:
    yield from text.paragraph(f"op {op.index}  {op.name}  {op.type}  {op.status}")
    if op.exception:
        yield from _exception_lines(op.exception)
    for label, value in (*metadata_fields(op), *device_fields(op.device_infos)):
        yield from field(label, value)
    for tensor in (*data["inputs"], *data["outputs"], *data["workspaces"]):
        yield from _tensor_lines(tensor)
    yield ""
    yield from text.paragraph(f"dump  {dump.path}  ({dump.format})")
    if dump.incomplete:
        yield from field("incomplete", dump.incomplete)
    groups = {name: value for name, value in dump.metadata.items() if isinstance(value, dict)}
    rest = {k: v for k, v in dump.metadata.items() if k not in groups and v is not None}
    for label, values in {"about": rest, **groups}.items():
        yield from field(label, named_values(values)) if values else ()
