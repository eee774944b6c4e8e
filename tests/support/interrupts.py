"""Interrupting a capture, and checking what it wrote. The benchmark runs this at length."""

import inspect
import sys
import threading
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

import adump
from adump.storage.verify import find_damage
from tests.support.dumps import info

PACKAGE = str(Path(adump.__file__).parent)
SMALL, FILLS_A_SEGMENT, OWN_DATASET, SEVERAL_CHUNKS = 8, 5_000, 40_000, 300_000


@adump.record("Double")
def double(x, number):
    return x * 2


def data(number, size):
    return np.arange(size, dtype=np.float32) + 3 * number


def launch(recorder, number, size):
    """One operator: an even one by the decorator, an odd one by a `with` block."""
    x = data(number, size)
    if number % 2 == 0:
        double(x, number)
    else:
        out = np.zeros_like(x)
        with recorder.op(info("block", [x], [out], "Double", (0, number, 0), number=number)):
            out[:] = x * 2
    x[:] = -1  # a record that is written late must not see this


class Injector:
    """Calls `handler` as a signal would, before one bytecode of adump's.

    With no `point`, it lists the points: each bytecode, the first `repeats` times that it runs.
    """

    def __init__(self, point=None, handler=None, repeats=1):
        self.points, self.fired = [], False
        self._point, self.handler, self._repeats, self._seen = point, handler, repeats, {}

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(self._enter)
        return self

    def __exit__(self, *exception):
        sys.settrace(self._before)

    def _enter(self, frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or (self._point and self._point[0] != code):
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._step(frame, "opcode", arg)

    def _step(self, frame, event, arg):
        if event == "opcode" and not self.fired:
            place = frame.f_code, frame.f_lasti
            count = self._seen[place] = self._seen.get(place, 0) + 1
            if (*place, count) == self._point:
                self.fired = True
                self.handler(0, frame)
            elif self._point is None and count <= self._repeats:
                self.points.append((*place, count))
        return self._step


def lock_is_free(recorder):
    lock, free = recorder._sink.turns.lock, []
    thread = threading.Thread(
        target=lambda: free.append(lock.acquire(False) and not lock.release())
    )
    thread.start()
    thread.join()
    return free[0]


def check(path, whole, nested=()):
    """Every record is right, and the operators numbered in `whole` are there, once, and ok."""
    with adump.open(path) as dump, h5py.File(path) as file:
        damage = find_damage(dump)
        assert not dump.incomplete
        assert not damage
        ops = list(dump.ops)
        numbers = [op.attrs["number"] for op in ops]
        assert len(set(numbers)) == len(numbers)
        assert set(whole) <= {op.attrs["number"] for op in ops if op.status == "ok"}
        for number, op in zip(numbers, ops, strict=True):
            (x,) = op.inputs
            assert np.array_equal(x.numpy(), data(number, x.size))
            assert op.parent is None or number in nested
            if op.status == "ok":
                assert (x.after, len(op.outputs)) == (None, 1)
                assert np.array_equal(op.outputs[0].numpy(), 2 * data(number, x.size))
        assert file["operators"]["name"].tolist() == [op.name.encode() for op in ops]
        rows = file["tensors"][...]
        saved = [t for op in ops for t in (*op.inputs, *(op.outputs if op.end_ns else ()))]
        assert sorted(rows["digest"].tolist()) == sorted(t.digest.encode() for t in saved)
        by_digest = {t.digest.encode(): t for t in saved}
        for digest in rows["digest"][rows["segment"] == -1]:
            assert np.array_equal(file["data"][digest][...], by_digest[digest].numpy())
    return [str(op.status) for op in ops]


def trial(point, action, sizes=(SMALL, FILLS_A_SEGMENT, OWN_DATASET), repeats=1, **options):
    """A capture with one interrupt, at `point`. With no point, return the points that there are.

    The handler's `action` is to raise that type, to "record", or to "close".
    """
    whole, caught, closing = [], [], False

    def handler(number, frame):
        if action == "close":
            recorder.flush()
            recorder.close()
            assert adump.open("a.h5").incomplete == ""
        elif action == "record":
            whole.extend(() if closing else (100, 101))
            launch(recorder, 100, FILLS_A_SEGMENT)
            launch(recorder, 101, SMALL)
        else:
            raise action

    def ignored(unraisable):
        """Python itself drops what is raised while it discards a generator."""
        if inspect.isgenerator(unraisable.object):
            caught.append(unraisable.exc_type)

    def attempt(function, *arguments):
        try:
            with mock.patch.object(sys, "unraisablehook", ignored), injector:
                function(*arguments)
        except (KeyboardInterrupt, TimeoutError, ArithmeticError) as error:
            caught.append(type(error))

    injector = Injector(point, handler, repeats)
    recorder = adump.capture("a.h5", overwrite=True, **options)
    try:
        launch(recorder, 50, SMALL)
        for number, size in enumerate(sizes):
            before = injector.fired
            attempt(launch, recorder, number, size)
            if action == "record" or not (injector.fired and (action == "close" or not before)):
                whole.append(number)
        assert lock_is_free(recorder)
        for number, size in enumerate(sizes):
            launch(recorder, 10 + number, size)
            whole += [] if recorder._closed else [10 + number]
        recorder.flush()
        closing = True
        attempt(recorder.close)
    finally:
        recorder.close()
    statuses = check("a.h5", whole, nested=(100, 101))
    if point is None:
        return injector.points
    assert len(statuses) - statuses.count("ok") <= (action != "record")
    assert action == "close" or "unfinished" not in statuses
    assert caught == ([action] if injector.fired and isinstance(action, type) else [])
    return injector.fired
