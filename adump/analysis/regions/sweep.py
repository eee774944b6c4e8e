"""Evaluating the actual run beside the expected one, to find where their logic parts.

Each actual value that has a twin takes the twin's values, so every region starts from equal inputs.
A boundary that differs is only a *suspect*, since later operators may make up for it, as they do
for a folded batch norm. It is *blamed* if the difference lasts until an *endpoint*: a result, an
operator that cannot be evaluated, or several more boundaries. It then takes the expected values
too, and what follows is evaluated again, so that it is not blamed and further faults are found.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from adump.analysis.regions.boundaries import Boundaries, Counterparts
from adump.analysis.regions.checks import RELATED, Checker, Match, Room, own_room
from adump.analysis.regions.likeness import EXACT, Arrangement, Gap, Summary
from adump.analysis.regions.program import USER
from adump.analysis.regions.twins import content_of
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.tensor import Tensor

# A permuted MLP differs at three boundaries in a row, and is right all the same.
_PATIENCE = 4
_MOST_VISITED, _MOST_RIVALS = 2000, 16
_NEARLY = 0.05  # a relative error


class Taint(NamedTuple):
    """The earliest suspect behind a value, and how many boundaries have differed since."""

    suspect: Use
    depth: int


class _State(NamedTuple):
    """What is known of an actual site."""

    room: Room = Room()
    near: int = 0  # the expected run's operator that it has got to
    taint: Taint | None = None


class Difference(NamedTuple):
    site: Use
    match: Match
    by_growth: bool


class _Probe(NamedTuple):
    """A suspect that has taken the expected values. If its endpoint is unmoved, it was harmless."""

    endpoint: Use
    error: float
    mattered: Callable[[bool], None]


class Sweep:
    def __init__(self, checker: Checker, boundaries: Boundaries, opaque: Mapping[int, int]) -> None:
        """`opaque` pairs the operators that neither run can evaluate, which other rules judge."""
        self.checker, self._boundaries, self._opaque = checker, boundaries, opaque
        self._their_opaque = set(opaque.values())
        self._side, self._program = checker.ours, checker.ours.program
        self.results: dict[Use, tuple[Use, bool]] = {}  # the expected read, and if order is fixed
        self.agreed: dict[Use, Match] = {}  # twins, agreeing boundaries, and blamed sites
        self.matches: dict[Use, Match] = {}  # the last check of each boundary
        self.endpoints: set[Use] = set()
        self.lost: set[Use] = set()  # results without a counterpart, which may be endpoints too
        self._blamed: dict[Use, Match] = {}
        self._states: dict[Use, _State] = {}
        self._summaries: dict[Use, Summary] = {}
        self._first_holders: dict[Hashable, Use] = {}  # by content
        self._stale = set(self._program.written)
        self._todo: list[int] = []
        self._queued: set[int] = set()
        self._report: Callable[[Difference], Callable[[bool], None]] | None = None
        self._relevant: set[int] = set()
        self._probe: _Probe | None = None

    def explore(self) -> None:
        """Evaluate the run, and blame nothing."""
        self._visit(self._program.written)

    def check_results(self) -> None:
        self._visit([site.op for site in self.results])

    def forget(self, results: Iterable[Use]) -> None:
        """Let these results differ."""
        for site in results:
            self.results.pop(site, None)
            self.matches.pop(site, None)
            self.endpoints.discard(site)
            self.lost.discard(site)

    def find_faults(self, report: Callable[[Difference], Callable[[bool], None]]) -> None:
        """Find what the endpoints' differences come from.

        `report` sees each suspect before it is replaced, and returns a function that is then told
        whether it mattered.
        """
        for endpoint in self.endpoints | self.lost:
            cone = self._side.cone(endpoint, lambda site: self._is_settled(site, endpoint))  # noqa: B023
            self._relevant.update(site.op for site in cone)
        self._report = report
        self._visit([*self._program.written, *(site.op for site in (*self.results, *self.lost))])

    def _is_settled(self, site: Use, endpoint: Use) -> bool:
        explored = site.written and site.op in self._relevant
        return explored or (site != endpoint and site in self.agreed and not self._taint(site))

    def _taint(self, site: Use) -> Taint | None:
        return self._states[site].taint if site in self._states else None

    def _visit(self, ops: Iterable[int]) -> None:
        self._queued = set(ops)
        self._todo = sorted(self._queued)
        while self._todo:
            if self._probe and self._todo[0] > self._probe.endpoint.op:
                self._end_probe()
            index = heapq.heappop(self._todo)
            self._queued.discard(index)
            self._process(index)
        self._end_probe()

    def _queue(self, index: int) -> None:
        if index not in self._queued:
            self._queued.add(index)
            heapq.heappush(self._todo, index)

    def _process(self, index: int) -> None:
        reads = self._program.reads(index)
        given = [self._read(site) for site in reads]
        if index in self._queued:  # a blamed suspect has put it back, behind what it must wait for
            return
        state = _joined(given)
        stale = index in self._stale
        if stale:
            self._stale.discard(index)
            self._side.step(index)
        if index in self._side.unevaluated and index not in self._opaque:
            for site, found in zip(reads, given, strict=True):
                if found.taint and self._blame(site, found.taint):
                    return
        for use in self._program.written.get(index, ()):
            before = self._states.get(use), self._twin_of(use)
            self._states[use] = self._value(use, state, stale)
            changed = stale and (before[1] is None or before[1] != self._twin_of(use))
            if changed or before[0] != self._states[use]:
                self._spread(use, changed)
        for use in self._program.written.get(index, ()):
            taint, match = self._taint(use), self.matches.get(use)
            lasting = taint and taint.depth >= _PATIENCE and match and not match.agrees
            if taint and lasting and self._report and self._blame(use, taint):
                return

    def _twin_of(self, use: Use) -> tuple[Use, Arrangement] | None:
        return self.agreed[use][:2] if use in self.agreed else None

    def _spread(self, use: Use, changed: bool) -> None:
        for reader, _ in self._program.readers.get(use, ()):
            is_user = self._program.ops[reader].type == USER
            if changed and not is_user:
                self._stale.add(reader)
            if self._report or not is_user:
                self._queue(reader)

    def _read(self, site: Use) -> _State:
        if site in self._blamed:
            return _State(near=self._blamed[site].theirs.op)
        behind = self._program.behind(site)
        state = _joined([self._states.get(use, _State()) for use in behind])
        state = state._replace(room=state.room | own_room(self._side, site))
        was_replaced = self._side.replaced.pop((site.op, site.slot), None)
        self.agreed.pop(site, None)
        is_final = site in self.results or self._is_opaque_input(site)
        settled = state.room == Room() and all(use in self.agreed for use in behind)
        if is_final or self._report or not settled:
            state = self._at_boundary(site, state)
        if bool(was_replaced) != ((site.op, site.slot) in self._side.replaced):
            self._stale.add(site.op)
        self._states[site] = state
        if state.taint and (is_final or site in self.lost):
            self._blame(site, state.taint)
        return state

    def _is_opaque_input(self, site: Use) -> bool:
        """Its operator's results will be taken as equal, so this is the last chance to see."""
        partner = self._opaque.get(site.op)
        if partner is None:
            return False
        theirs = self.checker.theirs.program.behind(site._replace(op=partner))
        ours = any(use.op not in self._opaque for use in self._program.behind(site))
        return ours or any(use.op not in self._their_opaque for use in theirs)

    def _value(self, use: Use, given: _State, stale: bool) -> _State:
        if use in self._blamed:
            self._take(use, self._blamed[use])
            return _State(near=self._blamed[use].theirs.op)
        if use.op in self._opaque:
            other = use._replace(op=self._opaque[use.op])
            both = self._program.tensor(use), self.checker.theirs.program.tensor(other)
            self._take(use, Match(other, Arrangement.flat(*both), Gap(0), EXACT, agrees=True))
            return _State(near=other.op)
        state = given._replace(room=given.room | own_room(self._side, use))
        if stale:
            self.agreed.pop(use, None)
            array = self._side.value(use)
            self._summaries[use] = summary = Summary.of(array)
            if twin := self.checker.twin(use, array, summary, state.room, state.near):
                self._take(use, twin)
        if twin := self.agreed.get(use):
            telling = self._is_telling(use)
            near = twin.theirs.op if telling else state.near
            state = _State(near=near, taint=None if telling else state.taint)
        return self._at_boundary(use, state)

    def _is_telling(self, use: Use) -> bool:
        """Whether having a twin shows that a value's inputs were right. A copy's does not,
        nor does that of a value which this run has computed before.
        """
        summary = self._summaries[use]
        if self._first_holders.setdefault(content_of(summary), use) < use:
            return False
        inputs = filter(None, map(self._summaries.get, self._program.read_by(use.op)))
        is_copy = any(
            summary.distance(other) <= EXACT and summary.size == other.size for other in inputs
        )
        return summary.floating and not (summary.constant or is_copy)

    def _at_boundary(self, site: Use, state: _State) -> _State:
        """The state of a site after it was held against its counterpart, if it has one."""
        self.matches.pop(site, None)
        if site in self.results:
            other, flat = self.results[site]
            match = self.checker.against(site, [other], True, state.room, flat)
        elif site.op in self._opaque and not self._is_opaque_input(site):
            return _State(near=state.near)
        elif found := self._boundaries.counterparts(site, state.near):
            twin = self.agreed.get(site)
            if twin and twin.theirs in found.sites:
                return state._replace(taint=None)
            sure = found.sure and not self._is_extra(site, found)
            match = self.checker.against(site, found.sites, sure, state.room)
            if match and match.gap.error >= RELATED and site.written and not state.taint:
                match = self._as_insertion(site, state.room) or match
        elif mask := self._boundaries.in_other_form(site, state.near):
            match = self.checker.against_mask(site, mask)
        else:
            match = None
        if match is None:
            return state
        may_be_rounding = not (match.agrees or match.arrangement.recoding or state.taint)
        if may_be_rounding and self.checker.is_recorded(match, state.room):
            match = match._replace(
                agrees=self.checker.grows_gently(site, match, self._inputs(site))
            )
        if match.real_rows is not None and site in self.results:
            match = match._replace(agrees=True)
        self.matches[site] = match
        if match.agrees:
            if match.gap.error or site.written:
                self._take(site, match)
            else:
                self.agreed[site] = match
                self.checker.learn(match.theirs)
            return _State(near=match.theirs.op if not self._side.is_source(site) else state.near)
        suspect, depth = state.taint or Taint(site, 0)
        return state._replace(taint=Taint(suspect, depth + site.written))

    def _is_extra(self, site: Use, found: Counterparts) -> bool:
        """This run has more such sites than the other. One is no sign of a fault if it is right,
        or if its counterpart's value is at another of them."""
        if not found.rivals or self._side.is_source(site):
            return False
        if all(use in self.agreed for use in self._program.behind(site)):
            return True
        due = self.checker.theirs.program.behind(found.sites[0])
        held = (use for rival in found.rivals[:_MOST_RIVALS] for use in self._program.behind(rival))
        twins = filter(None, map(self.agreed.get, held))
        return bool(due) and any(self.checker.hold_the_same(twin.theirs, *due) for twin in twins)

    def _as_insertion(self, site: Use, room: Room) -> Match | None:
        """A value that is nearly what its region began with is that, changed by extra work."""
        size = self._program.tensor(site).size
        inputs = (match.theirs for use, match in self._inputs(site) if use.written)
        others = [use for use in inputs if self.checker.theirs.program.tensor(use).size == size]
        found = self.checker.against(site, others[:1], False, room) if others else None
        return found if found and found.gap.error < _NEARLY else None

    def _inputs(self, site: Use) -> list[tuple[Use, Match]]:
        """The agreeing sites that a site's region begins at."""
        cone = self._side.cone(site, lambda other: other != site and other in self.agreed)
        found = itertools.islice(cone, 1, _MOST_VISITED)
        return [(other, self.agreed[other]) for other in found if other in self.agreed]

    def _take(self, site: Use, match: Match) -> None:
        """Give a site the values of its counterpart."""
        load = partial(_arranged, self.checker, match, self._program.tensor(site))
        if site.written:
            self._side.store.link(site, load)
        elif site not in self.results:
            self._side.replaced[site.op, site.slot] = load
        self.agreed[site] = match
        self.checker.learn(match.theirs)

    def _blame(self, endpoint: Use, taint: Taint) -> bool:
        """Whether the suspect was blamed."""
        if self._report is None:
            self.endpoints.add(endpoint)
            return False
        if endpoint.op not in self._relevant or endpoint.op in self._queued:
            return False
        if taint.suspect in self._blamed:
            return False
        self._end_probe()
        site, match = taint.suspect, self.matches[taint.suspect]
        by_growth = self.checker.is_recorded(match, self._states[site].room)
        mattered = self._report(Difference(site, match, by_growth))
        if endpoint in self.matches and endpoint != site:
            self._probe = _Probe(endpoint, self.matches[endpoint].gap.error, mattered)
        else:
            mattered(True)
        self._blamed[site] = match
        self._take(site, match)
        if site.written:
            self._states[site] = _State(near=match.theirs.op)
            self._spread(site, changed=True)
        else:
            self._states.pop(site)
            self._stale.add(site.op)
        self._queue(site.op)
        self._queue(endpoint.op)
        return True

    def _end_probe(self) -> None:
        if probe := self._probe:
            self._probe, after = None, self.matches.get(probe.endpoint)
            seen_again = probe.endpoint.op not in self._queued
            unmoved = seen_again and after and not after.agrees and math.isfinite(probe.error)
            probe.mattered(not (after and unmoved and math.isclose(after.gap.error, probe.error)))


def _arranged(checker: Checker, match: Match, ours: Tensor) -> Array:
    """In our type: booleans may equal integers, but their negations differ."""
    array = match.arrangement(checker.theirs.at(match.theirs))
    if dtypes.is_floating(ours.dtype_name):
        return array
    return array.astype(ours.dtype.newbyteorder("="), copy=False)


def _joined(states: list[_State]) -> _State:
    room, near, taints = Room(), 0, []
    for state in states:
        room, near = room | state.room, max(near, state.near)
        if state.taint:
            taints.append(state.taint)
    if not taints:
        return _State(room, near)
    first = min((taint.suspect for taint in taints), key=lambda site: (site.op, site.written))
    return _State(room, near, Taint(first, max(taint.depth for taint in taints)))
