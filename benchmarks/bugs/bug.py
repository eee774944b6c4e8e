"""A bug, and the three routes by which its kernel gets into a dump."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import adump

F32, BF16, C64, C32 = "float32", "bfloat16", "complex64", "complex32"
ROUNDOFF = {F32: 2.0**-24, BF16: 2.0**-8, C64: 2.0**-24, C32: 2.0**-11}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def is_inexact(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc"


def narrow(value, dtype):
    """An array as the host holds it. NumPy has no complex32, so that one is a tensor."""
    if not is_inexact(value):
        return value
    if dtype == C32:
        return torch.from_numpy(value.astype(np.complex64)).to(torch.complex32)
    return value.astype(ml_dtypes.bfloat16 if dtype == BF16 else dtype)


def widen(value):
    """An argument as a kernel sees it: float32 or complex64, with its strides kept."""
    if isinstance(value, torch.Tensor):
        if value.is_complex():
            return value.to(torch.complex64).numpy()
        return (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16:
        return value.astype(np.float32)
    return value


class StandIn(TorchDispatchMode):
    """Runs a kernel in place of one ATen operator."""

    def __init__(self, operator, kernel):
        super().__init__()
        self.operator, self.kernel = operator, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is self.operator:  # PyTorch's result only lends its buffers
            outputs = self.kernel(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
            for buffer, output in zip(as_tuple(result), as_tuple(outputs), strict=True):
                buffer.copy_(torch.from_numpy(output).reshape(buffer.shape))
        return result


@dataclass(frozen=True)
class Aten:
    """A kernel that stands in for an ATen operator, and takes that operator's arguments."""

    operator: Callable
    kernel: Callable
    make: Callable  # from a random generator to the arguments, by name and in the schema's order
    route = "aten"

    def invoke(self, arguments):
        named = {a.name for a in self.operator._schema.arguments if a.kwarg_only}
        args = [value for name, value in arguments.items() if name not in named]
        return self.operator(*args, **{k: v for k, v in arguments.items() if k in named})

    @staticmethod
    def tensors(arguments, dtype):
        def convert(value):
            if not isinstance(value, np.ndarray):
                return value
            return torch.from_numpy(value).to(dtype if is_inexact(value) else None, copy=True)

        return {name: convert(value) for name, value in arguments.items()}

    def exact(self, arguments):
        return [t.numpy() for t in as_tuple(self.invoke(self.tensors(arguments, torch.float64)))]

    def diff(self, path, slip, arguments, dtype):
        tensors = self.tensors(arguments, getattr(torch, dtype))
        device = StandIn(self.operator, partial(self.kernel, slip))
        with device, adump.capture(path, torch=True, overwrite=True):
            self.invoke(tensors)
        return adump.diff(path)


@dataclass(frozen=True)
class Recorded:
    """A kernel under `adump.record`, with a plain NumPy reference."""

    reference: Callable
    kernel: Callable
    make: Callable  # from a random generator to the arguments, by name
    route = "record"

    def exact(self, arguments):
        wide = {
            name: value.astype(np.result_type(value, np.float64)) if is_inexact(value) else value
            for name, value in arguments.items()
        }
        return as_tuple(self.reference(**wide))

    def record(self, path, slip, arguments, dtype, op_type):
        def kernel(**given):
            return narrow(self.kernel(slip, **{k: widen(v) for k, v in given.items()}), dtype)

        # The dump gets the arguments' names, and no trace of the slip.
        kernel.__signature__ = inspect.signature(self.reference)
        with adump.capture(path, overwrite=True):
            adump.record(op_type)(kernel)(**{k: narrow(v, dtype) for k, v in arguments.items()})

    def diff(self, path, slip, arguments, dtype):
        self.record(path, slip, arguments, dtype, "K")
        return adump.diff(path, references={"K": self.reference})


@dataclass(frozen=True)
class Interp(Recorded):
    """A kernel recorded as `InterpByCoeff`. adump uses its own reference, not this one."""

    route = "interp"

    def diff(self, path, slip, arguments, dtype):
        self.record(path, slip, arguments, dtype, "InterpByCoeff")
        return adump.diff(path)


@dataclass(frozen=True)
class Bug:
    family: str
    call: Aten | Recorded
    slip: str  # the kernel's switch; bugs with the same family and slip are one mistake
    dtype: str
    truth: str  # what the kernel does wrong
    pattern: str  # a loose regex, blind to case, that any true and useful explanation matches

    @property
    def mistake(self):
        return self.family, self.slip

    @property
    def name(self):
        return f"{self.call.kernel.__name__}/{self.slip}/{self.dtype}/{self.call.route}"

    def arguments(self):
        """The call's arguments, seeded by the name and rounded to the dtype."""
        made = self.call.make(np.random.default_rng(zlib.crc32(self.name.encode())))
        return {name: widen(narrow(value, self.dtype)) for name, value in made.items()}

    def diff(self, path, mended=False):
        """Records the call into the dump at `path`, and returns adump's `DiffResult`."""
        with np.errstate(all="ignore"):
            return self.call.diff(path, None if mended else self.slip, self.arguments(), self.dtype)

    def error(self, mended=False):
        """Without adump: the worst error, in unit roundoffs of the element plus the RMS."""
        with np.errstate(all="ignore"):
            outputs = self.call.kernel(None if mended else self.slip, **self.arguments())
        worst = 0.0
        for output, exact in zip(as_tuple(outputs), self.call.exact(self.arguments()), strict=True):
            actual = widen(narrow(output, self.dtype)).reshape(exact.shape)
            size = np.abs(exact) + np.sqrt(np.mean(np.abs(exact) ** 2))
            error = np.max(np.abs(actual - exact) / size)
            worst = max(worst, np.inf if np.isnan(error) else float(error))
        return worst / ROUNDOFF[self.dtype]
