"""From a boundary that differs to the operator that is blamed for it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from adump.analysis.regions.boundaries import Scope, enclosing
from adump.analysis.regions.calls import Calls
from adump.analysis.regions.ends import End
from adump.analysis.regions.evidence import Evidence
from adump.analysis.regions.likeness import SINGLE, gap
from adump.analysis.regions.masks import is_padding_mask
from adump.analysis.regions.program import USER
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Difference, Sweep
from adump.analysis.verdict import causes
from adump.analysis.verdict.differences import changed_call
from adump.analysis.verdict.facts import Logic, Standing
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dump import Use
from adump.model.operator import Operator

_MOST_VISITED = 5000
_MOST_NAMED = 12  # operators in the description of a region
_SUMS = ("aten.add.", "aten.add_.")
_ARGUMENT_TYPES = (float, bool, str)  # those that a description gives; integers are mostly shapes


class Fault(NamedTuple):
    side: int  # 1 for an operator of the expected run that the actual one lacks
    op: int
    standing: Standing
    spoilt: int  # the actual operator from which on the results differ
    group: Hashable  # faults of one group are one mistake, such as those of one module's call
    minor: bool  # it lies in a batch's padding, or did not reach its endpoint


class FaultFinder:
    """Collects the faults that a sweep finds. With `split`, the runs' batches differ in size."""

    def __init__(
        self,
        sweep: Sweep,
        scopes: Sequence[Mapping[int, Scope]],
        partners: Mapping[int, int],
        references: References,
        calls: Sequence[Calls],
        split: bool,
    ) -> None:
        self._calls, self._their_calls = calls
        self.faults: list[Fault] = []
        self._sweep, self._scopes, self._split = sweep, scopes, split
        self._ours, self._theirs = sweep.checker.ours, sweep.checker.theirs
        self._partners, self._paired = partners, set(partners.values())
        program = self._ours.program
        self._working = {program.ops[index].module for index in program.written}
        self._groups: dict[int, Hashable] = {}  # by the operators that a fault has involved
        self._evidence = Evidence(self._ours, self._theirs, references)

    def __call__(self, found: Difference) -> Callable[[bool], None]:
        fault = self._fault(found)
        return lambda mattered: self.faults.append(
            fault._replace(minor=fault.minor or not mattered)
        )

    def _fault(self, found: Difference) -> Fault:
        site, match = found.site, found.match
        agreed, checker = self._sweep.agreed, self._sweep.checker
        ours = _region(self._ours, site, agreed.__contains__, self._scopes[0])
        theirs = _region(
            self._theirs, match.theirs, lambda s: s.written and checker.is_known(s), self._scopes[1]
        )
        # With two weights swapped, each product gives what the other run computes elsewhere.
        own = [self._ours.program.ops[site.op]], [self._theirs.program.ops[match.theirs.op]]
        if data := self._changed_data(
            site, match.theirs, *(own if site.written and not ours else (ours, theirs))
        ) or self._swapped_before(site):
            index, standing = data[0].op, self._evidence.of_data(found, *data)
            name = self._ours.program.tensor(data[0]).variable
            return Fault(0, index, standing, index, name or (0, index), match.real_rows is not None)
        side, module, cause = 0, None, None
        if misreturned := self._misreturned(site, match.theirs, ours, theirs):
            op, module, cause = misreturned
            ours = theirs = []
        elif maker := self._maker_of_withheld_mask(ours, theirs):
            op, module = ours[0], maker.module
            cause = causes.Stated(f"no mask: {op.module} is not given the mask of the padding")
        elif ours:
            op, cause = self._culprit(ours, theirs)
            module = None if cause else self._around(site, ours)
        elif theirs and theirs[0].index not in self._paired:
            side, op = 1, self._lost_gradient(theirs[0]) or theirs[0]
            if op.module in self._working and self._lacks_call(op):
                module = _common(op.module, self._ours.program.ops[site.op].module)
        else:
            op, module = self._miswired(site, match.theirs)
            if (reader := self._ours.program.ops[site.op]).type == USER and not theirs:
                what = "another tensor than the expected one, or another order of its elements"
                cause = causes.Stated(f"other result: {reader.name} is {what}")
            # A module that both runs call is not to blame for where the call was put.
            if theirs and (
                theirs[0].module not in self._working or self._is_from_same_call(site, theirs[0])
            ):
                module = theirs[0].module
            elif theirs and op.index == site.op:
                module = _common(op.module, theirs[0].module)
        calls = self._their_calls if side else self._calls
        if module == "":
            module = calls.model_at(op.index)
        module = calls.member_around(op.module if module is None else module)
        does = _described(ours), _described(theirs)
        positions = tuple(tuple(other.index for other in ops) for ops in (ours, theirs))
        facts = *does, match.gap.error, found.by_growth, positions
        group = self._group(site, side, op, module, only_passes_on=not ours)
        if gradient := self._gathered_gradient(found, [*ours, *theirs]):
            cause, module = causes.GradientDiffers(*facts, gradient, self._split), ""
            side, op = 0, op if ours else self._ours.program.ops[site.op]
            group = "gradients", self._theirs.program.ops[match.theirs.op].train_step
        check = self._evidence.of_region(found, theirs, (op.type, *does))
        cause, variable = (
            cause or causes.LogicDiffers(*facts),
            self._ours.program.tensor(site).variable,
        )
        standing = Standing(Logic.DIFFERS, cause, check, module=module, variable=variable)
        spoilt = self._writer(site) if self._ours.program.ops[site.op].type == USER else site.op
        return Fault(side, op.index, standing, spoilt, group, match.real_rows is not None)

    def _group(
        self, site: Use, side: int, op: Operator, module: str, only_passes_on: bool
    ) -> Hashable:
        """Faults in one call of a module are one mistake. So is a tensor that was already blamed,
        or whose maker was, when it reaches another reader."""
        scope = self._scopes[side].get(op.index)
        group: Hashable = (side, scope, module) if scope and scope.path else (side, op.index)
        writers = [] if site.written else [use.op for use in self._ours.program.behind(site)]
        if only_passes_on:
            group = next((self._groups[at] for at in writers if at in self._groups), group)
        for index in writers if side else [*writers, op.index]:
            self._groups.setdefault(index, group)
        return group

    def _operands(
        self, ours: Sequence[Operator], theirs: Sequence[Operator]
    ) -> Iterator[tuple[Use, Use]]:
        """The reads of two regions side by side, if they have the same operators."""
        if [op.type for op in ours] == [op.type for op in theirs]:
            for op, partner in zip(ours, theirs, strict=True):
                reads = (
                    self._ours.program.reads(op.index),
                    self._theirs.program.reads(partner.index),
                )
                yield from zip(*reads, strict=False)

    def _misreturned(
        self, site: Use, other: Use, ours: Sequence[Operator], theirs: Sequence[Operator]
    ) -> tuple[Operator, str, causes.Cause] | None:
        """Both runs use a module's result alike, but ours returned another of its tensors there."""
        program, same = self._ours.program, self._sweep.checker.hold_the_same
        is_passed_on = not (ours or theirs or site.written)
        for read, their_read in [(site, other)] if is_passed_on else self._operands(ours, theirs):
            given, due = program.behind(read), self._theirs.program.behind(their_read)
            twin = self._sweep.agreed.get(given[0]) if len(given) == len(due) == 1 else None
            if twin is None or same(twin.theirs, *due):
                continue
            places = self._their_calls.places_of(their_read)
            for place in filter(places.__contains__, self._calls.places_of(read)):
                what = f"{place.path} returns another tensor as its output {place.position}"
                return program.ops[given[0].op], place.path, causes.Stated(f"other result: {what}")
        return None

    def _maker_of_withheld_mask(
        self, ours: Sequence[Operator], theirs: Sequence[Operator]
    ) -> Operator | None:
        """The expected operator that made a mask which only the expected region's module got."""
        if not (ours and theirs):
            return None
        program, path = self._theirs.program, self._scopes[0][ours[0].index].path
        given = self._calls.count_given(path, ours[0].index)
        if not 0 < given < self._their_calls.count_given(path, theirs[0].index):
            return None
        for read in (read for op in theirs for read in program.reads(op.index)):
            makers = [program.ops[use.op] for use in program.behind(read)]
            is_outside = makers and path not in enclosing(makers[0].module)
            if is_outside and is_padding_mask(self._theirs.at(read)):
                return makers[0]
        return None

    def _lost_gradient(self, theirs: Operator) -> Operator | None:
        """If this sums gradients: the maker of a term that the actual run never computes."""
        if not (theirs.context.get("backward") and theirs.type.startswith(_SUMS)):
            return None
        program = self._theirs.program
        lost = itertools.filterfalse(self._sweep.checker.is_known, program.read_by(theirs.index))
        return next((program.ops[use.op] for use in lost if use.op not in self._paired), None)

    def _is_from_same_call(self, site: Use, theirs: Operator) -> bool:
        """Whether a site's tensor was made in the call that stands for this operator's."""
        writers = self._ours.program.behind(site)
        scope = self._scopes[0][writers[0].op] if writers else None
        ours = (at for at, other in self._partners.items() if other == theirs.index)
        return any(scope and scope.path and self._scopes[0].get(at) == scope for at in ours)

    def _lacks_call(self, theirs: Operator) -> bool:
        """Whether the actual run has nothing of the module's call that this operator is in."""
        scopes, written = self._scopes[1], self._theirs.program.written
        own = scopes[theirs.index]
        inside = (at for at in written if at >= own.call and scopes[at] == own)
        return own.path == theirs.module and not any(
            at in self._paired or any(map(self._sweep.checker.is_known, written[at]))
            for at in inside
        )

    def _around(self, site: Use, region: Sequence[Operator]) -> str:
        """The innermost module around a region, and around the view that took a part of it."""
        modules, program = [op.module for op in region], self._ours.program
        size = program.tensor(site).size
        if not site.written and size < program.values[program.behind(site)[0]].size:
            cuts = (op for op in self._views(site) if op.inputs[0].size > op.outputs[0].size)
            modules += [op.module for op in cuts]
        return reduce(_common, modules)

    def _gathered_gradient(self, found: Difference, region: Sequence[Operator]) -> str:
        """The name of a gradient that differs by no module's doing, as far as can be seen."""
        name = self._ours.program.tensor(found.site).variable
        if not name.endswith(".grad"):
            return ""
        twin = self._sweep.agreed.get(found.site)
        is_own = twin and self._theirs.program.tensor(twin.theirs).variable in ("", name)
        is_outside = (region or is_own) and not any(op.module for op in region)
        return name if self._split or is_outside else ""

    def _views(self, site: Use) -> Iterator[Operator]:
        """The views that were taken of a read's memory since it was written."""
        program, start = self._ours.program, self._writer(site)
        place = program.tensor(site).place
        between = range(start + 1, min(site.op, start + _MOST_VISITED))
        for op in filter(None, map(program.ops.get, between) if place else ()):
            buffers = [tensor.place.buffer for tensor in op.outputs if tensor.place]
            if place and op.inputs and not op.traits.computes and place.buffer in buffers:
                yield op

    def _writer(self, site: Use) -> int:
        return self._ours.program.behind(site)[0].op

    def _partner(self, op: Operator) -> Operator | None:
        return self._theirs.program.ops.get(self._partners.get(op.index, -1))

    def _culprit(
        self, ours: Sequence[Operator], theirs: Sequence[Operator]
    ) -> tuple[Operator, causes.Cause | None]:
        """The first operator that reads what both runs agree on. Of two regions with the same
        operators, the first whose arguments changed."""
        if [op.type for op in ours] == [op.type for op in theirs]:
            for op, other in zip(ours, theirs, strict=True):
                if cause := changed_call(_untyped(op), _untyped(other)):
                    return op, cause
        program, agreed = self._ours.program, self._sweep.agreed
        for op in ours:
            for use in filter(agreed.__contains__, program.read_by(op.index)):
                if dtypes.is_floating(program.values[use].dtype_name):
                    return op, None
        return ours[0], None

    def _miswired(self, site: Use, other: Use) -> tuple[Operator, str | None]:
        """Both runs computed the values, but this site has others, or has them in another order.

        That is the doing of a view, or of the module that passed the tensor on.
        """
        program = self._ours.program
        reader = program.ops[site.op]
        if site.written or not program.behind(site):
            return reader, None
        writer = program.ops[self._writer(site)]
        for op in self._views(site):
            if (partner := self._partner(op)) is None or changed_call(op, partner):
                return op, None
        if reader.type == USER:
            return writer, reader.module or None
        expected = self._theirs.program
        if any(expected.ops[use.op].module == reader.module for use in expected.behind(other)):
            return reader, None  # it should have taken its own, as from its cache
        return reader, _common(reader.module, writer.module)

    def _changed_data(
        self, site: Use, other: Use, ours: Sequence[Operator], theirs: Sequence[Operator]
    ) -> tuple[Use, Use] | None:
        """The reads of source data that the difference lies in, if it does."""
        if self._ours.is_source(site) and self._theirs.is_source(other):
            return site, other
        for pair in self._operands(ours, theirs):
            sources = self._ours.is_source(pair[0]) and self._theirs.is_source(pair[1])
            if sources and pair[0] not in self._sweep.agreed:
                actual, expected = self._ours.at(pair[0]), self._theirs.at(pair[1])
                if actual.shape == expected.shape and gap(actual, expected).error > SINGLE:
                    return pair
        return None

    def _swapped_before(self, site: Use) -> tuple[Use, Use] | None:
        """The reads of a weight that made a value, on its way into the site's module, equal
        another module's. Two modules with one input do that if their weights are swapped."""
        ours, theirs = self._ours.program.ops, self._theirs.program.ops

        def is_outside(use: Use) -> bool:
            return use.written and ours[use.op].module != ours[site.op].module

        cone = itertools.islice(self._ours.cone(site, is_outside), _MOST_VISITED)
        for use in filter(is_outside, cone):
            op, twin = ours[use.op], self._sweep.agreed.get(use)
            if twin and theirs[twin.theirs.op].module != op.module and (other := self._partner(op)):
                data = self._changed_data(use, twin.theirs, [op], [other])
                if data and self._ours.program.tensor(data[0]).variable:
                    return data
        return None


def other_shape(end: End, other: End) -> Fault:
    """The fault of a run that returns more or less than the expected one."""
    shapes = [list(result.tensor.shape) for result in (end, other)]
    cause = causes.Stated(f"other result: {end.name} has the shape {shapes[0]}, not {shapes[1]}")
    standing = Standing(Logic.DIFFERS, cause, module=end.module)
    return Fault(0, end.op, standing, end.op, (0, end.op), minor=False)


def _common(path: str, other: str) -> str:
    """The innermost module around two."""
    around = set(enclosing(other))
    return next((outer for outer in enclosing(path) if outer in around), "")


def _region(
    side: Side, site: Use, known: Callable[[Use], bool], scopes: Mapping[int, Scope]
) -> list[Operator]:
    """The operators between a site and what is `known`, in the module of the last of them."""
    cone = itertools.islice(side.cone(site, known), _MOST_VISITED)
    indices = sorted({found.op for found in cone if found.written and not known(found)})
    return [side.program.ops[at] for at in indices if scopes[at] == scopes[indices[-1]]]


def _described(ops: Sequence[Operator]) -> str:
    def call(op: Operator) -> str:
        numbers = (
            f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value!s:.30}"
            for name, value in _untyped(op).arguments.items()
            if type(value) in _ARGUMENT_TYPES and value
        )
        name = op.type.split(".")[1] if op.type.startswith("aten.") else op.type
        return f"{name}({shown})" if (shown := ", ".join(numbers)) else name

    more = [f"{len(ops) - _MOST_NAMED:,} more"] if len(ops) > _MOST_NAMED else []
    return ", ".join([*map(call, ops[:_MOST_NAMED]), *more])


def _untyped(op: Operator) -> Operator:
    """Without the arguments that choose a type or a layout, which evaluation leaves out."""
    kept = {k: v for k, v in op.arguments.items() if not str(v).startswith("torch.")}
    return replace(op, arguments=kept)
