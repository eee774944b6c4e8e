"""Running one recorded operator again, with a kernel or with its reference."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from adump.kernels.catalogue import own_operator
from adump.kernels.expected import Reference, Unchecked, targets
from adump.kernels.user_code.binding import buffer_parameters, call_with, outputs_of
from adump.model import adapters, dtypes, extensions
from adump.model.codes import OUTPUT_MISMATCH
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor
from adump.runtime import memory, nodes
from adump.runtime.dataflow import context, run_of
from adump.runtime.timeouts import Watchdog

_CONTROL: dict[str, Callable[..., Any]] = {nodes.SWITCH: nodes.switch, nodes.MERGE: nodes.merge}
_IN_MEMORY = ("place", "memory_strides", "surroundings")


def own_kernel(op: Operator) -> Callable[..., Any] | None:
    """adump's kernel for this operator. Nothing that a dump says can select any other code."""
    if kernel := own_operator(op.type).kernel:
        return cast(Callable[..., Any], extensions.load(kernel))
    return _CONTROL.get(op.type) if run_of(op) else None


def with_kernel(
    op: Operator, kernel: Callable[..., Any], watchdog: Watchdog, poison: bool
) -> Operator:
    """`op` with the results of running `kernel` on its inputs, laid out as they were recorded."""
    arrays, filled = memory.rebuild([*op.inputs, *buffers_of(op, kernel).values()], poison)
    return on_arrays(op, kernel, arrays, filled, lambda call: watchdog.run(call, 0))


def buffers_of(op: Operator, kernel: Callable[..., Any]) -> dict[str, Tensor]:
    """The outputs and workspaces that `kernel` must be given, by its parameters' names."""
    return buffer_parameters(kernel, op, _extras(op), eager=True)


def on_arrays(
    op: Operator,
    kernel: Callable[..., Any],
    given: Sequence[Array],
    filled: Collection[Tensor],
    run: Callable[[Callable[[], Any]], Any],
) -> Operator:
    """`op` with the results of `kernel` on the `given` inputs and buffers, as called by `run`.

    `filled` are the buffers that hold poison.
    """
    places, arrays = buffers_of(op, kernel), list(given[: len(op.inputs)])
    buffers = dict(zip(places, given[len(op.inputs) :], strict=True))
    scalars = context(op, "scalars", list, [])
    inputs = [
        array.item()
        if slot in scalars and not array.ndim
        else adapters.restored(array, tensor.device)
        for slot, (tensor, array) in enumerate(zip(op.inputs, arrays, strict=True))
    ]
    extras = _extras(op) | {
        name: adapters.restored(blank, places[name].device) for name, blank in buffers.items()
    }
    returned = run(lambda: call_with(kernel, op, inputs, extras))
    results = outputs_of(op, returned, zip(places.values(), buffers.values(), strict=True))
    poisoned = {t.index for t in filled if t.type is TensorType.OUTPUT}
    if any(not array.ndim for array in results[len(op.outputs) :]) and places:  # a status
        results = results[: len(op.outputs)]
    in_place = not op.outputs and op.changed_inputs
    if in_place and len(results) == len(op.changed_inputs):  # it returns what the original wrote
        for tensor, result in zip(op.changed_inputs, results, strict=True):
            arrays[tensor.index] = result
        results = []
    if len(results) != len(op.outputs) and (op.outputs or op.status is Status.OK):
        raise AdumpError(
            f"the kernel gave {len(results)} outputs, but {len(op.outputs)} were recorded",
            OUTPUT_MISMATCH,
        )
    outputs = [_output(op, slot, array) for slot, array in enumerate(results)]
    outputs = [replace(t, poisoned=t.index in poisoned) for t in outputs]
    used = {t.index: buffers[name] for name, t in places.items() if t.type is TensorType.WORKSPACE}
    return replace(
        op,
        inputs=tuple(map(_with_after, op.inputs, arrays)),
        outputs=tuple(outputs),
        workspaces=tuple(
            holding(t, used[t.index])
            if t.index in used
            else emptied(t, "the replay did not use it")
            for t in op.workspaces
        ),
    )


def with_reference(op: Operator, reference: Reference) -> Operator:
    """`op` with its reference's values, rounded to the recorded dtypes."""
    expected = reference.expect(op)
    floating = [t.dtype for t in op.inputs if dtypes.is_floating(t.dtype_name)]
    outputs, after = list(op.outputs), {tensor.index: tensor for tensor in op.changed_inputs}
    olds = targets(op, expected)
    if op.results and (None in olds or any(output not in olds for output in op.outputs)):
        raise Unchecked(f"the reference gives {len(expected)} results, and not {len(op.results)}")
    for position, (entry, old) in enumerate(zip(expected, olds, strict=True)):
        if entry is None:
            if old is None or not old.has_data:
                raise Unchecked(f"the reference has no values for result {position}")
        elif old is None:  # it failed before it had any output
            outputs.append(_output(op, position, _rounded(entry.values.numpy(), floating)))
        elif old in op.outputs:
            rounded = _rounded(entry.values.numpy(), [old.dtype])
            outputs[op.outputs.index(old)] = holding(old, rounded)
        else:
            after[old.index] = holding(old, _rounded(entry.values.numpy(), [old.dtype]))
    inputs = tuple(replace(t, after=after.get(t.index)) for t in op.inputs)
    return replace(op, inputs=inputs, outputs=tuple(outputs))


def holding(tensor: Tensor, array: Array) -> Tensor:
    """A tensor with the metadata of `tensor` and the values of `array`."""
    kept: dict[str, Any] = {}
    if array.shape == tensor.shape:
        kept = {"axes": tensor.axes, "batch": tensor.batch}
        if array.dtype == tensor.dtype and not tensor.layout:
            kept |= {name: getattr(tensor, name) for name in _IN_MEMORY}
    return replace(
        Tensor.of(array, **kept),
        type=tensor.type,
        index=tensor.index,
        name=tensor.name,
        device=tensor.device,
        address_type=tensor.address_type,
        args_offset=tensor.args_offset,
        attrs=tensor.attrs,
        after=tensor.after,
        variable=tensor.variable,
    )


def emptied(tensor: Tensor, why: str) -> Tensor:
    """`tensor` without its data, and with `why` as its note."""
    gone = ("source", "stored", "after", "layout", "strides", "surroundings")
    blank: dict[str, Any] = dict.fromkeys(gone)
    return replace(tensor, **blank, digest="", recorded_statistics=None, poisoned=False, note=why)


def same_values(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are known to be equal bit for bit, however each lies in memory."""
    if (one.dtype_name, one.shape) != (other.dtype_name, other.shape):
        return False
    if one.has_data and other.has_data:
        return one.numpy().tobytes() == other.numpy().astype(one.dtype, copy=False).tobytes()
    digest = one.content_digest()
    return bool(digest) and one.order == other.order and digest == other.content_digest()


def _rounded(values: Array, candidates: Sequence[dtypes.DType]) -> Array:
    """`values` in the first of these dtypes that is of their kind."""

    def kind(dtype: dtypes.DType) -> tuple[bool, bool]:
        return dtypes.is_floating(name := dtypes.name_of(dtype)), dtypes.is_complex(name)

    dtype = next((dtype for dtype in candidates if kind(dtype) == kind(values.dtype)), values.dtype)
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _output(op: Operator, slot: int, array: Array) -> Tensor:
    if slot < len(op.outputs):
        return holding(op.outputs[slot], array)
    return Tensor.of(array, index=slot)


def _with_after(tensor: Tensor, array: Array) -> Tensor:
    after = replace(holding(tensor.after or tensor, array), after=None, surroundings=None)
    return replace(tensor, after=None if same_values(tensor, after) else after)


def _extras(op: Operator) -> dict[str, Any]:
    """Stand-ins for what a graph's node requested."""
    available = {
        "stream": op.task.stream_id if op.task else 0,
        "allocator": None,
        "events": (),
        "notifies": (),
        nodes.WATCHER: list(context(op, nodes.WATCHER, list, [])),
    }
    requests = context(op, "requests", list, [])
    return {name: value for name, value in available.items() if name in requests}
