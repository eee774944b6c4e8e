"""Which reference judges which operator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from adump.kernels.catalogue import aliases
from adump.kernels.expected import Reference
from adump.kernels.references.function import FunctionReference, Options
from adump.kernels.references.named import NamedReference, built_in_reference
from adump.kernels.user_code.loading import absolute, being_loaded, load_function, name_of, spec_of
from adump.model import extensions
from adump.model.errors import invalid
from adump.model.operator import Operator
from adump.model.validation import integer

F = TypeVar("F", bound=Callable[..., Any])
# A function, "file.py:function", a built-in operator's name, or a ready reference.
GivenReference = Callable[..., Any] | str | Reference

_registered: dict[str, Reference] = {}


def reference(
    op_type: str,
    *,
    unordered: int | Sequence[int] = (),
    axis: int = -1,
    predicate: bool = False,
) -> Callable[[F], F]:
    """Register a function as the reference for an operator type.

    It is called with the recorded inputs, floating ones in float64 or complex128, and with the
    other arguments that it names. It returns the outputs.

    `unordered` gives the positions of outputs whose order along `axis` is free; they move together.
    A `predicate` also takes the recorded `outputs`, and returns whether they are right.
    """
    if not isinstance(op_type, str):
        raise invalid("the operator type", op_type, 'a string, as in @adump.reference("MyOp")')

    positions = unordered if isinstance(unordered, Sequence) else [unordered]
    options = Options(
        tuple(integer("a position in unordered", at, 0) for at in positions), axis, predicate
    )

    def register(function: F) -> F:
        if options != Options():  # on the function, so that they hold however it is named
            function.__dict__["adump_options"] = options
        _registered[op_type] = FunctionReference(function, registered_by=being_loaded())
        return function

    return register


def as_reference(given: GivenReference, prefers: str = "") -> Reference:
    """`prefers` is the framework in which a function is tried first. A bad name fails here."""
    if isinstance(given, Reference):
        return given
    if isinstance(given, str):
        if ":" not in given.partition("(")[0] and "/" not in given and not given.endswith(".py"):
            return NamedReference.parse(given)
        load_function(given := absolute(given))
    elif not callable(given):
        raise invalid("a reference", given, "a function, or a built-in operator's name")
    return FunctionReference(given, prefers)


class References:
    """The references of one job: given ones, registered ones, other packages', and then adump's."""

    def __init__(self, given: Mapping[str, GivenReference] | None = None) -> None:
        self._by_type = dict(_registered)
        self._by_type |= {op_type: as_reference(found) for op_type, found in (given or {}).items()}
        for op_type, found in list(self._by_type.items()):
            self._by_type = dict.fromkeys(aliases(op_type), found) | self._by_type

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a function that was loaded from a file as `file.py:function`."""
        by_type = dict(self._by_type)
        for op_type, found in by_type.items():
            if isinstance(found, FunctionReference) and (spec := spec_of(found.function)):
                by_type[op_type] = replace(found, function=spec)
        return {"_by_type": by_type}

    def words(self, op_types: Iterable[str]) -> list[str] | None:
        """The options that give a command the same references for these types, if any can."""
        given, here = [], f"{Path.cwd()}/"
        for op_type in (op_type for op_type in op_types if op_type in self._by_type):
            found = self._by_type[op_type]
            if isinstance(found, NamedReference):
                given.append(f"{op_type}={found}")
            elif isinstance(found, FunctionReference) and (spec := name_of(found.function)):
                given.append(f"{op_type}={spec.removeprefix(here)}")
            elif isinstance(found, FunctionReference) and found.registered_by:
                given.append(found.registered_by.removeprefix(here))
            else:
                return None
        return [word for one in dict.fromkeys(given) for word in ("--reference", one)]

    def find(self, op: Operator) -> Reference | None:
        """The operator's reference, or None. Raises `Unchecked` if it has an unusable one."""
        if op.type in self._by_type:
            return self._by_type[op.type]
        if target := extensions.installed("references").get(op.type):
            return FunctionReference(target)
        return built_in_reference(op)
