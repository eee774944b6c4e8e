"""A diff of 64 ranks on one Dask worker and on two."""

import socket

import numpy as np
from distributed import LocalCluster

import adump
from adump.analysis.schedule import executors
from adump.kernels import interp_with_coeff
from benchmarks.harness import ADUMP, figure, measure, race, scratch


def workers(folder):
    rng = np.random.default_rng(0)
    for rank in range(64):
        with adump.capture(folder / "run/{rank}.h5", rank=rank):
            for _ in range(4):
                shapes = (16, 4, 2 * 3276), (16, 10, 8)
                interp_with_coeff(*(rng.standard_normal(s, np.float32).view("c8") for s in shapes))

    def diff_on(cluster):
        with executors.on_cluster(cluster.scheduler_address) as executor:
            assert adump.diff(folder / "run", executor=executor).counts["match"] == 256

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as one, LocalCluster(n_workers=2, **options) as two:
        taken = race({1: lambda: diff_on(one), 2: lambda: diff_on(two)})
    figure("64 ranks of 4 interpolations: one single-threaded worker", taken[1], "s")
    figure("two workers, times as fast", taken[1] / taken[2], "x", at_least=1.6)
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        seconds, _ = measure([*ADUMP, "diff", folder / "run", "--scheduler", address], codes=[2])
    figure("an unreachable scheduler is reported after", seconds, "s")


if __name__ == "__main__":
    with scratch() as folder:
        workers(folder)
