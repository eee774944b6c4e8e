"""Another package adds a framework, a format, a reference and an explanation by entry points."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "toy-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy\nVersion: 1\n",
    "toy-1.dist-info/entry_points.txt": """
[adump.frameworks]
toy = toy_adump
unused = no_such_module
[adump.formats]
toy-text = toy_adump
[adump.references]
Square = toy_adump:square
[adump.explanations]
toy = toy_adump:explain
""",
    "toy.py": """
import numpy as np
class Vector:
    dtype = "float32"
    def __init__(self, values): self.values = np.float32(values)
    def __array__(self, dtype=None, copy=None): return self.values
def double(x): return Vector(x.values * 2 + (x.values > 50))
""",
    "toy_adump.py": """
import contextlib
import numpy as np
import adump, toy
def describe(tensor): return "float32", tensor.values.shape, "toy:0"
@contextlib.contextmanager
def recording(recorder):
    original, toy.double = toy.double, adump.record("toy.double")(toy.double)
    yield
    toy.double = original
def reference_for(op): return lambda x: 2 * x
def recognises(path): return path.read_bytes().startswith(b"TOY")
def read(path):
    x, y = np.loadtxt(path, "f4", skiprows=1)
    x = adump.Tensor.of(x, type=adump.TensorType.INPUT)
    yield adump.Operator(0, "Square", path.stem, inputs=(x,), outputs=(adump.Tensor.of(y),))
def square(x): return x * x
def explain(op, expected):
    yield "halved", "the result is halved", expected.numpy() / 2
    yield "cubed", "x is cubed", op.inputs[0].numpy() ** 3
""",
    "job.py": "import toy\nfor x in (1, 100): toy.double(toy.Vector([x, 2]))",
    "run/right.txt": "TOY\n2 3 4\n4 9 16",
    "run/wrong.txt": "TOY\n2 3 4\n8 27 64",
    "broken.txt": "TOY\n2 3 four",
}


@pytest.fixture(autouse=True)
def installed():
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def adump(*words):
    return subprocess.run([sys.executable, "-m", "adump", *words], capture_output=True, text=True)


def test_a_framework_is_captured_and_judged():
    assert adump("run", "--framework", "toy", "-o", "run.h5", "job.py").returncode == 0
    ops = json.loads(adump("diff", "run.h5", "--json").stdout)["ops"]
    assert [op["verdict"] for op in ops] == ["match", "fault"]
    assert "on toy:0" in adump("show", "run.h5", "0").stdout


def test_a_format_with_its_reference_and_explanation():
    ops = json.loads(adump("diff", "run", "--json").stdout)["ops"]
    found = [(op["index"], op["name"], op["verdict"], op["explanation"]) for op in ops]
    assert found == [(0, "right", "match", ""), (1, "wrong", "fault", "x is cubed")]
    refused = adump("ls", "broken.txt")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "broken.txt is not a valid toy-text file" in refused.stderr


def test_an_explanation_that_raises_does_not_lose_the_fault():
    with Path("toy_adump.py").open("a") as module:
        module.write("def explain(op, expected): raise KeyError('x')\n")
    done = adump("diff", "run", "--json")
    assert [op["verdict"] for op in json.loads(done.stdout)["ops"]] == ["match", "fault"]
    assert done.returncode == 1
    assert "toy_adump:explain raised KeyError('x')" in done.stderr
