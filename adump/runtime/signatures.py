"""Inspecting a node's kernel for its operator type, parameter names and source line."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from adump.model.records import CallSite, TensorType


@dataclass(frozen=True, slots=True)
class Signature:
    type: str
    parameters: tuple[str, ...]  # the positional ones
    keywords: Mapping[str, Any]  # those that functools.partial has bound
    roles: Mapping[str, TensorType]
    precision: str
    site: CallSite | None

    def name_of(self, position: int) -> str:
        named = position < len(self.parameters)
        return self.parameters[position] if named else f"args[{position - len(self.parameters)}]"


def signature_of(kernel: Callable[..., Any]) -> Signature:
    try:
        parameters = list(inspect.signature(kernel).parameters.values())
    except ValueError:  # compiled code often has none
        parameters = []
    names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    keywords: dict[str, Any] = {}
    while isinstance(kernel, functools.partial):
        keywords, kernel = {**kernel.keywords, **keywords}, kernel.func
    code = getattr(inspect.unwrap(kernel), "__code__", None)
    site = None
    if code and not str(kernel.__module__).startswith("adump."):
        site = CallSite(code.co_filename, code.co_firstlineno, code.co_name)
    if recorded := getattr(kernel, "adump_recorded", None):
        precision = recorded.details.precision if recorded.details else ""
        return Signature(recorded.type, names, keywords, recorded.roles, precision, site)
    own_name = getattr(kernel, "__name__", type(kernel).__name__)
    op_type = getattr(kernel, "adump_type", own_name)
    return Signature(op_type, names, keywords, {"out": TensorType.OUTPUT}, "", site)
