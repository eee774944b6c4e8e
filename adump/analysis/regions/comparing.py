"""Comparing one rank of two runs as programs: their results, and if need be their logic."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from adump.analysis.compare.comparison import Comparison, compare_tensors
from adump.analysis.pair.columns import Columns
from adump.analysis.pair.operators import pair as pair_operators
from adump.analysis.pair.pairs import BY_USER, LONE_STEP, SET_ASIDE, WARM_UP, Pair
from adump.analysis.regions import outputs
from adump.analysis.regions.blame import Fault, FaultFinder, other_shape
from adump.analysis.regions.boundaries import Boundaries, module_paths, scopes_of
from adump.analysis.regions.calls import Calls
from adump.analysis.regions.checks import Checker, Match
from adump.analysis.regions.end_pairs import Key, pair_ends
from adump.analysis.regions.ends import End, Role, ends_of
from adump.analysis.regions.likeness import SINGLE
from adump.analysis.regions.losses import SCALED_LOSSES, scaled_losses, split_batches
from adump.analysis.regions.outputs import Divergence, Output, TokenDifference
from adump.analysis.regions.pairing import mended_pairs
from adump.analysis.regions.program import Program
from adump.analysis.regions.returns import last_views, returned_in_one_place
from adump.analysis.regions.side import Side
from adump.analysis.regions.source_data import share
from adump.analysis.regions.standings import standings_of
from adump.analysis.regions.sweep import Sweep
from adump.analysis.regions.twins import content_of
from adump.analysis.regions.warm_ups import warm_up_of
from adump.analysis.verdict.facts import Standing
from adump.analysis.verdict.gather import FactFinder
from adump.kernels.expected import Unchecked, operator_precision
from adump.model.dump import Dump, Use
from adump.model.errors import DamageError
from adump.model.operator import ARRAY
from adump.model.structure import ModuleCall
from adump.model.summary import Summary

Known = Mapping[int, Comparison]  # by operator: its only output against its partner's


class Run(NamedTuple):
    """One rank's dump. `offset` turns an index in it into one in the whole run."""

    dump: Dump
    offset: int = 0
    rank: int | None = None


@dataclass
class Findings:
    outputs: list[Output] = field(default_factory=list)
    token: TokenDifference | None = None
    divergence: Divergence | None = None
    pairs: list[Pair] = field(default_factory=list)  # mended by what the values showed
    standings: list[Standing | None] = field(default_factory=list)  # one for each pair
    lone: list[str] = field(default_factory=list)  # results that the other run does not compute
    notes: list[str] = field(default_factory=list)


def compare_programs(
    runs: Sequence[Run], pairs: Sequence[Pair], finder: FactFinder
) -> Findings | None:
    """Evaluate both runs, and compare their regions. None if there is nothing to learn by that."""
    try:
        comparison = _Comparison(runs, pairs, finder)
        if aligned := comparison.pairs_after_warm_up():
            comparison = _Comparison(runs, aligned, finder)
        if not comparison.is_worthwhile():
            return replace(comparison.as_recorded({}), pairs=aligned) if aligned else None
        with ExitStack() as closing:
            return comparison.by_logic(closing)
    except DamageError:  # the rules for pairs report it
        return None


def compare_results(
    runs: Sequence[Run], pairs: Sequence[Pair], finder: FactFinder, known: Known
) -> Findings:
    """Only compare what the runs came to, as it was recorded."""
    try:
        return _Comparison(runs, pairs, finder).as_recorded(known)
    except DamageError as error:
        return Findings(notes=[f"the runs' final results were not compared: {error}"])


def _calls(dump: Dump, program: Program, set_aside: set[int]) -> list[ModuleCall]:
    """The module calls that lie among a program's operators."""
    found, first = [], next(iter(program.ops), len(dump.ops))
    for call in reversed(dump.modules):
        if call.ops.start >= first:
            if set_aside.isdisjoint(call.ops):
                found.append(call)
        elif call.parent is None:
            break
    return found[::-1]


class _Comparison:
    def __init__(self, runs: Sequence[Run], pairs: Sequence[Pair], finder: FactFinder) -> None:
        self.runs, self.pairs, self.finder = runs, pairs, finder
        self.partners = {a: e for a, e, _ in pairs if a is not None and e is not None}
        self.programs: list[Program] = []
        self.calls: list[list[ModuleCall]] = []
        self.warm_ups: list[set[int]] = []
        for run, side in zip(runs, ("actual", "expected"), strict=True):
            indices = [getattr(pair, side) for pair in pairs if pair.how not in SET_ASIDE]
            ops = (run.dump.ops[index] for index in sorted(set(indices) - {None}))
            self.programs.append(Program(op for op in ops if op.type != ARRAY))
            self.warm_ups.append({getattr(pair, side) for pair in pairs if pair.how == WARM_UP})
            set_aside = {getattr(pair, side) for pair in pairs if pair.how in SET_ASIDE}
            self.calls.append(_calls(run.dump, self.programs[-1], set_aside))
        self.outermost = [
            [call for call in own if call.parent is None and not call.backward]
            for own in self.calls
        ]
        self.fixed = [
            *returned_in_one_place(self.programs, self.outermost),
            *last_views(self.programs, self.partners),
        ]
        self.ends = []
        for at, program in enumerate(self.programs):
            fixed = {pair[at].identity for pair in self.fixed}
            others = (e for e in ends_of(program, self.outermost[at]) if e.identity not in fixed)
            ends = [*(pair[at] for pair in self.fixed), *others]
            self.ends.append(sorted(ends, key=lambda end: end.op))
        self.cut_short = self._is_cut_short()

    def _is_cut_short(self) -> bool:
        """Whether a dump is incomplete, and the other run goes on from where it ends."""
        paired = self.partners.keys(), self.partners.values()
        last = [max(own, default=-1) for own in paired]
        ours, theirs = (
            sum(index > end for index in program.written)
            for program, end in zip(self.programs, last, strict=True)
        )
        shorter = self.runs[ours > theirs].dump
        return ours != theirs and bool(shorter.incomplete or shorter.stopped)

    def pairs_after_warm_up(self) -> list[Pair]:
        """The pairs anew, if either run has a warm-up that its steps did not show."""
        ours, theirs = (
            warm_up_of(self.programs[at], self.outermost[at], self.outermost[1 - at])
            for at in (0, 1)
        )
        if not (ours or theirs):
            return []
        rest = [
            Columns((Summary.of(op) for at, op in program.ops.items() if at not in warm_up), {})
            for program, warm_up in zip(self.programs, (ours, theirs), strict=True)
        ]
        return [
            *(pair for pair in self.pairs if pair.how == WARM_UP),
            *(Pair(index, None, WARM_UP) for index in sorted(ours)),
            *(Pair(None, index, WARM_UP) for index in sorted(theirs)),
            *pair_operators(rest[0], rest[1], self.finder.rules.pairs),
            *(pair for pair in self.pairs if pair.how == LONE_STEP),
        ]

    def as_recorded(self, known: Known) -> Findings:
        pairs = pair_ends(self.ends, self.fixed, self.partner_keys(), (), self.cut_short)
        return self._findings([(*pair, None) for pair in pairs], known)

    def is_worthwhile(self) -> bool:
        """Not if every operator is paired and none can be evaluated, nor if a run has no data."""
        if not all(program.written for program in self.programs):
            return False
        if not self.partners and all(len(program.ops) == 1 for program in self.programs):
            return False  # two unlike operators are not two programs
        paired = self.partners.keys(), set(self.partners.values())
        sides = zip(self.programs, paired, strict=True)
        if any(index not in own for program, own in sides for index in program.written):
            return True
        return any(self._can_evaluate(self.programs[0], at) for at in self.programs[0].written)

    def _can_evaluate(self, program: Program, index: int) -> bool:
        op = program.ops[index]
        try:
            has_reference = self.finder.references.find(op) is not None
        except Unchecked:
            return False
        return has_reference and (program.has_places or not op.type.startswith("aten."))

    def partner_keys(self) -> Sequence[Key]:
        partners = self.partners

        def ours(end: End) -> Iterable[Hashable]:
            return [(partners[end.op], end.tensor.label)] if end.op in partners else []

        return ours, lambda end: [(end.op, end.tensor.label)]

    def _findings(self, pairs: Sequence[tuple[End, End, Match | None]], known: Known) -> Findings:
        found = [
            (end, other, self._recorded(end, other, match, known)) for end, other, match in pairs
        ]
        precisions = (
            operator_precision(program.ops[index])
            for program in self.programs
            for index in program.written
        )
        unit = max((precision.unit for precision in precisions if precision), default=0.0)
        offsets = [run.offset for run in self.runs]
        exact = bool(self.finder.override or self.finder.rules.tolerances)
        dumps = [run.dump for run in self.runs]
        return Findings(
            [
                replace(o, rank=self.runs[0].rank)
                for o in outputs.outputs_of(found, unit, exact, offsets)
            ],
            outputs.first_token(dumps, self.ends),
            outputs.first_divergence(dumps, self.warm_ups, self.finder.override),
        )

    def _recorded(self, end: End, other: End, match: Match | None, known: Known) -> Comparison:
        op, tensor = self.programs[0].ops[end.op], end.tensor
        is_whole = op.outputs == (tensor,) and self.programs[1].ops[other.op].outputs == (
            other.tensor,
        )
        if is_whole and end.op in known and self.partners[end.op] == other.op:
            return known[end.op]
        if tensor.size != other.tensor.size:
            return compare_tensors(tensor, other.tensor)
        theirs = outputs.beside(tensor, other.tensor, match and match.arrangement)
        if match and match.real_rows is not None:
            tensor, theirs = (outputs.without_padding(t, match.real_rows) for t in (tensor, theirs))
        override = self.finder.rules.override(op.name, self.finder.override)
        return compare_tensors(tensor, theirs, override, metrics=self.finder.metrics)

    def by_logic(self, closing: ExitStack) -> Findings:
        calls, by_user = self.calls, {pair.actual for pair in self.pairs if pair.how == BY_USER}
        finder, programs, partners = self.finder, self.programs, self.partners
        paths = [module_paths(p.ops.values(), own) for p, own in zip(programs, calls, strict=True)]
        sides = [Side(program, finder.references, closing) for program in programs]
        share(sides[0].source_data, sides[1].source_data)
        sites = {
            end: program.add_reader(end.name, end.tensor, end.sources, end.module)
            for program, ends in zip(programs, self.ends, strict=True)
            for end in ends
        }
        scopes = [
            scopes_of(s, paths[0] & paths[1], own) for s, own in zip(sides, calls, strict=True)
        ]
        checker = Checker(
            sides[0], sides[1], lambda name: finder.rules.override(name, finder.override)
        )
        opaque = {
            ours: theirs for ours, theirs in partners.items() if _are_opaque(sides, ours, theirs)
        }
        named = {
            ours: theirs
            for ours, theirs in partners.items()
            if ours in by_user or ours in opaque or _is_users(programs[0], ours)
        }
        split = split_batches(calls)
        sweep = Sweep(checker, Boundaries(sides, scopes, named, only_by_name=split), opaque)
        sweep.explore()
        pairs = pair_ends(
            self.ends, self.fixed, self.partner_keys(), _values(sweep), self.cut_short
        )
        for end, other in pairs:
            # Integers that were chosen may differ by rounding, and their scores say more.
            if end.role is not Role.CHOICE and end.tensor.size == other.tensor.size:
                sweep.results[sites[end]] = sites[other], end.role is not Role.VARIABLE
        paired = {end for pair in pairs for end in pair}
        lone = [[end for end in own if not (end in paired or end.optional)] for own in self.ends]
        sweep.lost = {sites[end] for end in lone[0]}
        sweep.check_results()
        scaled = scaled_losses(sweep, sides, sites, pairs, lone, split)
        sweep.forget(sites[end] for end in scaled)
        pairs = [pair for pair in pairs if scaled.isdisjoint(pair)]
        lone = [[end for end in own if end not in scaled] for own in lone]
        matches = [(end, other, sweep.matches.get(sites[end])) for end, other in pairs]
        callers = list(map(Calls, programs, calls))
        report = FaultFinder(sweep, scopes, partners, finder.references, callers, split)
        if sweep.endpoints:
            sweep.find_faults(report)
        faults = [fault for fault in report.faults if not fault.minor] or report.faults
        resized = [pair for pair in pairs if pair[0].tensor.size != pair[1].tensor.size]
        faults = faults or [other_shape(*pair) for pair in resized]
        found = self._findings(matches, {})
        grown = [
            output.index - self.runs[0].offset
            for output in found.outputs
            if not (output.close or output.after_choice)
        ]
        lone_sites = [[sites[end] for end in own] for own in lone]
        offsets = [run.offset for run in self.runs]
        ours, theirs = standings_of(sweep, opaque, lone_sites, faults, grown, offsets)
        found.pairs = mended_pairs(self.pairs, sweep, named, (ours, theirs))
        found.standings = [
            theirs.get(pair.expected or 0) if pair.actual is None else ours.get(pair.actual)
            for pair in found.pairs
        ]
        found.notes = [*_notes(sweep, faults), *([SCALED_LOSSES] if scaled and not faults else ())]
        is_shared = sweep.agreed.__contains__, checker.is_known
        found.lone = [
            f"{end.name} is only in the {word} run"
            for at, word in enumerate(() if self.cut_short else ("actual", "expected"))
            for end in lone[at]
            if not (end.op in (ours, theirs)[at] or all(map(is_shared[at], end.sources.writers)))
        ]
        return found


def _is_users(program: Program, index: int) -> bool:
    """Whether the user recorded an operator, whose pair is then more than a guess."""
    op = program.ops.get(index)
    return op is not None and not op.type.startswith("aten.") and "onnx" not in op.context


def _are_opaque(sides: Sequence[Side], ours: int, theirs: int) -> bool:
    """Whether two operators are the same call, which cannot be evaluated."""
    if theirs not in sides[1].unevaluated or ours not in sides[0].program.written:
        return False

    def outline(side: Side, index: int) -> object:
        program = side.program
        sites = (*program.reads(index), *program.written[index])
        return program.ops[index].type, [
            (s[1:], program.tensor(s).shape) for s in sites if s.written
        ]

    return outline(sides[0], ours) == outline(sides[1], theirs)


def _values(sweep: Sweep) -> Sequence[Sequence[Key]]:
    """Keys for a result's twin itself, and then for anything that may be a copy of it."""
    summaries = sweep.checker.index.summaries

    def twins(end: End) -> list[Use]:
        twin = sweep.agreed.get(end.sources.writers[0])
        return [twin.theirs] if twin and twin.theirs in summaries else []

    def own(end: End) -> list[Use]:
        return [end.sources.writers[0]]

    def contents(sites: Callable[[End], list[Use]]) -> Key:
        return lambda end: [content_of(summaries[site]) for site in sites(end)]

    return (twins, own), (contents(twins), contents(own))


def _notes(sweep: Sweep, faults: Sequence[Fault]) -> Iterable[str]:
    program = sweep.checker.ours.program
    if count := sum(match.real_rows is not None for match in sweep.matches.values()):
        yield f"{count:,} tensors differ only at padded positions, which is not held against them"
    differing = [
        site
        for site, match in sweep.matches.items()
        if not match.agrees and match.real_rows is None and site not in sweep.agreed
    ]
    if differing and not faults:
        first = program.ops[min(differing).op].name
        yield (
            f"the runs differ at {len(differing):,} boundaries, first at {first}, but those "
            "differences do not reach the results, or by no more than rounding"
        )
    loose = [m.tolerance for m in sweep.agreed.values() if m.agrees and m.gap.error > SINGLE]
    if loose:
        yield (
            f"{len(loose):,} tensors agree only to within rounding, of data that one run holds or "
            "of operators that could not be evaluated; a smaller fault would hide there"
        )
