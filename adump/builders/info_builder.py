"""A builder that describes one kernel launch step by step."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from adump.model import adapters, dtypes
from adump.model.errors import invalid
from adump.model.info import OperatorDetails, OperatorInfo, TensorDetails, TensorInfo
from adump.model.limits import MAX_RANK
from adump.model.records import NO_ID, AddressType, DeviceInfo, Layout, Task, TensorType
from adump.model.validation import integer, member, text, uint32

_UINT64_MAX = 2**64 - 1
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class OperatorInfoBuilder:
    """Builds an `OperatorInfo`. Every method chains, and a built record never changes.

    The exception registry drops the oldest aging operators when full, and others when cleared.
    """

    __slots__ = ("_additional", "_aging", "_attrs", "_buffers", "_device_infos", "_name",
                 "_precision", "_task", "_tensors", "_type")  # fmt: skip

    def __init__(self, op_type: str, op_name: str, aging: bool = True) -> None:
        self._type = text("the operator's type", op_type)
        self._name = text("the operator's name", op_name)
        self._aging = bool(aging)
        self._task: Task | None = None
        self._tensors: list[TensorInfo] = []
        self._device_infos: dict[str, DeviceInfo] = {}
        self._buffers: dict[str, memoryview] = {}
        self._additional: dict[str, str] = {}
        self._attrs: dict[str, Any] = {}
        self._precision = ""

    def task(self, device_id: int, task_id: int, stream_id: int, context_id: int = NO_ID) -> Self:
        """The ids by which the device will report an exception."""
        self._task = Task(
            uint32("device_id", device_id),
            uint32("task_id", task_id),
            uint32("stream_id", stream_id),
            uint32("context_id", context_id),
        )
        return self

    def tensor(
        self,
        tensor: Any,
        tensor_type: TensorType,
        address_type: AddressType = AddressType.TRADITIONAL,
        args_offset: int = 0,
        *,
        name: str = "",
        axes: Sequence[str] = (),
        layout: Layout | None = None,
    ) -> Self:
        """Add a tensor. It is held by reference, and read when the operator is recorded."""
        if type(tensor) is not np.ndarray or tensor.ndim > MAX_RANK:
            _check_tensor(tensor)
        if type(tensor_type) is not TensorType:
            tensor_type = member("the tensor's type", tensor_type, TensorType)
        if type(address_type) is not AddressType:
            address_type = member("address_type", address_type, AddressType)
        details = None
        if axes or layout:
            if layout is not None and not isinstance(layout, Layout):
                raise invalid("layout", layout, "an adump.Layout")
            details = TensorDetails(tuple(text("an axis name", axis) for axis in axes), layout)
        if args_offset or type(name) is not str or type(args_offset) is not int:
            args_offset, name = uint32("args_offset", args_offset), text("the tensor's name", name)
        self._tensors.append(
            TensorInfo(tensor, tensor_type, name, address_type, args_offset, details)
        )
        return self

    def attr(self, name: str, value: Any) -> Self:
        """Add a non-tensor argument, which a reference receives by name."""
        self._attrs[text("an attribute's name", name)] = value
        return self

    def additional_info(self, name: str, value: str) -> Self:
        """Add free text, such as a tiling key. A name given again replaces its text."""
        self._additional[text("an additional info's name", name)] = text(name, value)
        return self

    def device_info(self, name: str, address: Any, length: int | None = None) -> Self:
        """Add a range of memory. A name given again replaces its range.

        A bare `address` is only recorded. Pass a host buffer in its place to have the content
        saved at launch, and again after an exception.
        """
        self._buffers.pop(text("a device info's name", name), None)
        if isinstance(address, bytes | bytearray | memoryview | np.ndarray):
            buffer = np.frombuffer(memoryview(address).cast("B"), np.uint8)  # type: ignore[arg-type]
            length = buffer.size if length is None else integer("length", length, 0, buffer.size)
            self._buffers[name], address = buffer[:length].data, buffer.ctypes.data
        address = integer("address", address, 0, _UINT64_MAX)
        self._device_infos[name] = DeviceInfo(name, address, integer("length", length, 0))
        return self

    def precision(self, name: str) -> Self:
        """Declare that the kernel computes in a lower precision, such as "tf32", on purpose."""
        self._precision = dtypes.precision(text("precision", name)).name
        return self

    def build(self) -> OperatorInfo:
        details = None
        if self._precision or self._buffers:
            details = OperatorDetails(self._precision, buffers=dict(self._buffers))
        return OperatorInfo(
            self._type,
            self._name,
            self._aging,
            self._task,
            tuple(self._tensors),
            tuple(self._device_infos.values()),
            MappingProxyType(dict(self._additional)) if self._additional else _NOTHING,
            MappingProxyType(dict(self._attrs)) if self._attrs else _NOTHING,
            details,
        )


def _check_tensor(tensor: Any) -> None:
    if not (adapters.is_tensor(tensor) or isinstance(tensor, np.generic)):
        raise invalid("the tensor's class", type(tensor).__name__, "a NumPy or PyTorch array")
    if (rank := len(tensor.shape)) > MAX_RANK:
        raise invalid("the tensor's rank", rank, f"at most {MAX_RANK}")
