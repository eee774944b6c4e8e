"""What an ATen operator would have returned, had its kernel misread an argument."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from adump.kernels.expected import Alternative, Unchecked, Violation
from adump.kernels.references.aten.expectations import expectations
from adump.model.operator import Operator

_EPSILONS = (0.0, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_GELUS = {"none": "the erf form", "tanh": "the tanh approximation"}


def mistakes(op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
    """Of each kind of mistake, the one that comes nearest to the worst element."""
    worst = complex(op.results[result][at])
    for _, group in groupby(_alternatives(op, result), key=lambda mistake: mistake.kind):
        yield min(group, key=lambda mistake: abs(complex(mistake.expected.values[at]) - worst))


def _alternatives(op: Operator, result: int) -> Iterator[Alternative]:
    for kind, text, change in _misreadings(op):
        try:
            expected = expectations(replace(op, arguments={**op.arguments, **change}))[result]
        except (Unchecked, Violation):
            continue
        if expected:
            yield Alternative(kind, text, expected)


def _misreadings(op: Operator) -> Iterator[tuple[str, str, dict[str, Any]]]:
    given = op.arguments
    if isinstance(eps := given.get("eps"), float) and "norm" in op.type:
        for other in _EPSILONS:
            if other != eps:
                text = f"it matches eps={other:g}, but the operator says eps={eps:g}"
                yield "wrong epsilon", text, {"eps": other}
    if isinstance(form := given.get("approximate"), str) and form in _GELUS:
        other_form = "tanh" if form == "none" else "none"
        text = f"it matches {_GELUS[other_form]} of GELU, but the operator asks for {_GELUS[form]}"
        yield "wrong GELU", text, {"approximate": other_form}
    if given.get("is_causal") is True:
        yield "mask ignored", "it matches attention without the causal mask", {"is_causal": False}
    for factor in ("alpha", "beta"):
        if given.get(factor, 1) != 1 and op.type.startswith(("aten.add", "aten.sub", "aten.badd")):
            yield f"{factor} ignored", f"it matches {factor}=1", {factor: 1}
