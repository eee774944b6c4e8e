"""`adump shrink` on a full-sized interpolation, whose kernel drops the last tile of subcarriers."""

import json
import subprocess
import time

import numpy as np

import adump
from benchmarks.harness import ADUMP, figure, scratch

TILE = 64


def kernel(x, coefficient):
    result = coefficient @ x
    result[..., max(x.shape[2] // TILE * TILE, TILE) :] = 0
    return result


def main():
    random = np.random.default_rng(0)
    x = random.standard_normal((1024, 4, 3276, 2), "f4").view("c8")[..., 0]
    coefficient = random.standard_normal((1024, 10, 4, 2), "f4").view("c8")[..., 0]
    with scratch() as folder:
        whole, small = folder / "whole.h5", folder / "small.h5"
        with adump.capture(whole):
            adump.record("InterpByCoeff")(kernel)(x, coefficient)
        start = time.perf_counter()
        command = [*ADUMP, "shrink", whole, "--kernel", f"InterpByCoeff={__file__}:kernel"]
        done = subprocess.run([*command, "-o", small, "--json"], stdout=subprocess.PIPE, check=True)
        figure("time", time.perf_counter() - start, "s")
        report = json.loads(done.stdout)
        print("shapes:", report["shapes"])
        figure("calls of the kernel", report["calls"], at_most=199)
        figure("the dump", whole.stat().st_size / 1e6, "MB")
        figure("the shrunk dump", small.stat().st_size / 1e3, "kB", at_most=100)
        figure("faults in it", len(adump.diff(small).faults), at_least=1)


if __name__ == "__main__":
    main()
