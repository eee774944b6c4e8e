"""Running a reference that is written in PyTorch, with all of its arithmetic in one float type."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from adump.model import torch_adapter
from adump.model.operator import Operator

_DEFAULT_DTYPE = threading.RLock()  # it belongs to the whole process
_CASTS = {
    torch.Tensor.float: torch.float32,
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.cfloat: torch.complex64,  # type: ignore[attr-defined]
}
_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)


@contextlib.contextmanager
def running(op: Operator, real: str) -> Iterator[Callable[[Any], Any]]:
    """No open capture sees it, and it may take gradients."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_DEFAULT_DTYPE)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(getattr(torch, real))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch._C._DisableAutocast())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Widening(op, getattr(torch, real)))
        yield _handed


def _handed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch_adapter.from_numpy(value)
    if isinstance(value, str) and value.startswith("torch."):
        dtype = vars(torch).get(value.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else value
    return value


class _Widening(TorchFunctionMode):
    """Widens the tensors that each function is given, and the types that it is asked for.

    A cast to float32, or to a 16-bit type that the operator itself works in, is a rounding that the
    bound allows for, so it is left out. A cast to any other type is meant, and still rounds.
    """

    def __init__(self, op: Operator, real: torch.dtype) -> None:
        super().__init__()
        self.real = real
        names = {op.precision, *(tensor.dtype_name for tensor in (*op.inputs, *op.results))}
        self.skipped = [getattr(torch, n) for n in ("float16", "bfloat16") if n in names]
        self.skipped += [torch.float32, torch.complex64]
        self.in_double = "float64" in names
        # One copy of each, so that a write to it lasts; beside the original, to keep its id taken.
        self.copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _CASTS:
            func, args = torch.Tensor.to, (args[0], _CASTS[func])
        elif func is torch.Tensor.view and isinstance(args[-1], torch.dtype):
            return self._bits(*args)
        elif func in _RMS_NORMS and len(args) < 4 and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(torch.float64 if self.in_double else torch.float32).eps
        return func(*self._widened(args), **{k: self._widened(v) for k, v in kwargs.items()})

    def _bits(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The bits that are wanted are those of the type that the tensor would have had."""
        if tensor.dtype == self.real:
            meant = (own for own in self.skipped if own.itemsize == dtype.itemsize < 8)
            tensor = tensor.to(next(meant, tensor.dtype))
        return tensor.view(dtype)

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.dtype):
            return self._wide(value) if value in self.skipped else value
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu and self._wide(value.dtype) == value.dtype:
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = value, value.to("cpu", self._wide(value.dtype))
        return self.copies[id(value)][1]

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        rounds = dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)
        return torch.promote_types(dtype, self.real) if rounds else dtype
