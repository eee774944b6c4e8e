"""From a case to the operator that a kernel is run on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import numpy as np

from adump.builders.calls import RecordedFunction, split_arguments
from adump.checking.cases import CONTIGUOUS, EXTREME, NORMAL, Case, Signature, draw, laid_out
from adump.model import adapters, dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.info import TensorInfo
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor

_GIVEN = ("rng", "dtype", "draw")  # what a function that makes inputs may take beside the sizes
_USUAL_ROLES = {"out": TensorType.OUTPUT, "workspace": TensorType.WORKSPACE}


def parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Those that have a name of their own."""
    try:
        found = inspect.signature(function).parameters
    except ValueError:  # compiled code often has no signature
        return {}
    return {n: p for n, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def axes_of(inputs: Callable[..., Any]) -> list[str]:
    """The sizes that a function which makes inputs asks for."""
    required = (name for name, p in parameters(inputs).items() if p.default is Parameter.empty)
    return [name for name in required if name not in _GIVEN]


@dataclass(frozen=True)
class Maker:
    kernel: Callable[..., Any]
    signature: Signature
    inputs: Callable[..., Any] | None
    workspace: int | Callable[..., int] | None
    device: str  # "" for NumPy's arrays
    precision: str

    @property
    def _recorded(self) -> RecordedFunction[Any] | None:
        return getattr(self.kernel, "adump_recorded", None)

    @property
    def name(self) -> str:
        name = getattr(getattr(self.kernel, "func", self.kernel), "__name__", "")  # of a partial
        return name if name.isidentifier() else "kernel"

    @property
    def type(self) -> str:
        return self._recorded.type if self._recorded else self.name

    def make(self, case: Case) -> Operator:
        """The call, with its inputs and the buffers to fill. The kernel has not run yet."""
        arguments, roles = self._arguments(case)
        infos, plain = split_arguments(arguments, roles)
        tensors: dict[TensorType, list[Tensor]] = {role: [] for role in TensorType}
        named = [*self.signature.inputs, *self.signature.outputs]
        arrays = [info for info in infos if info.type is not TensorType.WORKSPACE]
        axes = dict(zip(map(id, sorted(arrays, key=lambda i: i.type)), named, strict=False))
        for number, info in enumerate(infos):
            tensor = self._tensor(info, case, number, len(tensors[info.type]))
            names = axes[id(info)].axes if id(info) in axes else ()
            if len(names) == len(tensor.shape) and not any(map(str.isdigit, names)):
                tensor = replace(tensor, axes=names)
            tensors[info.type].append(tensor)
        declared = self._recorded.details if self._recorded else None
        return Operator(
            0,
            self.type,
            self.name,
            Status.FAILED,  # so that the kernel may return any number of outputs
            inputs=tuple(tensors[TensorType.INPUT]),
            outputs=tuple(tensors[TensorType.OUTPUT]),
            workspaces=tuple(tensors[TensorType.WORKSPACE]),
            arguments=plain,
            precision=self.precision or (declared.precision if declared else ""),
        )

    def _tensor(self, info: TensorInfo, case: Case, number: int, index: int) -> Tensor:
        array = adapters.to_numpy(info.tensor)
        tensor = Tensor.of(
            array,
            type=info.type,
            index=index,
            name=info.name,
            device=self.device or adapters.adapter_for(info.tensor).describe(info.tensor)[2],
            memory_strides=None if array.flags.c_contiguous else array.strides,
        )
        return laid_out(tensor, case.layouts.get(info.name, CONTIGUOUS), number)

    def _arguments(self, case: Case) -> tuple[dict[str, Any], dict[str, TensorType]]:
        """The kernel's arguments by name, in its order, and the roles of those that it writes."""
        taken = parameters(self.kernel)
        roles = dict(self._recorded.roles if self._recorded else _USUAL_ROLES)
        made = self._made(case)
        if isinstance(made, Mapping):
            arguments = dict(made)
        else:
            names = [name for name in taken if name not in roles]
            arguments = _named(names if len(made) <= len(names) else list(taken), made)
        outputs = [name for name in taken if roles.get(name) is TensorType.OUTPUT]
        outputs += [
            name
            for name, parameter in taken.items()
            if parameter.default is Parameter.empty
            and name not in (*arguments, *roles, *case.sizes)
        ]
        buffers = [
            np.zeros(operand.shape(case.sizes), dtypes.read_dtype(operand.dtype or case.dtype))
            for operand in self.signature.outputs
        ]
        for name, buffer in zip(outputs, buffers, strict=False):  # it may return the others
            arguments[name], roles[name] = buffer, TensorType.OUTPUT
        if self.workspace is not None:
            name = next((n for n in taken if roles.get(n) is TensorType.WORKSPACE), "")
            if not name:
                raise AdumpError(f"a workspace is given, but {self.name} has no such parameter")
            size = (
                _called(self.workspace, case.sizes) if callable(self.workspace) else self.workspace
            )
            arguments[name] = np.zeros(size, np.uint8)
        for name, parameter in taken.items():
            if name not in arguments and parameter.default is Parameter.empty:
                if name not in case.sizes:
                    raise AdumpError(f"{self.name} needs {name!r}. {_how_to_give(roles.get(name))}")
                arguments[name] = case.sizes[name]
        return {name: arguments[name] for name in (*taken, *arguments) if name in arguments}, roles

    def _made(self, case: Case) -> Mapping[str, Any] | Sequence[Any]:
        random = np.random.default_rng(case.seed)
        # Beside floats, integers are indices, lengths or positions, which are never extreme.
        plain = case.values == EXTREME and self.signature.has_floats(case.dtype)

        def drawn(*shape: int, dtype: str = "") -> Array:
            return draw(random, shape, dtype or case.dtype, NORMAL if plain else case.values)

        if self.inputs is None:
            return [drawn(*t.shape(case.sizes), dtype=t.dtype) for t in self.signature.inputs]
        given = {"rng": random, "dtype": dtypes.read_dtype(case.dtype), "draw": drawn}
        made = _called(self.inputs, {**case.sizes, **given})
        return made if isinstance(made, Mapping | tuple | list) else [made]


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return {names[at] if at < len(names) else f"args[{at}]": v for at, v in enumerate(values)}


def _called(function: Callable[..., Any], available: Mapping[str, Any]) -> Any:
    wanted = {name: available[name] for name in parameters(function) if name in available}
    try:
        return function(**wanted)
    except Exception as error:
        sizes = {name: value for name, value in wanted.items() if name not in _GIVEN}
        raise AdumpError(
            f"{getattr(function, '__name__', 'a function')} raised {type(error).__name__}: "
            f"{error}, for {sizes}. Limit the sizes that it gets with sizes="
        ) from error


def _how_to_give(role: TensorType | None) -> str:
    if role is TensorType.WORKSPACE:
        return "Give its size in bytes with workspace="
    if role is TensorType.OUTPUT:
        return 'Give its axes after an arrow, as in "n -> n"'
    return "Add its axes to the shapes, or return it from a function given as inputs="
