"""Opening a capture, and finding the one that is open."""

import importlib
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from adump.builders import active, environment, tracing
from adump.builders.children import lineage
from adump.builders.children.lineage import Parent
from adump.builders.recorder import Recorder
from adump.builders.settings import Mode, Settings, Sides
from adump.model import extensions
from adump.model.errors import AdumpError, invalid
from adump.model.frameworks import frameworks as framework_table
from adump.model.selection import Numbers, Patterns
from adump.model.validation import integer, member

DEFAULT_LAST = 32
DEFAULT_MEMORY = 256 << 20
_TORCH: dict[Any, list[str]] = {False: [], True: ["torch"], "modules": ["torch-modules"]}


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
    train_steps: str | int | Iterable[int] | None = None,
    tokens: str | int | Iterable[int] | None = None,
    tensors: str = "all",
    poison: bool = False,
    sync: bool = False,
    max_bytes: int | None = None,
    rank: int | None = None,
    torch: bool | str = False,
    frameworks: Iterable[str] = (),
) -> Recorder:
    """Start recording into `path`, in which {rank} and {pid} are filled in.

    `mode` is "full", "statistics", "exceptions" or "flight"; `last` implies "flight". `memory` caps
    the bytes that the flight recorder and the exception registry each keep alive. `names`, `types`,
    `steps` and `ranks` choose the operators to record, and `tensors` ("inputs" or "outputs") whose
    data to keep. `torch=True` records every PyTorch operator, and `torch="modules"` every module
    call; `train_steps` and `tokens` then choose among the steps that capture finds by itself.
    `frameworks` names plug-in frameworks to record as well. docs/capture.md has the details.
    """
    chosen = member("mode", mode or (Mode.FULL if last is None else Mode.FLIGHT), Mode)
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
        tensors=member("tensors", tensors, Sides),
        poison=bool(poison),
        sync=bool(sync),
        max_bytes=None if max_bytes is None else integer("max_bytes", max_bytes, 0),
        rank=integer("rank", rank, 0, 2**31),
        train_steps=None if train_steps is None else Numbers("train_steps", train_steps),
        tokens=None if tokens is None else Numbers("tokens", tokens),
    )
    if torch not in list(_TORCH):
        raise invalid("torch", torch, 'True, False or "modules"')
    if not torch and (settings.train_steps or settings.tokens):
        raise AdumpError("training steps and tokens are found only with --torch (torch=True)")
    settings = replace(settings, frameworks=(*_TORCH[torch], *frameworks))
    for name in settings.frameworks:  # before a file is made
        _hooks(name)
    recorder = Recorder(settings, _take_over_from_parent(settings))
    for name in settings.frameworks:
        _install_hooks(recorder, name)
    tracing.settle(recorder)
    return recorder


def join_parents(only: bool = False) -> None:
    """Take part in the captures that were open when this process was started.

    With `only`, leave those that are no longer among them.
    """
    joined = {recorder.parent.key: recorder for recorder in active.OPEN if recorder.parent}
    while lineage.WAITING:
        parent = lineage.WAITING.pop(0)
        if recorder := joined.pop(parent.key, None):
            recorder.follow(parent)
            continue
        recorder = Recorder(Settings.from_options(parent.options), parent, waits=True)
        for name, package in zip(recorder.settings.frameworks, parent.packages, strict=True):
            lineage.when_imported(package, partial(_install_in_child, recorder, name))
    for recorder in joined.values() if only else ():
        recorder.close()


def _take_over_from_parent(settings: Settings) -> Parent | None:
    """A child that opens its parent's path itself records once. With {pid}, it stays a child."""
    join_parents()
    for recorder in active.OPEN[::-1]:
        if recorder.parent and recorder.settings.path == str(Path(settings.path).absolute()):
            recorder.close()
            parent: Parent = recorder.parent
            return parent if "{pid}" in settings.path else None
    return None


def _install_hooks(recorder: Recorder, name: str) -> None:
    with extensions.running(target := _hooks(name)):
        recorder.hooks.enter_context(extensions.load(target)(recorder))


def _install_in_child(recorder: Recorder, name: str) -> None:
    try:
        if recorder in active.OPEN:
            _install_hooks(recorder, name)
    except AdumpError as error:
        recorder.unrecorded(f"the operators of {name} in a child process: {error}")


def current_recorder() -> Recorder | None:
    """The innermost open capture, or None."""
    if lineage.WAITING:
        join_parents()
    own: Recorder | None = active.OWN.get()
    return own if own in active.OPEN else next(reversed(active.OPEN), None)


def step(number: int | None = None) -> None:
    """Go on to the next step of the open capture, or to step `number`."""
    if recorder := current_recorder():
        recorder.step(number)


def _hooks(name: str) -> str:
    known = {name: found for name, found in framework_table().items() if found.hooks}
    if name not in known:
        raise invalid(
            "a framework", name, f"one of {', '.join(known)}, or an adump.frameworks entry point"
        )
    try:
        importlib.import_module(package := known[name].package)
    except ImportError as error:
        raise AdumpError(
            f"capturing {package} needs it installed ({error}): pip install {package}"
        ) from error
    extensions.load(known[name].hooks)
    return known[name].hooks
