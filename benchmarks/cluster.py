"""A diff of 64 ranks on one Dask worker and on two, and a report of 100,000 operators."""

import socket
import time

import numpy as np
from distributed import LocalCluster

import adump
from adump.analysis.schedule import executors
from adump.kernels import interp_with_coeff
from benchmarks.harness import ADUMP, figure, measure, race, scratch
from tests.support import browser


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


def report(folder):
    for name, error in (("a.h5", 1), ("e.h5", 0)):
        x = np.arange(1, 65, dtype=np.float32)
        with adump.capture(folder / name) as recorder:
            for index in range(100_000):
                y = np.roll(x, 1) + np.float32(0.01) + error * (index == 50_000)
                builder = adump.OperatorInfoBuilder("Step", f"model.layers.{index}.mlp.down_proj")
                with recorder.op(builder.tensor(x, 0).tensor(y, 1).build()):
                    x = y
    page_path = folder / "report.html"
    command = [*ADUMP, "diff", folder / "a.h5", folder / "e.h5", "--html", page_path]
    figure("diff and report of 100,000 operators", measure(command, codes=[1])[0], "s")
    figure("the report's size", page_path.stat().st_size / 1e6, "MB", at_most=10)
    with browser.opened(page_path) as (page, trouble):
        actions = {
            "load": page.reload,
            "sort": lambda: page.click("#ops th:has-text('name')"),
            "filter": lambda: page.fill("#filter", "layers.5000"),
        }
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            page.inner_text("#shown")
            figure(f"in Chromium: {name}", (time.perf_counter() - start) * 1e3, "ms")
        assert not trouble


if __name__ == "__main__":
    with scratch() as folder:
        workers(folder)
        report(folder)
