"""Simulated runs: each module's effect on the results, and the fewest modules to keep wide."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adump.analysis.precision.added import Added
from adump.analysis.precision.measures import Error
from adump.analysis.precision.run import Run
from adump.analysis.precision.simulation import Simulation
from adump.analysis.precision.survey import Survey
from adump.kernels.registry import References
from adump.model.dtypes import Array
from adump.model.dump import Use

_GROUP_SHARE = 3  # where the trials are too few for the modules, one in so many goes to a group
_MOST_RETRIES = 16  # runs that try to shrink a set, once it has been found
_NEARLY = 1.1  # errors only roughly add up by their squares, so a near miss is worth a run


class Effect(NamedTuple):
    error: float
    measured: bool  # or else it is a share of its group's, by the error that it adds


class Proposal(NamedTuple):
    keep: list[str]
    error: float  # of the results, with those modules wide


class Worst:
    """The relative error of the worst result."""

    def __init__(self) -> None:
        self._errors: dict[Hashable, Error] = defaultdict(Error)

    def add(self, key: Hashable, error: Error) -> None:
        self._errors[key] = self._errors[key].pooled(error)

    @property
    def relative(self) -> float:
        return max((error.relative for error in self._errors.values()), default=0.0)


def planned_runs(modules: int, most: int) -> int:
    """About how many runs `Trials.effects` and `Trials.propose` take."""
    return min(modules, most) + 3 + modules.bit_length() + min(modules, _MOST_RETRIES)


@dataclass
class Trials:
    run: Run
    references: References
    ops: Sequence[int]
    added: Added
    results: Mapping[Use, Hashable]  # as `Run.results`
    exact: Mapping[Use, Array]
    needs: Mapping[str, set[str]]  # a module stays narrow unless these are wide too
    tick: Callable[[], None]  # called after each simulated run

    def __post_init__(self) -> None:
        self._starts: dict[str, int] = {}  # where in `ops` each module that adds error begins
        lossy = {self.run.modules[use.op] for use in self.added.types}
        for at, index in enumerate(self.ops):
            if (module := self.run.modules[index]) in lossy:
                self._starts.setdefault(module, at)
        self._known: dict[frozenset[str], float] = {}

    def _simulation(self, narrow: Collection[str]) -> Simulation:
        return Simulation(self.run, self.references, self.added.types, self.added.errors, narrow)

    def _finish(self, simulation: Simulation, start: int = 0) -> float:
        worst = Worst()

        def watch(use: Use, array: Array) -> None:
            if use in self.results:
                worst.add(self.results[use], Error.of(array, self.exact[use]))

        simulation.watch = watch
        simulation.run(self.ops[start:], keep=())
        self.tick()
        return worst.relative

    def error(self, wide: Collection[str]) -> float:
        """The results' error with these modules wide, and all others narrow."""
        left = self._starts.keys() - wide
        key = frozenset(module for module in wide if left.isdisjoint(self.needs.get(module, ())))
        if key not in self._known:
            self._known[key] = self._finish(self._simulation(self._starts.keys() - key))
        return self._known[key]

    def _alone(self, groups: Sequence[Sequence[str]]) -> list[float]:
        """The results' error with only one group narrow. What comes before it is run just once."""
        starts = [min(map(self._starts.__getitem__, group)) for group in groups]
        base, reached, found = self._simulation(()), 0, [0.0] * len(groups)
        for at in sorted(range(len(groups)), key=starts.__getitem__):
            base.run(self.ops[reached : starts[at]])
            reached = starts[at]
            trial = self._simulation(groups[at])
            trial.values, trial.promoted = dict(base.values), dict(base.promoted)
            trial.casts_back = False
            found[at] = self._finish(trial, reached)
        return found

    def _halving(self, groups: list[list[str]]) -> tuple[list[list[str]], list[float]]:
        """Groups and their errors. One that gives NaN is split, until the module is found."""
        done, totals = [], []
        while groups:
            tried, groups = zip(groups, self._alone(groups), strict=True), []
            for group, total in tried:
                if total == math.inf and (half := len(group) // 2):
                    groups += group[:half], group[half:]
                else:
                    done.append(group)
                    totals.append(total)
        return done, totals

    def effects(self, most: int, survey: Survey) -> dict[str, Effect]:
        """Each module's effect, in about `most` runs.

        If there are more modules, runs of neighbours are tried together first, and then those
        modules alone that seem to matter most. Independent errors add up by their squares.
        """
        added, found = self.added.relative, {}
        unknown = {self.run.modules[use.op] for use in self.added.unknown}
        modules = []
        for module in self._starts:
            if added.get(module) or module in unknown:
                modules.append(module)
            else:
                found[module] = Effect(0.0, True)
        groups: list[list[str]] = []
        totals: list[float] = []
        if len(modules) > most:
            # An overflow is no small independent error, and would hide the rest of its group.
            first = [m for m in modules if m in survey.overflowing or added.get(m) == math.inf]
            rest = [module for module in modules if module not in first]
            size = max(math.ceil(len(rest) / max(most // _GROUP_SHARE, 1)), 1)
            groups, totals = self._halving(
                [rest[at : at + size] for at in range(0, len(rest), size)]
            )
            shares: dict[str, float] = {}
            for group, total in zip(groups, totals, strict=True):
                shares |= self._shares(group, total)
            ranked = first + sorted(rest, key=shares.__getitem__, reverse=True)
            modules = ranked[: max(most - len(groups), 0)]
            found |= {module: Effect(math.inf, False) for module in first}
        alone = self._alone([[module] for module in modules])
        found |= {m: Effect(error, True) for m, error in zip(modules, alone, strict=True)}
        for group, total in zip(groups, totals, strict=True):
            seen = math.hypot(*(found[module].error for module in group if module in found))
            left = math.sqrt((total - seen) * (total + seen)) if total > seen else 0.0
            unseen = [module for module in group if module not in found]
            found |= {m: Effect(share, False) for m, share in self._shares(unseen, left).items()}
        return found

    def _shares(self, group: Sequence[str], total: float) -> dict[str, float]:
        known = [self.added.relative[m] for m in group if self.added.relative.get(m)]
        sizes = [self.added.relative.get(m) or max(known, default=1.0) for m in group]
        norm = math.hypot(*sizes)
        return {module: total * size / norm for module, size in zip(group, sizes, strict=True)}

    def propose(self, effects: Mapping[str, Effect], most: float) -> Proposal:
        """Few modules to keep wide, so that the results' error is at most `most`.

        Those that overflow come first, then the others by their effect, as many as it takes. Then
        some are tried narrow again. Every step is checked by a simulated run.
        """
        if self.error(()) <= most:
            return Proposal([], self.error(()))
        mending = self._simulation(self._starts)
        mending.mends = True
        self._finish(mending)
        ranked = sorted(self._starts, key=lambda module: effects[module].error, reverse=True)
        order = sorted(ranked, key=mending.narrow.__contains__)
        least = len(order) - len(mending.narrow)
        if self.error(order[:least]) > most:
            counts = range(len(order))
            least = bisect.bisect_left(
                counts, True, least + 1, key=lambda count: self.error(order[:count]) <= most
            )
        keep = self._fewer(order[:least], effects, most)
        return Proposal(keep, self.error(keep))

    def _fewer(self, keep: list[str], effects: Mapping[str, Effect], most: float) -> list[str]:
        """Try parts of `keep` narrow again, halving each that fails or has too large an effect."""
        parts, runs = deque([sorted(keep, key=lambda module: effects[module].error)]), 0
        while parts and runs < _MOST_RETRIES:
            part = parts.popleft()
            if math.hypot(self.error(keep), *(effects[m].error for m in part)) <= _NEARLY * most:
                runs += 1
                if self.error(fewer := [module for module in keep if module not in part]) <= most:
                    keep = fewer
                    continue
            if half := len(part) // 2:
                parts += part[:half], part[half:]
        return keep
