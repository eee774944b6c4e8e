"""How often a diff of two programs blames the right module, on a corpus of port bugs.

    python -m benchmarks.port_bugs [MODULE] [--name PATTERN] [--mended]

MODULE, by default `benchmarks.port_corpus`, lists `PortBug`s in `BUGS`. Each bug runs in float32
and in bfloat16, against the float32 original.
"""

import argparse
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

import adump
from benchmarks.harness import figure, scratch

Run = Callable[[], object]


@dataclass(frozen=True)
class PortBug:
    """`original` and `port` set a model up, and return the work that is captured."""

    name: str
    blame: str  # a pattern for the path of the innermost module at fault, or for the parameter
    original: Callable[[], Run]
    port: Callable[[torch.dtype, bool], Run]  # in this type, with the bug or mended


def record(path, run):
    torch.manual_seed(0)
    with adump.capture(path, torch=True, overwrite=True):
        run()
    return path


def is_right(bug, result):
    """Something is blamed, and nothing but what the bug names."""

    def fits(fault):
        names = [fault.module, getattr(fault.cause, "name", "")]
        names += () if fault.module else fault.variables.values()  # as of an optimizer's step
        return any(re.fullmatch(f"(.*\\.)?(?:{bug.blame})", name) for name in names)

    return bool(result.faults) and all(map(fits, result.faults))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", default="benchmarks.port_corpus")
    parser.add_argument("--name", default="")
    parser.add_argument("--mended", action="store_true", help="also run each port without its bug")
    options = parser.parse_args()
    corpus = importlib.import_module(options.corpus).BUGS
    right, missed, alarms = [], [], []
    with scratch() as folder:
        for bug in (bug for bug in corpus if re.search(options.name, bug.name)):
            expected = record(folder / "expected.h5", bug.original())
            for dtype in (torch.float32, torch.bfloat16):
                result = adump.diff(record(folder / "port.h5", bug.port(dtype, True)), expected)
                right.append(is_right(bug, result))
                missed.append(result.passed)
                blamed = list(dict.fromkeys(fault.module for fault in result.faults))
                outcome = "right" if right[-1] else "PASSED" if result.passed else "WRONG"
                reason = result.first_fault.reason if result.first_fault else ""
                print(f"{outcome:<7}{bug.name}, {dtype}: {blamed[:4]} {reason:.200}", flush=True)
                if options.mended:
                    mended = record(folder / "port.h5", bug.port(dtype, False))
                    alarms.append(not adump.diff(mended, expected).passed)
                    if alarms[-1]:
                        print(f"ALARM  {bug.name}, {dtype}, mended")
    share = 100 * sum(right) / len(right)
    figure(f"rightly blamed, of {len(right)} runs with a bug", share, "%", at_least=90)
    figure("runs with a bug that passed", sum(missed), at_most=0)
    if alarms:
        figure(f"false alarms, of {len(alarms)} mended runs", sum(alarms), at_most=0)


if __name__ == "__main__":
    main()
