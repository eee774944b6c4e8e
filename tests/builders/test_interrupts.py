import random

import h5py
import pytest

import adump
from adump.storage import log
from tests.support import interrupts
from tests.support.interrupts import FILLS_A_SEGMENT, OWN_DATASET, SMALL, Injector, launch


def interrupt(number, frame):
    raise KeyboardInterrupt


@pytest.mark.parametrize("action", ["raise", "record"])
def test_an_interrupt_at_each_bytecode_that_writes_an_operator(action, monkeypatch):
    monkeypatch.setattr(log, "_LARGEST_SEGMENT", 16 << 10)  # so that the log grows again and again
    points, whole, nested = {}, [], []
    with adump.capture("a.h5") as recorder:
        for number, size in enumerate([SMALL, OWN_DATASET]):
            launch(recorder, number, size)
        for number, size in enumerate([SMALL, SMALL, FILLS_A_SEGMENT, OWN_DATASET], 2):
            with Injector() as listing:
                launch(recorder, number, size)
            points = dict.fromkeys(listing.points, (number % 2, size)) | points

        def record(signal, frame):
            nested.append(number + 4)
            launch(recorder, number + 4, SMALL)

        number = 0
        for point, (form, size) in points.items():
            injector = Injector(point, interrupt if action == "raise" else record)
            for _ in range(400):  # a small operator makes the log grow only now and then
                number += 6
                try:
                    with injector:
                        launch(recorder, number + form, size)
                except KeyboardInterrupt:
                    assert injector.fired
                    break
                whole.append(number + form)
                if injector.fired:
                    assert action == "record"
                    break
                injector = Injector(point, injector.handler)
            assert injector.fired, point
        launch(recorder, number + 6, SMALL)
        assert interrupts.lock_is_free(recorder)
    assert len(points) > 1000
    statuses = interrupts.check("a.h5", [number + 6, *whole, *nested], set(nested))
    assert "unfinished" not in statuses


@pytest.mark.parametrize("action", [KeyboardInterrupt, TimeoutError, "record", "close"])
def test_an_interrupt_anywhere_up_to_the_end_of_closing(action):
    """A sample, since each needs a capture of its own. benchmarks/interrupts.py tries them all."""
    points = interrupts.trial(None, action)
    chosen = random.Random(str(action)).sample(points, 25)
    assert sum(interrupts.trial(point, action) for point in chosen) > 20


def test_space_that_an_interrupt_inside_h5py_has_freed_is_not_used_for_the_log(monkeypatch):
    def create_and_lose(*arguments):
        lost.append(create(*arguments))
        raise KeyboardInterrupt

    create, lost = h5py.h5d.create, []
    with adump.capture("a.h5") as recorder:
        with monkeypatch.context() as patch:
            patch.setattr(h5py.h5d, "create", create_and_lose)
            with pytest.raises(KeyboardInterrupt):
                launch(recorder, 0, OWN_DATASET)
        launch(recorder, 1, FILLS_A_SEGMENT)
        lost.clear()  # as when the traceback goes
        for number in range(2, 6):
            launch(recorder, number, FILLS_A_SEGMENT)
        assert len(adump.open("a.h5").ops) == 5
    interrupts.check("a.h5", range(1, 6))
