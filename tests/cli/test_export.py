from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch

import adump
from tests.support.dumps import info, normal, write

X = np.asfortranarray(normal(0, 700, 900)).astype(">f4")
HALF = normal(1, 3).astype(ml_dtypes.bfloat16)
TENSORS = {
    "0__etc_a.input0": X,
    "0__etc_a.output0": HALF,
    "1_b.input0": np.array(3),
    "1_b.output0": np.empty((0, 2), bool),
}


@pytest.fixture(autouse=True)
def dump(isolated):
    first, half, scalar, empty = TENSORS.values()
    write("a.h5", info("../etc/a", [first], [half]), info("b", [scalar], [empty]))


def from_h5(path):
    with h5py.File(path) as file:
        return {f"{op}.{name}": data[()] for op in file for name, data in file[op].items()}


@pytest.mark.parametrize(
    ("output", "load"),
    [
        ("out.NPZ", np.load),
        ("out.h5", from_h5),
        ("out", lambda path: {file.stem: np.load(file) for file in Path(path).iterdir()}),
        (
            "out.safetensors",
            lambda p: {k: v.double() for k, v in safetensors.torch.load_file(p).items()},
        ),
    ],
)
def test_other_tools_read_what_is_exported(cli, output, load):
    assert cli("export", "a.h5", "-o", output).code == 0
    found = load(output)
    assert set(found) == set(TENSORS)
    for key, array in TENSORS.items():
        assert np.array_equal(found[key], array.astype("f8"))
    assert "already exists" in cli("export", "a.h5", "-o", output).err
    assert cli("export", "a.h5", "-o", output, "--overwrite").code == 0


def test_raw_files(cli):
    assert cli("export", "a.h5", "-o", "x.bin", "--op", 0, "--tensor", "input0").code == 0
    assert Path("x.bin").read_bytes() == X.astype("<f4").tobytes("C")
    assert cli("export", "a.h5", "-o", "raw", "--format", "bin").code == 0
    assert Path("raw/0__etc_a.output0.bfloat16.3.bin").read_bytes() == HALF.tobytes()
    assert "--tensor" in cli("export", "a.h5", "-o", "all.npy").err


@pytest.mark.parametrize("command", ["convert", "export", "recover"])
def test_the_source_is_never_the_output(cli, command):
    before = Path("a.h5").read_bytes()
    Path("link.h5").symlink_to("a.h5")
    for output in ("a.h5", "link.h5"):
        assert "is also being read" in cli(command, "a.h5", "-o", output, "--overwrite").err
    assert Path("a.h5").read_bytes() == before


def test_a_case_is_small_and_still_shows_its_fault(cli):
    x, c = normal(0, 2, 2, 50, dtype="c8"), normal(1, 2, 12, 2, dtype="c8")
    write(
        "run.h5",
        info("big", [X]),
        info("bad", [x, c], [c.conj() @ x], "InterpByCoeff", task=(0, 7, 1)),
    )
    for word in ("bad", "1", "1-1"):
        assert cli("convert", "run.h5", "--op", word, "-o", "case.h5", "--overwrite").code == 0
        assert Path("case.h5").stat().st_size < 60_000
        fault = adump.diff("case.h5").first_fault
        assert (fault.index, fault.task.task_id) == (0, 7)
        assert fault.diagnosis.text == "the coefficient is conjugated"
    assert cli("convert", "run.h5", "--op", "0-5", "-o", "none.h5").code == 2
    assert {path.name for path in Path().iterdir()} == {"a.h5", "run.h5", "case.h5"}
