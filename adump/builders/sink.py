"""Writes launches as records. A failure here stops the capture, and never the program."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adump.builders.holding import described
from adump.builders.launch import Launch
from adump.builders.settings import Mode, Settings, Sides
from adump.model import adapters, values
from adump.model.digests import small_digest
from adump.model.dtypes import DType
from adump.model.errors import warn
from adump.model.info import Keep, TensorInfo
from adump.model.limits import MAX_RANK
from adump.model.records import DeviceInfo, ExceptionInfo, Status, TensorType
from adump.model.tensor import Tensor
from adump.storage.container import BudgetSpent
from adump.storage.log import RecordTooLarge
from adump.storage.records import Begin, End, Report, TensorRecord
from adump.storage.writer import Writer, describe_storage

# Looking up an enum's member, or one of NumPy's, is slow enough to show on the capture path.
_DATA, _SHAPE = Keep.DATA, Keep.SHAPE
_OK, _WORKSPACE, _ARRAY = Status.OK, TensorType.WORKSPACE, np.ndarray
_LEAST_FIRST = [Keep.SHAPE, Keep.DIGEST, Keep.STATISTICS, Keep.DATA]


class Sink:
    def __init__(self, writer: Writer, settings: Settings) -> None:
        self.writer = writer
        self.stopped = False
        self._closed = False
        self._lock = threading.RLock()
        self._max_bytes = settings.max_bytes
        most = Keep.STATISTICS if settings.mode is Mode.STATISTICS else Keep.DATA
        self._keep_inputs = Keep.DIGEST if settings.tensors is Sides.OUTPUTS else most
        self._keep_outputs = Keep.DIGEST if settings.tensors is Sides.INPUTS else most
        # Small contiguous arrays of these dtypes take the fast path, unless `max_bytes` is set.
        self._plain: dict[DType, str] = {}
        self._store_small = writer.blobs.store_small
        self._small_limit = writer.blobs.small_limit if settings.max_bytes is None else 0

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
            workspaces = (info for info in tensors if info.type is TensorType.WORKSPACE)
            keep = _SHAPE if self.stopped else self._keep_outputs
            saved = [self._tensor(info, slot, keep) for slot, info in enumerate(workspaces)]
            self._append(Report(index, saved, None, Status.FAILED, exception, device_infos, notes))

        self._guarded(write)

    def annotate(self, facts: Mapping[str, Any]) -> None:
        if not self.stopped:
            self._guarded(self.writer.annotate, facts)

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
        info, slots, saved, inputs = launch.info, [0, 0, 0], [], []
        for tensor in tensors:
            role = tensor.type
            record = self._tensor(tensor, slots[role], _SHAPE if role else self._keep_inputs)
            slots[role] += 1
            saved.append(record)
            if not role:
                inputs.append(record)
        begin = Begin(
            self.writer.count,
            info.type,
            info.name,
            saved,
            launch.start,
            launch.step,
            launch.parent.index if launch.parent else None,
            info.task,
            info.aging,
            launch.thread,
            launch.call_site,
            None,
            dict(info.additional_info) if info.additional_info else None,
            launch.device_infos,
        )
        if info.arguments:
            begin.arguments = values.encode_all(info.arguments)
            begin.notes = tuple(
                f"argument {name!r} was not stored: {data['$opaque']}"
                for name, data in begin.arguments.items()
                if type(data) is dict and "$opaque" in data
            )
        if details := info.details:
            begin.module, begin.precision = details.module, details.precision
            begin.context = values.encode_all(details.context or {}) or None
            begin.notes += details.notes
        self._append(begin)
        launch.index, launch.saved = begin.op, inputs
        if slots[_WORKSPACE]:
            launch.has_scratch = True

    def _end(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        assert launch.index is not None
        keep = _SHAPE if self.stopped else self._keep_outputs
        slots, saved = [0, 0, 0], []
        for position, tensor in enumerate(tensors):
            role = tensor.type
            slot = slots[role]
            slots[role] = slot + 1
            if role:
                record = self._tensor(tensor, slot, keep)
                record.poisoned = position in launch.poisoned
                saved.append(record)
                continue
            before, value = launch.saved[slot], tensor.tensor
            small = type(value) is _ARRAY and value.nbytes < self._small_limit
            if small and not before.strides and small_digest(value.tobytes()) == before.digest:
                continue
            only_shown = tensor.details is not None and tensor.details.keep is Keep.DIGEST  # a view
            if before.digest and not (self.stopped or only_shown):
                # Storing unchanged data costs a digest and no space, if it was stored before.
                again = _DATA if keep is self._keep_inputs is _DATA else Keep.DIGEST
                record = self._tensor(tensor, slot, again)
                if record.digest != before.digest:
                    saved.append(record if again is keep else self._tensor(tensor, slot, keep))
        end = End(launch.index, saved, launch.end, _OK, None, (), launch.notes)
        if launch.unstored:
            end.unstored = launch.unstored
            end.notes += tuple(f"a result was not stored: {part}" for part in launch.unstored)
        if launch.exception:
            end.status, end.exception = Status.FAILED, launch.exception
            end.device_infos = launch.buffers_after()
        self._append(end)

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

    def _tensor(self, info: TensorInfo, slot: int, keep: Keep) -> TensorRecord:
        value = info.tensor
        if (
            type(value) is _ARRAY
            and (name := self._plain.get(value.dtype))
            and info.details is None
            and (keep is _SHAPE or (keep is _DATA and value.nbytes < self._small_limit))
            and value.flags.c_contiguous
            and value.ndim <= MAX_RANK
        ):
            record = TensorRecord(
                info.type, slot, name, value.shape, info.name, info.address_type, info.args_offset
            )
            if keep is _DATA:
                self._store_small(record, value.tobytes())
            return record
        try:
            return self._any_tensor(info, slot, keep)
        except (OSError, BudgetSpent):
            raise
        except Exception as error:  # a framework may raise anything about a tensor of its own
            return self._any_tensor(described(info, f"not stored: {error}"), slot, _SHAPE)

    def _any_tensor(self, info: TensorInfo, slot: int, keep: Keep) -> TensorRecord:
        value, details = info.tensor, info.details
        keep = min(keep, details.keep, key=_LEAST_FIRST.index) if details else keep
        memory_strides = None
        if isinstance(value, Tensor):
            tensor = value.stored or value
        elif keep is _SHAPE:
            tensor = described(info, "").tensor
        else:
            array = adapters.to_numpy(value)
            tensor = Tensor.of(array, device=adapters.adapter_for(value).describe(value)[2])
            memory_strides = None if array.flags.c_contiguous else array.strides
            if not tensor.big_endian:
                self._plain[array.dtype] = tensor.dtype_name
        record = TensorRecord(
            info.type,
            slot,
            tensor.dtype_name,
            tensor.shape,
            info.name,
            info.address_type,
            info.args_offset,
            memory_strides=memory_strides,
            device=tensor.device,
            layout=tensor.layout,
            note=tensor.note,
        )
        if details:
            record.axes, record.batch = details.axes, details.batch
            record.layout = details.layout or record.layout
            record.attrs = values.encode_all(details.attrs or {}) or None
            record.device = details.device or record.device
            record.note = record.note or details.note
        if keep is _DATA and tensor.has_data:
            self.writer.store(record, tensor)
        elif keep is not _SHAPE:
            describe_storage(record, tensor)
            record.digest = tensor.content_digest()
            record.statistics = tensor.statistics() if keep is Keep.STATISTICS else None
        return record
