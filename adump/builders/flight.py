"""The flight recorder: copies of the last operators, written only when something goes wrong."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from adump.builders.harmless import pass_on_interrupt
from adump.builders.holding import copied, described, held_bytes
from adump.builders.launch import READ_LATE, Launch
from adump.builders.sink import Sink
from adump.builders.turns import Turns
from adump.model.info import Keep, TensorInfo
from adump.model.records import TensorType
from adump.model.statistics import count_nonfinite
from adump.model.tensor import Tensor

_TOO_LARGE = "not kept: it is past the flight recorder's memory cap"


@dataclass(slots=True)
class _Held:
    launch: Launch
    before: list[TensorInfo]
    after: list[TensorInfo] | None = None
    size: int = 0
    triggers: bool = False


class FlightRecorder:
    def __init__(self, sink: Sink, last: int, memory: int) -> None:
        self._sink = sink
        self._last = last
        self._memory = memory
        self.turns = Turns(self._count_bytes, sink.turns.lock)
        self._running: dict[Launch, _Held] = {}
        self._finished: OrderedDict[Launch, _Held] = OrderedDict()
        self._size = 0
        self._triggered: set[tuple[str, str]] = set()  # the type and name of each that did

    def begin(self, launch: Launch) -> None:
        self.turns.take(self._begin, launch, launch.tensors)

    def end(self, launch: Launch) -> None:
        self.turns.take(self._end, launch, launch.tensors)

    def write(self) -> None:
        """Write everything held, in the order in which it began."""
        self.turns.take(self._write)

    def _begin(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        held = _Held(launch, [])
        for info in tensors:
            is_input = info.type is TensorType.INPUT
            held.before.append(self._hold(held, info) if is_input else described(info, ""))
        self._running[launch] = held

    def _end(self, launch: Launch, tensors: Sequence[TensorInfo]) -> None:
        held = self._running.get(launch)
        if held is None:
            return
        if launch.index is None and launch not in self._finished:
            while len(self._finished) >= self._last:
                self._drop_oldest()
            if launch.exception or held.triggers or self._triggers_write(held, tensors):
                self._write()
            else:
                self._keep(held, tensors)
        if launch not in self._finished:  # so `_write` has saved its inputs
            self._sink.end(launch, tensors)
            self._size -= held.size
        del self._running[launch]

    def _keep(self, held: _Held, tensors: Sequence[TensorInfo]) -> None:
        held.before = [_detached(info) for info in held.before]
        inputs_before, after = iter(held.before), []
        for info in tensors:
            before = next(inputs_before, info)
            same = info.type is TensorType.INPUT and _unchanged(before, info)
            after.append(before if same else _detached(self._hold(held, info)))
        held.after = after
        self._finished[held.launch] = held

    def _write(self, *_: object) -> None:
        everything = self._running | self._finished
        for launch in sorted(everything, key=lambda launch: launch.order):
            held = everything[launch]
            copied_all = all(isinstance(info.tensor, Tensor) for info in held.before)
            if not copied_all and READ_LATE not in launch.notes:
                launch.notes += (READ_LATE,)  # too large to have been copied
            self._sink.begin(launch, held.before)
            if held.after is not None:
                self._sink.end(launch, held.after)
        self._finished.clear()
        self._count_bytes()

    def _count_bytes(self) -> None:
        self._size = sum(held.size for held in (self._running | self._finished).values())

    def _drop_oldest(self) -> None:
        self._size -= self._finished.popitem(last=False)[1].size

    def _hold(self, held: _Held, info: TensorInfo) -> TensorInfo:
        """A copy of the tensor if it fits under the memory cap, and otherwise the live tensor."""
        if info.details and info.details.keep is Keep.SHAPE:
            return described(info, "")
        size = held_bytes(bare := described(info, "")) + bare.tensor.nbytes
        if size <= self._memory:
            while self._finished and self._size + size > self._memory:
                self._drop_oldest()
        if self._size + size > self._memory:
            return info
        held.size += size
        self._size += size
        return copied(info)

    def _triggers_write(self, held: _Held, tensors: Sequence[TensorInfo]) -> bool:
        """Whether this is the run's first NaN or infinity, or the first that this operator made.

        Without the second rule, a harmless -inf in a mask would be the only trigger.
        """
        launch = held.launch
        key = launch.info.type, launch.info.name
        outputs = [info for info in tensors if info.type is TensorType.OUTPUT]
        found = _nonfinite(outputs or [i for i in tensors if i.type is TensorType.INPUT])
        if not found or key in self._triggered:
            return False
        received = _nonfinite([info for info in held.before if info.type is TensorType.INPUT])
        if self._triggered and found <= received:
            return False
        held.triggers = True
        self._triggered.add(key)
        return True


def _detached(info: TensorInfo) -> TensorInfo:
    """`info` if it holds a copy, and otherwise only a description of the live tensor."""
    return info if isinstance(info.tensor, Tensor) else described(info, _TOO_LARGE)


def _nonfinite(infos: list[TensorInfo]) -> int:
    """2 if any of the tensors holds a NaN, 1 if any holds an infinity, else 0."""
    worst = 0
    for info in infos:
        if info.details and info.details.keep is Keep.SHAPE:
            continue
        try:
            nan, infinite = count_nonfinite(Tensor.of(info.tensor).blocks())
        except Exception as error:  # it cannot be read, which is noted if it is ever written
            pass_on_interrupt(error)
            continue
        worst = max(worst, 2 if nan else 1 if infinite else 0)
    return worst


def _unchanged(before: TensorInfo, now: TensorInfo) -> bool:
    if not before.tensor.has_data:
        return True
    return bool(before.tensor.numpy().tobytes() == Tensor.of(now.tensor).numpy().tobytes())
