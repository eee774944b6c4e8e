"""Killing a capture, and checking what it left. The benchmark runs the same code at length."""

import mmap
import os
import signal
import time

import numpy as np

import adump
from adump import OperatorInfoBuilder, TensorType
from adump.storage.verify import find_damage

ENTERED, FINISHED = 0, 1


def tensors(index):
    """Mostly small tensors, some that fill log segments, and some with datasets of their own."""
    size = (200, 9_000, 200, 40_000, 300_000)[index % 7 % 5]
    x = np.arange(size, dtype=np.float32) + index
    return x, x * -2


def _program(path, count, progress):
    with adump.capture(path) as recorder:
        for index in range(count):
            x, result = tensors(index)
            out = np.zeros_like(x)
            builder = OperatorInfoBuilder("Scale", f"op{index}").tensor(x, TensorType.INPUT)
            with recorder.op(builder.tensor(out, TensorType.OUTPUT).build()):
                progress[ENTERED] = index + 1
                out[:] = result
            progress[FINISHED] = index + 1


def _die_at_write(number, torn):
    """Die before the `number`th write or, if `torn`, halfway through it."""
    real, seen = os.pwrite, iter(range(10**9))

    def pwrite(fd, data, address):
        if next(seen) == number:
            if torn:
                real(fd, memoryview(data)[: len(data) // 2], address)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(fd, data, address)

    os.pwrite = pwrite


def run_and_kill(path, count, *, after_seconds=None, at_write=None, torn=False):
    """Return whether it was killed, and how many operators it had entered and finished."""
    progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
    if not (pid := os.fork()):
        try:
            if at_write is not None:
                _die_at_write(at_write, torn)
            _program(path, count, progress)
            os._exit(0)
        finally:
            os._exit(1)
    if after_seconds is not None:
        deadline = time.monotonic() + 30
        while not (path.exists() and path.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(after_seconds)
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0, int(progress[ENTERED]), int(progress[FINISHED])


def check(path, entered, finished):
    with adump.open(path) as dump:
        assert entered <= len(dump.ops) <= finished + 1
        for op in dump.ops:
            x, result = tensors(op.index)
            assert op.name == f"op{op.index}"
            assert np.array_equal(op.inputs[0].numpy(), x)
            assert op.status == "ok" or (op.status, op.index) == ("unfinished", finished)
            assert op.status != "ok" or np.array_equal(op.outputs[0].numpy(), result)
        return find_damage(dump)
