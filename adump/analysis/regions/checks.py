"""Whether an actual site agrees with an expected one, and how much room rounding needs there."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from adump.analysis.compare.comparison import compare_tensors
from adump.analysis.compare.tolerance import Override
from adump.analysis.regions import likeness, masks
from adump.analysis.regions.likeness import EXACT, SINGLE, Arrangement, Gap, Summary, gap
from adump.analysis.regions.side import Side
from adump.analysis.regions.twins import Index, content_of
from adump.kernels.bounds.tolerances import default_tolerance
from adump.kernels.expected import operator_precision
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.tensor import Tensor

_MOST_VISITED = 400  # sites of a region that are searched for what was rounded in it
RELATED = 0.5  # unrelated tensors are about 1.4 apart
_CANCELLED = 1e-3  # of its recorded size: a sum that is zero but for rounding
# As in `verdict.growth`: rounding errors grow so much in a region, and larger ones so much.
_GENTLE_GROWTH, _STEEP_GROWTH, _SMALL_ERROR = 8, 100, 0.1
_FEWEST_FOR_BIAS = 16


class Room(NamedTuple):
    """How far apart a region's evaluations may be."""

    tolerance: float = EXACT
    recorded: bool = False  # an operator in it could not be evaluated, so its rounding is there

    def __or__(self, other: "Room") -> "Room":
        return Room(max(self.tolerance, other.tolerance), self.recorded or other.recorded)


class Match(NamedTuple):
    """An actual site held against an expected one."""

    theirs: Use
    arrangement: Arrangement
    gap: Gap
    tolerance: float
    agrees: bool
    real_rows: Array | None = None  # if it differs only in a batch's padding: the other rows
    cancelled: bool = False


def own_room(side: Side, site: Use) -> Room:
    """What a site adds by itself: lone source data, an operator's constants, or its rounding."""
    tensor, op = side.program.tensor(site), side.program.ops[site.op]
    if not dtypes.is_floating(tensor.dtype_name):
        return Room(recorded=site.written and site not in side.values)
    if not site.written:
        return (
            Room(side.source_data.tolerance(tensor.content_digest()))
            if side.is_source(site)
            else Room()
        )
    if site.op in side.unevaluated:
        precision = operator_precision(op, tensor) or dtypes.precision(tensor.dtype_name)
        return Room(max(default_tolerance(precision)[0], EXACT), recorded=True)
    # ONNX stores attributes in float32.
    return Room(
        SINGLE if "onnx" in op.context or any(map(_is_cut_short, op.arguments.values())) else EXACT
    )


def _is_cut_short(value: object) -> bool:
    """Whether a number looks like a constant that was written down to float32's digits."""
    if type(value) is not float or not 0 < abs(value) < 1e30:
        return False
    digits = len(np.format_float_scientific(abs(value), trim="-").partition("e")[0]) - 1
    return 7 <= digits <= 12 or (digits > 12 and float(np.float32(value)) == value)


class Checker:
    """It evaluates the whole expected run when it is made."""

    def __init__(self, ours: Side, theirs: Side, override: Callable[[str], Override]) -> None:
        self.ours, self.theirs, self._override = ours, theirs, override
        self.known: set[Hashable] = set()  # the expected contents that the actual run has too
        self._equal_sources: set[Hashable] = set()
        self._widest = SINGLE
        summaries, lone = {}, set(theirs.source_data.lone())
        for index, written in theirs.program.written.items():
            theirs.step(index)
            for site in theirs.program.reads(index) if lone else ():
                if theirs.is_source(site) and theirs.program.tensor(site).digest in lone:
                    lone.remove(theirs.program.tensor(site).digest)
                    summaries[site] = Summary.of(theirs.at(site))
            summaries |= {use: Summary.of(theirs.value(use)) for use in written}
        self._rooms = {site: own_room(theirs, site) for site in summaries}
        self._widest = max([SINGLE, *(room.tolerance for room in self._rooms.values())])
        self.index = Index(summaries)

    def is_known(self, theirs: Use) -> bool:
        summary = self.index.summaries.get(theirs)
        return summary is not None and content_of(summary) in self.known

    def hold_the_same(self, *theirs: Use) -> bool:
        """Whether expected sites hold one tensor, or its copies."""
        found = [self.index.summaries.get(site) for site in theirs]
        return len({summary and content_of(summary) for summary in found}) == 1 and all(found)

    def learn(self, theirs: Use) -> None:
        """From now on, regions of the expected run begin after this site."""
        sites = (theirs, *self.theirs.program.behind(theirs))
        found = filter(None, map(self.index.summaries.get, sites))
        self.known.update(map(content_of, found))

    def twin(self, use: Use, array: Array, summary: Summary, room: Room, near: int) -> Match | None:
        """The expected site that a value equals most nearly, if there is any."""
        best: Match | None = None
        tensor = self.ours.program.tensor(use)
        for site in self.index.candidates(summary, max(room.tolerance, self._widest), near):
            tolerance, least = room.tolerance, summary.distance(self.index.summaries[site])
            if best and least >= best.gap.error / 2:
                continue
            if least > tolerance and least > (room | self._their_room(site)).tolerance:
                continue
            theirs = self.theirs.at(site)
            for arrangement in likeness.arrangements(tensor, self.theirs.program.tensor(site)):
                found = gap(array, arrangement(theirs))
                if tolerance < found.error <= self._widest:
                    tolerance = (room | self._their_room(site)).tolerance
                if found.within(tolerance if summary.floating else 0):
                    if best is None or found.error < best.gap.error:
                        best = Match(site, arrangement, found, tolerance, agrees=True)
                    break
            if best and best.gap.error <= SINGLE:
                break
        return best

    def _their_room(self, site: Use) -> Room:
        room = Room()
        for found in itertools.islice(self.theirs.cone(site, self._ends_room(site)), _MOST_VISITED):
            if found == site or not (found.written and self.is_known(found)):
                room |= self._rooms.get(found) or own_room(self.theirs, found)
        return room

    def _ends_room(self, site: Use) -> Callable[[Use], bool]:
        return lambda found: found.written and found != site and self.is_known(found)

    def against(
        self, site: Use, others: Sequence[Use], sure: bool, room: Room, flat: bool = False
    ) -> Match | None:
        """The one of `others` that a site agrees with, or else the one that it should."""
        tensor, program = self.ours.program.tensor(site), self.theirs.program
        keys = [self._source_key(site, other) for other in others]
        for other, key in zip(others, keys, strict=True):
            if key and (key in self._equal_sources or tensor.same_content(program.tensor(other))):
                return Match(
                    other, Arrangement.flat(tensor, program.tensor(other)), Gap(0), 0, True
                )
        array, tried = self.ours.at(site), []
        for other, key in zip(others, keys, strict=True):
            theirs, tolerance = self.theirs.at(other), room.tolerance
            for arrangement in self._arrangements(site, other, flat):
                found = gap(array, arrangement(theirs))
                if tolerance < found.error and found.error < RELATED:
                    tolerance = self._tolerance(site, other, room)
                if array.dtype.kind not in "fc":
                    tolerance = 0
                tried.append(Match(other, arrangement, found, tolerance, found.within(tolerance)))
                if tried[-1].agrees:
                    if key and not found.error:
                        self._equal_sources.add(key)
                    return tried[-1]
        best = min(tried, key=lambda match: match.gap.error)
        if best.gap.error >= RELATED and array.dtype.kind in "fc":
            if not sure:
                return None
            best = min(tried, key=lambda match: self.is_known(match.theirs))  # one still unclaimed
        return self._excused(site, array, best)

    def against_mask(self, site: Use, other: Use) -> Match | None:
        """None unless the two are a mask in its two forms, and differ."""
        found = masks.other_mask(self.ours.at(site), self.theirs.at(other))
        if found is None:
            return None
        both = self.ours.program.tensor(site), self.theirs.program.tensor(other)
        arrangement = Arrangement.flat(*both)._replace(recoding=found[0])
        return Match(other, arrangement, Gap(found[1]), 0, agrees=False)

    def _source_key(self, site: Use, other: Use) -> Hashable:
        """Weights are read again for each token, and need comparing only once."""
        if not (self.ours.is_source(site) and self.theirs.is_source(other)):
            return None
        both = self.ours.program.tensor(site), self.theirs.program.tensor(other)
        return tuple((t.content_digest(), t.dtype_name, t.shape, t.strides) for t in both)

    def _tolerance(self, site: Use, other: Use, room: Room) -> float:
        tolerance = (room | self._their_room(other)).tolerance
        if self._source_key(site, other):  # it may be the outcome of steps that were not recorded
            both = self.ours.program.tensor(site), self.theirs.program.tensor(other)
            kinds = (t.dtype_name for t in both if dtypes.is_floating(t.dtype_name))
            return max([tolerance, *(default_tolerance(dtypes.precision(k))[0] for k in kinds)])
        return tolerance

    def _arrangements(self, site: Use, other: Use, flat: bool) -> list[Arrangement]:
        """The first is the likeliest. Within one framework, one shape means one order."""
        ours, theirs = self.ours.program.tensor(site), self.theirs.program.tensor(other)
        ops = self.ours.program.ops[site.op], self.theirs.program.ops[other.op]
        alike = ("onnx" in ops[0].context) == ("onnx" in ops[1].context)
        if flat or (ours.shape == theirs.shape and alike):
            return [Arrangement.flat(ours, theirs)]
        found = list(likeness.arrangements(ours, theirs))
        if ours.shape != theirs.shape and len(ours.shape) == len(theirs.shape):
            stored = Arrangement(theirs.order, ours.order, ours.shape)
            found.sort(key=lambda arrangement: arrangement != stored)
        return found

    def _excused(self, site: Use, array: Array, match: Match) -> Match:
        """A difference may be the user's to allow, be noise around zero, or lie in padding."""
        if array.dtype.kind not in "fc":
            return match
        theirs = match.arrangement(self.theirs.at(match.theirs))
        program = self.ours.program
        writer = next(iter(program.behind(site)), site)
        override = self._override(program.ops[writer.op].name)
        if override and compare_tensors(Tensor.of(array), Tensor.of(theirs), override).passed:
            return match._replace(agrees=True)
        recorded = Summary.of(dtypes.widen(self.theirs.program.tensor(match.theirs).numpy()))
        norms = [Summary.of(side).norm for side in (array, theirs)]
        comparable = math.isfinite(match.gap.error) or not norms[1]
        if comparable and 0 < max(norms) < _CANCELLED * recorded.norm and np.isfinite(array).all():
            return match._replace(agrees=True, cancelled=True)
        tolerance = max(match.tolerance, self._their_room(match.theirs).tolerance)
        for axes in dict.fromkeys((tuple(range(array.ndim)), program.tensor(site).order)):
            ours, others = array.transpose(axes), theirs.transpose(axes)
            for mask in self.theirs.masks:
                if mask.size in itertools.accumulate(ours.shape[:-1], lambda a, b: a * b):
                    real = (side.reshape(mask.size, -1)[mask] for side in (ours, others))
                    if gap(*real).within(tolerance):
                        return match._replace(real_rows=mask)
        return match

    def is_recorded(self, match: Match, room: Room) -> bool:
        return (room | self._their_room(match.theirs)).recorded

    def recorded_gap(self, site: Use, match: Match) -> Gap:
        ours, theirs = self.ours.program.tensor(site), self.theirs.program.tensor(match.theirs)
        return gap(dtypes.widen(ours.numpy()), match.arrangement(dtypes.widen(theirs.numpy())))

    def grows_gently(self, site: Use, match: Match, inputs: Sequence[tuple[Use, Match]]) -> bool:
        """For a region that cannot be evaluated: whether its recorded inputs explain its error."""
        both = self.ours.program.tensor(site), self.theirs.program.tensor(match.theirs)
        if not dtypes.is_floating(both[0].dtype_name):
            return False
        unit = max(dtypes.precision(tensor.dtype_name).unit for tensor in both)
        gaps = (self.recorded_gap(*pair).error for pair in inputs)
        before, after = unit + max(gaps, default=0), self.recorded_gap(site, match)
        if before > min(4 * math.sqrt(unit), _SMALL_ERROR):
            return after.error <= _STEEP_GROWTH * before
        unbiased = both[0].size <= _FEWEST_FOR_BIAS or after.bias <= 2 * before
        return after.within(match.tolerance) or (
            after.error <= _GENTLE_GROWTH * before and unbiased
        )
