"""The tests' trials at full length: 500 kills, and the corpus of planted faults."""

import numpy as np

from benchmarks.harness import figure, scratch
from tests.support import chains, kills


def kill_trial(folder):
    inside = finished_in_all = damaged = 0
    for delay in np.random.default_rng(0).uniform(0, 0.04, 500):
        path = folder / "run.h5"
        _, entered, finished = kills.run_and_kill(path, 10**6, after_seconds=delay)
        damaged += bool(kills.check(path, entered, finished))  # and raises if anything is lost
        inside += entered > finished
        finished_in_all += finished
        path.unlink()
    figure("500 SIGKILLs: finished operators, all read back whole", finished_in_all)
    figure("500 SIGKILLs: those between an operator's two records", inside)
    figure("500 SIGKILLs: dumps with damage", damaged, at_most=0)


def corpus(folder):
    """Seeds that the tests do not use."""
    count = named = explained = 0
    for fault, (kind, _) in chains.FAULTS.items():
        for seed in range(5000, 5030):
            result, at = chains.judge(folder, seed, fault, with_references=seed % 2)
            first = result.first_fault
            count += 1
            named += first is not None and first.index == at
            explained += first is not None and first.diagnosis.kind == kind
    figure(
        f"{count} chains with a fault: first fault named", 100 * named / count, "%", at_least=100
    )
    figure(f"{count} chains with a fault: explained", 100 * explained / count, "%", at_least=95)
    alarms = sum(not chains.judge(folder, seed, None, seed % 2)[0] for seed in range(6000, 6300))
    figure("300 chains that differ by rounding: false alarms", alarms, at_most=0)


if __name__ == "__main__":
    with scratch() as folder:
        kill_trial(folder)
        corpus(folder)
