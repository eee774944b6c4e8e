"""Writing module calls as markers around their operators. They take no operator's index."""

from collections.abc import Callable, Sequence
from typing import Any

from adump.builders.recorder import Recorder
from adump.builders.torch.calls import MODULE_TYPE, LiveCall, failure, tensors_in
from adump.builders.torch.tensors import OperatorTensors
from adump.builders.torch.unseen import Unseen
from adump.model.info import TensorInfo
from adump.model.records import Status, TensorType
from adump.storage.records import Call, Return


class ModuleMarkers:
    def __init__(
        self,
        recorder: Recorder,
        tensors: OperatorTensors,
        unseen: Unseen,
        has_mode: Callable[[], bool],
    ) -> None:
        self._recorder = recorder
        self._tensors = tensors
        self._unseen = unseen
        self._has_mode = has_mode  # not inside an operator, where no others are recorded

    def wants(self, name: str) -> bool:
        """A call is recorded if the filters take all of the operators that it runs itself."""
        recorder = self._recorder
        possible = recorder.writes_markers and self._has_mode()
        return possible and not recorder.excluding(MODULE_TYPE, f"{name}/")

    def forward(
        self, call: LiveCall, module: Any, given: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        outputs, error = [], None
        try:
            inputs = tensors_in(given.items())
            self._began(call, [self._tensors.passed(*pair, TensorType.INPUT) for pair in inputs])
            result = run()
            results = tensors_in([("", result)])
            outputs = [self._tensors.passed(*pair, TensorType.OUTPUT) for pair in results]
            return result
        except BaseException as raised:
            error = failure(raised)
            raise
        finally:
            self._ended(call, outputs, error)
            error = None  # or its traceback and this frame would keep each other alive

    def _began(self, call: LiveCall, inputs: Sequence[TensorInfo]) -> None:
        parent, forward = call.parent, call.forward
        while parent and not parent.recorded:
            parent = parent.parent
        marker = Call(
            call.id,
            call.path,
            call.type,
            parent=parent.id if parent else None,
            backward=forward is not None,
            forward=forward.id if forward else None,
            thread=call.thread,
        )
        self._recorder.mark(marker, zip(inputs, range(len(inputs)), strict=True))
        self._unseen.note_changed(inputs, call.name)

    def _ended(
        self, call: LiveCall, outputs: Sequence[TensorInfo], error: BaseException | None
    ) -> None:
        marker = Return(call.id, Status.OK if error is None else Status.FAILED)
        self._recorder.mark(marker, zip(outputs, range(len(outputs)), strict=True))
        self._unseen.note_changed(outputs, call.name)

    backward_began = _began
    backward_ended = _ended
