"""Arithmetic in a narrower type than the operator claims."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from adump.analysis.compare.elements import CheckedBlock
from adump.analysis.compare.tolerance import loosest
from adump.analysis.diagnose.mismatch import Mismatch, Proposal, predicting
from adump.kernels.bounds import tolerances
from adump.kernels.expected import Unchecked
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.tensor import Tensor

KIND = "lower precision"
_NAMES = {
    "float8_e5m2": "float8_e5m2",
    "float8_e4m3fn": "float8_e4m3",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "tf32": "TF32",
    "float32": "float32",
}
_ALIKE = "float16 or TF32"  # they round alike within float16's range


def _narrower(mismatch: Mismatch) -> list[str]:
    own = loosest(mismatch.check.actual, mismatch.check.expected, declared=mismatch.pair.declared)
    return [name for name in _NAMES if own and dtypes.precision(name).unit > own.unit]


def _within(
    mismatch: Mismatch, text: str, name: str, units: float, exactly: bool = False
) -> Proposal:
    precision = dtypes.precision(name)
    floor = (
        units * precision.unit * tolerances.typical_magnitude(mismatch.check.expected)
        + precision.tiny
    )

    def fits(box: Box, block: CheckedBlock) -> Array:
        near = block.error <= units * precision.unit * np.abs(block.expected) + floor
        return np.asarray(
            near & (dtypes.round_to(block.actual, name) == block.actual) if exactly else near
        )

    return Proposal(KIND, f"computed in lower precision: {text}", fits)


def _rounded_tensor(tensor: Tensor, name: str) -> Tensor:
    if not dtypes.is_floating(tensor.dtype_name) or not tensor.has_data:
        return tensor

    def read(box: Box) -> Array:
        return dtypes.round_to(tensor.read(box), name).astype(tensor.dtype)

    return replace(tensor, source=read, digest="")


def rounded(mismatch: Mismatch) -> Iterator[Proposal]:
    """The outputs are all values of a narrower type, or come from inputs rounded to one."""
    names = _narrower(mismatch)
    for name in names:
        due = mismatch.wrong.expected[:4096]
        if mismatch.location.count >= 3 and (dtypes.round_to(due, name) != due).any():
            yield _within(mismatch, f"the values are rounded to {_NAMES[name]}", name, 16, True)
    op, reference = mismatch.op, mismatch.pair.reference
    for name in names if op and reference else ():
        assert op is not None
        assert reference is not None
        every = range(len(op.inputs))
        for chosen in [every, *([slot] for slot in every if 1 < len(every) <= 3)]:
            inputs = tuple(
                _rounded_tensor(t, name) if slot in chosen else t
                for slot, t in enumerate(op.inputs)
            )
            try:
                expected = reference.expect(replace(op, inputs=inputs))[mismatch.pair.position]
            except (Unchecked, AdumpError):  # rounded, the inputs may be outside its domain
                continue
            which = "the inputs are" if chosen is every else f"input {chosen[0]} is"
            shown = _ALIKE if name == "float16" else _NAMES[name]
            text = f"computed in lower precision: {which} rounded to {shown}"
            if expected and mismatch.covers(expected.values):
                yield predicting(mismatch, KIND, text, expected.values.read)


def noise(mismatch: Mismatch) -> Iterator[Proposal]:
    """With no reference to run again: errors all over, as large and as random as a type's."""
    if mismatch.pair.reference or mismatch.check.exact or mismatch.location.count < 16:
        return
    block = mismatch.check.block(mismatch.around_worst(1 << 16))
    due, error = block.expected.ravel(), (block.actual - block.expected).ravel()
    if not np.isfinite(error).all() or np.count_nonzero(error) < 0.9 * np.count_nonzero(due):
        return
    # An error that is a function of the value, as a wrong formula's is, is no rounding.
    ordered = np.sign(error.real[np.argsort(due.real)])
    if block.bad.mean() < 0.2 or abs((ordered[1:] * ordered[:-1]).mean()) > 0.5:
        return
    size = np.linalg.norm(error) / np.linalg.norm(due)
    for name in _narrower(mismatch):
        if (
            name in ("bfloat16", "float16", "float32")
            and 0.2 < size / dtypes.precision(name).unit <= 1.6
        ):
            shown = _ALIKE if name == "float16" else _NAMES[name]
            yield _within(
                mismatch, f"the errors are noise of the size that {shown} makes", name, 16
            )
