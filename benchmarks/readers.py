"""Reading Ascend's files: listing large trees, diffing a large file, and converting layouts."""

import math
import os
import time
from pathlib import Path

import numpy as np

import adump
from benchmarks.harness import ADUMP, figure, measure, race, scratch
from tests.support import atb, cann

FILES = 10_000
LAYOUTS = [
    ("NC1HWC0", "NCHW", (32, 256, 56, 56), 1),
    ("NC1HWC0", "NHWC", (32, 56, 56, 256), 1),
    ("NDC1HWC0", "NCDHW", (4, 128, 16, 56, 56), 1),
    ("FRACTAL_NZ", "", (4096, 8192), 1),
    ("FRACTAL_Z", "NCHW", (2048, 2048, 3, 3), 1),
    ("FRACTAL_Z", "HWCN", (3, 3, 2048, 2048), 1),
    ("FRACTAL_Z", "NCHW", (4096, 512, 3, 3), 8),
    ("FRACTAL_Z", "NCHW", (16384, 1, 7, 7), 16384),
    ("FRACTAL_Z_3D", "NCDHW", (1024, 1024, 3, 3, 3), 1),
    ("C1HWNCoC0", "HWCN", (7, 7, 4096, 8), 1),
]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def write_sparse(path, entry):
    """A file with one output of zeros, which takes no room on the disk."""
    cann.write(path, [], [entry])
    os.truncate(path, path.stat().st_size + entry["size"])
    return path


def listing(folder):
    entry = cann.tensor(b"", dtype=2, format=cann.ND, shape=(512, 1024), size=1 << 20)
    step = folder / "20261201093000/0/net/1/0"
    for task in range(FILES):
        path = write_sparse(step / cann.file_name(f"op{task}", task), entry)
    adump.open(path)  # so that imports are not counted as reads
    before, start = bytes_read(), time.perf_counter()
    count = sum(len(op.tensors) for op in adump.open(folder).ops)
    figure(f"list {count:,} CANN files of 1 MiB", time.perf_counter() - start, "s")
    header = path.stat().st_size - entry["size"]
    figure(f"  bytes read a file (its header has {header})", (bytes_read() - before) / FILES, "B")


def atb_listing(folder):
    for at in range(FILES):
        path = folder / f"0_1/0/{at // 100}_Layer/{at % 100}_Op/after/outtensor0.bin"
        atb.write_tensor(
            path, np.zeros(0, np.float16), dims="512,1024", **{"$Object.Length": 1 << 20}
        )
        header = path.stat().st_size
        os.truncate(path, header + (1 << 20))
    adump.open(path.parent)  # so that imports are not counted as reads
    before, start = bytes_read(), time.perf_counter()
    count = sum(t.has_data for op in adump.open(folder).ops for t in op.tensors)
    figure(f"list {count:,} ATB files of 1 MiB", time.perf_counter() - start, "s")
    figure(f"  bytes read a file (its header has {header})", (bytes_read() - before) / FILES, "B")


def large_diff(folder):
    """The format has no digests, so both sides are read, converted and compared in full."""
    side = 1 << 15
    about = {"shape": (side // 16, side // 16, 16, 16), "original": (side, side)}
    entry = cann.tensor(b"", dtype=1, format=cann.FRACTAL_NZ, size=4 << 30, **about)
    actual, expected = cann.write(folder / cann.file_name("big"), [], [entry]), folder / "twin"
    part = np.random.default_rng(0).random(1 << 22, np.float32)
    with actual.open("ab") as file:
        for _ in range(entry["size"] // part.nbytes):
            file.write(part)
    expected.mkdir()
    (expected / actual.name).hardlink_to(actual)
    seconds, megabytes = measure([*ADUMP, "diff", actual, expected, "--strict"])
    figure("diff a 4 GiB file in FRACTAL_NZ: peak memory", megabytes, "MB", at_most=400)
    figure("  time", seconds, "s")


def conversion(folder, layout, axes, shape, groups):
    if layout == "FRACTAL_NZ":
        stored = (shape[1] // 16, shape[0] // 16, 16, 16)
    else:
        size = dict(zip(axes, shape, strict=True))
        stored, _ = cann.stored_shape_and_position(layout, size, 16, groups)
    about = {"format": cann.FORMATS[layout], "original": shape, "groups": groups}
    entry = cann.tensor(np.ones(stored, np.float16), **about)
    path = cann.write(folder / cann.file_name(), [entry])
    (tensor,) = adump.open(path, axes=axes or None).ops[0].inputs
    assert tensor.shape == shape
    times = race({"logical": tensor.numpy, "copy": lambda: np.fromfile(path, np.uint8)}, rounds=7)
    name = " ".join(
        filter(None, (f"{groups} groups of" * (groups > 1), layout, axes and f"to {axes}"))
    )
    name = f"{name}, {math.prod(stored) >> 19} MiB of float16 / np.fromfile"
    figure(name, times["logical"] / times["copy"], "x", at_most=3)


def main():
    with scratch() as folder:
        for case in LAYOUTS:
            conversion(folder, *case)
        listing(folder / "tree")
        atb_listing(folder / "atb")
        large_diff(folder)


if __name__ == "__main__":
    main()
