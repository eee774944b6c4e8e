"""The extra `fast`: when the compiled pass is worth its start, and when its absence was felt."""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache

from adump.analysis.compare.sums import Sums
from adump.analysis.compare.tolerance import Tolerance
from adump.model.dtypes import Array

AddRun = Callable[[Array, Array, Tolerance | Array], Sums | None]

# Starting Numba takes about 1.5 s, unless it has met the pair of types before. NumPy loses that
# much on this many bytes, counted on the wider side.
WORTH_BYTES = 4 << 30
_HINT_FROM = 2 * WORTH_BYTES  # below this, the gain is too small to mention

_compared: Counter[Hashable] = Counter()


def compiled_pass(kind: Hashable, nbytes: int) -> AddRun | None:
    """The compiled pass, once this process's work of this kind, with `nbytes` more, repays it.

    ADUMP_FAST=1 asks for it from the start, and ADUMP_FAST=0 never.
    """
    _compared[kind] += nbytes
    choice = os.environ.get("ADUMP_FAST")
    wanted = choice == "1" or (choice != "0" and _compared[kind] >= WORTH_BYTES)
    return _load() if wanted else None


def hint() -> str:
    """What to tell a user whose comparisons so far would have gained from the extra."""
    slow = max(_compared.values(), default=0) >= _HINT_FROM
    if not slow or os.environ.get("ADUMP_FAST") == "0" or _load():
        return ""
    return "this diff would be faster with Numba; install adump with its `fast` extra"


@cache
def _load() -> AddRun | None:
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return None
    except (ImportError, OSError):  # it is absent, or does not support this NumPy
        return None
    from adump.analysis.compare.compiled import add_run

    return add_run
