"""Comparing arrays of every dtype against other comparators, huge diffs, and pairing at scale."""

import itertools
import os
import random
import shutil
import subprocess
import time
from functools import partial
from unittest import mock

import h5py
import ml_dtypes
import numpy as np
import torch

import adump
from adump.analysis.compare.comparison import compare_tensors
from adump.analysis.pair.columns import Columns
from adump.analysis.pair.operators import pair
from benchmarks.harness import ADUMP, diff_figures, figure, measure, race, release_in, scratch

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
# Actual, expected, and whether a bound takes the tolerance's place.
PAIRS = [("f4", "f4", False), ("c8", "c8", False), ("f4", "f8", False), (BF16, "f4", False)]
PAIRS += [("f4", "f8", True), ("c8", "c16", True)]
DTYPES = ["?", "i1", "i4", "i8", "u8", E4M3, "f2", BF16, "f4", "f8", "c8", "c16"]


def sides(first, second, count):
    """An actual array that passes, one that is wrong throughout, and the expected one."""
    kinds = {np.dtype(first).kind, np.dtype(second).kind}
    values = np.random.default_rng(0).standard_normal((1 << 18, 2)).view(complex)[:, 0]
    values = values if kinds == {"c"} else values.real
    near = values * (1 + (1e-15 if np.dtype(first) in ("f8", "c16") else 1e-7))
    if kinds & set("biu"):  # these must be equal
        near = values = (values > 0).astype(float)
    made = near.astype(first), (1 - values).astype(first), values.astype(second)
    return [np.tile(array, count // array.size) for array in made]


def judge(choice, actual, expected, bound, passes):
    with mock.patch.dict(os.environ, ADUMP_FAST=choice):
        found = compare_tensors(adump.Tensor.of(actual), adump.Tensor.of(expected), bound=bound)
    assert found.passed == passes


def speeds(first, second, bounded, count, choices, rounds):
    """NumPy's seconds to pass the pair, and adump's for each choice and outcome."""
    right, wrong, expected = sides(first, second, count)
    bound = adump.Tensor.of(np.full(count, 1e-5)) if bounded else None
    contenders = {
        (choice, outcome): partial(judge, choice, actual, expected, bound, actual is right)
        for choice in choices
        for outcome, actual in (("passing", right), ("failing", wrong))
    }
    contenders["NumPy"] = partial(np.testing.assert_allclose, right, expected, 0.1, 0.1)
    taken = race(contenders, rounds)
    return taken.pop("NumPy"), taken


def pairs():
    """Arrays of 128 MiB. A failing comparison is held against NumPy's passing one too."""
    for first, second, bounded in PAIRS:
        name = f"{np.dtype(first)} with {np.dtype(second)}{', a bound' if bounded else ''}"
        start = time.perf_counter()
        bound = adump.Tensor.of(np.ones(1)) if bounded else None
        judge("1", np.ones(1, first), np.ones(1, second), bound, True)
        figure(f"{name}: starting the extra", time.perf_counter() - start, "s")
        count = (128 << 20) // np.dtype(second).itemsize
        peer, taken = speeds(first, second, bounded, count, "10", rounds=5)
        figure(f"{name}: np.testing.assert_allclose", peer * 1e3, "ms")
        for (choice, outcome), seconds in taken.items():
            way, target = ("with the extra", 12) if choice == "1" else ("without it", 2)
            title = f"  {outcome}, {way} ({seconds * 1e3:.1f} ms): times faster"
            figure(title, peer / seconds, "x", at_least=target)


def every_pair():
    ratios = {}
    for first, second in itertools.combinations_with_replacement(DTYPES, 2):
        peer, taken = speeds(first, second, False, 4 << 20, "0", rounds=3)
        for (_, outcome), seconds in taken.items():
            ratios[f"{np.dtype(first)} with {np.dtype(second)}, {outcome}"] = peer / seconds
    title = f"{len(ratios) // 2} pairs of dtypes without the extra: median times faster"
    figure(title, np.median([*ratios.values()]), "x")
    figure("  comparisons under twice as fast", sum(r < 2 for r in ratios.values()), at_most=0)
    for name in sorted(ratios, key=ratios.get)[:5]:
        figure(f"  among the slowest: {name}", ratios[name], "x", at_least=2)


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
        "adump.compare": partial(judge, "1", actual, expected, None, True),
        "the same, without the extra": partial(judge, "0", actual, expected, None, True),
        "torch.testing.assert_close": lambda: torch.testing.assert_close(actual, expected),
        "a bare read of both": lambda: (actual.max(), expected.max()),
    }
    taken = race(contenders, rounds=3, pause=0.2)
    once = {"Polygraphy": lambda: polygraphy_check(actual, expected)}
    if shutil.which("h5diff"):
        for name, array in (("a.h5", actual), ("e.h5", expected)):
            with h5py.File(folder / name, "w") as file:
                file["y"] = array
        command = ["h5diff", "-d", "1e-5", folder / "a.h5", folder / "e.h5"]
        once["h5diff, from files"] = lambda: subprocess.run(command, check=True)
        once["adump diff, from the same files"] = lambda: measure([*ADUMP, "diff", *command[3:]])
    taken |= race(once, rounds=1)
    for name, seconds in taken.items():
        figure(f"two 256 MiB float32 arrays: {name}", seconds * 1e3, "ms")


def huge(folder, rows, release=None):
    """Rows of 4 MiB that differ by rounding, of which the last few were never written."""
    y = np.tile(np.random.default_rng(0).standard_normal(1 << 20, np.float32), (rows, 1))
    y[:, 0] = np.arange(rows)
    for name in ("e.h5", "a.h5"):
        with adump.capture(folder / name, overwrite=True):
            adump.record("Op")(lambda: y)()  # noqa: B023
        y *= np.float32(1 + 1e-7)
        y[rows * 1000 // 1024 :] = 0
    paths = [folder / "a.h5", folder / "e.h5"]
    diff_figures(f"two {4 * rows} MiB tensors, with a fault", paths, 1, 400, release)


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
        pairs()
        every_pair()
        arrays(folder)
        huge(folder, 102)
        huge(folder, 1024, release_in(folder))
        pairing(folder)
