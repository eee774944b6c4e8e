"""Making small dumps."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import adump
from adump import OperatorInfoBuilder, TensorType

ROOT = Path(__file__).parents[2]


def info(name="op", inputs=(), outputs=(), op_type="Op", task=None, aging=True, **attrs):
    builder = OperatorInfoBuilder(op_type, name, aging)
    for tensors, role in ((inputs, TensorType.INPUT), (outputs, TensorType.OUTPUT)):
        for tensor in tensors:
            builder.tensor(tensor, role)
    for key, value in attrs.items():
        builder.attr(key, value)
    return (builder if task is None else builder.task(*task)).build()


def put(recorder, *args, **kwargs):
    with recorder.op(info(*args, **kwargs)):
        pass


def write(path, *infos, **options):
    with adump.capture(path, **options) as recorder:
        for item in infos:
            with recorder.op(item):
                pass
    return Path(path)


def normal(seed, *shape, dtype=np.float32):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def verdicts(result):
    return [str(op.verdict) for op in result.ops]


def python(code, *arguments, **options):
    """Run code in a process of its own, as the file script.py."""
    Path("script.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "script.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def flip(path, at, mask=0x10):
    with Path(path).open("r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ mask]))
