"""Dumps that earlier releases wrote open whole. The values are those of their making scripts."""

from dataclasses import astuple

import numpy as np
import pytest

import adump
from tests.support.dumps import ROOT

FIXTURES = ROOT / "tests/fixtures"
LARGE = (np.arange(300_000) % 7).reshape(600, 500)


@pytest.mark.parametrize(("state", "status"), [("closed", "ok"), ("crashed", "unfinished")])
def test_version_1(cli, state, status):
    path = FIXTURES / f"format-1-{state}.h5"
    dump = adump.open(path)
    first, outer, inner = dump.ops
    assert (dump.format, dump.metadata["rank"], cli("verify", path).code) == ("adump 1", 2, 0)
    assert (first.type, first.name, first.status) == ("Conv", "层/\ud800", "failed")
    assert (astuple(first.task), first.aging, first.precision) == ((1, 2, 3, 4), False, "tf32")
    assert astuple(first.exception)[:6] == (1, 2, 3, 507049, 4, 9)
    assert first.attrs == {"odd": (np.inf, 2**70, 1j, b"\xff", slice(1, 2), {1: None})}
    assert first.additional_info == {"tiling_key": "3"}
    assert [(d.address, d.length, d.data) for d in first.device_infos] == [
        (4096, 8, None),
        (0, 2, b"ab"),
    ]
    assert astuple(first.call_site) == ("kernel.py", 12, "launch", "run(x)")
    assert 0 < first.start_ns < first.end_ns
    x, half = first.inputs
    assert (x.name, x.dtype, x.axes, x.address_type, x.args_offset) == (
        "x",
        ">f4",
        ("a", "b"),
        2,
        5,
    )
    assert (x.numpy().tolist(), x.memory_strides) == ([[0, 3], [1, 4], [2, 5]], (4, 12))
    assert np.array_equal(x.after.numpy(), x.numpy() + 1)
    assert (half.dtype_name, half.numpy().tolist()) == ("bfloat16", [[1.5] * 2] * 2)
    assert np.array_equal(first.outputs[0].numpy(), LARGE[:70])
    assert first.workspaces[0].numpy().tolist() == [0, 0]
    assert (outer.status, outer.step, outer.module, outer.context) == (
        status,
        1,
        "net.fc",
        {"priority": 1},
    )
    summary, tiled = outer.inputs
    assert (summary.statistics().norm, summary.batch.messages) == (5, (17,))
    assert (summary.attrs, summary.device) == ({"k": 1}, "npu:0")
    assert (tiled.shape, tiled.numpy().ravel().tolist()) == ((1, 3, 1, 1), [0, 1, 2])
    assert (inner.parent, inner.status) == (1, "ok")


def test_version_1_compressed():
    assert np.array_equal(adump.open(FIXTURES / "format-1-compressed.h5").ops[0].inputs[0], LARGE)
