"""Boundaries: the sites that should hold the same values in both runs, by the runs' structure.

A twin shows that two tensors agree. Only a boundary can show that they disagree.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from adump.analysis.regions.side import Side
from adump.model import dtypes
from adump.model.dump import Use
from adump.model.operator import Operator
from adump.model.structure import ModuleCall

_MOST_CANDIDATES = 6
_MOST_INPUTS = 5  # an operator with more, such as an optimizer's, is not known by one parameter


class Counterparts(NamedTuple):
    sites: Sequence[Use]
    sure: bool  # if none of them agrees, the first is the one to hold the site against
    rivals: Sequence[Use]  # this run's such sites in the call, if it has more than the other


class Scope(NamedTuple):
    """The innermost module around an operator that both runs have, and which call of it."""

    path: str
    backward: bool
    call: int  # its first operator


def enclosing(path: str) -> Iterator[str]:
    """A module's path, and those of the modules around it."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def module_paths(ops: Collection[Operator], calls: Sequence[ModuleCall]) -> set[str]:
    own = {op.module for op in ops} | {call.path for call in calls}
    return {outer for path in own for outer in enclosing(path)}


def scopes_of(side: Side, common: set[str], calls: Sequence[ModuleCall]) -> dict[int, Scope]:
    """A call lasts until an operator outside the module writes, or another call of it begins."""
    starts: dict[str, list[int]] = defaultdict(list)
    for call in calls:
        starts[call.path].append(call.ops.start)
    found: dict[int, Scope] = {}
    running: dict[tuple[str, bool], int] = {}
    for index in side.program.written:
        op = side.program.ops[index]
        backward = bool(op.context.get("backward"))
        around = [(path, backward) for path in enclosing(op.module) if path in common]
        key = around[0] if around else ("", backward)
        if "onnx" not in op.context:  # a graph's order may mix its modules, which run once each
            running = {other: running[other] for other in around or [key] if other in running}
        begun = starts[key[0]]
        if bisect.bisect_right(begun, index) > bisect.bisect_right(begun, running.get(key, index)):
            del running[key]
        found[index] = Scope(*key, running.setdefault(key, index))
    return found


class _Key(NamedTuple):
    """What a site has in common with its counterpart."""

    place: Hashable
    written: bool
    size: int
    floating: bool
    source: bool


class Boundaries:
    """`partners` are the operators that the user named, or that cannot be evaluated."""

    def __init__(
        self,
        sides: Sequence[Side],
        scopes: Sequence[Mapping[int, Scope]],
        partners: Mapping[int, int],
        only_by_name: bool,
    ) -> None:
        names = [partners, {index: index for index in partners.values()}]
        self._ours, self._theirs = (
            _Sites(*side, only_by_name) for side in zip(sides, scopes, names, strict=True)
        )

    def counterparts(self, site: Use, near: int) -> Counterparts | None:
        """By the surest evidence that both runs have. The expected run has got to op `near`."""
        return self._find(site, near, lambda key: key)

    def in_other_form(self, site: Use, near: int) -> Use | None:
        """What would be a read's counterpart, but that only one of the two is floating."""
        found = not site.written and self._find(
            site, near, lambda key: key._replace(floating=not key.floating)
        )
        return found.sites[0] if found and found.sure else None

    def _find(self, site: Use, near: int, their_key: Callable[[_Key], _Key]) -> Counterparts | None:
        for key, call in self._ours.keys.get(site, ()):
            ours, theirs = self._ours.calls[key], self._theirs.calls.get(their_key(key))
            if not theirs:
                continue
            if len(ours) == len(theirs):
                others = theirs[call]
            else:
                later = bisect.bisect_left(theirs, near, key=lambda sites: sites[-1].op)
                others = theirs[min(later, len(theirs) - 1)]
            place = bisect.bisect_left(ours[call], site.op, key=lambda other: other.op)
            place = ours[call].index(site, place)
            at = min(place * len(others) // len(ours[call]), len(others) - 1)
            close = range(max(at - _MOST_CANDIDATES, 0), min(at + _MOST_CANDIDATES, len(others)))
            nearest = sorted(close, key=lambda other: abs(other - at))[:_MOST_CANDIDATES]
            sure = len(others) in (1, len(ours[call]))
            rivals = ours[call] if len(ours[call]) > len(others) else ()
            return Counterparts([others[other] for other in nearest], sure, rivals)
        return None


class _Sites:
    """One run's sites, by a key that the other run's would have too, and then by call."""

    def __init__(
        self, side: Side, scopes: Mapping[int, Scope], names: Mapping[int, int], only_by_name: bool
    ) -> None:
        self._side, self._program, self._scopes = side, side.program, scopes
        self.calls: dict[_Key, list[list[Use]]] = defaultdict(list)
        self.keys: dict[Use, list[tuple[_Key, int]]] = defaultdict(list)  # the surest first
        self._latest: dict[_Key, int] = {}
        self._last_writes = {
            self._phase(use): use for use, tensor in self._program.values.items() if tensor.variable
        }
        for index, written in self._program.written.items():
            reads = self._program.reads(index)
            first, last = self._parameters(index, reads)
            for site in (*reads, *written):
                if index in names:
                    self._add(site, ("operator", names[index], site.slot), index)
                self._by_name(site)
                if only_by_name:
                    continue
                if scopes[index].path and self._crosses(site):
                    self._add(site, scopes[index][:2], scopes[index].call)
                if data := last if site.written else first:
                    self._add(site, ("parameter", data, scopes[index].backward), index)

    def _add(self, site: Use, place: Hashable, call: int) -> None:
        tensor = self._program.tensor(site)
        floating, source = dtypes.is_floating(tensor.dtype_name), self._side.is_source(site)
        key = _Key(place, site.written, tensor.size, floating, source)
        if self._latest.get(key) != call:
            self._latest[key] = call
            self.calls[key].append([])
        self.calls[key][-1].append(site)
        self.keys[site].append((key, len(self.calls[key]) - 1))

    def _phase(self, use: Use) -> Hashable:
        op = self._program.ops[use.op]
        backward = self._scopes[use.op].backward
        return self._program.values[use].variable, op.step, op.train_step, backward

    def _by_name(self, site: Use) -> None:
        tensor, op = self._program.tensor(site), self._program.ops[site.op]
        if site.written and "onnx" in op.context and tensor.name:
            self._add(site, ("value", tensor.name), op.index)
        elif tensor.variable and (
            self._last_writes[self._phase(site)] == site
            if site.written
            else self._side.is_source(site)
        ):
            self._add(site, ("variable", tensor.variable, self._scopes[site.op].backward), op.index)

    def _crosses(self, site: Use) -> bool:
        """Whether a site enters or leaves its call. What is saved for backward passes does not."""
        own = self._scopes[site.op]
        if site.written:
            others = [self._scopes.get(index) for index, _ in self._program.readers.get(site, ())]
        else:
            others = [self._scopes[use.op] for use in self._program.behind(site)] or [None]
        return any(
            other is None or (other != own and other.backward <= own.backward)
            if site.written
            else other is None or (other != own and other.backward >= own.backward)
            for other in others
        )

    def _parameters(self, index: int, reads: Sequence[Use]) -> tuple[Hashable, Hashable]:
        """The largest and the smallest source data that an operator reads and both runs have.

        Operators that read one weight have one input, and those that add one bias have one output.
        """
        program, shared = self._program, self._side.source_data.shared
        if len(reads) > _MOST_INPUTS or program.values[program.written[index][0]].variable:
            return None, None
        sources = [program.tensor(read) for read in reads if self._side.is_source(read)]
        known = [t for t in sources if t.size > 1 and t.content_digest() in shared]
        known.sort(key=lambda tensor: -tensor.size)
        if not known or len(reads) == 1:
            return None, None
        largest, smallest = (shared[known[at].content_digest()] for at in (0, -1))
        # A fused norm reads its weight beside its input, and an unfused one much later.
        kind = program.ops[index].type if len(known[0].shape) < 2 else ""
        return (largest, kind), smallest
