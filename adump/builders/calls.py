"""Recording a Python call as an operator: finding the tensors in its arguments and result."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from adump.builders import active, capturing
from adump.builders.launch import Launch
from adump.model import adapters, dtypes
from adump.model.errors import AdumpError, invalid
from adump.model.info import OperatorDetails, OperatorInfo, TensorInfo, call_info
from adump.model.records import TensorType
from adump.model.validation import text
from adump.model.values import Opaque, TensorRef, map_leaves

R = TypeVar("R")

_MOST_BINDINGS = 64
_INPUT, _OUTPUT = TensorType.INPUT, TensorType.OUTPUT  # looking up an enum's member is slow
_SCALARS = frozenset([int, float, bool, str, type(None)])
_reference_to = functools.lru_cache(1024)(TensorRef)


class _Place(int):
    """An argument's position among all those of a call."""


def split_arguments(
    arguments: Mapping[str, Any], roles: Mapping[str, TensorType]
) -> tuple[tuple[TensorInfo, ...], dict[str, Any]]:
    """The tensors among `arguments`, and the arguments with a `TensorRef` in each one's place."""
    tensors: list[TensorInfo] = []
    counts = [0, 0, 0]
    plain = {}

    def refer(leaf: Any) -> Any:
        if not adapters.is_tensor(leaf):
            return leaf
        role = roles.get(name, _INPUT)
        tensors.append(TensorInfo(leaf, role, name))
        counts[role] += 1
        return _reference_to(role, counts[role] - 1)

    for name, value in arguments.items():
        try:
            if type(value) in _SCALARS:
                plain[name] = value
            else:
                plain[name] = (
                    refer(value) if type(value) is np.ndarray else map_leaves(refer, value)
                )
        except AdumpError as error:
            plain[name] = Opaque(str(error))
    return tuple(tensors), plain


def add_results(launch: Launch, result: Any) -> None:
    """Add what a kernel returned to its outputs, unless it was declared as one."""
    add_parts(
        launch, [("", result)] if type(result) is np.ndarray else adapters.named_parts(result)
    )


def add_parts(launch: Launch, parts: Iterable[tuple[str, Any]]) -> None:
    declared = [info.tensor for info in launch.tensors if info.type is _OUTPUT]
    for name, part in parts:
        if adapters.is_tensor(part):
            if not (declared and any(part is o or adapters.overlaps(part, o) for o in declared)):
                launch.output(part, name)
        elif not adapters.is_number(part):
            launch.unstored += (f"{name} ({type(part).__name__})" if name else type(part).__name__,)
        elif not (declared and adapters.is_status(part)):
            launch.output(np.asarray(part), name)


class RecordedFunction(Generic[R]):
    def __init__(
        self,
        function: Callable[..., R],
        op_type: str | None,
        name: str | None,
        outputs: str | Sequence[str] | None,
        workspaces: str | Sequence[str] | None,
        precision: str,
    ) -> None:
        own_name = getattr(function, "__name__", type(function).__name__)
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise invalid("the kernel", own_name, "a plain function; use recorder.op inside it")
        self.function = function
        self.type = text("the operator's type", own_name if op_type is None else op_type)
        self.name = text("the operator's name", own_name if name is None else name)
        self.details = OperatorDetails(dtypes.precision(precision).name) if precision else None
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # compiled code often has none
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        self._bindings: dict[tuple[object, ...], dict[str, Any]] = {}
        outputs = self._named("outputs", outputs, "out")
        workspaces = self._named("workspaces", workspaces, "workspace")
        self.roles = dict.fromkeys(outputs, TensorType.OUTPUT)
        self.roles |= dict.fromkeys(workspaces, TensorType.WORKSPACE)

    def _named(self, field: str, names: str | Sequence[str] | None, default: str) -> Sequence[str]:
        if names is None:
            return [default]
        names = [names] if isinstance(names, str) else names
        parameters = self._signature.parameters
        if not any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
            for name in set(names) - parameters.keys():
                raise invalid(field, name, f"a parameter of {self.name}: {', '.join(parameters)}")
        return names

    def info(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OperatorInfo:
        tensors, arguments = split_arguments(self._arguments(args, kwargs), self.roles)
        return call_info(self.type, self.name, tensors, arguments, self.details)

    def call(self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        """Record one call. `function` is this one's own, perhaps in a compiler's wrapping."""
        recorder = capturing.current_recorder()
        covered = active.COVERED.get() == self.type
        if recorder is None or covered:
            return function(*args, **kwargs)
        # A follower must learn of the kernel's writes, even if the filters exclude it.
        if recorder.follower is None and not recorder.wants(self.type, self.name):
            return function(*args, **kwargs)
        launch = recorder.op(self.info(args, kwargs))
        launch.followed = True
        with launch:
            result = function(*args, **kwargs)
            add_results(launch, result)
        return result

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By name. Binding is slow, so it is done once for each way of calling."""
        way = len(args), *kwargs
        if (bound := self._bindings.get(way)) is None:
            places = [_Place(at) for at in range(len(args) + len(kwargs))]
            named = dict(zip(kwargs, places[len(args) :], strict=True))
            bound = dict(self._bind(places[: len(args)], named))
            if len(self._bindings) < _MOST_BINDINGS:
                self._bindings[way] = bound
        given = *args, *kwargs.values()
        return {name: given[at] if type(at) is _Place else at for name, at in bound.items()}

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:  # the call itself is about to raise this, with a better message
            return
        bound.apply_defaults()
        for position, (name, value) in enumerate(bound.arguments.items()):
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
            elif kind is inspect.Parameter.VAR_KEYWORD:
                yield from value.items()
            elif position or name not in ("self", "cls"):
                yield name, value
