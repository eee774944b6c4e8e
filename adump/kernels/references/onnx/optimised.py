"""What a value of the optimised run should be: what the model's own nodes give, within rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from adump.kernels.bounds.allowance import SINGLE, Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.tolerances import typical_magnitude
from adump.kernels.expected import Expected, Unchecked, Violation, operator_precision
from adump.kernels.references.inputs import widened
from adump.kernels.references.named import built_in_reference
from adump.kernels.references.onnx import catalogue
from adump.kernels.references.onnx.bounds import exactly
from adump.kernels.references.onnx.terms import longest_sum
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import Caveat
from adump.model.operator import Operator
from adump.model.optimised import Rewrite
from adump.model.tensor import Tensor

Change = Callable[[Array], Array]

_AGREES = Caveat("the optimiser's fused nodes give the same value, to within rounding")
_QUANTISED = Caveat("the optimiser's fused nodes differ, but only by as much as quantising does")
_RANDOM = Caveat("its value in the optimised run is not judged, since it depends on random numbers")
_MOST_NAMED = 12
_FEW = 4  # elements of a tensor that holds exponents, scales or limits, and no data
_FAR_OFF = 4  # times the root of the unit roundoff: more than rounding adds up to in a whole model
# Moving this share of the quantised values by one step adds about twice quantising's own noise.
_DITHERED = 0.25
_PEAK, _LEVEL = 6, 1.5  # times the RMS of that noise: for one element, and for the RMS of all
_ENOUGH = 256  # elements for two runs to show that RMS; fewer take more runs
_TIPPING_UNITS, _TIPPING_RUNS = 2, 4
_INT8_STEPS = 127


def expectation(op: Operator, actual: Tensor, rewrite: Rewrite) -> Expected:
    """The node's recorded output is tried first, since that needs no evaluation."""
    plain = next((t for t in op.outputs if t.name == rewrite.output and t.has_data), None)
    if plain is None:
        raise Violation(f"the optimised run has a value {actual.name!r} that the plain run lacks")
    if rewrite.random:
        return Expected(actual, notes=(_RANDOM,))
    region = _Region(op, rewrite, plain)
    near = region.bounded(actual, Runs((), {0: dtypes.widen(plain.numpy())}, lambda _: {}))
    if (actual.shape, actual.dtype_name) != (plain.shape, plain.dtype_name):
        return near
    if near.admits(actual):
        return replace(near, notes=(_AGREES,))
    try:
        found = region.with_quantising(actual) if region.quantises else region.in_float64(actual)
    except (Unchecked, Violation) as why:
        if region.is_far_off(actual):
            return near
        raise Unchecked(
            f"its value in the optimised run differs a little, and cannot be judged: {why}"
        ) from why
    note = _QUANTISED if region.quantises else _AGREES
    return replace(found, notes=(*found.notes, note)) if found.admits(actual) else found


def explanation(op: Operator, rewrite: Rewrite) -> str:
    if rewrite.fused:
        ops = _operators(op, rewrite)
        types = [each.type for each in ops if each.type != "Constant"]
        types += ["nodes that the dump lacks"] if len(ops) <= len(rewrite.replaced) else []
        more = f" and {len(types) - _MOST_NAMED} more" if len(types) > _MOST_NAMED else ""
        how = f"it runs {rewrite.fused} in place of {', '.join(types[:_MOST_NAMED])}{more}"
    else:
        how = "the whole session gives this, and no single node of the optimised graph does"
    parts = [f"{rewrite.output} is wrong with onnxruntime's optimiser on: {how}"]
    if rewrite.outputs_off:
        parts.append(f"The model's outputs change by {rewrite.outputs_off:.2g} of their size")
    if rewrite.passes:
        passes, first = " or ".join(rewrite.passes), rewrite.passes[0]
        parts.append(f"They are right without the pass {passes} (disabled_optimizers=[{first!r}])")
    return ". ".join(parts)


def _operators(op: Operator, rewrite: Rewrite) -> list[Operator]:
    """Those that the rewrite replaces, as far as the dump has them. `op` is the last."""
    earlier = op.earlier(rewrite.replaced) if op.earlier else ()
    return [*earlier, op]


class _Region:
    """The model's own nodes that one optimised value stands for."""

    def __init__(self, op: Operator, rewrite: Rewrite, plain: Tensor) -> None:
        self._ops, self._rewrite, self._plain = _operators(op, rewrite), rewrite, plain
        self.quantises = rewrite.narrows or any(map(_quantises, self._ops))
        precisions = filter(None, map(operator_precision, self._ops))
        self._precision = max(precisions, key=lambda found: found.unit, default=SINGLE)

    def bounded(self, actual: Tensor, runs: Runs) -> Expected:
        if not dtypes.is_floating(actual.dtype_name):
            return exactly(self._plain.numpy())
        rounding = (op for op in self._ops if op.type not in catalogue.EXACT)
        kinds = {op: catalogue.kind_of(op.type) for op in rounding if op.results and op.inputs}
        sums = (op for op, kind in kinds.items() if kind not in (Kind.ONE_STEP, Kind.POINTWISE))
        terms = max((longest_sum(op, op.results[0].size) for op in sums), default=1)
        stored = dtypes.precision(actual.dtype_name)
        return rounded(runs, 0, actual, Arithmetic(Kind.UNKNOWN, self._precision, stored, terms))

    def in_float64(self, actual: Tensor) -> Expected:
        exact, plain = self._evaluated(), self._plain.numpy()
        if not dtypes.is_floating(actual.dtype_name):
            # Where rounding tips a choice, such as between equal maxima, it may fall any way.
            random, step = np.random.default_rng(0), _TIPPING_UNITS * self._precision.unit
            tipped = exact != plain
            for _ in range(_TIPPING_RUNS):
                other = self._evaluated(lambda x: x * (1 + step * random.uniform(-1, 1, x.shape)))
                tipped |= other != plain
            return exactly(np.where(tipped, actual.numpy(), plain))
        runs = Runs(
            [*self._starts()],
            {0: exact},
            lambda nudge: {0: self._evaluated(nudge)},
            lambda: {0: plain},
        )
        return self.bounded(actual, runs)

    def with_quantising(self, actual: Tensor) -> Expected:
        """A fused kernel may round a value to the other step, and later steps then follow it."""
        random, plain = np.random.default_rng(0), widened(self._plain).astype(np.float64)

        def narrowed(x: Array) -> Array:
            step = np.abs(x).max(-1, keepdims=True) / _INT8_STEPS
            return np.asarray(x + step * random.uniform(-0.5, 0.5, x.shape))

        def dithered(x: Array) -> Array:
            steps = random.choice([-1, 1], x.shape) * (random.random(x.shape) < _DITHERED)
            moved = x.astype(np.int64) + steps
            return np.asarray(np.where(moved.astype(x.dtype) == moved, moved, x), x.dtype)

        start = narrowed if self._rewrite.narrows else None
        count = 2 if plain.size >= _ENOUGH else 16
        moves = np.stack([np.abs(self._evaluated(start, dithered) - plain) for _ in range(count)])
        noise, level = _rms(moves), _rms(widened(actual) - plain)
        bound = np.fmax(2 * np.nan_to_num(moves, posinf=0).max(0), _PEAK * noise)
        if level > noise * _LEVEL * (1 + 2 / math.sqrt(plain.size)):
            bound = np.full(plain.shape, noise)
        if not dtypes.is_floating(actual.dtype_name):
            given = actual.numpy()
            return exactly(np.where(np.abs(given - plain) <= bound, given, self._plain.numpy()))
        return Expected(Tensor.of(plain), Tensor.of(np.asarray(bound)))

    def is_far_off(self, actual: Tensor) -> bool:
        given, plain = (widened(t).astype(np.complex128) for t in (actual, self._plain))
        unit = dtypes.precision("bfloat16").unit if self.quantises else self._precision.unit
        size = np.fmax(np.abs(plain), typical_magnitude(self._plain))
        near = np.abs(given - plain) <= _FAR_OFF * math.sqrt(unit) * size
        return not (near | (given == plain) | (np.isnan(given) & np.isnan(plain))).all()

    def _starts(self) -> Iterator[Tensor]:
        made = {tensor.name for op in self._ops for tensor in op.outputs}
        return (t for op in self._ops for t in op.inputs if t.name not in made)

    def _evaluated(self, start: Change | None = None, quantised: Change | None = None) -> Array:
        """The value in float64. `start` changes the data that the region begins with."""
        if {*self._rewrite.replaced} - {op.name for op in self._ops}:
            raise Unchecked("the dump lacks some of the nodes that were fused")
        last_use = {tensor.name: op for op in self._ops for tensor in op.inputs}
        values: dict[str, Tensor] = {}
        for op in self._ops:
            for t in op.inputs if start and op.type != "Constant" else ():
                is_data = dtypes.is_floating(t.dtype_name) and t.has_data and t.size > _FEW
                if start and is_data and t.name not in values:
                    values[t.name] = Tensor.of(start(widened(t)))
            results = _results(op, [values.get(t.name, t) for t in op.inputs])
            if quantised and _quantises(op):
                results[0] = Tensor.of(quantised(results[0].numpy()))
            for tensor in op.inputs:
                if last_use[tensor.name] is op:
                    values.pop(tensor.name, None)
            values |= {t.name: found for t, found in zip(op.outputs, results, strict=True)}
        return dtypes.widen(values[self._plain.name].numpy())


def _results(op: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    if (reference := built_in_reference(op)) is None:
        raise Unchecked(f"{op.type} has no reference")
    results = [found for found in reference.evaluate(op, inputs) if found is not None]
    if [found.shape for found in results] != [tensor.shape for tensor in op.outputs]:
        raise Unchecked(f"in float64 {op.name} gives other shapes")
    return results


def _quantises(op: Operator) -> bool:
    named = op.type.startswith(("Quantize", "DynamicQuantizeLinear", "QLinear", "QGemm"))
    return named and bool(op.outputs) and "int" in op.outputs[0].dtype_name


def _rms(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.square(finite)))) if finite.size else 0.0
