"""Evaluating a run with some modules narrow, and the others exact.

Types follow the rules of a model that is cast module by module:
- A wide module's result is cast back for a narrow one, unless it is too large for that.
- An operator that reads such a large value is wide too, as type promotion makes it.
- That ends at an operator with weights, which needs inputs of their type, or at a cast.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from adump.analysis.precision import measures
from adump.analysis.precision.run import Run, is_floating
from adump.analysis.regions.evaluation import Evaluation
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use


class FloatEvaluation(Evaluation):
    """Evaluates floating values only. `watch` sees each, and may return one to replace it."""

    def __init__(self, run: Run, references: References) -> None:
        super().__init__(run.program, references)
        self.subject = run
        self.watch: Callable[[Use, Array], Array | None] = lambda use, array: None

    def step(self, index: int) -> None:
        if index not in self.subject.modules:
            return
        self.compute(index)
        for use in self.program.written[index]:
            if use not in self.subject.floats:
                self.values.pop(use, None)
            elif (other := self.watch(use, self.value(use))) is not None:
                self.values[use] = other

    def compute(self, index: int) -> None:
        super().step(index)
        for use in self.program.written[index]:
            if self.program.values[use].dtype_name == "float16" and use in self.values:
                self._unclamp(use)

    def _unclamp(self, use: Use) -> None:
        """Leave out a clamp to float16's range, like a cast. It would hide what overflow costs."""
        if measures.reaches_half_limit(result := self.values[use]):
            for slot, tensor in enumerate(self.program.ops[use.op].inputs):
                if is_floating(tensor) and tensor.shape == result.shape:
                    given = self.read(use.op, slot).real
                    if measures.is_clamped(result, given):
                        self.values[use] = np.where(np.isfinite(given), given, result)


class Simulation(FloatEvaluation):
    """`types` has the narrow type of each value that loses accuracy in a module of `narrow`.

    `errors` has what each was found to lose. Where that is missing or NaN, it is rounded instead.
    """

    def __init__(
        self,
        run: Run,
        references: References,
        types: Mapping[Use, str],
        errors: Mapping[Use, Array],
        narrow: Collection[str],
    ) -> None:
        super().__init__(run, references)
        self.narrow = set(narrow)
        self.casts_back = True  # without it, only the narrow modules' own errors count
        self.mends = False  # whether a module leaves `narrow` as soon as it overflows
        self.promoted: dict[Use, str] = {}  # values that stay wide, each with the type that it left
        self._types = types
        self._errors = errors
        self._from_wide: dict[Use, str] = {}
        self._casts: dict[Use, str] = {}  # of the operator that is running

    def given(self, index: int, slot: int) -> Array | None:
        array = super().given(index, slot)
        for use in self.program.sources[index][slot].writers:
            if array is not None and use in self._casts:
                return measures.rounded(array, self._casts[use])
        return array

    def compute(self, index: int) -> None:
        module, read = self.subject.modules[index], self.subject.floats_read_by(index)
        written = [use for use in self.program.written[index] if use in self.subject.floats]
        if module in self.narrow:
            if self._as_narrow(index, read, written) or not self.mends:
                return
            self.narrow.remove(module)
        self._casts = {}
        super().compute(index)
        for use in written:
            if dtype := self._types.get(use):
                fits = not measures.too_large(self.value(use), dtype).any()
                (self._from_wide if fits else self.promoted)[use] = dtype

    def _as_narrow(self, index: int, read: list[Use], written: list[Use]) -> bool:
        """Run an operator of a narrow module. Return False if it overflows."""
        wide = {use: self.promoted[use] for use in read if use in self.promoted}
        back = {use: self._from_wide[use] for use in read if use in self._from_wide}
        self._casts = back if self.casts_back else {}
        if wide and not self._needs_narrow_inputs(index, list(wide), written):
            super().compute(index)
            self.promoted |= dict.fromkeys(written, next(iter(wide.values())))
            return True
        self._casts |= wide
        fits = not any(measures.too_large(self.value(use), t).any() for use, t in wide.items())
        super().compute(index)
        for use in written:
            if use in self._types and use in self.values:
                exact = self.values[use]
                self.values[use] = spoilt = self._spoilt(use, exact)
                fits = fits and bool(np.isfinite(spoilt[measures.is_plain(exact)]).all())
        return fits

    def _needs_narrow_inputs(self, index: int, wide: list[Use], written: list[Use]) -> bool:
        sizes = [dtypes.ITEMSIZES[self.subject.floats[use].dtype_name] for use in (*wide, *written)]
        is_cast = min(sizes[: len(wide)]) > max(sizes[len(wide) :])
        return is_cast or self.subject.has_weights(index)

    def _spoilt(self, use: Use, exact: Array) -> Array:
        dtype, error = self._types[use], self._errors.get(use)
        if error is None:
            return measures.rounded(exact, dtype)
        unknown = np.isnan(error) | measures.too_large(exact, dtype)
        if unknown.any():
            return np.where(unknown, measures.rounded(exact, dtype), exact + error)
        return np.asarray(exact + error)


class Rounding(Simulation):
    """The whole run in a narrow type: each operator rounds its source data and its results."""

    def __init__(self, run: Run, references: References, dtype: str) -> None:
        types = dict.fromkeys(run.narrow_values(), dtype)
        super().__init__(run, references, types, {}, run.modules.values())
        self._dtype = dtype

    def given(self, index: int, slot: int) -> Array | None:
        tensor = self.program.ops[index].inputs[slot]
        if self.subject.would_be_narrow(tensor) and not self.program.sources[index][slot].writers:
            return measures.rounded(dtypes.widen(tensor.numpy()), self._dtype)
        return super().given(index, slot)
