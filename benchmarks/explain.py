"""What explaining costs beside judging: one large product, and one bug in every layer."""

import time
from unittest import mock

import numpy as np

import adump
from adump.analysis.diagnosing import diagnose_faults
from benchmarks.harness import figure, scratch

SIDE = 4096
LAYERS = 100


def product(a, b):
    return a @ b


def tail_dropped(a, b):
    return a[:, :-24] @ b[:-24]


def padded_pitch(a, b):
    return np.resize(a, (len(a), a.shape[1] + 16))[:, : a.shape[1]] @ b


def unknown(a, b):
    return a @ b + np.random.default_rng(1).standard_normal((len(a), b.shape[1]), np.float32)


def timed(path, kernel, shapes, count):
    """The processor seconds of judging, those of diagnosing, and the result."""
    rng = np.random.default_rng(0)
    with adump.capture(path, overwrite=True):
        for _ in range(count):
            adump.record("K")(kernel)(*(rng.standard_normal(s, np.float32) for s in shapes))
    marks = [time.process_time()]

    def diagnose(*arguments):
        marks.append(time.process_time())
        diagnose_faults(*arguments)

    with mock.patch("adump.analysis.diffing.diagnose_faults", diagnose):
        result = adump.diff(path, references={"K": product})
    return marks[1] - marks[0], time.process_time() - marks[1], result


if __name__ == "__main__":
    with scratch() as folder:
        for count in (1, LAYERS):
            shapes = [(64, 280), (280, 96)]
            judging, diagnosing, _ = timed(folder / "run.h5", padded_pitch, shapes, count)
            figure(f"one bug in {count} small products: judging", judging, "s")
            figure(f"one bug in {count} small products: diagnosing", diagnosing, "s")
        for kernel in (tail_dropped, padded_pitch, unknown):
            judging, diagnosing, result = timed(folder / "run.h5", kernel, [(SIDE, SIDE)] * 2, 1)
            found, name = result.first_fault.diagnosis, f"{SIDE} cubed, {kernel.__name__}"
            print(f"{name}: {found.text or found.pattern} {found.limit}")
            figure(f"{name}: judging", judging, "s")
            figure(f"{name}: diagnosing over judging", diagnosing / judging, at_most=5)
