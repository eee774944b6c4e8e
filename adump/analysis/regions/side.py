"""One of two runs that are being compared."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from adump.analysis.regions.evaluation import Evaluation
from adump.analysis.regions.program import Program
from adump.analysis.regions.source_data import SourceData
from adump.analysis.regions.store import Store
from adump.kernels.expected import Unchecked
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.tensor import Tensor

_LARGEST_MASK = 1 << 22


class Side(Evaluation):
    """Its source data is rounded as the other run's is, and a read may be given other values."""

    def __init__(self, program: Program, references: References, closing: ExitStack) -> None:
        self.store = Store(closing)
        super().__init__(program, references, self.store)
        self.source_data = SourceData.of(program)
        self.replaced: dict[tuple[int, int], Callable[[], Array]] = {}  # by operator and slot

    def given(self, index: int, slot: int) -> Array | None:
        if load := self.replaced.get((index, slot)):
            return load()
        tensor = self.program.ops[index].inputs[slot]
        if self.program.sources[index][slot].writers or not self.source_data.rounded:
            return super().given(index, slot)
        if kind := self.source_data.rounded.get(tensor.content_digest()):
            with np.errstate(all="ignore"):
                return tensor.numpy().astype(dtypes.stored_dtype(kind))
        return None

    def at(self, site: Use) -> Array:
        """What a site holds now."""
        if site.written:
            return self.value(site)
        try:
            return self.read(site.op, site.slot)
        except Unchecked:  # its operator is then among the unevaluated
            return dtypes.widen(self.program.tensor(site).numpy())

    def cone(self, site: Use, known: Callable[[Use], bool]) -> Iterator[Use]:
        """The sites that one is computed from, nearest first, as far back as the `known` ones."""
        todo, seen = [site], {site}
        for found in todo:
            yield found
            if not known(found):
                earlier = (
                    self.program.reads(found.op) if found.written else self.program.behind(found)
                )
                todo += [other for other in earlier if other not in seen]
                seen.update(earlier)

    def is_source(self, site: Use) -> bool:
        return not self.program.behind(site)

    @cached_property
    def masks(self) -> Sequence[Array]:
        """The source data that may mark a batch's padding: matrices of ones and zeros, flat."""
        found: dict[str, Tensor] = {}
        for index in self.program.written:
            for tensor in map(
                self.program.tensor, filter(self.is_source, self.program.reads(index))
            ):
                if len(tensor.shape) > 1 and tensor.size <= _LARGEST_MASK and not tensor.variable:
                    found.setdefault(tensor.content_digest(), tensor)
        packed = (
            t.read(tuple(map(slice, [0] * len(t.shape), t.packed_shape))) for t in found.values()
        )
        return [
            a.ravel() == 1
            for a in packed
            if ((a == 0) | (a == 1)).all() and a.any() and not a.all()
        ]
