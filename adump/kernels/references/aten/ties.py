"""Results that have several right answers: among equal values, or in an order that is free."""

import numpy as np

from adump.kernels.bounds.orders import kernel_order
from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.agreement import agree
from adump.kernels.references.aten.calls import AtenCall, NamedArrays
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.tensor import Tensor


def in_recorded_order(call: AtenCall, results: NamedArrays) -> NamedArrays:
    """With `sorted=False`, the results in the order that the kernel chose."""
    if call.arguments.get("sorted", True) or not call.op.results:
        return results
    ours, theirs = next(iter(results.values())), call.op.results[0].numpy()
    if call.base == "topk":
        axis = call.arguments["dim"]
        if (order := kernel_order([ours], [theirs], axis)) is None:
            return results
        return {name: np.take_along_axis(array, order, axis) for name, array in results.items()}
    if "unique" not in call.base or ours.shape != theirs.shape or not ours.size:
        return results
    axis = call.arguments.get("dim", 0)
    ours_by_part, theirs_by_part = (
        list(np.moveaxis(side, axis, -1).reshape(-1, side.shape[axis])) for side in (ours, theirs)
    )
    order = kernel_order(ours_by_part, theirs_by_part, 0)
    assert order is not None
    values, inverse, *counts = results.values()
    arranged = [
        np.take(values, order, axis),
        np.argsort(order)[inverse],
        *(count[order] if count.size else count for count in counts),
    ]
    return dict(zip(results, arranged, strict=True))


def may_tie(call: AtenCall, actual: Tensor) -> bool:
    if call.base not in catalogue.SEARCHES | catalogue.POOL_SEARCHES | catalogue.SCAN_SEARCHES:
        return False
    gives_values = actual is call.op.results[0] and not call.base.startswith("arg")
    return call.base == "mode" or not (gives_values or call.arguments.get("stable"))


def with_ties(call: AtenCall, actual: Tensor, indices: Array) -> Array:
    """The expected indices, or the kernel's own where they point at an equal value."""
    if not may_tie(call, actual):
        return indices
    given = actual.numpy()
    source, axis = dtypes.widen(torch_adapter.to_numpy(call.arguments["self"])), -1
    if call.base == "mode":
        return _among_commonest(call, source, actual, indices)
    if np.array_equal(given, indices) or given.dtype.kind != "i":
        return indices
    if call.base in catalogue.POOL_SEARCHES:
        source = source.reshape(
            *source.shape[: -next(n for n in (1, 2, 3) if f"{n}d" in call.base)], -1
        )
    elif call.arguments.get("dim") is None or not source.ndim:
        source = source.reshape(-1)
    else:
        source = np.moveaxis(source, axis := call.arguments["dim"], -1)

    def along_last(array: Array) -> Array:
        moved = np.moveaxis(array, axis, -1) if array.ndim == source.ndim else array
        return moved.reshape(*source.shape[:-1], -1)

    theirs, ours = along_last(given), along_last(indices)
    inside = theirs.clip(0, source.shape[-1] - 1)
    found, wanted = (np.take_along_axis(source, at, -1) for at in (inside, ours))
    tied = (theirs == inside) & ((found == wanted) | ((found != found) & (wanted != wanted)))
    if call.base in catalogue.SCAN_SEARCHES:  # only what came before counts
        tied &= theirs <= np.arange(theirs.shape[-1])
    elif call.base not in catalogue.POOL_SEARCHES:  # no place may be given twice
        tied &= (np.diff(np.sort(theirs), axis=-1) != 0).all(axis=-1, keepdims=True)
    chosen = np.where(tied, theirs, ours)
    moved = np.moveaxis(chosen, -1, axis) if indices.ndim == source.ndim else chosen
    return moved.reshape(indices.shape)


def _among_commonest(call: AtenCall, source: Array, actual: Tensor, ours: Array) -> Array:
    """A mode is any of the commonest values, with any of its places."""
    values, places = (tensor.numpy() for tensor in call.op.results)
    if not source.ndim or values.shape != places.shape:
        return ours
    rows = np.moveaxis(source, call.arguments["dim"], -1)
    best, theirs, places = (
        dtypes.widen(array).reshape(*rows.shape[:-1], 1)
        for array in (call.run(None)[call.op.results[0].name], values, places)
    )
    right = (rows == theirs).sum(-1) >= np.maximum((rows == best).sum(-1), 1)
    if actual is not call.op.results[0]:
        inside = places.clip(0, rows.shape[-1] - 1).astype(np.int64)
        right &= ((inside == places) & agree(np.take_along_axis(rows, inside, -1), theirs))[..., 0]
    return np.where(right.reshape(ours.shape), actual.numpy(), ours)
