"""Calls of one operator that gave other outputs for equal inputs."""

import numpy as np

import adump

X = np.arange(1, 9, dtype="f4")


def test_the_odd_call_is_named():
    with adump.capture("run.h5"):
        shifts = iter([0, 0, 1, 0])
        kernel = adump.record("K")(lambda x: np.roll(x, next(shifts)))
        for _ in range(4):
            kernel(X)
    (note,) = adump.diff("run.h5").notes
    assert "K gave other outputs for equal inputs (op 2 and op 0): a race" in note


def test_other_inputs_or_arguments_may_give_other_outputs():
    with adump.capture("run.h5"):
        kernel = adump.record("K")(lambda x, shift: np.roll(x, shift))
        for x, shift in [(X, 0), (X + 1, 0), (X, 1), (X, 0)]:
            kernel(x, shift)
    assert not adump.diff("run.h5").notes
