"""Indices that have several right answers, because the values that they point at are equal."""

import numpy as np

from adump.kernels.references.aten import catalogue
from adump.kernels.references.aten.calls import AtenCall
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.tensor import Tensor


def with_ties(call: AtenCall, actual: Tensor, indices: Array) -> Array:
    """The expected indices, or the kernel's own where they point at an equal value."""
    searches = call.base in catalogue.SEARCHES | catalogue.POOL_SEARCHES
    gives_values = actual is call.op.results[0] and not call.base.startswith("arg")
    if not searches or gives_values or call.arguments.get("stable"):
        return indices
    given = actual.numpy()
    if np.array_equal(given, indices) or given.dtype != indices.dtype:
        return indices
    source, axis = dtypes.widen(torch_adapter.to_numpy(call.arguments["self"])), -1
    if call.base in catalogue.POOL_SEARCHES:
        source = source.reshape(*source.shape[: -3 if "3d" in call.base else -2], -1)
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
    if call.base not in catalogue.POOL_SEARCHES:  # no place may be given twice
        tied &= (np.diff(np.sort(theirs), axis=-1) != 0).all(axis=-1, keepdims=True)
    chosen = np.where(tied, theirs, ours)
    moved = np.moveaxis(chosen, -1, axis) if indices.ndim == source.ndim else chosen
    return moved.reshape(indices.shape)
