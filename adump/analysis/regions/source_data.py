"""Which source data two runs share, though one may hold it rounded, transposed or concatenated.

Both runs are then evaluated from the narrower form, and so from equal values.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from adump.analysis.regions.likeness import EXACT, tolerance_of
from adump.analysis.regions.program import Program
from adump.model import dtypes
from adump.model.tensor import Tensor

_MOST_JOINED = 4  # weights that a port may have made into one, as it does Q, K and V
_Checksum = tuple[int, int]


@dataclass
class SourceData:
    """One run's floating source data, by digest."""

    tensors: dict[str, Tensor]
    shared: dict[str, Hashable] = field(default_factory=dict)  # the same key in both runs
    rounded: dict[str, str] = field(default_factory=dict)  # to the other run's narrower type
    _tolerances: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, program: Program) -> "SourceData":
        tensors: dict[str, Tensor] = {}
        for index in program.written:
            for tensor, found in zip(
                program.ops[index].inputs, program.sources[index], strict=True
            ):
                usable = tensor.has_data and tensor.size and not found.writers
                if usable and dtypes.is_floating(tensor.dtype_name):
                    tensors.setdefault(tensor.content_digest(), tensor)
        return cls(tensors)

    def tolerance(self, digest: str) -> float:
        """Data that the other run lacks, such as a folded weight, was rounded to its type."""
        if digest in self.shared or digest not in self.tensors:
            return EXACT
        if digest not in self._tolerances:
            tensor = self.tensors[digest]
            blocks = (dtypes.widen(block).real for block in tensor.blocks())
            whole = all(np.array_equal(block, np.rint(block)) for block in blocks)
            self._tolerances[digest] = EXACT if whole else tolerance_of(tensor.dtype_name)
        return self._tolerances[digest]

    def lone(self) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.tensors.items() if key not in self.shared}


def share(ours: SourceData, theirs: SourceData) -> None:
    """Fill in what the two have in common."""
    for digest in ours.tensors.keys() & theirs.tensors.keys():
        ours.shared[digest] = theirs.shared[digest] = digest
    kinds = {t.dtype_name for side in (ours, theirs) for t in side.lone().values()}
    real = (kind for kind in kinds if not dtypes.is_complex(kind) and kind != dtypes.HIFLOAT8)
    for kind in sorted(real, key=lambda kind: (-dtypes.precision(kind).unit, kind)):
        if dtypes.ITEMSIZES[kind] <= 8 and ours.lone() and theirs.lone():
            _share_as(kind, ours, theirs)


def _share_as(kind: str, *sides: SourceData) -> None:
    """Join the tensors whose elements, rounded to `kind`, are the same in some order."""
    unit = dtypes.precision(kind).unit
    sums = [
        {
            digest: _checksum(tensor, kind)
            for digest, tensor in side.lone().items()
            if not dtypes.is_complex(tensor.dtype_name)
            and dtypes.precision(tensor.dtype_name).unit <= unit
        }
        for side in sides
    ]
    for most in (1, _MOST_JOINED):
        ours, theirs = (_runs(side, own, most) for side, own in zip(sides, sums, strict=True))
        for checksum in ours.keys() & theirs.keys():
            found = [
                (side, digest)
                for side, runs in zip(sides, (ours, theirs), strict=True)
                for digest in runs[checksum]
            ]
            if any(side.tensors[digest].dtype_name == kind for side, digest in found):
                for side, digest in found:
                    side.shared[digest] = checksum if most == 1 else (id(side), digest)
                    if side.tensors[digest].dtype_name != kind:
                        side.rounded[digest] = kind


def _runs(side: SourceData, sums: dict[str, _Checksum], most: int) -> dict[_Checksum, list[str]]:
    """The checksums of up to `most` lone matrices, or vectors, that were first read in a row."""
    found: dict[_Checksum, list[str]] = defaultdict(list)
    for vectors in (True, False):
        lone = [d for d in side.lone() if d in sums and (len(side.tensors[d].shape) < 2) == vectors]
        for run in _windows(lone, most):
            first, second = (sum(sums[digest][part] for digest in run) for part in (0, 1))
            found[first, second] += run
    return found


def _windows(items: list[str], most: int) -> Iterator[list[str]]:
    for length in range(1, most + 1):
        yield from (items[at : at + length] for at in range(len(items) - length + 1))


def _checksum(tensor: Tensor, kind: str) -> _Checksum:
    """It does not depend on the order, and that of a concatenation is the sum of its parts'."""
    dtype, first, second = dtypes.stored_dtype(kind), 0, 0
    for block in tensor.blocks():
        with np.errstate(all="ignore"):
            bits = block.ravel("K").astype(dtype, copy=False).view(f"u{dtype.itemsize}")
        words = bits.view(np.uint32) if dtype.itemsize > 4 else bits.astype(np.uint32, copy=False)
        first += int(words.sum(dtype=np.uint64))
        second += int((words * words).sum(dtype=np.uint64))
    return first, second
