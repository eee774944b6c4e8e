"""The evidence for a fault between two programs: the values that differ, and their diagnosis."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from adump.analysis.compare.results import Diagnosis, TensorResult
from adump.analysis.compare.tensor_pairs import TensorPair, beside_reference
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnose.diagnosis import History, diagnose
from adump.analysis.regions import parameters
from adump.analysis.regions.likeness import SINGLE, Summary, gap
from adump.analysis.regions.side import Side
from adump.analysis.regions.sweep import Difference
from adump.analysis.verdict import causes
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

REGION = "region"  # the label of a faulty region's result
_MOST_DIAGNOSED, _MOST_ALIKE_DIAGNOSED = 12, 1
_KEPT_ELEMENTS = 1 << 22  # of all the faults' evaluated results: 64 MiB for both sides


class Evidence:
    """It keeps values, and searches for causes, only for so many faults."""

    def __init__(self, ours: Side, theirs: Side, references: References) -> None:
        self._ours, self._theirs, self._references = ours, theirs, references
        self._diagnosed: Counter[Hashable] = Counter()
        self._room = _KEPT_ELEMENTS

    def of_data(self, found: Difference, site: Use, other: Use) -> Standing:
        """For two reads of source data that differ."""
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
        return Standing(Logic.DIFFERS if name else Logic.OTHER_INPUT, cause, check)

    def of_region(self, found: Difference, theirs: Sequence[Operator], kind: Hashable) -> Check:
        site, match = found.site, found.match
        tensor = self._ours.program.tensor(site)
        actual, expected = self._ours.at(site), self._theirs.at(match.theirs)
        if found.by_growth:
            other = self._theirs.program.tensor(match.theirs)
            actual, expected = dtypes.widen(tensor.numpy()), dtypes.widen(other.numpy())
        pair = _pair(REGION, actual, match.arrangement(expected), match.tolerance)
        result, op = self._result(pair, tensor), None
        is_one_call = len(theirs) == 1 and not (found.by_growth or match.arrangement.recoding)
        if is_one_call and self._may_diagnose(kind):
            op, pair = self._as_one_call(theirs[0], actual, expected) or (None, pair)
        diagnosis = self._diagnosis(op, pair, result, kind)
        if op:  # the call that was searched is the other run's
            text = diagnosis.text.replace("the operator says", "the expected operator says")
            diagnosis = replace(diagnosis, text=text)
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
