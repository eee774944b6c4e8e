"""What the Python stack says about the code that is running."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

from adump.builders.launch import call_site
from adump.builders.torch.internals import is_generated
from adump.model.records import CallSite

_TORCH = Path(torch.__file__).parent
_LIBRARIES = (f"{_TORCH}/", f"{Path(__file__).parents[1]}/")
_DISTRIBUTED = (f"{_TORCH}/distributed/", f"{_TORCH}/nn/parallel/")


def outwards(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of a stack, the innermost first. By default it is the caller's."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line() -> CallSite | None:
    """The innermost line that is neither PyTorch's nor adump's, nor generated."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename.startswith(_LIBRARIES) or is_generated(frame)):
        frame = frame.f_back
    return call_site(frame)


def called_by_distributed() -> bool:
    """Whether torch.distributed or DDP is running, with no code of the user's inside it."""
    for frame in outwards():
        file = frame.f_code.co_filename
        if file.startswith(_DISTRIBUTED) or not file.startswith(_LIBRARIES):
            return file.startswith(_DISTRIBUTED)
    return False


def running_models() -> list[torch.nn.Module]:
    """The modules that have a method on the stack, such as `generate`, the outermost first."""
    methods = (frame for frame in outwards() if _may_be_method(frame.f_code))
    owners = [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in methods]
    return [owner for owner in reversed(owners) if is_built_module(owner)]


def _may_be_method(code: CodeType) -> bool:
    """Only such frames are asked for their locals, since that keeps those alive for longer."""
    scope = code.co_qualname.rpartition(".")[0]
    in_class = bool(scope) and not scope.endswith(">")
    return code.co_argcount > 0 and (in_class or code.co_varnames[0] == "self")


def is_built_module(value: object) -> bool:
    # `isinstance` would ask a proxy for its `__class__`, which runs the proxy's code.
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)
