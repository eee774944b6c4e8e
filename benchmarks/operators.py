"""Very many small operators: the time and the memory to capture, list and diff them."""

import sys

import numpy as np

from benchmarks.capture import with_adump
from benchmarks.harness import ADUMP, figure, measure, race, scratch

WRITE = [sys.executable, "-m", "benchmarks.operators"]


def write(path, count, wrong=-1):
    """Three distinct tensors of 1 KiB each. Operator `wrong` has another output."""

    def operators():
        tensors = list(np.zeros((3, 256), np.float32))
        for index in range(count):
            for slot, tensor in enumerate(tensors):
                tensor[0] = 3 * index + slot
            tensors[2][1] = 1e6 * (index == wrong)
            yield tensors

    with_adump(path, operators())


def times(folder):
    """Whole commands, start-up included."""
    a, e, wrong = (folder / f"{name}.h5" for name in ("a", "e", "wrong"))
    measure([*WRITE, e, 100_000])
    measure([*WRITE, wrong, 100_000, 50_000])

    def capture():
        a.unlink(missing_ok=True)
        measure([*WRITE, a, 100_000])

    taken = race(
        {
            "capture": capture,
            "diff": lambda: measure([*ADUMP, "diff", a, e]),
            "diff with one fault": lambda: measure([*ADUMP, "diff", wrong, e], [1]),
            "ls": lambda: measure([*ADUMP, "ls", a]),
            "show": lambda: measure([*ADUMP, "show", a, "layer77777/add"]),
            "imports": lambda: measure([sys.executable, "-c", "import h5py, pandas"]),
        },
        rounds=3,
    )
    figure("100,000 operators: capture", taken["capture"], "s")
    for name, most in (("diff", 0.5), ("diff with one fault", None), ("ls", 0.3)):
        share = taken[name] / taken["capture"]
        figure(f"{name}: {taken[name]:.2f} s, over capture", share, "x", at_most=most)
    figure("show, over importing h5py and pandas", taken["show"] / taken["imports"], "x", at_most=2)


def peaks(folder, count):
    a, e = folder / f"a{count}.h5", folder / f"e{count}.h5"
    measure([*WRITE, e, count])
    for name, command, most in (
        ("writing", [*WRITE, a, count], 150),
        ("ls", [*ADUMP, "ls", a], 300),
        ("diff", [*ADUMP, "diff", a, e], 600),
    ):
        seconds, peak = measure(command)
        figure(f"{count:,} operators, {name}: {seconds:.1f} s; peak", peak, "MB", at_most=most)


if __name__ == "__main__":
    if sys.argv[1:]:
        write(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        with scratch() as folder:
            times(folder)
            peaks(folder, 100_000)
            peaks(folder, 1_000_000)
