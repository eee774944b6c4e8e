"""ONNX's own node tests: false alarms, planted faults, and what goes unchecked.

Each test of a single node is judged twice: with its published outputs as the kernel's, and as run
by onnxruntime. The peer is `torch.testing.assert_close`, with its defaults, against the float64
values of the same reference.
"""

import argparse
import contextlib
import fnmatch
import json
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import adump
from adump.builders.onnx.model import OnnxModel, domain
from adump.builders.onnx.session import NodeRunner
from adump.kernels.registry import References
from adump.model.records import TensorType
from adump.model.values import TensorRef
from benchmarks.harness import figure, scratch
from benchmarks.op_db import DTYPES, describe, judge, peer_passes, planted

BACKENDS = ("published", "onnxruntime")


def as_value(value):
    """An array, a list of them, or None."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [*map(as_value, value)]
    return None if value is None else np.asarray(value)


def as_operator(model, values, results):
    """The model's one node as a capture records it."""
    (node,) = model.graph.nodes
    inputs = []

    def keep(value):
        if value is None or isinstance(value, list):
            return value and [*map(keep, value)]
        if not is_numeric(value):
            return "text"
        inputs.append(adump.Tensor.of(value))
        return len(inputs) - 1

    slots = [keep(values.get(name)) for name in node.input]
    arguments = {attribute.name: model.attribute(attribute) for attribute in node.attribute}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = TensorRef(TensorType.INPUT, keep(value))
    outputs = [item for r in results for item in (r if isinstance(r, list) else [r])]
    about = {
        "opset": model.opsets[domain(node.domain)],
        "domain": domain(node.domain),
        "inputs": slots,
        "outputs": [bool(name) for name in node.output],
    }
    return adump.Operator(
        0,
        node.op_type,
        "node",
        inputs=tuple(inputs),
        outputs=tuple(map(adump.Tensor.of, filter(is_numeric, outputs))),
        arguments=arguments,
        context={"onnx": about},
    )


def is_numeric(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUS"


def operators(case, path):
    """The test's node by backend. onnxruntime is left out if it cannot run it."""
    onnx.save(case.model, path)
    model = OnnxModel(path)
    given, published = ([*map(as_value, side)] for side in case.data_sets[0])
    values = {name: model.array(tensor) for name, tensor in model.graph.constants.items()}
    values |= {info.name: value for info, value in zip(case.model.graph.input, given, strict=False)}
    found = {"published": as_operator(model, values, published)}
    with contextlib.suppress(Exception):  # it lacks the opset, the operator or the type
        made = NodeRunner(model, None, 0).run(model.graph.nodes[0], values, ())
        found["onnxruntime"] = as_operator(model, values, made.values())
    return found


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.unchecked, self.faults, self.missed = defaultdict(list), {}, []

    def add(self, name, op, backend, plant):
        result = judge(op)
        if result.verdict == "unchecked":
            self.counts[backend, "unchecked"] += 1
            self.unchecked[f"{op.type}: {result.reason}"].append(f"{name} {backend}")
            return
        passes = result.verdict == "match"
        if not passes:
            self.faults[f"{name} {backend}"] = describe(op, result)
        self.counts[backend, "judged"] += 1
        self.counts[backend, "faults"] += not passes
        dtype = op.outputs[0].dtype_name
        if dtype not in DTYPES or not op.outputs[0].size:
            return
        exact = References().find(op).compute(op)
        peer = peer_passes(op, exact)
        self.counts[backend, "nodes with a planted type"] += 1
        self.counts[backend, "of those, adump's alarms"] += not passes
        self.counts[backend, "of those, assert_close's alarms"] += not peer
        random = np.random.default_rng(list(name.encode()))
        for fault, wrong in planted(op, dtype, random) if plant else ():
            # A fault counts as found only by a judge that passes the node without it.
            found = passes and judge(wrong).verdict == "fault"
            self.counts[dtype, fault, "planted"] += 1
            self.counts[dtype, fault, "adump"] += found
            self.counts[dtype, fault, "assert_close"] += peer and not peer_passes(wrong, exact)
            if not found:
                self.missed.append(f"{name} {backend} {dtype} {fault}")

    def report(self):
        count = self.counts
        for backend in BACKENDS:
            for key in [key for key in count if key[0] == backend]:
                figure(": ".join(key), count[key])
        for dtype in DTYPES:
            for fault in ("scale", "one element"):
                total = count[dtype, fault, "planted"]
                for who in ("adump", "assert_close") if total else ():
                    share = 100 * count[dtype, fault, who] / total
                    figure(f"{dtype}, {total:,} planted ({fault}): found by {who}", share, "%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns of the tests' names")
    parser.add_argument("--no-planting", action="store_true")
    parser.add_argument("--details", type=Path, help="write every alarm and miss to this JSON file")
    options, tally = parser.parse_args(), Tally()
    warnings.simplefilter("ignore")
    with scratch() as folder, np.errstate(all="ignore"):
        for case in load_model_tests(kind="node"):
            chosen = any(fnmatch.fnmatch(case.name, pattern) for pattern in options.names)
            if chosen and len(case.model.graph.node) == 1 and "_expanded" not in case.name:
                for backend, op in operators(case, folder / "node.onnx").items():
                    tally.add(case.name, op, backend, not options.no_planting)
    tally.report()
    if options.details:
        details = {"faults": tally.faults, "unchecked": tally.unchecked, "missed": tally.missed}
        options.details.write_text(json.dumps(details, indent=1))


if __name__ == "__main__":
    main()
