"""What a definition is, and the table of them all."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Unchecked

F = TypeVar("F", bound=Callable[..., Any])
Results = tuple[Tensor | None, ...]
Recorded = Mapping[int, Tensor]


@dataclass(frozen=True)
class Definition:
    """A function that returns an operator's results in order, with None for any not to judge.

    It gets the arguments that it names. If it names `recorded`, it also gets the kernel's results
    by position, for the parts that a kernel may choose freely, such as dropout's mask.
    It raises `Unchecked` for arguments that it does not cover.
    """

    function: Callable[..., Any]
    kind: Kind
    terms: Callable[[Mapping[str, Any], int], int] | None = None  # by arguments and result
    cancels: bool = False  # it subtracts inside, so its error follows its first argument
    scatters: bool = False  # it may round after each term that it adds
    # For each result that ends in a product of a rounded step: the argument that multiplies it.
    multipliers: Sequence[str] = ()
    ignored: Sequence[str] = ()  # arguments that do not affect the results

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def by_own_names(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of an operator whose schema is not installed, with defaults filled in.

        Releases rename the leading tensors, so a required one that is missing goes by position.
        An unknown argument is passed over only if it is unset.
        """
        names = list(arguments)
        for position, (name, parameter) in enumerate(self.parameters.items()):
            missing = parameter.default is parameter.empty and name not in names
            if missing and position < len(names) and names[position] not in self.parameters:
                names[position] = name
        given = dict(zip(names, arguments.values(), strict=True))
        for name, value in given.items():
            if name not in self.parameters and name not in self.ignored:
                require(value in (None, ""), f"its argument {name}")
        return {
            name: given.get(name, parameter.default)
            for name, parameter in self.parameters.items()
            if name != "recorded" and (name in given or parameter.default is not parameter.empty)
        }

    def __call__(self, arguments: Mapping[str, Any], recorded: Recorded) -> Results:
        given = {**arguments, "recorded": recorded}
        returned = self.function(**{name: given[name] for name in self.parameters if name in given})
        return returned if isinstance(returned, tuple) else (returned,)


DEFINITIONS: dict[str, Definition] = {}


def defines(names: str, kind: Kind, **options: Any) -> Callable[[F], F]:
    """Register a function for the default overload of each name, such as `aten._int_mm`."""

    def register(function: F) -> F:
        for name in names.split():
            DEFINITIONS[f"{name}.default"] = Definition(function, kind, **options)
        return function

    return register


def require(covered: object, what: str) -> None:
    if not covered:
        raise Unchecked(f"adump's definition of it does not cover {what}")


def kernels_own(recorded: Recorded, position: int, ours: Tensor) -> Tensor:
    """The kernel's result, for the elements that it may choose. `ours` if it has none to offer."""
    theirs = recorded.get(position)
    return ours if theirs is None or theirs.shape != ours.shape else theirs.to(ours.dtype)


def gradients(
    forward: Callable[..., Any], inputs: Sequence[Tensor], given: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """The gradient of each input of `forward`, from the `given` ones of its results."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        returned = forward(*leaves)
        results = returned if isinstance(returned, tuple) else (returned,)
        seeds = [
            torch.zeros_like(result) if seed is None else seed
            for result, seed in zip(results, given, strict=True)
        ]
        return torch.autograd.grad(results, leaves, seeds)
