"""Properties of an operator that affect how a diff judges it. They are stored in its `context`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Many sources have no way to mark a collective, and only its type's name suggests that it is one.
_COLLECTIVE_NAMES = ("hcom", "distributed.", "allreduce", "all_reduce", "allgather", "all_gather")


class Traits(NamedTuple):
    computes: bool = True  # False for a view, an allocation and the like
    random: bool = False
    collective: bool = False
    unseen_inputs: bool = False  # it also reads data that the dump lacks, as every collective does
    shapeless: bool = False  # its outputs are raw files, which take the other side's shape
    with_children: bool = False  # it is judged together with the operators that ran inside it
    with_parent: bool = False  # it is one of those, and cannot be judged alone
    may_lack_inputs: bool = False  # nothing in its own dump would show that its last were lost

    @classmethod
    def read(cls, op_type: str, context: Mapping[str, Any]) -> "Traits":
        flags = {name: context[name] for name in cls._fields if type(context.get(name)) is bool}
        if flags.get("collective") or op_type.lower().startswith(_COLLECTIVE_NAMES):
            flags["unseen_inputs"] = True
        if context.get("device") == "meta":  # such tensors have shapes and no values
            flags["computes"] = False
        return cls(**flags) if flags else _USUAL

    def stored(self) -> dict[str, Any]:
        """The entries for an operator's `context`: the traits that differ from the default."""
        flags = zip(self._fields, self, _USUAL, strict=True)
        return {name: value for name, value, usual in flags if value != usual}


_USUAL = Traits()
