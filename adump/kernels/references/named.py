"""The references that adump has built in: found for an operator, or named for a user's kernel."""

import ast
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from adump.kernels.catalogue import OPERATORS, own_operator
from adump.kernels.expected import Alternative, Expected, Reference, Unchecked, Violation
from adump.kernels.references.choices import Choices
from adump.kernels.references.function import FunctionReference
from adump.kernels.references.inputs import roomy
from adump.kernels.references.signatures import (
    LEFT_OUT,
    Fit,
    Parameter,
    Signature,
    Takes,
    arguments_of,
    fits,
    plain_name,
)
from adump.model import extensions
from adump.model.errors import AdumpError, suggestion
from adump.model.frameworks import frameworks
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves

JUDGED_AS = "judged_as"  # in an operator's context: the built-in operator that it should match


def built_in_reference(op: Operator) -> Reference | None:
    if isinstance(name := op.context.get(JUDGED_AS), str):
        return NamedReference.parse(name)
    finders = [own_operator(op.type).reference] + [
        framework.references
        for framework in frameworks().values()
        if op.type.startswith(framework.prefixes) or framework.context_key in op.context
    ]
    for finder in filter(None, finders):
        with extensions.running(finder, passing=Unchecked):
            found = extensions.load(finder)(op)
        if found:
            return found if isinstance(found, Reference) else FunctionReference(found)
    return None


@dataclass(frozen=True)
class NamedReference(Reference):
    """Judges a kernel as if the built-in operator `name` had been recorded in its place."""

    name: str
    fixed: Mapping[str, Any] = field(default_factory=dict)  # arguments that the kernel lacks
    _fits: Choices[Fit] = field(default_factory=Choices, init=False, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "NamedReference":
        """From a name such as "aten.mm", or a call such as "aten.softmax(dim=0)"."""
        name, bracket, rest = (part.strip() for part in text.partition("("))
        _signatures(name)  # refuses an unknown name
        try:
            call = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError
            fixed = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
        except (SyntaxError, ValueError, TypeError) as error:
            raise AdumpError(
                f"cannot read the reference {text!r}; give constants by name, as in "
                "'aten.softmax(dim=0)'"
            ) from error
        _check_names(name, fixed)
        return cls(name, fixed)

    def check_reads(self, op: Operator, arguments: Mapping[str, Any]) -> None:
        """Refuse arguments that were meant for this operator, and that it would not use."""
        _check_names(self.name, arguments)
        for key, value in arguments.items():
            if self.fixed.get(key, value) != value:
                raise AdumpError(f"{key} is {value!r}, but the reference is {self}; give it once")
        if arguments:
            NamedReference(self.name, {**arguments, **self.fixed})._choose(op)

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value!r}" for name, value in self.fixed.items())
        return f"{self.name}({constants})" if constants else self.name

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        fit = self._choose(op)
        reference, call = self._as_built_in(op, fit)
        found = [*reference.expect(_completed(reference, call))[: _count(op)]]
        if found and found[0] and (note := self._note(op, fit)):
            found[0] = replace(found[0], notes=(*found[0].notes, note))
        return found

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        reference, call = self._as_built_in(op, self._fits.get(op) or self._choose(op))
        return reference.compute(call)[: _count(op)]

    def evaluate(self, op: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        fit = self._fits.get(op) or self._choose(op)
        reference, call = self._as_built_in(op, fit)
        changed = self._as_built_in(replace(op, inputs=tuple(inputs)), fit)[1]
        return reference.evaluate(call, changed.inputs)[: _count(op)]

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        reference, call = self._as_built_in(op, self._fits.get(op) or self._choose(op))
        return reference.alternatives(call, result, at)

    def _choose(self, op: Operator) -> Fit:
        """The first reading of the call that gives the recorded shapes, or else that runs."""
        signatures = _signatures(self.name)
        candidates = [*fits(op, signatures, self.fixed)]
        if not signatures[0].parameters:  # it reads a kernel's own arguments
            candidates = [Fit(signatures[0], {}, (), ())]
        if not candidates:
            forms = (", ".join(p.name for p in signature.parameters) for signature in signatures)
            raise AdumpError(
                f"the reference {self.name} does not fit {op.type}: it takes "
                f"({') or ('.join(dict.fromkeys(forms))}), but the kernel has "
                f"({', '.join(arguments_of(op))}); add a constant as in '{self.name}(name=1)', "
                "or write a function"
            )
        if len(candidates) > 1:
            candidates = [*self._that_run(op, candidates)][::-1] or candidates
        self._fits.keep(op, candidates[0])
        return candidates[0]

    def _that_run(self, op: Operator, candidates: Sequence[Fit]) -> Iterator[Fit]:
        """The first that runs, and then the first that gives the recorded shapes."""
        first = True
        for fit in candidates:
            with contextlib.suppress(Unchecked, Violation):
                reference, call = self._as_built_in(op, fit)
                pairs = zip(reference.compute(call), op.results, strict=False)
                agrees = all(ours and ours.shape == theirs.shape for ours, theirs in pairs)
                if first or agrees:
                    yield fit
                if agrees:
                    return
                first = False

    def _as_built_in(self, op: Operator, fit: Fit) -> tuple[Reference, Operator]:
        results = [replace(t, type=TensorType.OUTPUT, index=at) for at, t in enumerate(op.results)]
        plain = replace(
            op,
            inputs=tuple(_as_read(op, tensor) for tensor in op.inputs),
            outputs=tuple(results),
            workspaces=(),
            arguments={**op.arguments, **self.fixed},
            context={},
        )
        call = fit.signature.recorded(plain, fit.arguments(op, arguments_of(plain)))
        if (reference := built_in_reference(call)) is None:
            raise Unchecked(f"adump has no reference for {call.type}")
        return reference, call

    def _note(self, op: Operator, fit: Fit) -> str:
        """How the call was read, where that is not plain from the names."""
        values = fit.arguments(op, arguments_of(op) | dict(self.fixed))
        shown = [
            f"{name}={value!r}"
            for name, value in values.items()
            if fit.sources.get(name) != (name,)
            and not any(isinstance(leaf, TensorRef | None) for leaf in leaves(value))
        ]
        parts = [f"with {', '.join(shown)}"] if shown else []
        parts += [f"without the kernel's {', '.join(fit.unused)}"] if fit.unused else []
        return f"judged as {self.name} {', and '.join(parts)}" if parts else ""


def _check_names(name: str, keys: Iterable[str]) -> None:
    known = {p.name for signature in _signatures(name) for p in signature.parameters}
    if own := own_operator(name).arguments:
        known = known or set(extensions.load(own))
    for key in keys:
        if known and plain_name(key) not in map(plain_name, known):
            raise AdumpError(f"{name} has no argument {key!r}.{suggestion(key, known)}")


def _count(op: Operator) -> int:
    """A kernel may leave out the later results, such as the indices of a maximum."""
    return max(len(op.results), 1)


def _as_read(op: Operator, tensor: Tensor) -> Tensor:
    """An input before the call, with room for integer sums as wide as the kernel's outputs."""
    if tensor.has_data and roomy(op, np.zeros(0, tensor.dtype)).dtype != tensor.dtype:
        wide = roomy(op, tensor.numpy())
        return Tensor.of(wide, type=tensor.type, index=tensor.index, name=tensor.name)
    return replace(tensor, after=None)


def _completed(reference: Reference, call: Operator) -> Operator:
    """`call` with the reference's own values for the results that the kernel left out."""
    if all(tensor.note != LEFT_OUT for tensor in call.outputs):
        return call
    outputs = []
    for tensor, exact in zip(call.outputs, reference.compute(call), strict=False):
        if tensor.note != LEFT_OUT:
            outputs.append(tensor)
        elif exact:
            outputs.append(replace(exact, name=tensor.name, index=tensor.index))
    return replace(call, outputs=tuple(outputs))


@cache
def _signatures(name: str) -> Sequence[Signature]:
    entry = own_operator(name)
    if name in entry.types.patterns and "*" not in name:
        tensors = [Parameter(name, Takes.TENSOR, required=True) for name in entry.input_axes]
        return [
            Signature(name, p, partial(_own_call, name)) for p in itertools.permutations(tensors)
        ]
    known = [name for own in OPERATORS for name in own.types.patterns if "*" not in name]
    owners = [f for f in frameworks().values() if f.signatures and name.startswith(f.prefixes)]
    missing = ""
    for framework in owners or [f for f in reversed(frameworks().values()) if f.signatures]:
        try:
            module = extensions.load(framework.signatures)
        except AdumpError:
            missing += f" The names of {framework.package}'s operators need it to be installed."
            continue
        if found := module.signatures(name):
            return list(found)
        known += module.names()
    near = suggestion(name, known)
    for other in known:  # "mm" for "aten.mm", or "matmul" for "MatMul"
        if other.rpartition(".")[2].lower() == name.rpartition(".")[2].lower():
            near = f" Did you mean {other!r}?"
    raise AdumpError(
        f"{name!r} names no function and no built-in operator; write module:function, "
        f"file.py:function, or a name such as aten.mm.{near}{missing}"
    )


def _own_call(op_type: str, op: Operator, arguments: Mapping[str, TensorRef]) -> Operator:
    if not arguments:
        return replace(op, type=op_type)
    inputs = (replace(op.inputs[ref.index], name=name) for name, ref in arguments.items())
    return replace(op, type=op_type, inputs=tuple(inputs), arguments={})
