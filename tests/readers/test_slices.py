"""The FFTS+ slices of one operator."""

import json

import numpy as np
import pytest

import adump
from tests.support.cann import TIME, tensor, write

X = np.arange(20, dtype=np.float32).reshape(4, 5)
BIAS = np.float32([7])
CUTS = [(0, 2), (2, 4), (4, 5)]


def write_slices(entry, run=0, name="add", **parts):
    """Three slices of X + BIAS along its last axis, which finish in reverse order."""
    paths = []
    for thread, (low, high) in enumerate(CUTS):
        part, time = X[:, low:high] + run, TIME + 10 * run - thread
        inputs, outputs = entry(part, part + BIAS, [(0, 4), (low, high)])
        own = name.format(thread)
        path = f"dump/Add.{own}.2.7.{time}.4.{thread + 8}.{thread * (own == name)}.0"
        paths.append(write(path, [inputs, BIAS], [outputs], name=own, **parts))
    return paths


def by_ranges(part, result, ranges):
    return part, tensor(result, ranges=ranges)


def with_the_whole_shape(part, result, ranges):
    return tensor(part, shape=X.shape), tensor(result, shape=X.shape)


def bare(part, result, ranges):
    return part, result


def attribute(**facts):
    return {"attrs": {"_sgt_json_info": json.dumps({"slice_instance_num": 3, **facts})}}


SPANS = [[{"lower": 0, "higher": 4}, {"lower": low, "higher": high}] for low, high in CUTS]
AUTOMATIC = attribute(
    threadMode=1,
    input_tensor_slice=[[span, [{"lower": 0, "higher": 1}]] for span in SPANS],
    output_tensor_slice=[[span] for span in SPANS],
)
MANUAL = attribute(threadMode=0, inputCutList=[[1, 3], [1]], outputCutList=[[1, 3]])
WAYS = {
    "ranges": (by_ranges, {}),
    "automatic": (with_the_whole_shape, AUTOMATIC),
    "manual": (bare, {"name": "add_lxslice{}", **MANUAL}),
    "unsaid": (bare, {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_slices_are_joined(way):
    entry, parts = WAYS[way]
    for run in (0, 1):
        write_slices(entry, run, **parts)
    ops = adump.open("dump").ops
    assert [(op.name, op.damage, op.attrs) for op in ops] == [("add", "", {})] * 2
    for run, op in enumerate(ops):
        for found, expected in zip(op.tensors, (X + run, BIAS, X + run + BIAS), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(ops[0].inputs[0][1:3, 3:], X[1:3, 3:])
    assert ("assumed" in ops[0].outputs[0].note) == (way == "unsaid")


@pytest.mark.parametrize(
    ("way", "missing"), [("ranges", 1), ("automatic", 2), ("manual", 2), ("unsaid", 0)]
)
def test_a_missing_slice_is_damage(way, missing):
    write_slices(WAYS[way][0], **WAYS[way][1])[missing].unlink()
    (op,) = adump.open("dump").ops
    assert "FFTS+ slices" in op.damage
    assert len(op.outputs) == 2


def test_one_slice_opens_by_itself():
    (op,) = adump.open(write_slices(with_the_whole_shape, **AUTOMATIC)[1]).ops
    assert not op.damage
    np.testing.assert_array_equal(op.inputs[0], X[:, 2:4])


def test_each_slice_keeps_its_workspace():
    write_slices(by_ranges, workspaces=[b"work"])
    found = [(t.index, t.name) for t in adump.open("dump").ops[0].workspaces]
    assert found == [(at, f"workspace0 of slice {at}") for at in range(3)]
