"""Where a diff's tasks run: in this process, in local workers, or on a Dask cluster."""

import contextlib
import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ProcessPoolExecutor
from typing import Any

from adump.model import threads
from adump.model.dump import Dump
from adump.model.errors import AdumpError

# Below these, starting processes takes longer than threads take to do the job.
_WORKERS_FROM_OPS = 20_000
_WORKERS_FROM_RANKS = 8
_MOST_DEFAULT_WORKERS = 16
_CONNECT_SECONDS = 4
_WORKERLESS_SECONDS = 30


@contextlib.contextmanager
def local(jobs: int | None, dump: Dump) -> Iterator[Executor | None]:
    """A pool of `jobs` processes, or None for one. By default the dump's size decides."""
    if jobs is None:
        large = len(dump.ops) >= _WORKERS_FROM_OPS or len(dump.parts()) >= _WORKERS_FROM_RANKS
        jobs = min(threads.cores(), _MOST_DEFAULT_WORKERS) if large else 1
    if jobs == 1:
        yield None
        return
    try:
        # Not forked: a child would inherit locks that BLAS's and torch's threads hold.
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield pool
    except BrokenExecutor as error:
        raise AdumpError("a worker died, perhaps out of memory; try fewer --jobs") from error


@contextlib.contextmanager
def on_cluster(address: str) -> Iterator[Executor | None]:
    """The workers of a Dask scheduler, which must see the dumps at the same paths."""
    try:
        import distributed
    except ImportError as error:
        raise AdumpError("--scheduler needs Dask; install adump with its `dask` extra") from error
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise AdumpError(
            f"no Dask scheduler answers at {address}; start one with `dask scheduler`, and give "
            "the address that it prints"
        ) from error
    done, deserted = threading.Event(), threading.Event()

    def watch() -> None:
        """Cancel the tasks if the cluster has no workers, since Dask would wait for ever."""
        with contextlib.suppress(Exception):  # the client may close under it
            idle = 0
            while idle < _WORKERLESS_SECONDS and not done.wait(1):
                idle = 0 if client.nthreads() else idle + 1
            if not done.is_set():
                deserted.set()
                client.cancel([dask.Future(key, client) for key in list(client.futures)])

    with client:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield client.get_executor(pure=False)
        except dask.KilledWorker as error:
            raise AdumpError(
                f"one task killed several workers at {address}; see their logs"
            ) from error
        except (CancelledError, dask.client.FutureCancelledError) as error:
            cause = f"had no workers for {_WORKERLESS_SECONDS} s" if deserted.is_set() else "gone"
            raise AdumpError(
                f"the scheduler at {address} has {cause}; check it, and start workers with "
                f"`dask worker {address}`"
            ) from error
        finally:
            done.set()
