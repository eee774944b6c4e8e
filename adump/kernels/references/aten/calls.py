"""Making a recorded ATen call again, in a precision of our choice."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from adump.builders.torch.schema import Schema, schema_of
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.sensitivity import Nudge
from adump.kernels.expected import IS_RANDOM, Unchecked
from adump.kernels.references.aten import catalogue, devices, guards, loading
from adump.kernels.references.aten.definitions import DEFINITIONS
from adump.kernels.references.aten.sandbox import Kernels, Sandbox
from adump.kernels.references.aten.steps import COMPOSITE, NOT_LISTED, Step, packet_of
from adump.kernels.references.aten.uncompiled import without_compiler
from adump.model import dtypes, torch_adapter
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.values import map_leaves

_TYPE = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_UNNAMED_RESULTS = tuple(f"result{position}" for position in range(10))
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_SLAB_ELEMENTS = 1 << 21

# What a call returned, or the errors by which PyTorch refuses one.
NamedArrays = dict[str, Array]
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, OverflowError, AssertionError)


@contextmanager
def quietly() -> Iterator[None]:
    with (
        torch.inference_mode(False),  # some definitions take gradients
        torch_adapter.unobserved(),
        torch.no_grad(),
        without_compiler(),
        np.errstate(all="ignore"),
    ):
        yield


class AtenCall(Step):
    """A recorded call that is safe to make again. Any other raises `Unchecked` or `Violation`.

    It is evaluated by adump's definition if there is one, by its decomposition if it is a composite
    operator, and otherwise by its CPU kernel, if that is listed.
    """

    def __init__(self, op: Operator) -> None:
        self.definition = DEFINITIONS.get(op.type)
        if op.type.startswith("aten."):
            self._load_aten(op)
        else:
            self._load_foreign(op)
        guards.check_results(op)
        self.arguments |= loading.defaults_by_type(self.base, self.arguments)
        self.arguments |= devices.cpu_arguments(self)
        if self.listed and not self.is_composite:
            guards.check(self)
        elif self.is_composite:
            guards.check_recurrent(self)
        # The steps in which a composite operator rounds; see `Sandbox`.
        self.steps: list[tuple[Step, dict[str, torch.Size]]] = []

    def _load_aten(self, op: Operator) -> None:
        parts = _TYPE.fullmatch(op.type)
        packet = parts and packet_of(parts[1])
        if not (parts and packet and parts[2] in packet.overloads()):
            raise Unchecked(f"PyTorch {torch.__version__} has no such operator")
        function = getattr(packet, parts[2])
        schema = schema_of(function)
        super().__init__(op, function, schema, {})
        if not schema.computes:
            raise Unchecked("it computes nothing")
        if schema.is_random(op.arguments) and op.type not in catalogue.RETURN_THEIR_DRAW:
            raise Unchecked(IS_RANDOM)
        if not (self.definition or self.is_composite or self.listed):
            raise Unchecked(NOT_LISTED)
        if unknown := op.arguments.keys() - schema.defaults.keys():
            raise Unchecked(f"in PyTorch {torch.__version__} it has no argument {min(unknown)!r}")
        for argument in function._schema.arguments:
            unused = self.definition and argument.name not in self.definition.parameters
            if not (unused and "Tensor" in str(argument.real_type)):  # such as a workspace
                self.arguments[argument.name] = loading.load_argument(op, schema, argument)

    def _load_foreign(self, op: Operator) -> None:
        """An operator of a package that need not be installed, so only the dump describes it."""
        if self.definition is None:
            raise Unchecked("adump has no definition of it")
        names = tuple(tensor.name for tensor in op.results)
        if len(set(names)) < len(names):
            raise Unchecked("its results have no names")
        schema = Schema.plain(
            op.type, _UNNAMED_RESULTS if {*names} <= {*_UNNAMED_RESULTS} else names
        )
        arguments = {
            name: loading.load_value(op, schema, name, value)
            for name, value in self.definition.by_own_names(op.arguments).items()
        }
        super().__init__(op, None, schema, arguments)

    @cached_property
    def exact(self) -> NamedArrays:
        return self.run(torch.float64)

    @cached_property
    def kind(self) -> Kind:
        """A composite operator has the kind of the steps in which it rounds."""
        if self.definition:
            return self.definition.kind
        if not self.is_composite:
            return super().kind
        _ = self.exact  # which finds the steps
        kinds = [step.kind for step, _ in self.steps]
        if len(kinds) < 2:
            return kinds[0] if kinds else Kind.EXACT
        return Kind.PRODUCT if Kind.PRODUCT in kinds else Kind.GENERAL

    @cached_property
    def recorded(self) -> dict[int, torch.Tensor]:
        """The kernel's results by their position in the schema."""
        return {
            self.schema.returns.index(tensor.name): torch_adapter.from_numpy(tensor.numpy())
            for tensor in self.op.results
            if tensor.name in self.schema.returns
        }

    def run(
        self,
        real: torch.dtype | None,
        /,
        nudge: Nudge | None = None,
        kernels: Kernels | None = None,
        keep_layout: bool = False,
        **changes: Any,
    ) -> NamedArrays:
        """The results with floating types replaced by `real`, or as recorded if it is None.

        Inputs are made contiguous, so that a fault of one layout is not shared. With `keep_layout`
        the call is as near to the recorded one as the CPU allows. `kernels` replaces PyTorch's.
        """

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return _retyped(leaf, real)
            if not isinstance(leaf, torch.Tensor) or keep_layout:
                return leaf
            converted = leaf.to(_retyped(leaf.dtype, real))
            if nudge and _rounds(leaf.dtype):
                converted = torch.from_numpy(nudge(converted.numpy()))
            keep = self.base in catalogue.PRODUCTS or 0 in converted.stride()
            return converted if keep else converted.contiguous()

        arguments = self.arguments | changes
        if "half_to_float" in arguments:  # only CUDA can, and the result is widened anyway
            arguments["half_to_float"] = False
        if arguments.get("dtype", 0) is None and not self.tensors() and self.op.results:
            # The program's default dtype may not be this process's.
            arguments["dtype"] = loading.CONSTANTS.get(f"torch.{self.op.results[0].dtype_name}")
        evaluate: Callable[[dict[str, Any]], Any]
        if self.definition and not (keep_layout and self.listed):
            evaluate = self._by_definition
        elif self.is_composite:
            evaluate = partial(self._by_decomposition, kernels)
        else:
            evaluate = partial(self._by_kernel, kernels)
        call = partial(self._call, evaluate, convert)
        if self.base in ("mm", "addmm") and arguments["mat2"].numel() > 2 * _SLAB_ELEMENTS:
            return self._by_slabs(arguments, call)
        return call(arguments)

    def _by_definition(self, given: dict[str, Any]) -> Any:
        assert self.definition is not None
        recorded = self.recorded if "recorded" in self.definition.parameters else {}
        with Sandbox(self.op).alone():
            results = self.definition(given, recorded)
        return results if len(self.schema.returns) > 1 else results[0]

    def _by_decomposition(self, kernels: Kernels | None, given: dict[str, Any]) -> Any:
        sandbox = Sandbox(self.op, kernels)
        with sandbox.alone():
            returned = self.function._op_dk(COMPOSITE, **given)
        self.steps = self.steps or sandbox.rounding
        return returned

    def _by_kernel(self, kernels: Kernels | None, given: dict[str, Any]) -> Any:
        by_keyword = {a.name for a in self.function._schema.arguments if a.kwarg_only}
        returned = (kernels(self) if kernels else self.function)(
            *(value for name, value in given.items() if name not in by_keyword),
            **{name: given[name] for name in by_keyword},
        )
        if devices.saves_variance(self) and not self.base.endswith("backward"):
            return devices.device_results(self, given, returned, self.recorded.get(2))
        return returned

    def _call(
        self,
        evaluate: Callable[[dict[str, Any]], Any],
        convert: Callable[[Any], Any],
        arguments: Mapping[str, Any],
    ) -> NamedArrays:
        given = {name: map_leaves(convert, value) for name, value in arguments.items()}
        for name in {*self.schema.mutated, "running_mean", "running_var"} & given.keys():
            given[name] = map_leaves(_own_copy, given[name])
        returned = evaluate(given)
        return {
            name: torch_adapter.to_numpy(value)
            if isinstance(value, torch.Tensor)
            else np.asarray(value)
            for name, value in self.schema.results(given, returned)
        }

    def _by_slabs(
        self, arguments: dict[str, Any], call: Callable[[dict[str, Any]], NamedArrays]
    ) -> NamedArrays:
        """A product with a large matrix, such as a vocabulary's, without widening all of it."""
        rows, columns = arguments["mat2"].shape
        step, whole = max(_SLAB_ELEMENTS // rows, 64), NamedArrays()
        for start in range(0, columns, step):
            part = slice(start, start + step)
            slab = {"mat2": arguments["mat2"][:, part]}
            if self.base == "addmm":
                slab["self"] = arguments["self"].expand(len(arguments["mat1"]), columns)[:, part]
            for name, values in call(arguments | slab).items():
                if not start:
                    whole[name] = np.empty((len(values), columns), values.dtype)
                whole[name][:, part] = values
        return whole


def _own_copy(leaf: Any) -> Any:
    return (
        leaf.clone(memory_format=torch.contiguous_format)
        if isinstance(leaf, torch.Tensor)
        else leaf
    )


def _rounds(dtype: torch.dtype) -> bool:
    return dtypes.is_floating(str(dtype).removeprefix("torch."))


def _retyped(dtype: torch.dtype, real: torch.dtype | None) -> torch.dtype:
    if real is None or not _rounds(dtype):
        return dtype
    return _COMPLEX[real] if dtype.is_complex else real
