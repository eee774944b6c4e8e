"""A node's values as an operator's tensors, and where each of them came from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from adump.kernels.catalogue import own_operator
from adump.model import adapters
from adump.model.blocks import Shape
from adump.model.errors import AdumpError
from adump.model.info import TensorDetails, TensorInfo
from adump.model.records import Batch, TensorType
from adump.model.values import Opaque, TensorRef, map_leaves

_INPUT, _OUTPUT = TensorType.INPUT, TensorType.OUTPUT
_NUMBERS = int | float | complex | np.number | np.bool_


class Produced(NamedTuple):
    """An array or number that a node produced. `identity` is its `id()`."""

    identity: int
    node: str
    slot: int
    batch: Batch | None


class Operands:
    """Collects one launch's tensors, and its arguments with a reference in each tensor's place."""

    def __init__(self, op_type: str, roles: Mapping[str, TensorType], batched: bool | None) -> None:
        self.tensors: list[TensorInfo] = []
        self.arguments: dict[str, Any] = {}
        self.edges: list[list[Any]] = []  # an input's slot, the node that made it, and its slot
        self.scalars: list[int] = []  # the inputs that were Python numbers
        self._roles = {"workspace": TensorType.WORKSPACE, **roles}
        self._known = own_operator(op_type)
        self._batched = True if batched is None and self._known.output_axes else batched
        self._counts = [0, 0, 0]
        self._inputs: list[tuple[Shape, Batch | None]] = []
        self._declared: list[int] = []  # where the outputs that were passed in are

    def add_made(self, name: str, value: Any, offset: int, origins: Sequence[Produced]) -> None:
        """Add an argument that another node returned."""
        remaining = iter(origins)

        def refer(leaf: Any) -> Any:
            if not _is_data(leaf):
                return leaf
            origin = next(remaining, None)
            if origin is None or origin.identity != id(leaf):  # a kernel changed the container
                return self._add(name, leaf, offset)
            ref = self._add(name, leaf, offset, origin.batch)
            if ref.type is _INPUT:
                self.edges.append([ref.index, origin.node, origin.slot])
            return ref

        self.arguments[name] = _mapped(refer, value)

    def add_given(
        self, name: str, value: Any, offset: int, batch: Batch | None, attrs: Mapping[str, Any]
    ) -> None:
        """Add an argument that is one of the graph's inputs."""
        if _is_data(value):
            self.arguments[name] = self._add(name, value, offset, batch, attrs)
        else:
            self.add_constant(name, value, offset)

    def add_constant(self, name: str, value: Any, offset: int = 0) -> None:
        """Add an argument whose arrays are recorded as tensors, and whose numbers are not."""
        self.arguments[name] = _mapped(
            lambda leaf: self._add(name, leaf, offset) if adapters.is_tensor(leaf) else leaf, value
        )

    def add_output(self, node: str, value: Any, offset: int) -> list[Produced]:
        """Add one of the values that the kernel returned."""
        origins = []

        def add(leaf: Any) -> None:
            if not _is_data(leaf):
                return
            passed = (n for n, at in enumerate(self._declared) if self.tensors[at].tensor is leaf)
            if (slot := next(passed, None)) is None:
                slot = self._counts[_OUTPUT]
                self._counts[_OUTPUT] += 1
                self.tensors.append(
                    self._labelled(TensorInfo(_array(leaf), _OUTPUT, args_offset=offset))
                )
            origins.append(Produced(id(leaf), node, slot, self._batch_of(leaf)))

        _mapped(add, value)
        return origins

    def label_declared(self) -> None:
        """Once all inputs are in, give their batch to the outputs that were passed in."""
        for at in self._declared:
            self.tensors[at] = self._labelled(self.tensors[at])

    def _add(
        self,
        name: str,
        value: Any,
        offset: int,
        batch: Batch | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> TensorRef:
        role = self._roles.get(name, _INPUT)
        slot = self._counts[role]
        self._counts[role] += 1
        if role is _OUTPUT:
            self._declared.append(len(self.tensors))
        elif role is _INPUT:
            self._inputs.append((_shape(value), batch))
            if type(value) in (bool, int, float, complex):
                self.scalars.append(slot)
        axes = self._known.input_axes.get(name, ())
        details = TensorDetails(axes, batch=batch, attrs=attrs) if axes or batch or attrs else None
        self.tensors.append(
            TensorInfo(_array(value), role, name, args_offset=offset, details=details)
        )
        return TensorRef(role, slot)

    def _batch_of(self, output: Any) -> Batch | None:
        return _inherited_batch(self._inputs, _shape(output), self._batched)

    def _labelled(self, info: TensorInfo) -> TensorInfo:
        fits = len(_shape(info.tensor)) == len(self._known.output_axes)
        axes, batch = self._known.output_axes if fits else (), self._batch_of(info.tensor)
        return info.but(details=TensorDetails(axes, batch=batch) if axes or batch else None)


def _inherited_batch(
    inputs: Sequence[tuple[Shape, Batch | None]], output: Shape, batched: bool | None
) -> Batch | None:
    """The batch of the input whose batch axis the output still has.

    A diff ignores padding rows, so a wrong guess could hide a fault. Unless the node is declared
    `batched`, no rows are marked as padding if another axis has the batch's length too.
    """
    fitting = [
        (batch, shape[batch.axis])
        for shape, batch in inputs
        if batch and batch.axis < min(len(shape), len(output))
        if output[batch.axis] == shape[batch.axis]
    ]
    if batched is False or not fitting:
        return None
    batch, rows = min(fitting, key=lambda found: found[1] - len(found[0].messages))
    if batched or len(batch.messages) == rows:
        return batch
    others = (shape[: batch.axis] + shape[batch.axis + 1 :] for shape, _ in inputs)
    return None if any(rows in lengths for lengths in others) else batch


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return map_leaves(function, value)
    except AdumpError as error:
        return Opaque(str(error))


def _is_data(value: Any) -> bool:
    return adapters.is_tensor(value) or isinstance(value, _NUMBERS)


def _array(value: Any) -> Any:
    return value if adapters.is_tensor(value) else np.asarray(value)


def _shape(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))
