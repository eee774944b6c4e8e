"""PyTorch's own operator samples: false alarms, planted faults, and what goes unchecked.

Each sample runs on the CPU's kernels, and again on PyTorch's decompositions as a second backend.
The peer is `torch.testing.assert_close`, with its defaults, against the same operator in float64.
"""

import argparse
import contextlib
import fnmatch
import json
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import adump
from adump.analysis.pair.pairs import Pair
from adump.analysis.rules_file import RulesFile
from adump.analysis.schedule.parts import rank_parts
from adump.analysis.schedule.tasks import BY_REFERENCE, gather_task
from adump.analysis.verdict.deciding import decide
from adump.analysis.verdict.gather import FactFinder
from adump.kernels.registry import References
from adump.model import dtypes, torch_adapter
from benchmarks.harness import figure, scratch

DTYPES = {"float32": 16, "bfloat16": 4, "float16": 4}  # each with its planted scale, in units


class Decompositions(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in decomposition_table and not (func.is_view or func._schema.is_mutable):
            with contextlib.suppress(Exception):  # some refuse what the kernel takes
                result = decomposition_table[func](*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))


def spread_over(samples, most):
    samples = list(samples)
    return [
        samples[at]
        for at in np.unique(np.linspace(0, len(samples) - 1, most).astype(int))
        if samples
    ]


def record(info, dtype, backend, most, path):
    """The operators that the samples of one entry reach. Those that raised are left out."""
    torch.manual_seed(0)
    samples = spread_over(info.sample_inputs("cpu", getattr(torch, dtype)), most)
    with backend(), adump.capture(path, torch=True, overwrite=True):
        for sample in samples:
            with contextlib.suppress(Exception):
                info(sample.input, *sample.args, **sample.kwargs)
    dump = adump.open(path)
    return dump, [op for op in dump.ops if op.status == "ok" and op.traits.computes]


def judge(op):
    """The verdict alone. A whole diff would spend most of its time on explaining planted faults."""
    (part,) = rank_parts(adump.Dump("sample", "sample", [op]))
    return decide(
        *gather_task(
            FactFinder(References(), RulesFile()), part, None, [Pair(0, None, BY_REFERENCE)], [None]
        )
    )


def with_first_output(op, values):
    first = adump.Tensor.of(values, name=op.outputs[0].name)
    return replace(op, outputs=(first, *op.outputs[1:]))


def planted(op, dtype, random):
    """The operator with each fault in its first output, if the fault changes that at all."""
    right = op.outputs[0].numpy()
    wide = right.astype(np.float64)
    scaled = wide * (1 + DTYPES[dtype] * dtypes.precision(dtype).unit)
    # One element is lost, as from a wrong mask or index: it is 0, or 1 if it should be 0.
    lost, at = wide.copy(), random.integers(wide.size)
    lost.flat[at] = float(lost.flat[at] == 0)
    for name, wrong in (("scale", scaled), ("one element", lost)):
        wrong = np.asarray(wrong).astype(right.dtype)
        if not np.array_equal(wrong.astype(np.float64), wide, equal_nan=True):
            yield name, with_first_output(op, wrong)


def peer_passes(op, exact):
    for tensor, due in zip(op.outputs, exact, strict=False):
        if due is not None and tensor.has_data:
            got = torch_adapter.from_numpy(tensor.numpy())
            try:
                torch.testing.assert_close(
                    got, torch_adapter.from_numpy(due.numpy()).to(got.dtype), equal_nan=True
                )
            except AssertionError:
                return False
    return True


class Tally:
    def __init__(self):
        self.counts, self.seen = Counter(), set()
        self.types, self.unchecked = set(), defaultdict(Counter)
        self.faults, self.missed = defaultdict(list), Counter()

    def add(self, op, dtype, backend, plant, random):
        call = op.type, str(op.arguments), *((t.digest, t.shape, t.dtype_name) for t in op.tensors)
        if op.traits.random or (backend, call) in self.seen:
            return
        self.seen.add((backend, call))
        self.types.add(op.type)
        result = judge(op)
        if result.verdict == "unchecked":
            self.unchecked[op.type][result.reason] += 1
            return
        self.counts[dtype, backend, "judged"] += 1
        if result.verdict != "match":
            self.counts[dtype, backend, "adump alarms"] += 1
            self.faults[f"{op.type} {dtype} {backend}"].append(describe(op, result))
        try:
            exact = References().find(op).compute(op)
        except Exception:  # the peer has nothing to compare with
            return
        passes = {"adump": result.verdict == "match", "assert_close": peer_passes(op, exact)}
        self.counts[dtype, backend, "assert_close alarms"] += not passes["assert_close"]
        if not (plant and op.outputs and op.outputs[0].dtype_name == dtype and op.outputs[0].size):
            return
        for name, wrong in planted(op, dtype, random):
            # A fault counts as found only by a judge that passes the operator without it.
            found = passes["adump"] and judge(wrong).verdict == "fault"
            self.counts[dtype, name, "planted"] += 1
            self.counts[dtype, name, "adump"] += found
            self.counts[dtype, name, "assert_close"] += passes["assert_close"] and not peer_passes(
                wrong, exact
            )
            self.missed[f"{op.type} {dtype} {name}"] += not found

    def report(self):
        count = self.counts
        figure("ATen types reached, random ones and views aside", len(self.types))
        figure("those that were ever unchecked", len(self.unchecked), at_most=15)
        for dtype in DTYPES:
            for backend in ("cpu", "decompositions"):
                for what in ("judged", "adump alarms", "assert_close alarms"):
                    figure(f"{dtype}, {backend}: {what}", count[dtype, backend, what])
            for name in ("scale", "one element"):
                total = count[dtype, name, "planted"]
                for who in ("adump", "assert_close"):
                    share = 100 * count[dtype, name, who] / max(total, 1)
                    figure(f"{dtype}, {total:,} planted ({name}): found by {who}", share, "%")


def describe(op, result):
    wrong = [r for r in result.results if not r.comparison.passed]
    inputs = " ".join(tensor.signature for tensor in op.inputs[:4])
    told = [
        f"{r.label}: {r.comparison.reason}, {r.comparison.worst} {r.comparison.notes}"
        for r in wrong[:1]
    ]
    return f"{inputs} {op.attrs}: {result.reason} {' '.join(told)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns of op_db's names")
    parser.add_argument("--samples", type=int, default=6, help="the most for each entry")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--no-planting", action="store_true")
    parser.add_argument("--details", type=Path, help="write every alarm and miss to this JSON file")
    options, tally, random = parser.parse_args(), Tally(), np.random.default_rng(0)
    warnings.simplefilter("ignore")
    with scratch() as folder, np.errstate(all="ignore"):
        for info in op_db:
            if not any(fnmatch.fnmatch(info.name, pattern) for pattern in options.names):
                continue
            for dtype in options.dtype or DTYPES:
                if getattr(torch, dtype) not in info.supported_dtypes("cpu"):
                    continue
                for name, backend in (
                    ("cpu", contextlib.nullcontext),
                    ("decompositions", Decompositions),
                ):
                    dump, ops = record(info, dtype, backend, options.samples, folder / "run.h5")
                    with dump:
                        for op in ops:
                            if name == "cpu" or is_decomposed(op):
                                tally.add(
                                    op,
                                    dtype,
                                    name,
                                    name == "cpu" and not options.no_planting,
                                    random,
                                )
    tally.report()
    if options.details:
        details = {"faults": tally.faults, "unchecked": tally.unchecked, "missed": +tally.missed}
        options.details.write_text(json.dumps(details, indent=1))


DECOMPOSED = {str(func) for func in decomposition_table}


def is_decomposed(op):
    return op.type in DECOMPOSED


if __name__ == "__main__":
    main()
