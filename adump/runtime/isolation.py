"""Running a kernel under guard in another process, so that a crash or a hang is only a finding."""

import contextlib
import faulthandler
import functools
import inspect
import multiprocessing
import pickle
import resource
import signal
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from adump.kernels.expected import Unchecked
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.readers.payloads import with_tensors
from adump.runtime import guards, rerun
from adump.runtime.guards import Guarded, Trouble

TIMEOUT = 60.0  # seconds for one call, which may include compiling
# Once a kernel has hung, a call may take this many times as long as the slowest that ended.
_PATIENCE, _SHORTEST_LIMIT = 20, 0.25
_DEEPEST_CALL = 4  # from a kernel, in the search for its use of JAX


def can_fork(kernel: Callable[..., Any], op: Operator | None = None) -> bool:
    """Whether a forked process could run the kernel. Once started, CUDA and JAX do not allow it."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax._src.xla_bridge")
    if torch and torch.cuda.is_initialized():
        return False
    given_jax = op and any(tensor.device.startswith("jax") for tensor in op.tensors)
    return not (jax and jax.backends_are_initialized() and (given_jax or _names_jax(kernel)))


def _names_jax(value: Any, depth: int = 0) -> bool:
    """Whether a function is JAX's, or names something that is or that in turn names it."""
    value = value.func if isinstance(value, functools.partial) else value
    kind = value if inspect.isfunction(value) else type(value)
    owner = value.__name__ if inspect.ismodule(value) else str(kind.__module__)
    if owner.partition(".")[0] in ("jax", "jaxlib"):
        return True
    if depth == _DEEPEST_CALL or not callable(value):
        return False
    if hasattr(value, "__wrapped__"):
        return _names_jax(value.__wrapped__, depth + 1)
    function = value if inspect.isroutine(value) else type(value).__call__
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    found = inspect.getclosurevars(function)
    named = [*found.nonlocals.values(), *found.globals.values()]
    modules = [vars(item) for item in named if inspect.ismodule(item)]
    named += [module[name] for module in modules for name in found.unbound & module.keys()]
    return "jax" in found.unbound or any(_names_jax(item, depth + 1) for item in named)


class Sandbox:
    """Runs one kernel on many operators. The process is forked, and again after it is spoilt."""

    def __init__(self, kernel: Callable[..., Any], timeout: float, *, isolate: bool) -> None:
        self._kernel, self._limit, self._isolate = kernel, timeout, isolate
        self._slowest: float | None = None
        self._has_hung = False
        self._child: tuple[BaseProcess, Connection] | None = None
        self.calls = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def run(self, op: Operator, repeats: int) -> Guarded:
        op = with_tensors(op, [*map(_in_memory, op.tensors)])
        if self._isolate:
            found = self._in_child(op, repeats)
        else:
            found = guards.guarded(op, self._kernel, repeats, lambda call: call())
        self.calls += found.calls
        return found

    def _in_child(self, op: Operator, repeats: int) -> Guarded:
        process, pipe = self._child = self._child or self._start()
        limit = self._limit
        if self._has_hung and self._slowest is not None:
            limit = min(limit, max(_PATIENCE * self._slowest, _SHORTEST_LIMIT))
        try:
            pipe.send((op, repeats, limit))
            found, seconds = pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            status = process.exitcode or 0
            self._stop()
            if status == -signal.SIGALRM:
                self._has_hung = True
                return guards.ended(op, Trouble.HANG, f"it did not return within {limit:.3g} s")
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return guards.ended(op, Trouble.CRASH, f"it ended its process: {how}")
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise AdumpError(
                f"an argument cannot be sent to the kernel's process: {error}. "
                "Bind it to the kernel with functools.partial"
            ) from error
        if isinstance(found, Unchecked):
            raise found
        assert isinstance(found, Guarded)
        self._slowest = max(self._slowest or 0, seconds)
        if found.trouble is Trouble.STRAY_WRITE:  # it may have reached beyond the bands
            self._stop()
        return found

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._kernel, theirs, ours))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork")
            process.start()
        theirs.close()
        return process, ours

    def _stop(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            process.kill()
            process.join()


class Guarding(contextlib.ExitStack):
    """Runs recorded operators under guard, with a sandbox for each kernel."""

    def __init__(self, repeats: int, timeout_ms: int | None) -> None:
        super().__init__()
        self._repeats = repeats
        self._seconds = TIMEOUT if timeout_ms is None else max(timeout_ms, 0) / 1000  # 0: no limit
        self._sandboxes: dict[int, Sandbox] = {}

    def run(self, op: Operator, kernel: Callable[..., Any]) -> Operator:
        """`op` with new results, or failed. Only the inputs that it changed then may change now."""
        if id(kernel) not in self._sandboxes:
            sandbox = Sandbox(kernel, self._seconds, isolate=can_fork(kernel, op))
            self._sandboxes[id(kernel)] = self.enter_context(sandbox)
        found = self._sandboxes[id(kernel)].run(op, self._repeats)
        if found.op.outputs:
            found = guards.with_inputs_checked(found, [t.index for t in op.changed_inputs])
        return found.marked


def _in_memory(tensor: Tensor) -> Tensor:
    """An input with its values loaded, or a buffer without any."""
    if tensor.type is not TensorType.INPUT:
        return rerun.emptied(tensor, "the kernel has not run")
    after = tensor.after and rerun.holding(tensor.after, tensor.after.numpy())
    loaded = rerun.holding(tensor, tensor.numpy())
    return replace(loaded, after=after and replace(after, surroundings=None), surroundings=None)


def _serve(kernel: Callable[..., Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its pool of threads did not survive the fork
    limit = slowest = 0.0

    def timed(call: Callable[[], Any]) -> Any:
        nonlocal slowest
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, limit)
        try:
            return call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            slowest = max(slowest, time.perf_counter() - start)

    while True:
        try:
            op, repeats, limit = pipe.recv()
        except EOFError:
            return
        try:
            found: Guarded | Unchecked = guards.guarded(op, kernel, repeats, timed)
        except Unchecked as why:
            found = why
        sys.stdout.flush()
        pipe.send((found, slowest))
