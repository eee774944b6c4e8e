"""What a PyTorch operator's schema says about its tensors. Capture and the references use it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize", "resize_as", "_resize_output", "empty_with_format"),
}
_OTHER_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set", "lift"}
_QUERIES = (
    *("sym_", "is_", "_assert", "_has_", "_use_", "record_stream", "_fused_sdp_choice"),
    "_linalg_check_errors",
)
# These replace every element of `self`, or take only its shape and type.
_OVERWRITING = {
    *("copy", "fill", "zero", "_foreach_copy", "_foreach_zero", "bernoulli", "normal", "uniform"),
    *("random", "exponential", "geometric", "cauchy", "log_normal"),
}
_UNREAD = {"all_gather_copy_in": ("all_gather_output",)}  # FSDP's fills only this rank's part
# These update the running statistics in training, although their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# The positions of results that a backend saves for its own backward pass, partly unwritten.
_SCRATCH = {
    **dict.fromkeys(("mkldnn_rnn_layer", "cudnn_batch_norm", "_batch_norm_with_update"), (3,)),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), (3, 4)),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), (1, 2, 3)),
    **dict.fromkeys(("log_sigmoid_forward", "_ctc_loss", "all_gather_copy_in"), (1,)),
    "_scaled_dot_product_flash_attention": (6, 7, 8),
    "_scaled_dot_product_cudnn_attention": (6, 7, 8),
    "_scaled_dot_product_efficient_attention": (2, 3),
    "npu_fusion_attention": (1, 2, 3, 4, 5, 6),
}


@dataclass(frozen=True, slots=True)
class Schema:
    type: str  # such as "aten.add_.Tensor"
    name: str  # "add_"
    base: str  # "add"
    defaults: Mapping[str, Any]  # every argument in order; None where it has no default
    returns: tuple[str, ...]
    outs: tuple[str, ...]  # arguments that are only written
    written: tuple[str, ...]  # arguments that are changed, and not returned
    mutated: tuple[str, ...]  # all arguments that are written
    unread: tuple[str, ...]  # arguments whose values play no part
    view: bool
    uninitialised: bool
    computes: bool
    seeded: bool

    @classmethod
    def plain(cls, op_type: str, returns: tuple[str, ...]) -> "Schema":
        """For an operator that only computes new tensors, and that need not be installed."""
        name = op_type.split(".")[1]
        return cls(
            type=op_type,
            name=name,
            base=name,
            defaults={},
            returns=returns,
            outs=(),
            written=(),
            mutated=(),
            unread=(),
            view=False,
            uninitialised=False,
            computes=True,
            seeded=False,
        )

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def is_random(self, arguments: Mapping[str, Any]) -> bool:
        """Whether this call is random. Attention and dropout are only if they drop something."""
        dropped = arguments.get("dropout_p", arguments.get("dropout"))
        if arguments.get("keep_prob", 1) != 1 and self.type.startswith("npu."):
            return True
        return self.seeded and dropped != 0 and arguments.get("train") is not False

    def results(self, arguments: Mapping[str, Any], returned: Any) -> Iterable[tuple[str, Any]]:
        """Each tensor or number that a call returned or wrote, under a name of its own."""
        if type(returned) is torch.Tensor and len(self.returns) == 1 and not self.written:
            return [(self.returns[0], returned)]
        return self._all_results(arguments, returned)

    def _all_results(
        self, arguments: Mapping[str, Any], returned: Any
    ) -> Iterator[tuple[str, Any]]:
        values = returned if len(self.returns) > 1 else [returned] * len(self.returns)
        # Backends differ in what they leave in a gradient that nobody asked for.
        wanted = arguments.get("output_mask", arguments.get("grad_input_mask"))
        for position, (name, value) in enumerate(zip(self.returns, values, strict=False)):
            unwanted = isinstance(wanted, list) and position < len(wanted) and not wanted[position]
            if not unwanted and position not in _SCRATCH.get(self.base, ()):
                yield from named_leaves(name, value)
        for name in self.written:
            yield from named_leaves(name, arguments.get(name))
        if self.base in _BATCH_NORMS and arguments.get("training"):
            for name in ("running_mean", "running_var"):
                yield from named_leaves(name, arguments.get(name))


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from named_leaves(f"{name}[{position}]", item)
    elif isinstance(value, torch.Tensor | int | float | complex):
        yield name, value


@cache
def schema_of(operator: Any) -> Schema:
    schema, aten = operator._schema, operator.namespace == "aten"
    name = schema.name.partition("::")[2]
    base = name if name.endswith("__") else name.removesuffix("_")
    mutated = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    # A result that is one of the arguments has the same alias annotation as that argument.
    marks = {frozenset(a.alias_info.before_set): a.name for a in mutated}
    returns = []
    for position, value in enumerate(schema.returns):
        mark = frozenset(value.alias_info.before_set if value.alias_info else ())
        unnamed = f"result{position}" if len(schema.returns) > 1 else "result"
        returns.append((mark and marks.get(mark)) or value.name or unnamed)
    uninitialised = (aten or operator.namespace == "npu") and base in _UNINITIALISED
    view = operator.is_view or (
        aten and (base in _OTHER_VIEWS or torch.Tag.inplace_view in operator.tags)
    )
    shape_only = aten and (
        base.endswith("_like") or base.startswith("new_") or (base in _OVERWRITING and base != name)
    )
    query = aten and base.startswith(_QUERIES)
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    unread = ("self",) if shape_only else _UNREAD.get(base, ())
    return Schema(
        type=str(operator),
        name=name,
        base=base,
        defaults=defaults,
        returns=tuple(returns),
        outs=tuple(a.name for a in mutated if a.is_out and aten),
        written=tuple(a.name for a in mutated if a.name not in returns),
        mutated=tuple(a.name for a in mutated),
        unread=tuple(defaults) if uninitialised or query else unread,
        view=view and not uninitialised,
        uninitialised=uninitialised,
        computes=not (view or uninitialised or query),
        seeded=torch.Tag.nondeterministic_seeded in operator.tags,
    )
