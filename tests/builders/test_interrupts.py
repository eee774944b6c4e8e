import random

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
