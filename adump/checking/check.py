"""`adump.check`: sweep a kernel's inputs, and narrow down each way in which it fails."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from adump.checking import wrappers
from adump.checking.cases import (
    BROADCAST,
    CONTIGUOUS,
    EXTREME,
    LAYOUTS,
    VALUES,
    Signature,
    dtype_name,
)
from adump.checking.gradients import OUTPUT_GRADIENTS, PULLS, differentiated
from adump.checking.judging import Judge, as_dump
from adump.checking.losses import GradientReference
from adump.checking.making import Maker, axes_of
from adump.checking.results import CheckResult, Failure, Trial
from adump.checking.rules import Finder
from adump.checking.scripts import Rerun
from adump.checking.search import Search
from adump.checking.sweep import Space
from adump.kernels.references.function import FunctionReference
from adump.kernels.registry import as_reference
from adump.kernels.user_code.loading import load_function
from adump.model import dtypes as dtype_table
from adump.model.errors import AdumpError, invalid, suggestion
from adump.model.validation import as_list, integer
from adump.report.progress import progress_bar
from adump.runtime import guards, isolation
from adump.runtime.guards import Trouble
from adump.runtime.isolation import Sandbox
from adump.storage.copy import write_copy

Function = Callable[..., Any]
Choices = str | Iterable[str]

_FRAMEWORKS = ("numpy", "torch", "jax")


def check(
    kernel: Function | str,
    reference: Function | str,
    shapes: str | None = None,
    *,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    dtypes: Any = "float32",
    framework: str = "numpy",
    inputs: Function | None = None,
    values: Choices = VALUES,
    layouts: Choices | Mapping[str, Choices] = LAYOUTS,
    workspace: int | Callable[..., int] | None = None,
    gradients: bool = False,
    device: str | None = None,
    precision: str = "",
    rtol: float | None = None,
    atol: float | None = None,
    trials: int | None = None,
    repeats: int = guards.REPEATS,
    timeout: float = isolation.TIMEOUT,
    isolate: bool = True,
    strict: bool = False,
    seed: int = 0,
    crashes: str | os.PathLike[str] = "adump-failures",
    progress: Callable[[int, int], object] | None = None,
) -> CheckResult:
    """Run `kernel` on the inputs that break kernels, and judge each call by `reference`.

    `shapes` names the axes of each input, as in "m k, k n"; after "->" come the outputs that the
    kernel fills. `sizes` limits some axes, and the others are swept. docs/sweeps.md has the rest.
    """
    if framework not in _FRAMEWORKS:
        raise invalid("framework", framework, f"one of {', '.join(_FRAMEWORKS)}")
    if shapes is None and inputs is None:
        raise AdumpError('give the axes of the inputs, as in "m k, k n", or a function as inputs=')
    if device and framework != "torch":
        raise AdumpError('device= moves PyTorch\'s tensors; add framework="torch"')
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise invalid("timeout", timeout, "a positive number of seconds")
    importlib.import_module(framework)
    function = _function("the kernel", kernel)
    maker = Maker(
        function,
        Signature() if shapes is None else Signature.parse(shapes),
        inputs,
        workspace,
        "cpu" if framework == "torch" else "",
        precision and dtype_table.precision(precision).name,
    )
    strided = framework != "jax"
    space = _space(maker, sizes or {}, dtypes, values)
    space = _with_layouts(space, maker, layouts if strided else CONTIGUOUS, gradients and strided)
    random = np.random.default_rng(integer("seed", seed, 0))
    plan = space.plan(random)[: None if trials is None else integer("trials", trials, 1)]
    first = maker.make(plan[0])
    found = as_reference(reference, prefers=framework)
    passes = [(function, found)]
    if gradients:
        if not isinstance(found, FunctionReference):
            raise AdumpError(f"gradients need a function as the reference, and not {reference!r}")
        if framework == "numpy" or first.outputs or first.workspaces:
            raise AdumpError(
                'gradients need a kernel that returns its outputs, in framework="torch" or "jax"'
            )
        theirs = GradientReference.of(_function("the reference", reference), framework)
        passes.append((differentiated(function, PULLS[framework]), theirs))
    isolate = isolate and framework != "jax" and isolation.can_fork(function)
    with contextlib.ExitStack() as stack:
        runs = [
            (
                stack.enter_context(
                    Sandbox(_placed(each, framework, device), timeout, isolate=isolate)
                ),
                Judge(judge, rtol, atol),
            )
            for each, judge in passes
        ]
        search = Search(maker, space, runs, integer("repeats", repeats, 1), random)
        advance = progress or stack.enter_context(progress_bar(f"checking {maker.name}"))
        for done, case in enumerate(plan, 1):
            search.trial(case, "sweep")
            if advance:
                advance(done, len(plan))
        failures = [_saved(failure, Path(crashes)) for failure in search.failures()]
    settings: dict[str, Any] = {"framework": framework, "device": device, "gradients": gradients}
    settings |= {"precision": precision, "timeout": timeout, "repeats": repeats}
    rerun = Rerun(maker, kernel, reference, {**settings, "rtol": rtol, "atol": atol})
    done_trials = list(search.trials.values())
    return CheckResult(maker.name, done_trials, failures, strict, rerun, _refusals(done_trials))


def _function(what: str, given: Function | str) -> Function:
    function = load_function(given) if isinstance(given, str) else given
    if not callable(function):
        raise invalid(what, given, 'a function or "file.py:function"')
    return function


def _placed(kernel: Function, framework: str, device: str | None) -> Function:
    if framework == "jax":
        return wrappers.on_jax(kernel)
    return wrappers.on_device(kernel, device) if device else kernel


def _space(
    maker: Maker, sizes: Mapping[str, int | Iterable[int]], dtypes: Any, values: Choices
) -> Space:
    axes = dict.fromkeys([*maker.signature.axes, *(axes_of(maker.inputs) if maker.inputs else ())])
    _known("sizes", sizes, axes)
    allowed = {
        axis: sorted({integer(f"a size of {axis}", n, 0) for n in _some(axis, given)})
        for axis, given in sizes.items()
    }
    names = list(dict.fromkeys(map(dtype_name, _some("dtypes", dtypes))))
    kinds = _known("values", values, VALUES)
    if all(map(maker.signature.has_floats, names)):
        kinds = [kind for kind in kinds if kind != EXTREME] or kinds
    return Space(maker.signature, axes | allowed, names, kinds, {})


def _with_layouts(
    space: Space, maker: Maker, layouts: Choices | Mapping[str, Choices], gradients: bool
) -> Space:
    """A caller does not choose how gradients arrive, so only their own name limits theirs."""
    op = maker.make(space.plain(space.dtypes[0], 0))
    choices = {tensor.name: [*LAYOUTS] for tensor in op.tensors}
    backward = {OUTPUT_GRADIENTS: [*LAYOUTS, BROADCAST]} if gradients else {}
    choices |= backward
    tensors = [tensor.name for tensor in op.inputs if tensor.shape]
    if not isinstance(layouts, Mapping):
        layouts = dict.fromkeys(tensors, as_list(layouts))
    _known("layouts", layouts, choices)
    chosen = {name: _known("layouts", given, choices[name]) for name, given in layouts.items()}
    return replace(space, layouts=backward | chosen)


def _some(field: str, given: Any) -> list[Any]:
    if not (items := [given] if isinstance(given, type) else as_list(given)):
        raise invalid(field, given, "one or more")
    return items


def _known(field: str, given: Choices, choices: Iterable[str]) -> list[str]:
    words = list(given) if isinstance(given, Mapping) else _some(field, given)
    for word in words:
        if word not in choices:
            raise AdumpError(
                f"{field} has {word!r}, which is none of {', '.join(choices) or 'nothing'}."
                f"{suggestion(str(word), choices)}"
            )
    return words


def _saved(failure: Failure, folder: Path) -> Failure:
    """The inputs of a crash or a hang go into a file, since running them again is unpleasant."""
    if failure.kind not in (Trouble.CRASH, Trouble.HANG):
        return failure
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{failure.op.name}-{failure.kind}-{n}.h5" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    write_copy(as_dump(failure.op), path)
    return replace(failure, saved=path)


def _refusals(trials: Sequence[Trial]) -> str:
    refused = [trial.case for trial in trials if trial.outcome == Trouble.REFUSED]
    taken = [trial.case for trial in trials if trial.outcome != Trouble.REFUSED]
    found = Finder(refused, taken).exact() if refused and taken else None
    return f"in these trials, it refused when {found}" if found else ""
