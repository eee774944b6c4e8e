"""The ratio of signal to quantisation noise, for each weight and activation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from adump.analysis.precision.measures import Error
from adump.analysis.precision.onnx_quantised import Quantised, onnx_name
from adump.analysis.precision.results import Kind, TensorNoise
from adump.analysis.precision.run import Run, is_floating, module_of
from adump.analysis.precision.twins import UNRELATED, Twin, wide
from adump.model import dtypes
from adump.model.dump import Use
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_MOST_CANDIDATES = 8  # inputs of one shape in one module that are held against a weight


def tensor_noise(
    actual: Run, expected: Run | None, quantised: Quantised, twins: Mapping[Use, Twin]
) -> list[TensorNoise]:
    originals: dict[str, Tensor] = {}
    for op in expected.program.ops.values() if expected else ():
        originals |= {onnx_name(op, t): t for t in op.inputs + op.outputs if is_floating(t)}
    found = list(_quantised(quantised, originals))
    if expected:
        done = {row.name for row in found}
        others = (*_weights(actual, expected), *_activations(expected, twins))
        found += [row for row in others if row.name not in done]
    return found


def _quantised(quantised: Quantised, originals: Mapping[str, Tensor]) -> Iterator[TensorNoise]:
    for name, readings in quantised.found.items():
        rows = []
        for reading in readings:
            original = originals.get(name)
            original = original if original and original.shape == reading.shape else None
            before = original if reading.is_stored else reading.before
            real = reading.load() if before or original else None
            own, whole = (
                Error.of(real, wide(tensor)).sqnr if tensor and real is not None else None
                for tensor in (before, original)
            )
            kind = Kind.WEIGHT if reading.is_stored else Kind.ACTIVATION
            dtype = reading.integers.dtype_name
            rows.append(TensorNoise(name, kind, module_of(reading.op), dtype, own, whole))
        yield max(rows, key=lambda row: (row.expected_sqnr_db or 0, row.sqnr_db or 0))


def _weights(actual: Run, expected: Run) -> Iterator[TensorNoise]:
    """Each weight as the same kind of operator reads it, so after whatever dequantised it."""
    read: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for index in actual.modules:
        op = actual.program.ops[index]
        for tensor in filter(is_floating, op.inputs):
            for key in _keys(op, tensor):
                if len(read[key]) < _MOST_CANDIDATES:
                    read[key].setdefault(tensor.content_digest(), tensor)
    done = set()
    for index in expected.modules:
        op = expected.program.ops[index]
        for original in expected.source_data(index):
            name = original.variable or onnx_name(op, original)
            options = next(filter(None, map(read.get, _keys(op, original))), {})
            if not name or name in done or not options:
                continue
            done.add(name)
            if original.content_digest() not in options:
                due = wide(original)
                error, dtype = min((Error.of(wide(t), due), t.dtype_name) for t in options.values())
                if error.relative < UNRELATED:  # not so where a scale is applied only later
                    sqnr = error.sqnr
                    yield TensorNoise(name, Kind.WEIGHT, module_of(op), dtype, sqnr, sqnr)


def _keys(op: Operator, tensor: Tensor) -> Iterator[object]:
    """Ways to recognise a weight, the surest first. One of 8 bits means nothing without a scale."""
    if dtypes.precision(tensor.dtype_name).bits > 8:
        if name := onnx_name(op, tensor):
            yield name, tensor.shape
        yield module_of(op), op.type, tensor.index, tensor.shape
        if tensor.variable:
            yield tensor.variable, tensor.shape


def _activations(expected: Run, twins: Mapping[Use, Twin]) -> Iterator[TensorNoise]:
    """All calls of a module make one row."""
    errors: dict[tuple[str, str, str], Error] = defaultdict(Error)
    for use, twin in twins.items():
        op, tensor = expected.program.ops[use.op], expected.floats[use]
        name = onnx_name(op, tensor) or tensor.variable or f"{op.name} {tensor.label}"
        key = name, module_of(op), twin.dtype
        errors[key] = errors[key].pooled(twin.error)
    for (name, module, dtype), error in errors.items():
        yield TensorNoise(name, Kind.ACTIVATION, module, dtype, None, error.sqnr)
