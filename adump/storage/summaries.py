"""Summaries of a dump's operators. Every record's checksum is checked, but little is decoded.

The form is a hash of an operator's two records, less all that may vary. Those parts stay JSON
text, and are decoded only in the first operator of each form. A field that is added to the records
later is such a part, which is safe: it can only make more forms.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from adump.model.errors import DamageError
from adump.model.operator import Operator
from adump.model.records import Place, Status
from adump.model.summary import Summary
from adump.storage.files import InputFile
from adump.storage.log import FrameReader
from adump.storage.markers import Markers
from adump.storage.records import Begin, End, TensorRecord
from adump.storage.tables import Table

_MOST_FORMS = 20_000  # remembered at a time, in case every operator has its own
_OK = Status.OK.encode()
_NULL = msgspec.Raw(b"null")


def _brief(record: type[msgspec.Struct], decoded: str, skipped: str, **retyped: Any) -> Any:
    """A struct like `record`, whose fields stay JSON text unless they are named here."""
    fields: list[tuple[str, Any, Any]] = []
    for field in msgspec.structs.fields(record):
        if field.name in retyped:
            fields.append((field.name, retyped[field.name], ()))
        elif field.name in decoded.split():
            fields.append((field.name, field.type, field.default))
        elif field.name not in skipped.split():
            fields.append((field.name, msgspec.Raw, _NULL))
    return msgspec.defstruct(record.__name__, fields, kw_only=True, omit_defaults=True, gc=False)


_Tensor = _brief(TensorRecord, "role digest address", skipped="sums statistics surroundings")
_Tensors: Any = tuple[_Tensor, ...]  # type: ignore[valid-type]
_Begin = _brief(
    Begin,
    "name step rank parent module task thread train_step token",
    skipped="op time additional_info device_infos",
    tensors=_Tensors,
)
_End = _brief(End, "", skipped="op time device_infos", tensors=_Tensors)
_decode_begin, _decode_end, _decode_place = (
    msgspec.json.Decoder(kind).decode for kind in (_Begin, _End, Place | None)
)
_encode = msgspec.json.Encoder().encode


class Summariser:
    def __init__(self, file: InputFile, markers: Markers, load: Callable[[int], Operator]) -> None:
        self._read = FrameReader(file).read
        self._markers, self._named = markers, markers.variables
        self._load = load
        self._forms: dict[int, Operator] = {}

    def all_of(self, table: Table) -> Iterator[Summary]:
        """An operator that failed, is unfinished or is damaged is loaded whole."""
        for start, rows in table.batches():
            whole = (rows["status"] == _OK) & (rows["report"] == 0)
            columns = whole.tolist(), rows["begin"].tolist(), rows["end"].tolist()
            for index, (is_whole, begin, end) in enumerate(zip(*columns, strict=True), start):
                try:
                    found = self._summary(index, begin, end) if is_whole else None
                except (DamageError, ValueError, msgspec.DecodeError, RecursionError):
                    found = None
                yield found or Summary.of(self._load(index))

    def _summary(self, index: int, begin_at: int, end_at: int) -> Summary | None:
        begin, end = _decode_begin(self._read(begin_at)), _decode_end(self._read(end_at))
        inputs = self._take_values(begin.tensors)[0]
        changed, outputs, _ = self._take_values(end.tensors)
        name, step, parent, module = begin.name, begin.step, begin.parent, begin.module
        task, train_step, token = begin.task, begin.train_step, begin.token
        if self._markers.steps:
            train_step, token = self._markers.steps_of(index, begin.thread)
        call = xxh3_64_intdigest(_encode((begin.type, module, begin.arguments, inputs)))
        begin.name, begin.module, begin.step, begin.arguments = None, "", 0, _NULL
        begin.parent = begin.task = begin.thread = begin.train_step = begin.token = None
        form = xxh3_64_intdigest(_encode((begin, end)))
        if (like := self._forms.get(form)) is None:
            if (like := self._load(index)).damage:
                return None
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            self._forms[form] = like
        return Summary(  # by position, since keywords are slow enough to show
            like,
            index,
            name,
            step,
            begin.rank,
            parent if parent is None or parent < index else None,
            module,
            task,
            train_step,
            token,
            inputs,
            outputs,
            form,
            call,
            xxh3_64_intdigest(_encode((outputs, changed))),
        )

    def _take_values(self, tensors: Any) -> tuple[list[str], ...]:
        """The digests, by role. The records keep only whether they had a digest and data."""
        digests: tuple[list[str], ...] = [], [], []
        for tensor in tensors:
            digests[tensor.role].append(digest := tensor.digest)
            tensor.digest = digest and "-"
            if tensor.address:
                tensor.address = 1
            # A variable that was named late is known only by its place.
            place = _decode_place(tensor.place) if self._named else None
            named = place and place.buffer in self._named
            tensor.place = (place.buffer, place.offset) if place and named else _NULL
        return digests
