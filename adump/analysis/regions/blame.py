"""From a boundary that differs to the operator that is blamed for it, and the evidence."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from adump.analysis.compare.results import Diagnosis, TensorResult
from adump.analysis.compare.tensor_pairs import TensorPair, beside_reference
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnose.diagnosis import History, diagnose
from adump.analysis.regions import parameters
from adump.analysis.regions.boundaries import Scope, enclosing
from adump.analysis.regions.ends import End
from adump.analysis.regions.likeness import SINGLE, Summary, gap
from adump.analysis.regions.program import USER
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Difference, Sweep
from adump.analysis.verdict import causes
from adump.analysis.verdict.differences import changed_call
from adump.analysis.verdict.facts import Check, Logic, Standing
from adump.analysis.verdict.results import Against
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_MOST_VISITED = 5000
_MOST_NAMED = 12  # operators in the description of a region
_MOST_DIAGNOSED, _MOST_ALIKE_DIAGNOSED = 12, 1
_KEPT_ELEMENTS = 1 << 22  # of all the faults' evaluated results: 64 MiB for both sides
_ARGUMENT_TYPES = (float, bool, str)  # those that a description gives; integers are mostly shapes


class Fault(NamedTuple):
    side: int  # 1 for an operator of the expected run that the actual one lacks
    op: int
    standing: Standing
    spoilt: int  # the actual operator from which on the results differ
    group: Hashable  # faults of one group are one mistake, such as those of one module's call
    minor: bool  # it lies in a batch's padding, or did not reach its endpoint


class FaultFinder:
    """Collects the faults that a sweep finds."""

    def __init__(
        self,
        sweep: Sweep,
        scopes: Sequence[Mapping[int, Scope]],
        partners: Mapping[int, int],
        references: References,
    ) -> None:
        self.faults: list[Fault] = []
        self._sweep, self._scopes, self._references = sweep, scopes, references
        self._ours, self._theirs = sweep.checker.ours, sweep.checker.theirs
        self._partners, self._paired = partners, set(partners.values())
        program = self._ours.program
        self._working = {program.ops[index].module for index in program.written}
        self._groups: dict[int, Hashable] = {}  # by the operators that a fault has involved
        self._diagnosed: Counter[Hashable] = Counter()
        self._room = _KEPT_ELEMENTS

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
            return self._of_data(found, *data)
        side, module, cause = 0, None, None
        if ours:
            op, cause = self._culprit(ours, theirs)
        elif theirs and theirs[0].index not in self._paired:
            side, op = 1, theirs[0]
        else:
            op, module = self._miswired(site, match.theirs)
            if (reader := self._ours.program.ops[site.op]).type == USER and not theirs:
                what = "another tensor than the expected one, or another order of its elements"
                cause = causes.Stated(f"other result: {reader.name} is {what}")
            # A module that both runs call is not to blame for where the call was put.
            if theirs and theirs[0].module not in self._working:
                module = theirs[0].module
            elif theirs and op.index == site.op:
                module = _common(op.module, theirs[0].module)
        does = _described(ours), _described(theirs)
        positions = tuple(tuple(other.index for other in ops) for ops in (ours, theirs))
        region = causes.LogicDiffers(*does, match.gap.error, found.by_growth, positions)
        group = self._group(site, side, op, module, only_passes_on=not ours)
        check = self._evidence(found, theirs, (op.type, *does))
        standing = Standing(Logic.DIFFERS, cause or region, check, module=module)
        spoilt = self._writer(site) if self._ours.program.ops[site.op].type == USER else site.op
        return Fault(side, op.index, standing, spoilt, group, match.real_rows is not None)

    def _group(
        self, site: Use, side: int, op: Operator, module: str | None, only_passes_on: bool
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
        writer, place = program.ops[self._writer(site)], program.tensor(site).place
        between = range(writer.index + 1, min(site.op, writer.index + _MOST_VISITED))
        for op in filter(None, map(program.ops.get, between) if place else ()):
            buffers = [tensor.place.buffer for tensor in op.outputs if tensor.place]
            is_its_view = place and not op.traits.computes and place.buffer in buffers
            if is_its_view and (
                (partner := self._partner(op)) is None or changed_call(op, partner)
            ):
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
        if [op.type for op in ours] != [op.type for op in theirs]:
            return None
        for op, partner in zip(ours, theirs, strict=True):
            reads = self._ours.program.reads(op.index), self._theirs.program.reads(partner.index)
            for pair in zip(*reads, strict=False):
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

    def _of_data(self, found: Difference, site: Use, other: Use) -> Fault:
        op = self._ours.program.ops[site.op]
        tensors = self._ours.program.tensor(site), self._theirs.program.tensor(other)
        actual, expected = self._ours.at(site), self._theirs.at(other)
        if site == found.site:
            expected = found.match.arrangement(expected)
        name = tensors[0].variable or tensors[1].variable
        if not name and "onnx" in op.context and (site.slot or op.type == "Constant"):
            name = tensors[0].name if dtypes.is_floating(tensors[0].dtype_name) else ""
        # A product reads a transposed view, and the user knows the weight as it is stored.
        actual, expected = (side.transpose(tensors[0].order) for side in (actual, expected))
        pair = _pair(tensors[0].label, actual, expected, found.match.tolerance)
        result = self._result(pair, tensors[0])
        cause: causes.Cause = causes.ChangedSourceData(tensors[0].title)
        if name:
            sides = self._ours.source_data, self._theirs.source_data
            mistake = parameters.loading_mistake(tensors, (actual, expected), sides)
            diagnosis = None if mistake else self._diagnosis(None, pair, result, name)
            kind, text = mistake or parameters.otherwise(actual, expected, diagnosis)
            where = diagnosis.where if diagnosis else ""
            result = replace(result, diagnosis=Diagnosis(where, kind, kind and f"{name} {text}"))
            cause = causes.ChangedParameter(name, text)
        check = Check(Against.REGION, (result,), failed=True)
        standing = Standing(Logic.DIFFERS if name else Logic.OTHER_INPUT, cause, check)
        return Fault(
            0, op.index, standing, op.index, (0, op.index), found.match.real_rows is not None
        )

    def _evidence(self, found: Difference, theirs: Sequence[Operator], kind: Hashable) -> Check:
        site, match = found.site, found.match
        tensor = self._ours.program.tensor(site)
        actual, expected = self._ours.at(site), self._theirs.at(match.theirs)
        if found.by_growth:
            other = self._theirs.program.tensor(match.theirs)
            actual, expected = dtypes.widen(tensor.numpy()), dtypes.widen(other.numpy())
        pair = _pair("region", actual, match.arrangement(expected), match.tolerance)
        result, op = self._result(pair, tensor), None
        if len(theirs) == 1 and not found.by_growth and self._may_diagnose(kind):
            op, pair = self._as_one_call(theirs[0], actual, expected) or (None, pair)
        diagnosis = self._diagnosis(op, pair, result, kind)
        return Check(Against.REGION, (replace(result, diagnosis=diagnosis),), failed=True)

    def _result(self, pair: TensorPair, recorded: Tensor) -> TensorResult:
        found = pair.result()
        comparison = replace(found.comparison, passed=False, smallest_tolerance=None, notes=())
        if comparison.size <= self._room:
            self._room -= comparison.size
            found = replace(found, evaluated=pair.check())
        return replace(found, dtype=recorded.dtype_name, comparison=comparison)

    def _as_one_call(
        self, op: Operator, actual: Array, expected: Array
    ) -> tuple[Operator, TensorPair] | None:
        """The expected operator as if it had given the actual result, for changes to its call."""
        use = self._theirs.program.written[op.index][0]
        if actual.size != op.outputs[0].size if op.outputs else True:
            return None
        if not np.array_equal(self._theirs.value(use).ravel(), expected.ravel(), equal_nan=True):
            return None
        reads = {read.slot: self._theirs.at(read) for read in self._theirs.program.reads(op.index)}
        inputs = [_single(t, reads[at]) if at in reads else t for at, t in enumerate(op.inputs)]
        values = {u.slot: self._theirs.value(u) for u in self._theirs.program.written[op.index]}
        values[use.slot] = actual.reshape(op.outputs[0].shape)
        outputs = [_single(t, values[t.index]) if t.index in values else t for t in op.outputs]
        call = replace(op, inputs=tuple(inputs), outputs=tuple(outputs), precision="")
        with contextlib.suppress(Unchecked, Violation, AdumpError):
            if reference := self._references.find(call):
                pairs = beside_reference(call, reference, Override())
                if pairs and pairs[0].result().comparison.mismatched:
                    return call, pairs[0]
        return None

    def _may_diagnose(self, kind: Hashable) -> bool:
        alike = self._diagnosed[kind]
        return alike < _MOST_ALIKE_DIAGNOSED and self._diagnosed.total() < _MOST_DIAGNOSED

    def _diagnosis(
        self, op: Operator | None, pair: TensorPair, result: TensorResult, kind: Hashable
    ) -> Diagnosis:
        if not self._may_diagnose(kind):
            return Diagnosis("", limit="not searched: earlier faults were")
        self._diagnosed[kind] += 1
        worst = result.comparison.worst if op is None else None
        return diagnose(op, pair, worst, History()) or Diagnosis("")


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


def _pair(label: str, actual: Array, expected: Array, tolerance: float) -> TensorPair:
    """With a tolerance that the difference fails, and that an explanation can meet."""
    if actual.dtype.kind not in "fc":
        return TensorPair(label, Tensor.of(actual), Tensor.of(expected))
    error = gap(actual, expected).error
    rtol = min(max(tolerance, SINGLE), error / 8)
    typical = Summary.of(expected).norm / np.sqrt(expected.size)
    return TensorPair(label, Tensor.of(actual), Tensor.of(expected), Override(rtol, rtol * typical))


def _single(tensor: Tensor, array: Array) -> Tensor:
    if array.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            array = array.astype("c8" if array.dtype.kind == "c" else "f4")
    return Tensor.of(array, type=tensor.type, index=tensor.index, name=tensor.name)
