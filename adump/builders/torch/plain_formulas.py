"""Keeping PyTorch on the formulas that it uses without capture.

Under any dispatch mode, a few of PyTorch's C++ functions switch to a formula that is safe for
tensor subclasses, and that rounds differently. So capture's modes are set aside while such a
function runs, and a spare dispatch key is on in their place. That key's kernel sets the modes again
for each operator, which is then recorded as usual.

PyTorch cannot call that kernel with a tensor subclass or under another mode. So the modes stay if
the function could meet either.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils import _python_dispatch

from adump.builders.torch import internals

_C: Any = torch._C
_ATEN = torch.ops.aten
_UNDER_A_MODE = _C.DispatchKey.PythonTLSSnapshot  # on with any mode, and ahead of autograd
_SPARE = "Fake"  # it comes right after the key of the modes

# These were found by running PyTorch's own samples (OpInfo) with and without a mode. Each operator
# has a test for the arguments on which it switches.
_OPERATORS: dict[Any, Callable[..., bool]] = {
    _ATEN.matmul.default: lambda *factors: all(factor.ndim == 3 for factor in factors),
    _ATEN.linalg_svdvals.default: lambda *_: True,
    _ATEN.linalg_eigvalsh.default: lambda *_: True,
    _ATEN.linalg_eigvals.default: lambda *_: True,
}
_NODES = {
    "ProdBackward0",
    "ProdBackward1",
    "MaskedFillBackward1",
    "MaxBackward1",
    "MinBackward1",
    "MedianBackward0",
    "NanmedianBackward0",
}


class _Thread(threading.local):
    modes: Sequence[Any] = ()  # those that are set aside


_thread = _Thread()


@functools.cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the kernels. They stay, as another thread may be inside one when a capture ends.

    Functions such as `matrix_norm` call the operators from C++, so only a kernel sees every call.
    """
    if _C._dispatch_has_backend_fallback(_C._dispatch_key_parse(_SPARE)):
        return ()
    library: Any = torch.library.Library
    spare, aten = library("_", "IMPL"), library("aten", "IMPL")
    spare.fallback(_disable_dynamo(_under_the_modes), _SPARE)
    for operator in _OPERATORS:
        usual = torch.library.get_kernel(operator, _UNDER_A_MODE)
        kernel = functools.partial(_disable_dynamo(_called), operator, usual)
        aten.impl(operator, kernel, _UNDER_A_MODE.name, with_keyset=True)
    return spare, aten


def _called(operator: Any, usual: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without autograd, the operator reaches the mode whole, and so comes to `decomposed`."""
    with _C.DisableTorchFunction():
        if keys.has(_C.DispatchKey.AutogradFunctionality) and _would_switch(operator, args):
            return _without_modes(operator, *args, **kwargs)
    return usual.call_boxed(keys, *args, **kwargs)


def decomposed(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as the operators that it is made of."""
    run = functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)
    with _C.DisableTorchFunction():
        if _would_switch(operator, args):
            return _without_modes(run, *args, **kwargs)
    return run(*args, **kwargs)


@contextmanager
def in_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """Set the modes aside for each node that would switch. If it raises, autograd sets them."""
    with ExitStack() as hooks:
        for node in nodes:
            if type(node).__name__ in _NODES:
                before = internals.untraced(functools.partial(_before, node))
                hooks.enter_context(node.register_prehook(before))
                hooks.enter_context(node.register_hook(internals.untraced(lambda *_: _restore())))
        yield


def _before(node: Any, _: Any, gradients: Sequence[Any]) -> None:
    """A hook on a saved tensor, such as a checkpoint's, may run any code inside the node."""
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    hooked = any(tensor.unpack_hook for tensor in saved)
    if not hooked and _only_capture([*gradients, *(tensor.data for tensor in saved)]):
        _set_aside()


def _would_switch(operator: Any, args: Sequence[Any]) -> bool:
    return operator in _OPERATORS and _only_capture(args) and _OPERATORS[operator](*args)


def _only_capture(values: Sequence[Any]) -> bool:
    """Whether capture's modes are all that keeps PyTorch from its plain formulas."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    if not (modes and install() and all(hasattr(mode, "is_adump") for mode in modes)):
        return False
    with internals.undispatched():
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        return not any(map(_C._dispatch_isTensorSubclassLike, tensors))


def _set_aside() -> None:
    _thread.modes = _python_dispatch._get_current_dispatch_mode_stack()
    _C._dispatch_tls_set_dispatch_key_included(_C._dispatch_key_parse(_SPARE), True)
    for _ in _thread.modes:
        _python_dispatch._pop_mode()


def _restore() -> None:
    """It does what is left to do, so it can follow an interrupt."""
    spare = _C._dispatch_key_parse(_SPARE)
    if _C._dispatch_tls_is_dispatch_key_included(spare):
        for mode in _thread.modes[_C._len_torch_dispatch_stack() :]:
            _python_dispatch._push_mode(mode)
        _C._dispatch_tls_set_dispatch_key_included(spare, False)


def _without_modes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        _set_aside()
        return function(*args, **kwargs)
    finally:
        _restore()


def _under_the_modes(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        _restore()
        with _C.DisableTorchFunction():
            return operator(*args, **kwargs)
    finally:
        _set_aside()
