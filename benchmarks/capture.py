"""What capture costs: small and large tensors, the idle decorator, and very long runs."""

import functools
import itertools
import json
import os
import shutil
import sys
import time
import timeit

import numpy as np

import adump
from adump import OperatorInfoBuilder, TensorType
from benchmarks.harness import ADUMP, figure, measure, race, scratch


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


def write_long_run(path, count):
    def operators():
        tensors = list(np.zeros((3, 256), np.float32))
        for index in range(count):
            for slot, tensor in enumerate(tensors):
                tensor[0] = 3 * index + slot
            yield tensors

    start = time.perf_counter()
    with_adump(path, operators())
    with open(f"{path}.json", "w") as file:  # noqa: PTH123
        json.dump((time.perf_counter() - start) / count, file)


def long_runs(folder):
    each = {}
    for count in (100_000, 1_000_000):
        path = folder / f"{count}.h5"
        _, peak = measure([sys.executable, "-m", "benchmarks.capture", path, count])
        each[count] = json.loads(path.with_suffix(".h5.json").read_text())
        figure(f"{count:,} operators: time each", each[count] * 1e6, "us")
        figure(f"{count:,} operators: the writer's peak", peak, "MB", at_most=500)
    figure("time per operator, 1,000,000 over 100,000", each[1_000_000] / each[100_000], "x")
    dump = folder / "100000.h5"
    taken = race(
        {
            "imports": lambda: measure([sys.executable, "-c", "import h5py, pandas"]),
            "show": lambda: measure([*ADUMP, "show", dump, "layer77777/add"]),
        }
    )
    figure("show one of 100,000 operators", taken["show"], "s")
    figure("over importing h5py and pandas", taken["show"] / taken["imports"], "x", at_most=2)


if __name__ == "__main__":
    if sys.argv[1:]:
        write_long_run(sys.argv[1], int(sys.argv[2]))
    else:
        with scratch() as folder:
            small(folder)
            large(folder)
            idle()
            long_runs(folder)
