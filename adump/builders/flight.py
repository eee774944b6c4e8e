"""The flight recorder: copies of the last operators, written only when something goes wrong."""

import threading
from collections import deque
from dataclasses import dataclass

from adump.builders.holding import copied, described, held_bytes
from adump.builders.launch import READ_LATE, Launch
from adump.builders.sink import Sink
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


class FlightRecorder:
    def __init__(self, sink: Sink, last: int, memory: int) -> None:
        self._sink = sink
        self._last = last
        self._memory = memory
        self._lock = threading.RLock()
        self._running: dict[Launch, _Held] = {}
        self._finished: deque[_Held] = deque()
        self._size = 0
        self._triggered: set[tuple[str, str]] = set()  # the type and name of each that did

    def begin(self, launch: Launch) -> None:
        with self._lock:
            held = self._running[launch] = _Held(launch, [])
            for info in launch.tensors:
                is_input = info.type is TensorType.INPUT
                held.before.append(self._hold(held, info) if is_input else described(info, ""))

    def end(self, launch: Launch) -> None:
        with self._lock:
            held = self._running.pop(launch)
            if launch.index is not None:  # `write` saved its inputs while it was running
                self._size -= held.size
                self._sink.end(launch, launch.tensors)
                return
            self._finished.append(held)
            while len(self._finished) > self._last:
                self._size -= self._finished.popleft().size
            if launch.exception or self._triggers_write(held):
                held.after = list(launch.tensors)
                self.write()
                return
            self._finished.pop()  # so that making room cannot drop the newest
            held.before = [_detached(info) for info in held.before]
            inputs_before = iter(held.before)
            held.after = []
            for info in launch.tensors:
                before = next(inputs_before, info)
                same = info.type is TensorType.INPUT and _unchanged(before, info)
                held.after.append(before if same else _detached(self._hold(held, info)))
            self._finished.append(held)

    def write(self) -> None:
        """Write everything held, in the order in which it began."""
        with self._lock:
            waiting = [held for held in self._running.values() if held.launch.index is None]
            for held in sorted([*self._finished, *waiting], key=lambda held: held.launch.order):
                if not all(isinstance(info.tensor, Tensor) for info in held.before):
                    held.launch.notes += (READ_LATE,)  # too large to have been copied
                self._sink.begin(held.launch, held.before)
                if held.after is not None:
                    self._sink.end(held.launch, held.after)
            self._finished.clear()
            self._size = sum(held.size for held in self._running.values())

    def _hold(self, held: _Held, info: TensorInfo) -> TensorInfo:
        """A copy of the tensor if it fits under the memory cap, and otherwise the live tensor."""
        if info.details and info.details.keep is Keep.SHAPE:
            return described(info, "")
        size = held_bytes(bare := described(info, "")) + bare.tensor.nbytes
        if size <= self._memory:
            while self._finished and self._size + size > self._memory:
                self._size -= self._finished.popleft().size
        if self._size + size > self._memory:
            return info
        held.size += size
        self._size += size
        return copied(info)

    def _triggers_write(self, held: _Held) -> bool:
        """Whether this is the run's first NaN or infinity, or the first that this operator made.

        Without the second rule, a harmless -inf in a mask would be the only trigger.
        """
        launch = held.launch
        key = launch.info.type, launch.info.name
        outputs = [info for info in launch.tensors if info.type is TensorType.OUTPUT]
        found = _nonfinite(outputs or [i for i in launch.tensors if i.type is TensorType.INPUT])
        if not found or key in self._triggered:
            return False
        received = _nonfinite([info for info in held.before if info.type is TensorType.INPUT])
        if self._triggered and found <= received:
            return False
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
        except Exception:  # it cannot be read, and will be noted as such if it is ever written
            continue
        worst = max(worst, 2 if nan else 1 if infinite else 0)
    return worst


def _unchanged(before: TensorInfo, now: TensorInfo) -> bool:
    if not before.tensor.has_data:
        return True
    return bool(before.tensor.numpy().tobytes() == Tensor.of(now.tensor).numpy().tobytes())
