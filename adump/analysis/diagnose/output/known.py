"""Mistakes that the operator's reference, or another package, knows of."""

from collections.abc import Iterator

from adump.analysis.diagnose.hypothesis import Hypothesis, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model import extensions
from adump.model.errors import AdumpError, warn
from adump.model.tensor import Tensor


def _holding(kind: str, text: str, values: Tensor, bound: Tensor | None = None) -> Hypothesis[View]:
    return Hypothesis(
        kind, text, lambda view: values.read(view.box), bound=bound.read if bound else None
    )


def by_other_packages(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """Each installed function yields a kind, a text and the array that this mistake would give."""
    for target in extensions.installed("explanations").values():
        try:
            with extensions.running(target):
                explain = extensions.load(target)
                for kind, text, values in explain(mismatch.op, mismatch.check.expected):
                    if mismatch.covers(predicted := Tensor.of(values)):
                        yield _holding(kind, text, predicted)
        except AdumpError as error:  # the fault is still reported
            warn(str(error))


def by_reference(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    op, pair = mismatch.op, mismatch.pair
    if op and pair.reference:
        for other in pair.reference.alternatives(op, pair.position, mismatch.worst):
            named = other.kind in other.text or other.kind == "convention"
            text = other.text if named else f"{other.kind}: {other.text}"
            if mismatch.covers(other.expected.values):
                yield _holding(other.kind, text, other.expected.values, other.expected.bound)
