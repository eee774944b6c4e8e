"""Comparing two arrays against other comparators, a huge diff's memory, and pairing at scale."""

import random
import shutil
import subprocess

import h5py
import numpy as np
import torch

import adump
from adump.analysis.pair.columns import Columns
from adump.analysis.pair.operators import pair
from benchmarks.harness import ADUMP, figure, measure, race, scratch


def polygraphy_check(actual, expected):
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    sides = (IterationResult({"y": array}) for array in (actual, expected))
    assert SimpleCompareFunc(rtol=1e-5, atol=1e-5)(*sides)["y"]


def arrays(folder):
    expected = np.random.default_rng(0).standard_normal(64 << 20, np.float32)
    actual = expected * np.float32(1.1) / np.float32(1.1) + np.float32(1e-7)
    contenders = {
        "adump.compare": lambda: adump.compare(actual, expected).passed or 1 / 0,
        "np.testing.assert_allclose": lambda: np.testing.assert_allclose(
            actual, expected, 1e-5, 1e-5
        ),
        "torch.testing.assert_close": lambda: torch.testing.assert_close(actual, expected),
        "a bare read of both": lambda: (actual.max(), expected.max()),
    }
    taken = race(contenders, rounds=7, pause=0.2)
    once = {"Polygraphy": lambda: polygraphy_check(actual, expected)}
    if shutil.which("h5diff"):
        for name, array in (("a.h5", actual), ("e.h5", expected)):
            with h5py.File(folder / name, "w") as file:
                file["y"] = array
        command = ["h5diff", "-d", "1e-5", folder / "a.h5", folder / "e.h5"]
        once["h5diff, from files"] = lambda: subprocess.run(command, check=True)
        once["adump diff, from the same files"] = lambda: measure([*ADUMP, "diff", *command[3:]])
    taken |= race(once, rounds=3)
    for name, seconds in taken.items():
        figure(f"two 256 MiB float32 arrays: {name}", seconds * 1e3, "ms")
    ratio = taken["np.testing.assert_allclose"] / taken["adump.compare"]
    figure("times faster than assert_allclose", ratio, "x", at_least=5)


def huge(folder):
    y = np.tile(np.random.default_rng(0).standard_normal(1 << 20, np.float32), (1024, 1))
    y[:, 0] = np.arange(1024)
    for name in ("e.h5", "a.h5"):
        with adump.capture(folder / name, overwrite=True):
            adump.record("Op")(lambda: y)()  # noqa: B023
        y *= np.float32(1 + 1e-7)
        y[1000:] = 0
    seconds, peak = measure([*ADUMP, "diff", folder / "a.h5", folder / "e.h5"], codes=[1])
    figure("two 4 GiB tensors, diffed and diagnosed: time", seconds, "s")
    figure("two 4 GiB tensors, diffed and diagnosed: peak", peak, "MB", at_most=400)


def write_edited(path, count, share):
    """Layers of 24 operators with no names or digests to go by, so that alignment does it all."""
    rng, x = random.Random(count), np.float32([share])
    with adump.capture(path, overwrite=True) as recorder:
        for index in range(count):
            edit = rng.random() / share if share else 1
            for kind in [] if edit < 0.5 else [index % 24] + [rng.randrange(24)] * (edit < 1):
                builder = adump.OperatorInfoBuilder(f"Type{kind}", f"op{share}")
                with recorder.op(builder.tensor(x, 0).tensor(x, 1).build()):
                    pass
    return path


def pairing(folder):
    def pair_dumps(paths):
        sides = [Columns(adump.open(path).summaries(), {}) for path in paths]
        found = sum(None not in item[:2] for item in pair(*sides, {}))
        assert found > 0.99 * len(sides[1])

    contenders = {}
    for count in (10_000, 100_000):
        paths = [write_edited(folder / f"{count}-{share}.h5", count, share) for share in (0.01, 0)]
        contenders[count] = lambda paths=paths: pair_dumps(paths)
    taken = race(contenders, rounds=3)
    figure("pairing two dumps of 100,000 operators with 1% edits", taken[100_000], "s")
    figure("over two of 10,000", taken[100_000] / taken[10_000], "x", at_most=15)


if __name__ == "__main__":
    with scratch() as folder:
        arrays(folder)
        huge(folder)
        pairing(folder)
