"""Faults inside one operator's kernel, which leave its arguments as they are."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Fault:
    type: str
    kernel: Callable  # gets the real kernel, and then its arguments


def _stale_row(kernel, *args):
    out = kernel(*args)
    out[5] = out[4]
    return out


FAULTS = {
    "wrong epsilon": Fault(
        "aten.native_layer_norm.default", lambda kernel, *args: kernel(*args[:-1], args[-1] / 10)
    ),
    "erf for tanh": Fault("aten.gelu.default", lambda kernel, x, approximate: kernel(x)),
    "scale of 0.1%": Fault("aten.addmm.default", lambda kernel, *args: kernel(*args) * 1.001),
    "stale row": Fault("aten.addmm.default", _stale_row),
}


class Planted(TorchDispatchMode):
    """Entered before a capture, this lies under it, where a device's kernel would.

    The fault strikes while `module` runs, or always if there is none.
    """

    def __init__(self, fault, module=None):
        super().__init__()
        self.fault, self.module, self.armed = fault, module, module is None

    def __enter__(self):
        self.hooks = []
        if self.module is not None:
            self.hooks = [
                self.module.register_forward_pre_hook(lambda *_: setattr(self, "armed", True)),
                self.module.register_forward_hook(lambda *_: setattr(self, "armed", False)),
            ]
        return super().__enter__()

    def __exit__(self, *exception):
        for hook in self.hooks:
            hook.remove()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.armed and str(func) == self.fault.type:
            with torch.no_grad():
                return self.fault.kernel(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
