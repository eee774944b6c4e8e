"""The report of 100,000 operators, and `adump view` on two tensors of 4 GiB."""

import re
import subprocess
import time
from pathlib import Path

import numpy as np

import adump
from benchmarks.harness import ADUMP, figure, measure, scratch
from tests.support import browser
from tests.support.page import element, visit

OPERATORS, FAULTS = 100_000, 100
HUGE, WRONG_AT = (64, 4096, 4096), (47, 1234, 567)


def timed(name, action):
    start = time.perf_counter()
    action()
    figure(name, time.perf_counter() - start, "s")


def capture_many(path, faulty):
    """Every operator has its own name and its own rounding, and some large ones are wrong."""
    rng, noise = np.random.default_rng(0), np.random.default_rng(1)
    x = rng.standard_normal(64, np.float32)
    with adump.capture(path) as recorder:
        for index in range(OPERATORS):
            is_fault = index % (OPERATORS // FAULTS) == 500
            y = rng.standard_normal((200, 300) if is_fault else 64, np.float32)
            if faulty:
                y *= 1 + np.float32(noise.uniform(0, 1e-5))
                y.flat[:7] += is_fault * 1e3
            name = f"model.layers.{index // 50}.mlp/op{index % 50}"
            builder = adump.OperatorInfoBuilder("Step", name).tensor(x, 0).tensor(y, 1)
            with recorder.op(builder.build()):
                x = x if is_fault else y


def many_operators(folder, window):
    capture_many(folder / "a.h5", faulty=True)
    capture_many(folder / "e.h5", faulty=False)
    command, path = [*ADUMP, "diff", folder / "a.h5", folder / "e.h5"], folder / "report.html"
    figure("100,000 operators: the diff alone", measure(command, codes=[1])[0], "s")
    figure("the diff and its report", measure([*command, "--html", path], codes=[1])[0], "s")
    figure("the report's size", path.stat().st_size / 1e6, "MB", at_most=15)
    page, trouble = browser.opened(window, f"{path.as_uri()}#view=precision")

    def load():
        page.reload()
        page.wait_for_selector("#shown", state="attached")

    def first_chart():
        visit(page)
        page.wait_for_selector("#error-chart .point")

    def change(**state):
        visit(page, **state)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    timed("in Chromium: load", load)
    timed("the first chart", first_chart)
    timed("sort", lambda: change(sort="relative"))
    timed("filter", lambda: change(find="layers.1*op7"))
    timed("clear the filter", change)
    timed("open a fault", lambda: (visit(page, op=500, at="0,3"), element(page, (0, 3))))
    assert not trouble, trouble


def capture_huge(path, faulty):
    y = np.empty(HUGE, np.float32)
    y[:] = np.random.default_rng(0).standard_normal(HUGE[1:], np.float32)
    y[WRONG_AT] += faulty
    builder = adump.OperatorInfoBuilder("Huge", "huge").tensor(y, 1)
    with adump.capture(path) as recorder, recorder.op(builder.build()):
        pass


def huge_tensor(folder, window):
    capture_huge(folder / "huge-a.h5", faulty=True)
    capture_huge(folder / "huge-e.h5", faulty=False)
    command = [*ADUMP, "view", folder / "huge-a.h5", folder / "huge-e.h5", "--jobs", "1"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stdout if line.startswith("Open ")).split()[1]
            figure("two 4 GiB tensors: view is ready after", time.perf_counter() - start, "s")
            page, trouble = browser.opened(window, address)
            page.wait_for_selector("#error-chart .point")
            page.set_default_timeout(0)

            def read(index, **state):
                visit(page, op=0, at=",".join(map(str, index)), **state)
                return element(page, index)

            timed("open the fault", lambda: read(WRONG_AT))
            timed("read an element", lambda: read((47, 4000, 4000)))
            timed("draw the whole tensor", lambda: read((0, 0, 0), slice=":,:,:"))
            assert page.inner_text("#worst td >> nth=0") == str(list(WRONG_AT))
            timed(
                "draw one column of every row", lambda: read((0, 0, 9), slice=":,:,9", axes="0,1")
            )
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
            figure("view's peak memory", peak, "MB", at_most=400)
            assert not trouble, trouble
        finally:
            process.terminate()


if __name__ == "__main__":
    with browser.launched() as window:
        for case in (many_operators, huge_tensor):
            with scratch() as folder:
                case(folder, window)
