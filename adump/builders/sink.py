"""Writes launches as records. A failure here stops the capture, and never the program."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from adump.builders.encoder import Encoder
from adump.builders.launch import Launch
from adump.builders.settings import Settings
from adump.model import values
from adump.model.errors import warn
from adump.model.info import TensorInfo
from adump.model.records import DeviceInfo, ExceptionInfo, Status
from adump.storage import unrecorded
from adump.storage.container import BudgetSpent
from adump.storage.log import RecordTooLarge
from adump.storage.records import Begin, End, Marker, Report
from adump.storage.writer import Writer


class Sink:
    def __init__(self, writer: Writer, settings: Settings) -> None:
        self.writer = writer
        self.stopped = False
        self._closed = False
        self._lock = threading.RLock()
        self._max_bytes = settings.max_bytes
        self._encoder = Encoder(writer, settings)
        self._unrecorded: list[str] = []

    def begin(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        if not self.stopped:
            self._guarded(self._begin, launch, tensors)

    def end(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        # If this record exceeds `max_bytes`, it is written again without its data.
        if launch.index is not None and not self._guarded(self._end, launch, tensors):
            self._guarded(self._end, launch, tensors)

    def report(
        self,
        index: int,
        exception: ExceptionInfo,
        tensors: Iterable[TensorInfo],
        device_infos: tuple[DeviceInfo, ...],
        notes: tuple[str, ...],
    ) -> None:
        """Mark an operator that is already written as failed, and save its workspaces again."""

        def write() -> None:
            saved = self._encoder.workspaces(tensors, self.stopped)
            self._append(Report(index, saved, None, Status.FAILED, exception, device_infos, notes))

        self._guarded(write)

    def mark(self, marker: Marker, tensors: Iterable[tuple[TensorInfo, int]]) -> None:
        def write() -> None:
            self.writer.append(self._encoder.marker(marker, tensors, self.writer.count))

        if not self.stopped:
            self._guarded(write)

    def annotate(self, facts: Mapping[str, Any]) -> None:
        if not self.stopped:
            self._guarded(self.writer.annotate, facts)

    def unrecorded(self, what: str) -> None:
        with self._lock:
            entries = unrecorded.extended(self._unrecorded, what)
            if entries != self._unrecorded:
                self._unrecorded = entries
                self.annotate({unrecorded.KEY: entries})

    def close(self) -> None:
        with self._lock:
            try:
                if not self._closed:
                    self._closed = True
                    self.writer.close()
            except (OSError, BudgetSpent) as error:
                if not self.stopped:
                    warn(
                        f"{self.writer.path} could not be closed ({self._reason(error)}). adump "
                        "reads it as it is, and `adump recover` makes it plain HDF5"
                    )

    def _guarded(self, write: Callable[..., None], *arguments: Any) -> bool:
        with self._lock:
            try:
                if not self._closed:
                    write(*arguments)
                return True
            except (OSError, BudgetSpent, RecordTooLarge) as error:
                first, self.stopped = not self.stopped, True
                reason = f"capture stopped at op {self.writer.count}: {self._reason(error)}"
                self.writer.stop(reason, broken=isinstance(error, OSError))
        if first:
            warn(f"{self.writer.path} is incomplete: {reason}. The program goes on")
        return False

    def _reason(self, error: Exception) -> str:
        if isinstance(error, BudgetSpent):
            return f"its budget of max_bytes={self._max_bytes} is spent"
        return getattr(error, "strerror", None) or str(error)

    def _begin(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        begin = self._encoder.begin(launch, tensors, self.writer.count)
        self._append(begin)
        launch.index = begin.op

    def _end(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        self._append(self._encoder.end(launch, tensors, self.stopped))

    def _append(self, record: Begin | End) -> None:
        try:
            self.writer.append(record)
        except RecordTooLarge as error:
            record.device_infos = tuple(replace(info, data=None) for info in record.device_infos)
            record.notes += (f"arguments and other details were not stored: {error}",)
            if isinstance(record, Begin):
                lost = dict.fromkeys(record.arguments or (), values.Opaque("too large"))
                record.arguments, record.additional_info = values.encode_all(lost), None
            self.writer.append(record)
