"""The frameworks that a reference may be written in, and how to tell which one it is."""

import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

from adump.kernels.user_code.binding import parameters_of
from adump.model import extensions
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator

T = TypeVar("T")
Function = Callable[..., Any]
# Turns an array, or another recorded argument, into what a framework takes.
Handing = Callable[[Any], Any]

NUMPY = "numpy"
# What code raises for an array of a class that it does not expect.
_WRONG_CLASS = (TypeError, AttributeError, AssertionError)


@dataclass(frozen=True)
class Dialect:
    title: str
    annotation: str  # a pattern for its class of tensors
    running: str  # a context manager that takes an operator and a float type, and gives a `Handing`
    tried_after: tuple[type[Exception], ...] = (Exception,)  # these errors of an earlier attempt


DIALECTS = {
    NUMPY: Dialect("NumPy", r"\bndarray\b|\bNDArray\b", f"{__name__}:_with_numpy"),
    "torch": Dialect("PyTorch", r"\btorch\.Tensor\b", "adump.kernels.user_code.in_torch:running"),
    # JAX clamps an index that is out of range, so it would hide NumPy's IndexError.
    "jax": Dialect("JAX", r"\bjax\.Array\b", f"{__name__}:_with_jax", _WRONG_CLASS),
}


@contextlib.contextmanager
def running(dialect: str, op: Operator, real: str) -> Iterator[Handing]:
    """The setting in which a reference computes in the type `real`."""
    with _jax_x64(), extensions.load(DIALECTS[dialect].running)(op, real) as hand:
        yield hand


def _jax_x64() -> AbstractContextManager[Any]:
    """JAX also takes NumPy's arrays, and would silently narrow them to float32."""
    if not (jax := sys.modules.get("jax")):
        return contextlib.nullcontext()
    owner = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    context: AbstractContextManager[Any] = owner.enable_x64(True)
    return context


def _with_numpy(op: Operator, real: str) -> AbstractContextManager[Handing]:
    return contextlib.nullcontext(lambda value: value)


def _with_jax(op: Operator, real: str) -> AbstractContextManager[Handing]:
    convert = importlib.import_module("jax.numpy").array
    return contextlib.nullcontext(lambda v: convert(v) if hasattr(v, "__array__") else v)


def first_that_runs(
    function: Function, op: Operator, prefers: str, attempt: Callable[[str], T]
) -> tuple[str, T]:
    """The first dialect in which `attempt` succeeds, and its result; or the most telling error."""
    errors: dict[str, AdumpError] = {}
    for name in _candidates(function, op, prefers):
        causes = (error.__cause__ for error in errors.values())
        if not all(isinstance(cause, DIALECTS[name].tried_after) for cause in causes):
            continue
        try:
            had_jax = "jax" in sys.modules
            result = attempt(name)
            # A function that imports JAX itself has just run without x64.
            return name, result if had_jax or "jax" not in sys.modules else attempt(name)
        except DamageError:
            raise
        except AdumpError as error:
            errors[name] = error
    named = _named_in_code(function)
    raise errors[max(errors, key=lambda name: (name in named, *_progress(errors[name])))]


def _candidates(function: Function, op: Operator, prefers: str) -> Iterator[str]:
    """Those that annotations name. Otherwise `prefers`, NumPy, and the others that are in use."""
    if declared := annotated(function):
        yield from declared
        return
    if prefers and _named_in_code(function) == {NUMPY}:
        prefers = ""
    for name in dict.fromkeys(filter(None, (prefers, *DIALECTS))):
        # An earlier attempt may have imported it. Only PyTorch's tensors record a device.
        recorded = name == "torch" and any(tensor.device for tensor in op.inputs)
        if sys.modules.get(name) or ((recorded or name == prefers) and _is_installed(name)):
            yield name


def _is_installed(package: str) -> bool:
    return package not in sys.modules and importlib.util.find_spec(package) is not None


def annotated(function: Function) -> list[str]:
    """The dialects whose tensors the function's parameters are annotated with."""
    parameters = (parameters_of(function) or {}).values()
    scope = getattr(inspect.unwrap(function), "__globals__", {})

    def spelled_out(annotation: object) -> str:
        if not isinstance(annotation, str):
            return str(annotation)
        return " ".join([annotation, *(_class_name(scope, w) for w in annotation.split())])

    text = " ".join(spelled_out(p.annotation) for p in parameters if p.annotation is not p.empty)
    return [name for name, dialect in DIALECTS.items() if re.search(dialect.annotation, text)]


def _class_name(scope: dict[str, Any], dotted: str) -> str:
    """What a postponed annotation such as "Tensor" stands for, if it is a class."""
    first, *rest = dotted.split(".")
    found = scope.get(first)
    for part in rest:
        found = getattr(found, part, None)
    return str(found) if isinstance(found, type) else ""


def _named_in_code(function: Function) -> set[str]:
    """The dialects whose modules or functions the function's own code uses."""
    inner = inspect.unwrap(function)
    values, codes = [inner], [getattr(inner, "__code__", None)]
    while codes:
        if isinstance(code := codes.pop(), CodeType):
            values += map(getattr(inner, "__globals__", {}).get, code.co_names)
            codes += code.co_consts
    homes = (v.__name__ if inspect.ismodule(v) else getattr(v, "__module__", "") for v in values)
    return {str(home).partition(".")[0] for home in homes} & DIALECTS.keys()


def _progress(error: AdumpError) -> tuple[int, bool]:
    """How far into the function an attempt came, and whether it was content with the arrays."""
    cause = error.__cause__
    if cause is None or isinstance(cause, AdumpError):  # it ran, and its result does not fit
        return sys.maxsize, True
    step = cause.__traceback__
    while step and step.tb_frame.f_globals.get("__name__", "").startswith("adump.kernels."):
        step = step.tb_next
    return step.tb_lasti if step else 0, not isinstance(cause, _WRONG_CLASS)
