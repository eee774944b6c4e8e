"""Opening a capture."""

import importlib
import os
from collections.abc import Callable, Iterable

from adump.builders import environment
from adump.builders.recorder import Recorder
from adump.builders.settings import Mode, Settings, Sides
from adump.model.errors import AdumpError, invalid
from adump.model.selection import Numbers, Patterns
from adump.model.validation import choice, integer

DEFAULT_LAST = 32
DEFAULT_MEMORY = 256 << 20


def capture(
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    mode: str | None = None,
    last: int | None = None,
    memory: int = DEFAULT_MEMORY,
    names: str | Iterable[str] | None = None,
    types: str | Iterable[str] | None = None,
    steps: str | int | Iterable[int] | None = None,
    ranks: str | int | Iterable[int] | None = None,
    tensors: str = "all",
    poison: bool = False,
    sync: bool = False,
    max_bytes: int | None = None,
    rank: int | None = None,
    torch: bool | str = False,
) -> Recorder:
    """Start recording into `path`, in which {rank} and {pid} are filled in.

    `mode` is "full", "statistics", "exceptions" or "flight"; `last` implies the last of these.
    `memory` caps what the flight recorder and the exception registry each keep alive.
    `names`, `types`, `steps` and `ranks` filter operators, and `tensors` ("inputs" or "outputs")
    their data. docs/capture.md has the details.
    `torch=True` records every PyTorch operator, and `torch="modules"` every module call.
    """
    chosen = choice("mode", mode or (Mode.FULL if last is None else Mode.FLIGHT), Mode)
    if last is not None and chosen is not Mode.FLIGHT:
        raise invalid("mode", mode, '"flight" when `last` is given')
    if rank is None:
        rank = environment.number_variable("RANK") or 0
    settings = Settings(
        path=os.fspath(path),
        overwrite=overwrite,
        mode=chosen,
        last=DEFAULT_LAST if last is None else integer("last", last, 1),
        memory=integer("memory", memory, 0),
        names=None if names is None else Patterns("names", names),
        types=None if types is None else Patterns("types", types),
        steps=None if steps is None else Numbers("steps", steps),
        ranks=None if ranks is None else Numbers("ranks", ranks),
        tensors=choice("tensors", tensors, Sides),
        poison=bool(poison),
        sync=bool(sync),
        max_bytes=None if max_bytes is None else integer("max_bytes", max_bytes, 0),
        rank=integer("rank", rank, 0, 2**31),
    )
    install = _torch_hooks(torch)  # first, so that a refusal leaves no file
    recorder = Recorder(settings)
    if install:
        install(recorder)
    return recorder


def _torch_hooks(setting: bool | str) -> Callable[[Recorder], None] | None:
    if setting not in (False, True, "modules"):
        raise invalid("torch", setting, 'True, False or "modules"')
    if not setting:
        return None
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise AdumpError(
            f"capturing PyTorch needs it installed ({error}): pip install torch"
        ) from error
    from adump.builders.torch.modules import record_modules
    from adump.builders.torch.operators import record_operators

    return record_modules if setting == "modules" else record_operators
