"""Running code that calls operators, so that each of them meets the checks of a recorded one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _python_dispatch

from adump.builders.torch.schema import schema_of
from adump.kernels.bounds.kinds import Kind
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.aten import guards
from adump.kernels.references.aten.definitions import DEFINITIONS
from adump.kernels.references.aten.steps import COMPOSITE, Step
from adump.model.operator import Operator
from adump.model.values import map_leaves

Kernels = Callable[[Step], Callable[..., Any]]  # what to call for a listed operator
_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
_INTERMEDIATE_FACTOR = 8  # intermediate results may be so much larger than recorded ones


class Sandbox(_python_dispatch.TorchDispatchMode):
    """Lets only views and listed operators run, and none whose result outgrows `op`.

    `rounding` collects the steps with floating results that round, as their arguments' shapes and
    the shapes of their results by name.
    """

    def __init__(self, op: Operator, kernels: Kernels | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._op, self._kernels = op, kernels
        self._most = _INTERMEDIATE_FACTOR * guards.most_elements(op)
        self.rounding: list[tuple[Step, dict[str, torch.Size]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Take the place of the program's own dispatch modes, which `quietly` has switched off."""
        exclude = torch._C._SetExcludeDispatchKeyGuard
        with (
            _python_dispatch._disable_current_modes(),
            exclude(_KEYS[0], False),
            exclude(_KEYS[1], False),
            self,
        ):
            yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        step = Step(self._op, func, schema, schema.bind(args, kwargs))
        if func.namespace != "aten" or schema.is_random(step.arguments):
            raise Unchecked(f"it is made of {schema.type}, which adump does not run")
        if definition := DEFINITIONS.get(schema.type):
            with self:
                results = definition(step.arguments, {})
            padded = [*results, *[None] * len(schema.returns)][: len(schema.returns)]
            padded = [torch.empty(0) if result is None else result for result in padded]
            return tuple(padded) if len(padded) > 1 else padded[0]
        if step.is_composite:
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if schema.computes or schema.uninitialised:
            self._check(step)
        kernel = self._kernels(step) if self._kernels and schema.computes else func
        returned = kernel(*args, **kwargs)
        if schema.computes and step.kind is not Kind.EXACT:
            self._note(step, returned)
        return returned

    def _check(self, step: Step) -> None:
        if step.schema.computes and not step.listed:
            raise Unchecked(f"it is made of {step.schema.type}, which adump does not run")
        for fault in guards.mismatches(step):
            raise Violation(fault)
        if (size := guards.result_size(step)) > self._most:
            raise Unchecked(f"a step of it would need {size:,} elements, far more than it recorded")

    def _note(self, step: Step, returned: Any) -> None:
        results = step.schema.results(step.arguments, returned)
        tensors = {name: value for name, value in results if isinstance(value, torch.Tensor)}
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors.values()):
            step.arguments = map_leaves(_shape_only, step.arguments)
            self.rounding.append((step, {name: value.shape for name, value in tensors.items()}))


def _shape_only(leaf: Any) -> Any:
    return leaf.new_zeros(()).expand(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf
