"""Writes launches as records. A failure here stops the capture, and never the program."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from adump.builders.encoder import Encoder
from adump.builders.harmless import pass_on_interrupt, warn
from adump.builders.launch import Launch
from adump.builders.settings import Settings
from adump.builders.turns import Turns, Work
from adump.model import values
from adump.model.info import TensorInfo
from adump.model.records import DeviceInfo, ExceptionInfo, Status
from adump.storage import unrecorded
from adump.storage.container import BudgetSpent
from adump.storage.log import RecordTooLarge
from adump.storage.records import Begin, End, Marker, Report
from adump.storage.writer import Writer

_FAILURES = OSError, BudgetSpent, RecordTooLarge
_Write = Callable[[Sequence[TensorInfo]], None]


class Sink:
    """A launch's `begin` and `end` are each written once, however often they are asked for."""

    def __init__(self, writer: Writer, settings: Settings) -> None:
        self.writer = writer
        self.stopped = False
        self.paths = [writer.path.absolute()]  # where the file may be when it is closed
        self.turns = Turns(self._repair, threading.RLock())
        self._closed = False
        self._appending: tuple[Launch, Begin | End] | None = None
        self._max_bytes = settings.max_bytes
        self._encoder = Encoder(writer, settings)
        self._unrecorded: list[str] = []
        # Each takes a launch and its tensors. Methods would cost every operator two more calls.
        self.begin: Work = partial(self.turns.take, self._begin)
        self.end: Work = partial(self.turns.take, self._end)

    def report(
        self,
        operator: Launch | int,
        exception: ExceptionInfo,
        tensors: Sequence[TensorInfo],
        device_infos: tuple[DeviceInfo, ...],
        notes: tuple[str, ...],
    ) -> None:
        """Mark an operator that has begun as failed, and save its workspaces again."""

        def write(tensors: Sequence[TensorInfo]) -> None:
            index = operator.index if isinstance(operator, Launch) else operator
            if index is not None:
                saved = self._encoder.workspaces(tensors, self.stopped)
                report = Report(index, saved, None, Status.FAILED, exception, device_infos, notes)
                try:
                    self.writer.append(report)
                except RecordTooLarge as error:
                    self.writer.append(_shortened(report, error))

        self.turns.take(self._attempt, write, tensors)

    def attach(self, index: int, tensors: Sequence[TensorInfo], first_slot: int) -> None:
        """Add workspaces to an operator that has ended well."""

        def write(tensors: Sequence[TensorInfo]) -> None:
            saved = self._encoder.workspaces(tensors, self.stopped)
            for record in saved:
                record.slot += first_slot
            self.writer.append(Report(index, saved))

        if not self.stopped:
            self.turns.take(self._attempt, write, tensors)

    def mark(self, marker: Marker, tensors: Iterable[tuple[TensorInfo, int]]) -> None:
        def write(infos: Sequence[TensorInfo]) -> None:
            given = zip(infos, slots, strict=True)
            self.writer.append(self._encoder.marker(marker, given, self.writer.count))

        if not self.stopped:
            pairs = list(tensors)
            slots = [slot for _, slot in pairs]
            self.turns.take(self._attempt, write, [info for info, _ in pairs])

    def annotate(self, facts: Mapping[str, Any]) -> None:
        if not self.stopped:
            self.turns.take(self._attempt, lambda _: self.writer.annotate(facts))

    def unrecorded(self, what: str) -> None:
        def write(_: object) -> None:
            entries = unrecorded.extended(self._unrecorded, what)
            if entries != self._unrecorded:
                self.writer.annotate({unrecorded.KEY: entries})
                self._unrecorded = entries

        if not self.stopped:
            self.turns.take(self._attempt, write)

    def mark_incomplete(self, reason: str) -> None:
        if not self.stopped:
            self.turns.take(self._attempt, lambda _: self.writer.mark_incomplete(reason))

    def close(self) -> None:
        """Close the dump at once, even from a signal handler that has interrupted a write."""
        interrupted = self.turns.take_over()
        self.turns.take(self._finish)
        if not interrupted:
            self.writer.release()

    def _finish(self, *_: object) -> None:
        if not self._closed:
            try:
                self.writer.finish()
            except _FAILURES as error:
                pass_on_interrupt(error)
                if not (self.stopped or self._closed):
                    warn(
                        f"{self.writer.path} could not be closed ({self._reason(error)}). adump "
                        "reads it as it is, and `adump recover` makes it plain HDF5"
                    )
            self._warn_if_lost()
            self._closed = True
        self.writer.abandon()

    def _warn_if_lost(self) -> None:
        status = self.writer.status()
        if self._closed or any(_is_at(path, status) for path in self.paths):
            return
        if status.st_nlink:
            warn(f"{self.writer.path} was moved while it was written, and is no longer there")
        else:
            warn(f"{self.writer.path} was deleted while it was written, so the dump is lost")

    def _begin(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        if launch.index is None and not (self.stopped or self._closed):
            try:
                begin = self._encoder.begin(launch, tensors, self.writer.count)
                self._appending = launch, begin
                try:
                    self.writer.append(begin)
                except RecordTooLarge as error:
                    self.writer.append(_shortened(begin, error))
                launch.index = begin.op
                self._appending = None
            except _FAILURES as error:
                self._stop(error)

    def _end(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        if launch.index is not None and not (launch.ended or self._closed):
            stopped = self.stopped
            try:
                end = self._encoder.end(launch, tensors, stopped)
                self._appending = launch, end
                try:
                    self.writer.append(end)
                except RecordTooLarge as error:
                    self.writer.append(_shortened(end, error))
                launch.ended = True
                self._appending = None
            except _FAILURES as error:
                self._stop(error)
                if not stopped:  # it may fit without its data
                    self._end(launch, tensors)

    def _attempt(self, write: _Write, tensors: Sequence[TensorInfo]) -> None:
        try:
            if not self._closed:
                write(tensors)
        except _FAILURES as error:
            self._stop(error)

    def _repair(self) -> None:
        def recover(_: object) -> None:
            last = self.writer.recover()
            if self._appending and self._appending[1] is last:
                launch, record = self._appending
                launch.index, launch.ended = record.op, isinstance(record, End)
            self._appending = None

        self._attempt(recover, ())

    def _stop(self, error: Exception) -> None:
        pass_on_interrupt(error)  # TimeoutError is an OSError
        if self._closed:
            return
        first, self._appending = not self.stopped, None
        reason = f"capture stopped at op {self.writer.count}: {self._reason(error)}"
        self.writer.stop(reason, broken=isinstance(error, OSError))
        self.stopped = True
        if first:
            warn(f"{self.writer.path} is incomplete: {reason}. The program goes on")

    def _reason(self, error: Exception) -> str:
        if isinstance(error, BudgetSpent):
            return f"its budget of max_bytes={self._max_bytes} is spent"
        return getattr(error, "strerror", None) or str(error)


def _is_at(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except OSError as error:
        pass_on_interrupt(error)
        return False


def _shortened(record: Begin | End, error: RecordTooLarge) -> Begin | End:
    """Drop the parts of a record that can make it too large."""
    record.device_infos = tuple(replace(info, data=None) for info in record.device_infos)
    record.notes += (f"arguments and other details were not stored: {error}",)
    if isinstance(record, Begin):
        lost = dict.fromkeys(record.arguments or (), values.Opaque("too large"))
        record.arguments, record.additional_info = values.encode_all(lost), None
    return record
