"""Files from outside this project, where they are at hand."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.storage.verify import find_damage

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample dumps are not here")


def test_a_dump_from_mindspores_tests():
    (op,) = adump.open(SAMPLES / "cann-add").ops
    assert (op.name, op.task.task_id, op.task.stream_id) == ("Default/Add-op0", 2, 7)
    (output,) = op.outputs
    np.testing.assert_array_equal(output, np.float16([65504, 65504]), strict=True)


def test_a_tree_whose_headers_protoc_encoded():
    dump = adump.open(SAMPLES / "cann-synthetic" / "dump")
    found = {
        f"{op.name}:{t.type.word}:{t.index}": t for op in dump.ops for t in op.inputs + op.outputs
    }
    with np.load(SAMPLES / "cann-synthetic" / "expected.npz") as expected:
        assert found.keys() == set(expected)
        for key, array in expected.items():
            values = found[key].numpy()
            narrow = values.dtype.name.startswith(("bfloat", "float8"))
            np.testing.assert_array_equal(
                values.astype("f4") if narrow else values, array, strict=True
            )
    assert adump.diff(dump).ops[5].verdict == "match"


@pytest.mark.parametrize(
    ("folder", "operators", "tensors"),
    [
        ("msprobe-resnet50", {0: 760, 1: 760}, {0: 2071, 1: 2071}),
        ("msprobe-fixtures/mindspore_data", {0: 13}, {0: 32}),
        ("msprobe-fixtures/pytorch_data", {0: 12}, {0: 39}),
        ("mindspore-statistic", {0: 5}, {0: 15}),
    ],
)
def test_counts_in_each_step(folder, operators, tensors):
    dump = adump.open(SAMPLES / folder)
    assert Counter(op.step for op in dump.ops) == operators
    assert Counter(op.step for op in dump.ops for _ in op.tensors) == tensors
    assert find_damage(dump) == []
