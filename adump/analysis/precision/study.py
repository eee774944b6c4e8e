"""`adump.precision`: survey the ranges, find each module's error, and try keeping some wide."""

import contextlib
import math
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from adump.analysis.precision import added, caveats, twins
from adump.analysis.precision.onnx_quantised import Quantised, shared_inputs
from adump.analysis.precision.results import ModulePrecision, Precision, TensorNoise
from adump.analysis.precision.run import Run
from adump.analysis.precision.sqnr import tensor_noise
from adump.analysis.precision.survey import Survey, survey
from adump.analysis.precision.trials import Effect, Trials, Worst, planned_runs
from adump.analysis.regions.store import Store
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dump import Dump, Use
from adump.model.errors import AdumpError, invalid
from adump.model.validation import integer
from adump.readers import open_dump

if TYPE_CHECKING:
    import pandas as pd

DumpOrPath = str | os.PathLike[str] | Dump
Progress = Callable[[int, int], object]

MAX_ERROR = 0.01
_HALF = "float16"
# By default, the runs that measure effects evaluate about so many operators: a few minutes' work.
_EVALUATED, _FEWEST_TRIALS = 60_000, 12
_PASSES = 2  # over the run, before any trial


def precision(
    dump: DumpOrPath,
    expected: DumpOrPath | None = None,
    *,
    max_error: float = MAX_ERROR,
    narrow: str | None = None,
    trials: int | None = None,
    tensors: bool = False,
    references: Mapping[str, Callable[..., Any] | str] | None = None,
    progress: Progress | None = None,
) -> "pd.DataFrame":
    """A row for each module, the one with the largest effect on the results first.

    Its `keep` column marks the fewest to keep in float32 for `max_error`, and its `attrs` hold the
    figures of the whole run. With `tensors`, the rows are the weights and activations instead.
    """
    import pandas as pd

    found = study(
        dump,
        expected,
        max_error=max_error,
        narrow=narrow,
        trials=trials,
        tensors=tensors,
        references=references,
        progress=progress,
    )
    summary = asdict(found)
    tables = {name: summary.pop(name) for name in ("modules", "tensors")}
    columns = fields(TensorNoise if tensors else ModulePrecision)
    frame = pd.DataFrame(
        tables["tensors" if tensors else "modules"], None, [c.name for c in columns]
    )
    frame = frame.astype({column.name: float for column in columns if column.type == float | None})
    frame.attrs.update(summary.items())
    return frame


def study(
    dump: DumpOrPath,
    expected: DumpOrPath | None = None,
    *,
    max_error: float = MAX_ERROR,
    narrow: str | None = None,
    trials: int | None = None,
    tensors: bool = False,
    references: Mapping[str, Callable[..., Any] | str] | None = None,
    progress: Progress | None = None,
) -> Precision:
    """As `precision`. With `tensors` it evaluates nothing, and leaves the modules out."""
    if not (isinstance(max_error, int | float) and 0 < max_error < math.inf):
        raise invalid("max_error", max_error, "a relative error above 0, such as 0.01")
    if trials is not None:
        integer("trials", trials, 2)
    if narrow is not None:
        if dtypes.precision(narrow).bits >= 32 or dtypes.is_complex(narrow):
            raise invalid("narrow", narrow, "a real type of under 32 bits, such as bfloat16")
        if narrow == dtypes.HIFLOAT8:
            raise invalid("narrow", narrow, "a type that adump can round to, such as float8_e4m3fn")
        if expected is not None:
            raise AdumpError("--narrow simulates a type in one dump; leave out the expected one")
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        actual, *other = (
            Run(source if isinstance(source, Dump) else stack.enter_context(open_dump(source)))
            for source in (dump, expected)
            if source is not None
        )
        found = _Study(stack, actual, next(iter(other), None), References(references), narrow)
        if not tensors:
            found.evaluate(max_error, trials, progress or (lambda done, total: None))
        return found.summary(max_error)


class _Study:
    """The expected run is evaluated, if there is one: only it has the true weights."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        actual: Run,
        expected: Run | None,
        references: References,
        narrow: str | None,
    ) -> None:
        self._actual, self._expected, self._run = actual, expected, expected or actual
        self._references = references
        self._dtype = narrow or _HALF
        self._exact, self._added = Store(stack), added.Added(Store(stack))
        self._ops = list(self._run.modules)
        self._results = self._run.results
        self._twins: dict[Use, twins.Twin] = {}
        self._unseen: dict[str, set[str]] = {}
        self._needs: dict[str, set[str]] = {}
        self._survey = Survey()
        self._effects: dict[str, Effect] = {}
        self._keep: list[str] | None = None
        self._error_if_kept: float | None = None
        self._error: float | None = None
        # Notes on what the results' error leaves out, and all other notes.
        self._gaps = [note for run in (actual, expected) if run for note in caveats.of_dump(run)]
        self._notes: list[str] = []
        quantised = Quantised(actual, references)
        self._is_quantised = bool(quantised.found) or actual.is_quantised
        is_wide = not (actual.has_narrow_values or actual.lowered_to or self._is_quantised)
        self._simulated = narrow is not None or (expected is None and is_wide)
        self._lacks_originals = self._is_quantised and not (expected or self._simulated)
        if expected:
            self._pair(expected, quantised)
        self._tensors = tensor_noise(actual, expected, quantised, self._twins)
        if self._lacks_originals:
            self._gaps.append(
                "the run is quantised: give the float model's dump too, to rank its modules and to "
                "get the SQNR of its weights"
            )

    def _pair(self, expected: Run, quantised: Quantised) -> None:
        ours, theirs = self._actual.dump.path, expected.dump.path
        self._twins = twins.twins_of(self._actual, expected, quantised)
        if (stop := twins.parting(expected, self._twins)) is not None:
            self._twins = {use: twin for use, twin in self._twins.items() if use.op < stop}
            self._ops = [index for index in self._ops if index < stop]
            self._gaps.append(
                f"from op {stop} of {theirs} on, the runs read other tokens; only what comes "
                "before is compared"
            )
        if not self._twins:
            raise AdumpError(
                f"{ours} and {theirs} have no tensor in common; capture one model in both, on the "
                "same inputs"
            )
        shared = {use: key for use, key in self._results.items() if use in self._twins}
        if (lost := len(self._results) - len(shared)) and stop is None:
            self._gaps.append(
                f"{lost:,} of the {len(self._results):,} results of {theirs} are not in {ours}"
            )
        self._needs = shared_inputs(expected, quantised)
        self._unseen = twins.unseen_before(expected, self._twins)
        self._notes += caveats.of_unseen(self._actual, self._unseen)
        self._results = shared or {max(self._twins): "the last value"}
        self._error = self._recorded_error()

    def _recorded_error(self) -> float:
        worst = Worst()
        for use, key in self._results.items():
            worst.add(key, self._twins[use].error)
        return worst.relative

    def evaluate(self, max_error: float, most: int | None, progress: Progress) -> None:
        run = self._run
        most = most or max(_EVALUATED // len(self._ops), _FEWEST_TRIALS)
        done, total = 0, _PASSES + planned_runs(len(set(run.modules.values())), most)

        def tick() -> None:
            nonlocal done
            done += 1
            progress(min(done, total - 1), total)

        progress(0, total)
        hidden = self._survey_ranges()
        tick()
        if not self._lacks_originals:
            self._find_added(hidden)
            tick()
            results = self._with_cuts()
            if self._added.types:
                trials = Trials(
                    run,
                    self._references,
                    self._ops,
                    self._added,
                    results,
                    self._exact,
                    self._needs,
                    tick,
                )
                self._try(trials, max_error, most)
        progress(total, total)

    def _survey_ranges(self) -> set[str]:
        """Return the modules with an overflow inside them that their boundaries may not show."""
        actual, references, dtype = self._actual, self._references, self._dtype
        run, apart = self._run, self._expected and actual.has_narrow_values
        # Only the narrow run shows which of the values inside a module are narrow.
        counted = self._twins if apart else run.narrow_values()
        self._survey = own = found = survey(
            run, references, self._ops, counted, dtype, self._exact, self._results
        )
        if apart:
            own = survey(actual, references, actual.modules, actual.narrow_values(), dtype)
            found.merge(own)
        if self._simulated and not actual.has_narrow_values:
            self._notes += caveats.of_inner_overflow(found.only_inside)
        inner = own.too_large - set(actual.boundaries) if apart or not self._expected else ()
        held = (use for use in inner if actual.floats[use].dtype_name == dtype)
        return {actual.modules[use.op] for use in held} & own.overflowing

    def _find_added(self, hidden: set[str]) -> None:
        run, references = self._run, self._references
        if self._simulated:
            added.if_rounded(self._added, run, references, self._dtype, self._exact)
        else:
            if not self._expected:
                self._twins = twins.own_twins(run, self._exact)
                self._error = self._recorded_error()
                self._gaps += caveats.of_narrow_weights(run)
            added.as_recorded(self._added, run, references, self._ops, self._twins)
        for use in self._added.unknown:
            if run.modules[use.op] in hidden:  # NaN reached it first, or it would have made some
                self._added.errors[use] = np.array(np.inf)

    def _with_cuts(self) -> Mapping[Use, Hashable]:
        """The results, and the inputs of operators without a reference, which pass no error on."""
        run = self._run
        reasons = {
            index: reason
            for index, reason in self._survey.unevaluated.items()
            if not run.program.ops[index].traits.random or run.floats_read_by(index)
        }
        notes = self._notes if self._expected else self._gaps
        notes += caveats.of_unevaluated(run, reasons, bool(self._expected))
        return {use: use for index in reasons for use in run.floats_read_by(index)} | self._results

    def _try(self, trials: Trials, max_error: float, most: int) -> None:
        if self._simulated:
            self._error = trials.error(())
        error = self._error or 0.0
        self._effects = trials.effects(most, self._survey)
        # Only differences that matter are worth a doubt.
        large = {m: effect.error for m, effect in self._effects.items() if effect.error > max_error}
        self._notes += caveats.of_cancelling(large, error)
        if not (self._simulated or self._is_quantised):
            suspects = [m for m in large if m not in self._survey.overflowing]
            relative = {module: self._added.relative.get(module, 0.0) for module in suspects}
            self._notes += caveats.of_large_errors(self._actual, relative)
        if error <= max_error:
            self._keep, self._error_if_kept = [], error
            return
        proposal = trials.propose(self._effects, max_error)
        if proposal.keep and proposal.error <= max_error:
            kept = set(proposal.keep).union(*(self._unseen.get(m, ()) for m in proposal.keep))
            self._keep = [m for m in dict.fromkeys(self._run.modules.values()) if m in kept]
            self._error_if_kept = proposal.error
        else:
            self._notes.append(
                "the modules' own errors do not add up to that of the results, so nothing is "
                "proposed; `adump diff` looks for a fault"
            )

    def _row(self, module: str) -> ModulePrecision:
        effect, values = self._effects.get(module), self._survey.ranges.get(module)
        values = values if values and values.nonzero else None
        return ModulePrecision(
            module=module,
            keep=module in (self._keep or ()),
            effect=effect.error if effect else None,
            effect_measured=bool(effect and effect.measured),
            added_error=self._added.relative.get(module),
            overflows=module in self._survey.overflowing,
            only_inside=module in self._survey.only_inside,
            largest=values.largest if values else None,
            headroom=dtypes.precision(self._dtype).largest / values.largest if values else None,
            underflow=values.vanishing / values.nonzero if values else None,
            subnormal=values.subnormal / values.nonzero if values else None,
        )

    def summary(self, max_error: float) -> Precision:
        names = [*self._survey.ranges, *self._added.relative, *self._effects, *(self._keep or ())]
        rows = [self._row(module) for module in dict.fromkeys(names)]
        rows.sort(key=lambda r: (-(r.effect or 0), -(r.added_error or 0), r.headroom or math.inf))
        return Precision(
            dump=self._actual.dump.path,
            expected=self._expected.dump.path if self._expected else None,
            simulated=self._simulated,
            quantised=self._is_quantised,
            range_of=self._dtype,
            error=self._error,
            partial=bool(self._gaps),
            max_error=max_error,
            keep=self._keep,
            error_if_kept=self._error_if_kept,
            modules=rows,
            tensors=sorted(self._tensors, key=_noisiest_first),
            notes=self._gaps + self._notes,
        )


def _noisiest_first(row: TensorNoise) -> tuple[float, ...]:
    return tuple(math.inf if db is None else db for db in (row.sqnr_db, row.expected_sqnr_db))
