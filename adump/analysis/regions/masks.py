"""Attention masks, which one run may hold as flags and the other as numbers that it adds."""

import numpy as np

from adump.analysis.regions.likeness import MASK, Recoding
from adump.model.dtypes import Array

_HIDDEN = float(np.finfo(np.float32).min)


def is_padding_mask(array: Array) -> bool:
    """Whether it hides some keys, and the same ones from every query."""
    if array.ndim < 2 or not (array.dtype == bool or _is_added(array)):
        return False
    return bool(array.any() and not array.all() and (array == array[..., :1, :]).all())


def _is_added(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(((array == 0) | (array <= MASK)).all())


def other_mask(ours: Array, theirs: Array) -> tuple[Recoding, float] | None:
    """If one is a mask in each form and they differ: how to put theirs in our form, and the share
    of positions that differ. A row that either hides whole is padding, and is left out."""
    flags, numbers = (ours, theirs) if ours.dtype == bool else (theirs, ours)
    if not (flags.dtype == bool and flags.shape == numbers.shape != () and _is_added(numbers)):
        return None
    shown = numbers == 0
    # A flag may mean "attend" or "hide", so it is taken in the sense that fits better.
    means_hide = 2 * np.count_nonzero(flags != shown) > flags.size
    attended = flags ^ means_hide
    differs = (attended != shown)[attended.any(-1) & shown.any(-1)]
    if not differs.any():
        return None
    forms = (True, False) if ours is flags else (0.0, _HIDDEN)
    return Recoding(*(forms[::-1] if means_hide else forms)), float(differs.sum() / flags.size)
