"""Two runs of a stack of layers, in memory, with something of everything that a report shows."""

from pathlib import Path

import numpy as np

import adump
from adump.model.records import DeviceInfo, ExceptionInfo
from tests.support.dumps import normal

MARKUP = '</script><img src=x onerror=alert(1)><a href="x">b</a> $x {{7*7}}'
LAYERS, STEPS, RANKS = 12, 2, 2
SHAPE, LARGE = (2, 3, 8), (3, 200, 300)
WRONG_AT, LARGE_WRONG_AT = (1, 2, 5), (2, 150, 40)
BIG_INTEGER = 2**62 + 1  # no float64 holds it

# Rank 0 has two steps of two operators in each layer, and then the odd ones out.
FAULT = 2 * LAYERS + 2 * 10  # the first operator of layers.10 in step 1
LARGE_FAULT, MARKUP_FAULT, FAILED = (2 * LAYERS * STEPS + at for at in range(3))
COUNT = RANKS * STEPS * LAYERS * 2 + 3


def operator(op_type, name, inputs, outputs, **fields):
    inputs, outputs = ([*map(adump.Tensor.of, side)] for side in (inputs, outputs))
    return adump.Operator(0, op_type, name, inputs=tuple(inputs), outputs=tuple(outputs), **fields)


def layer_values(faulty, rank=0, step=1):
    """The input, and then each operator's output."""
    values = [normal(2 * rank + step, *SHAPE)]
    for at in range(2 * LAYERS):
        values.append(np.roll(values[-1], 1, 0) + np.float32(0.25))
        if faulty and (rank, step) == (0, 1) and at == FAULT - 2 * LAYERS:
            values[-1][WRONG_AT] += 4
    return values


def large_values(faulty):
    values = normal(9, *LARGE)
    values[LARGE_WRONG_AT] += faulty
    return values


def run(faulty):
    ops = []
    for rank in range(RANKS):
        for step in range(STEPS):
            values = layer_values(faulty, rank, step)
            for at in range(2 * LAYERS):
                module = f"model.layers.{at // 2}.{('attention', 'mlp')[at % 2]}"
                fields = {"module": module, "step": step, "rank": rank}
                ops.append(
                    operator("Mix", f"{module}/mix", [values[at]], [values[at + 1]], **fields)
                )
        ops += _odd_ones(faulty) if rank == 0 else []
    return adump.Dump(Path("actual.h5" if faulty else "expected.h5"), "test", ops)


def _odd_ones(faulty):
    last = {"step": 1, "rank": 0}
    integers = np.array([[BIG_INTEGER + 2 * faulty, 1], [2, 3]])
    tagged = adump.Tensor.of(integers, axes=(MARKUP, "b"), name=MARKUP)
    before, after = bytes(8) + (0x2000).to_bytes(8, "little"), bytes(16)
    failure = {
        "exception": ExceptionInfo(return_code=507015, message=MARKUP),
        "device_infos": (
            DeviceInfo("args before", 0, 16, before),
            DeviceInfo("args after", 0, 16, after),
        ),
    }
    return [
        operator("Head", "head/project", [], [large_values(faulty)], module="head", **last),
        operator(
            MARKUP, MARKUP, [], [tagged], module=MARKUP, arguments={"eps": 1 + faulty}, **last
        ),
        operator("Launch", "last", [], [np.float32([7])], **last, **(failure if faulty else {})),
    ]


REFERENCES = {"Add": lambda x, y: x + y, "Double": lambda x: 2 * x}


def small_model():
    """In float16, only the sum rounds."""
    x, y = (normal(seed, 4, 8).astype("f2").astype("f4") for seed in range(2))
    ops = [
        operator("Double", "exact/double", [x], [2 * x], module="exact"),
        operator("Add", "rounds/add", [2 * x, y], [2 * x + y], module="rounds"),
    ]
    return adump.Dump(Path("small.h5"), "test", ops)
