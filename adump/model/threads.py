"""Spreading NumPy work over this process's cores, and looking at its threads."""

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Memory bandwidth and the GIL limit this work, so more threads would not help.
_MOST = 8
_KEPT_BYTES = 30 << 20  # glibc takes no notice of a block over 32 MiB
_local = threading.local()


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def available() -> int:
    """How many threads the calling thread may use."""
    return 1 if getattr(_local, "alone", False) else min(cores(), _MOST)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _SerialBlas:
    """Limits BLAS to one thread while adump's threads run. The limit is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _blas().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_serial_blas = _SerialBlas()


@contextmanager
def alone() -> Iterator[None]:
    """Keep the calling thread's work serial, because other workers are using the cores."""
    before, _local.alone = getattr(_local, "alone", False), True
    try:
        with _serial_blas:
            yield
    finally:
        _local.alone = before


@cache
def _keep_freed_memory() -> None:
    """Spare each block of work the page faults of fresh memory, which can cost more than the work.

    glibc returns large blocks to the system at once, until it has seen a larger one freed.
    """
    bytes(_KEPT_BYTES)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, on several threads, in order, and with few items under way at a time."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) > 1:
        _keep_freed_memory()
    if len(first) < 2 or (count := available()) < 2:
        yield from map(function, chain(first, items))
        return
    pool = ThreadPoolExecutor(count, initializer=lambda: setattr(_local, "alone", True))
    with _serial_blas, pool:
        running: deque[Future[R]] = deque()
        for item in chain(first, items):
            running.append(pool.submit(function, item))
            if len(running) > 2 * count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def current_frames() -> dict[int, FrameType]:
    """Each thread's frame. Python 3.11 hangs if it collects a thread-local while it lists them."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
