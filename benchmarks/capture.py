"""What capture costs: small and large tensors, the idle decorator, and against the release."""

import functools
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import timeit

import numpy as np

import adump
from adump import OperatorInfoBuilder, TensorType
from benchmarks.harness import RELEASE, figure, race, release_in, scratch

PIPED = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
SMALL_RUN = """
import sys, time, numpy as np, adump
{way}
for _ in sys.stdin:
    with adump.capture("run.h5", overwrite=True, torch="torch" in globals()) as recorder:
        step(0)
        start = time.perf_counter()
        for at in range(1, 5_001):
            step(at)
    print((time.perf_counter() - start) / 5_000, flush=True)
"""
WAYS = {
    "recorder.op": """
a, b, c = (np.zeros(256, np.float32) for _ in range(3))
IN, OUT = adump.TensorType.INPUT, adump.TensorType.OUTPUT
def step(at):
    a[0], b[0], c[0] = at, -at, at / 7
    builder = adump.OperatorInfoBuilder("Add", f"layer{at}/add").task(0, at, 1)
    with recorder.op(builder.tensor(a, IN).tensor(b, IN).tensor(c, OUT).build()):
        pass
""",
    "@adump.record": """
a, b = (np.zeros(256, np.float32) for _ in range(2))
add = adump.record("Add")(lambda a, b, alpha=1: a + b)
def step(at):
    a[0], b[0] = at, at / 7
    add(a, b)
""",
    "torch=True": """
import torch
x = torch.zeros(256)
def step(at):
    x + at
""",
}


def with_adump(path, operators):
    with adump.capture(path) as recorder:
        for index, (a, b, c) in enumerate(operators):
            builder = OperatorInfoBuilder("Add", f"layer{index}/add").task(0, index, 1)
            builder.tensor(a, TensorType.INPUT).tensor(b, TensorType.INPUT)
            with recorder.op(builder.tensor(c, TensorType.OUTPUT).build()):
                pass


def with_h5py(path, operators):
    import h5py

    with h5py.File(path, "w") as file:
        for index, tensors in enumerate(operators):
            group = file.create_group(f"op{index}")
            group.attrs.update(type="Add", name=f"layer{index}/add", task=index)
            for name, tensor in zip("abc", tensors, strict=True):
                group.create_dataset(name, data=tensor)
            file.flush()


def with_safetensors(folder, operators):
    from safetensors.numpy import save_file

    for index, tensors in enumerate(operators):
        about = {"type": "Add", "name": f"layer{index}/add", "task": str(index)}
        save_file(dict(zip("abc", tensors, strict=True)), folder / f"{index}.safetensors", about)


def with_os_write(path, operators):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT)
    for tensor in itertools.chain(*operators):
        assert os.write(fd, tensor) == tensor.nbytes
    os.close(fd)


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()  # or the next contender would pay for the last one's deleted files


def small(folder):
    data = np.random.default_rng(0).random((5000, 3, 256), np.float32)
    operators = [list(tensors) for tensors in data]
    contenders = {
        "adump": lambda: with_adump(folder / "a.h5", operators),
        "h5py": lambda: with_h5py(folder / "b.h5", operators),
        "safetensors": lambda: with_safetensors(folder, operators),
    }
    taken = race(contenders, rounds=5, between=lambda: empty(folder))
    for name, seconds in taken.items():
        figure(f"three 1 KiB tensors per operator: {name}", seconds / len(data) * 1e6, "us")
    figure("times faster than h5py", taken["h5py"] / taken["adump"], "x", at_least=20)
    figure("times faster than safetensors", taken["safetensors"] / taken["adump"], "x", at_least=2)


def large(folder):
    data = np.random.default_rng(0).random((6, 3, 8 << 20), np.float32)
    contenders = {
        "adump": lambda: with_adump(folder / "a.h5", data),
        "os.write": lambda: with_os_write(folder / "b.bin", data),
    }
    taken = race(contenders, rounds=11, between=lambda: empty(folder))
    for name, seconds in taken.items():
        figure(f"32 MiB tensors: {name}", data.nbytes / seconds / 1e9, "GB/s")
    figure("share of os.write's speed", taken["os.write"] / taken["adump"], at_least=0.7)


def idle():
    def kernel(a, b):
        pass

    @functools.wraps(kernel)
    def wrapper(*args, **kwargs):
        return kernel(*args, **kwargs)

    plain, recorded = (
        min(timeit.repeat("f(1, 2)", globals={"f": function}, number=200_000, repeat=15))
        for function in (wrapper, adump.record("Op")(kernel))
    )
    figure(
        "@adump.record outside a capture, over an empty wrapper", recorded / plain, "x", at_most=2
    )


def against_the_release(folder):
    """Each version has a process, which makes a short capture whenever it is its turn."""

    def turn(process):
        print(file=process.stdin)
        return float(process.stdout.readline())

    release = release_in(folder)
    for way in WAYS if release else ():
        command = [sys.executable, "-c", SMALL_RUN.format(way=WAYS[way])]
        start = functools.partial(subprocess.Popen, command, cwd=folder / "runs", **PIPED)
        with start() as ours, start(env=release) as theirs:
            taken = [(turn(ours), turn(theirs)) for _ in range(31)]
        now = statistics.median(seconds for seconds, _ in taken)
        ratio = statistics.median(seconds / before for seconds, before in taken)
        figure(f"{way}: {now * 1e6:.0f} us, over commit {RELEASE}", ratio, "x", at_most=1.15)


if __name__ == "__main__":
    with scratch() as folder:
        small(folder)
        large(folder)
        idle()
        (folder / "runs").mkdir()
        against_the_release(folder)
