"""Turning a launch and its live tensors into records. Their data is stored on the way."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from adump.builders import buffers
from adump.builders.harmless import pass_on_interrupt
from adump.builders.holding import described
from adump.builders.launch import Launch
from adump.builders.settings import Mode, Settings, Sides
from adump.model import adapters, values
from adump.model.blocks import Shape, c_strides, dense_strides, memory_order
from adump.model.digests import small_digest
from adump.model.dtypes import Array, DType
from adump.model.info import Keep, TensorDetails, TensorInfo
from adump.model.limits import MAX_RANK
from adump.model.location import Spot
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor
from adump.storage.container import BudgetSpent
from adump.storage.records import Begin, End, Marker, TensorRecord
from adump.storage.writer import Writer, describe_storage

# Looking up an enum's member, or one of NumPy's, is slow enough to show on the capture path.
_DATA, _STATISTICS, _SHAPE = Keep.DATA, Keep.STATISTICS, Keep.SHAPE
_OK, _WORKSPACE, _ARRAY = Status.OK, TensorType.WORKSPACE, np.ndarray
_LEAST_FIRST = [Keep.SHAPE, Keep.DIGEST, Keep.STATISTICS, Keep.DATA]
# The surroundings of a tensor with gaps may take this much, and this many times its own size.
_SURROUNDINGS_BYTES, _SURROUNDINGS_SHARE = 1 << 16, 4


class Encoder:
    def __init__(self, writer: Writer, settings: Settings) -> None:
        self._writer = writer
        most = Keep.STATISTICS if settings.mode is Mode.STATISTICS else Keep.DATA
        self._keep_inputs = Keep.DIGEST if settings.tensors is Sides.OUTPUTS else most
        self._keep_outputs = Keep.DIGEST if settings.tensors is Sides.INPUTS else most
        self._live = settings.mode in (Mode.FULL, Mode.STATISTICS)  # tensors are as their spots say
        # Small contiguous arrays of these dtypes take the fast path, unless `max_bytes` is set.
        self._plain: dict[DType, str] = {}
        self._store_small = writer.blobs.store_small
        self._small_limit = writer.blobs.small_limit if settings.max_bytes is None else 0

    def begin(self, launch: Launch, tensors: Sequence[TensorInfo], index: int) -> Begin:
        info, slots, saved, inputs = launch.info, [0, 0, 0], [], []
        for tensor in tensors:
            role = tensor.type
            record = self._tensor(tensor, slots[role], _SHAPE if role else self._keep_inputs)
            slots[role] += 1
            if spot := tensor.spot:
                self._place(record, spot)
                if record.address is not None and spot.location.strides and not launch.placed:
                    record.surroundings = self._surroundings(spot)
            saved.append(record)
            if not role:
                inputs.append(record)
        begin = Begin(
            index,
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
        begin.train_step, begin.token = launch.train_step, launch.token_number
        if info.arguments:
            begin.arguments = values.encode_all(info.arguments)
            for name, data in begin.arguments.items():
                if type(data) is dict and "$opaque" in data:
                    begin.notes += (f"argument {name!r} was not stored: {data['$opaque']}",)
        if details := info.details:
            begin.module, begin.precision = details.module, details.precision
            begin.context = values.encode_all(details.context or {}) or None
            begin.notes += details.notes
        launch.saved = inputs
        if slots[_WORKSPACE]:
            launch.has_scratch = True
        return begin

    def end(self, launch: Launch, tensors: Sequence[TensorInfo], stopped: bool) -> End:
        """Once the capture has `stopped`, outputs are only described."""
        assert launch.index is not None
        keep = _SHAPE if stopped else self._keep_outputs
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
            fixed = only_shown or not adapters.adapter_for(value).can_change(value)
            if before.digest and not (stopped or fixed):
                # Storing unchanged data costs a digest and no space, if it was stored before.
                again = _DATA if keep is self._keep_inputs is _DATA else Keep.DIGEST
                record = self._tensor(tensor, slot, again)
                if record.digest != before.digest:
                    saved.append(record if again is keep else self._tensor(tensor, slot, keep))
        if launch.followed:
            self._place_results(launch, tensors, saved)
        end = End(launch.index, saved, launch.end, _OK, None, (), launch.notes)
        if launch.unstored:
            end.unstored = launch.unstored
            end.notes += tuple(f"a result was not stored: {part}" for part in launch.unstored)
        if launch.exception:
            end.status, end.exception = Status.FAILED, launch.exception
            end.device_infos = launch.buffers_after()
        return end

    def marker(self, marker: Marker, tensors: Iterable[tuple[TensorInfo, int]], op: int) -> Marker:
        """Complete a marker with the `tensors`, each in its slot, before operator `op`."""
        full = self._keep_inputs is self._keep_outputs is _DATA
        marker.op = op
        marker.tensors = []
        for info, slot in tensors:
            record = self._tensor(info, slot, _DATA if full else Keep.DIGEST)
            if info.spot:
                self._place(record, info.spot)
            marker.tensors.append(record)
        return marker

    def workspaces(self, tensors: Iterable[TensorInfo], stopped: bool) -> list[TensorRecord]:
        keep = _SHAPE if stopped else self._keep_outputs
        found = (info for info in tensors if info.type is _WORKSPACE)
        return [self._tensor(info, slot, keep) for slot, info in enumerate(found)]

    def _place(self, record: TensorRecord, spot: Spot) -> None:
        spot.buffer.recorded = True
        if self._live and not spot.past:
            record.place = buffers.checked_place(spot, record.digest)
        else:
            record.place = buffers.unchecked_place(spot)
        record.memory_strides, record.variable = spot.location.strides, spot.variable

    def _place_results(
        self, launch: Launch, tensors: Sequence[TensorInfo], saved: list[TensorRecord]
    ) -> None:
        """Place the outputs and the changed inputs. Only now is it known which inputs changed."""
        by_role: tuple[list[TensorInfo], ...] = ([], [], [])
        for info in tensors:
            by_role[info.type].append(info)
        placed = []
        for record in saved:
            info = by_role[record.role][record.slot]
            if info.spot:
                if self._live and not record.role:  # the kernel may have resized it
                    buffers.relocate(info.spot, info.tensor)
                placed.append((record, info.spot))
        results = [spot for record, spot in placed if record.role]
        for record, spot in placed:
            if not record.role and self._live:
                buffers.write_in_place(spot, results, launch.order)
        for record, spot in placed:
            self._place(record, spot)

    def _surroundings(self, spot: Spot) -> TensorRecord | None:
        """The bytes that a kernel which ignores an input's strides would read instead."""
        at = spot.location
        if at.packed or not (at.on_host and self._live):
            return None
        most = _SURROUNDINGS_BYTES + _SURROUNDINGS_SHARE * at.nbytes
        stop = min(max(at.stop, at.offset + at.nbytes), at.size, at.start + most)
        data = np.frombuffer(buffers.memory(at, at.start, stop), np.uint8)
        return self._tensor(TensorInfo(data, TensorType.INPUT), 0, _DATA)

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
            pass_on_interrupt(error)
            return self._any_tensor(described(info, f"not stored: {error}"), slot, _SHAPE)

    def _any_tensor(self, info: TensorInfo, slot: int, keep: Keep) -> TensorRecord:
        value, details = info.tensor, info.details
        if details and _LEAST_FIRST.index(details.keep) < _LEAST_FIRST.index(keep):
            keep = details.keep
        memory_strides = None
        if isinstance(value, Tensor):
            tensor = value.stored or value
        elif keep is _SHAPE:
            tensor = described(info, "").tensor
        else:
            array = adapters.to_numpy(value)
            device = adapters.adapter_for(value).describe(value)[2]
            if record := self._small_tensor(info, slot, keep, array, device):
                return record
            tensor = Tensor.of(array, device=device)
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
            _add_details(record, details)
        if keep is _DATA and tensor.has_data:
            self._writer.store(record, tensor)
        elif keep is not _SHAPE:
            describe_storage(record, tensor)
            record.digest = tensor.content_digest()
            record.statistics = tensor.statistics() if keep is Keep.STATISTICS else None
        return record

    def _small_tensor(
        self, info: TensorInfo, slot: int, keep: Keep, array: Array, device: str
    ) -> TensorRecord | None:
        """The fast path for a framework's tensor, given its values; None where it is not taken."""
        name = self._plain.get(array.dtype)
        small = array.nbytes < self._small_limit and array.ndim <= MAX_RANK
        if not (name and small) or keep is _STATISTICS:
            return None
        record = TensorRecord(
            info.type, slot, name, array.shape, info.name, info.address_type, info.args_offset
        )
        record.device = device
        if not array.flags.c_contiguous:
            if 0 in array.strides:  # it is broadcast
                return None
            record.memory_strides = array.strides
            order, record.strides = _arrangement(array.shape, array.strides)
            array = array.transpose(order)
        if info.details:
            _add_details(record, info.details)
        if keep is _DATA:
            self._store_small(record, array.tobytes())
        else:
            record.digest = small_digest(array.tobytes())
        return record


@lru_cache(maxsize=1 << 12)
def _arrangement(shape: Shape, strides: Shape) -> tuple[Shape, Shape | None]:
    """The order in which a strided array's axes are stored, and the strides of its record."""
    dense = dense_strides(shape, strides)
    return memory_order(dense), None if dense == c_strides(shape) else dense


def _add_details(record: TensorRecord, details: TensorDetails) -> None:
    record.axes, record.batch = details.axes, details.batch
    record.layout = details.layout or record.layout
    record.attrs = values.encode_all(details.attrs) if details.attrs else None
    record.device = details.device or record.device
    record.note = record.note or details.note
