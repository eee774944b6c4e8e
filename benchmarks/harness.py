"""Timing, peak memory and the one line that each figure is printed as."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADUMP = [sys.executable, "-m", "adump"]
RELEASE = "d29b438"

# A child starts out with its parent's peak, so the command is started by a small go-between.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""


def race(contenders, rounds=5, between=None, pause=0.0):
    """Each function's median seconds. They take turns, so that noise hits all of them alike.

    `between` runs after each turn, and `pause` lets the last one's threads stop spinning.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
            time.sleep(pause)
            if between:
                between()
    return {name: statistics.median(taken) for name, taken in times.items()}


def measure(command, codes=(0,), **options):
    """A command's seconds and peak resident megabytes. It must exit with one of `codes`."""
    go_between = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    done = subprocess.run(go_between, capture_output=True, text=True, check=True, **options)
    seconds, kibibytes, code = done.stdout.split()
    if int(code) not in codes:
        raise RuntimeError(f"{command} exited with {code}:\n{done.stderr}")
    return float(seconds), int(kibibytes) * 1024 / 1e6


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="adump-bench-") as folder:
        yield Path(folder)


def release_in(folder):
    """Unpack the release's package into `folder`, for `measure(..., env=...)`. None without git."""
    archive = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE, "adump"]
    if not shutil.which("git") or (done := subprocess.run(archive, capture_output=True)).returncode:
        print(f"commit {RELEASE} is not at hand, so nothing is held against it")
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=done.stdout, check=True)
    return {**os.environ, "PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def diff_figures(name, paths, code, most_megabytes, release=None):
    """A diff's time and peak, with the extra `fast` and without, and against the release."""
    ways = {"with the extra": "", "without it": "0"}
    environments = {way: {**os.environ, "ADUMP_FAST": choice} for way, choice in ways.items()}
    environments |= {RELEASE: release} if release else {}
    os.sync()
    rounds = [
        [measure([*ADUMP, "diff", *paths], [code], env=env) for env in environments.values()]
        for _ in range(3)
    ]
    taken = {}
    for way, runs in zip(environments, zip(*rounds, strict=True), strict=True):
        taken[way] = statistics.median(seconds for seconds, _ in runs)
        figure(f"{name}, {way}: time", taken[way], "s")
        if way in ways:
            figure(
                f"{name}, {way}: peak", max(peak for _, peak in runs), "MB", at_most=most_megabytes
            )
    for way in ways if release else ():
        figure(f"  times faster {way}", taken[RELEASE] / taken[way], "x", at_least=4)


def figure(name, value, unit="", *, at_least=None, at_most=None):
    """Print one figure, and whether it meets its target."""
    target = ""
    if at_least is not None:
        target = f"target >= {at_least}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"target <= {at_most}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{name:<66} {value:>10.4g} {unit:<4} {target}".rstrip(), flush=True)
