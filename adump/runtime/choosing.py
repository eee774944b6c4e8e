"""Resolving a replay's options: which operators run, and with which kernel or reference."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from adump.kernels.catalogue import aliases
from adump.kernels.expected import Reference, Unchecked
from adump.kernels.registry import References
from adump.kernels.user_code.loading import load_function
from adump.model.dump import Dump
from adump.model.errors import AdumpError, invalid, suggestion
from adump.model.selection import Numbers, Patterns
from adump.model.validation import as_list

Kernel = Callable[..., Any]
Keys = int | str | Iterable[int | str]


@dataclass(frozen=True, slots=True)
class Implementation:
    """What an operator is replayed with: a kernel or a reference."""

    words: str  # how reports name it
    kernel: Kernel | None = None
    reference: Reference | None = None
    own: bool = False  # whether it is adump's kernel, and not one that the user gave


def matching(dump: Dump, keys: Keys) -> list[int]:
    return [index for key in as_list(keys) for index in _matching(dump, key)]


def _matching(dump: Dump, key: int | str) -> list[int]:
    if isinstance(key, str) and not key.removeprefix("-").isdigit():
        pattern = Patterns("an operator", key)
        if found := dump.named(key) or [
            op.index for op in dump.ops if op.name in pattern or op.type in pattern
        ]:
            return found
        if not key.strip("0123456789-|, "):
            spans = Numbers("the operators", key).ranges
            return [n for span in spans for n in range(span.start, dump.op(span[-1]).index + 1)]
    return [dump.op(key).index]


def chosen_references(dump: Dump, keys: Keys, references: References) -> dict[int, Reference]:
    chosen = {}
    for key in as_list(keys):
        found, why = {}, ""
        for index in _matching(dump, key):
            op = dump.ops[index]
            if not op.traits.computes:
                why = why or "it computes nothing"
                continue
            try:
                if reference := references.find(op):
                    found[index] = reference
                why = f"give one with --reference {op.type}=module:function"
            except Unchecked as error:
                why = str(error)
        if not found:
            raise AdumpError(f"operator {key!r} of {dump.path} has no reference: {why}")
        chosen.update(found)
    return chosen


def chosen_kernels(dump: Dump, given: Mapping[str, Kernel | str]) -> dict[str, Implementation]:
    types = {op.type for op in dump.ops} if given else set()
    chosen = {}
    for op_type, kernel in given.items():
        if types.isdisjoint(aliases(op_type)):
            near = suggestion(str(op_type), types) or " `adump ls` lists the types."
            raise AdumpError(f"{dump.path} has no operator of type {op_type!r}.{near}")
        function = load_function(kernel) if isinstance(kernel, str) else kernel
        if not callable(function):
            raise invalid(f"the kernel for {op_type}", kernel, 'a function or "module:function"')
        words = kernel if isinstance(kernel, str) else getattr(kernel, "__name__", "a kernel")
        chosen.update(dict.fromkeys(aliases(op_type), Implementation(words, function)))
    return chosen
