"""What an ONNX node's output became when the model ran with its optimiser on.

That value is a workspace of the node's operator, so the operators stay the model's own nodes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from adump.model.tensor import Tensor

RANDOM = frozenset(  # nodes whose values no second run repeats
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()  # noqa: SIM905
)
_KEY = "optimised"


class Rewrite(msgspec.Struct, frozen=True, omit_defaults=True):
    """How such a value was made. It is kept in the workspace's `attrs`."""

    output: str  # the name of the output that it stands for
    fused: str = ""  # the nodes that made it, in words; nothing for the whole model's session
    replaced: tuple[str, ...] = ()  # the names of the earlier operators that those stand for too
    passes: tuple[str, ...] = ()  # the optimiser's passes, without any one of which it is right
    outputs_off: float = 0.0  # the relative L2 distance of the model's outputs, at the worst
    by_parts: bool = False  # the optimised graph's nodes give the same bits, and are judged instead
    random: bool = False
    narrows: bool = False  # a node that made it quantises its input on purpose

    def stored(self) -> dict[str, Any]:
        return {_KEY: msgspec.to_builtins(self)}


def rewrites(workspaces: Sequence[Tensor]) -> Iterator[tuple[Tensor, Rewrite]]:
    for tensor in workspaces:
        if _KEY in tensor.attrs:
            try:
                yield tensor, msgspec.convert(tensor.attrs[_KEY], Rewrite)
            except msgspec.ValidationError:  # it then fits no output, which a diff reports
                yield tensor, Rewrite("")
