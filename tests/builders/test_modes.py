import contextlib
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import adump
from tests.support.dumps import info, put, verdicts, write


@adump.record("Add")
def add(x, amount):
    if amount is None:
        x[:] = -1
        raise ValueError("no amount")
    return x + amount


def test_statistics_and_digests_only():
    x = np.array([3.0, -4.0, 0.0, np.nan, -np.inf] * 100_000)
    write("full.h5", info(inputs=[x]))
    tensor = adump.open(write("a.h5", info(inputs=[x]), mode="statistics")).ops[0].inputs[0]
    found = tensor.statistics()
    assert (found.min, found.max, found.nan, found.neginf, found.zeros) == (-4, 3, *[100_000] * 3)
    assert (found.mean, found.norm) == pytest.approx((-1 / 3, 5 * 100_000**0.5))
    assert tensor.digest == adump.open("full.h5").ops[0].inputs[0].digest
    assert Path("a.h5").stat().st_size < 50_000
    with pytest.raises(adump.AdumpError, match="input 0 has no data"):
        tensor.numpy()


def test_exceptions_only():
    with adump.capture("a.h5", mode="exceptions"):
        add(np.ones(1), 1)
        with contextlib.suppress(ValueError):
            add(np.ones(2), None)
        add(np.ones(3), 1)
    (op,) = adump.open("a.h5").ops
    assert (op.status, op.inputs[0].size) == ("failed", 2)
    assert "read after the kernel ran" in op.notes[0]


@pytest.mark.parametrize("trouble", [None, np.nan, np.inf])
def test_the_flight_recorder_writes_the_last_operators_as_they_were(trouble):
    x = np.zeros(2)
    with adump.capture("a.h5", last=4):
        for _ in range(20):
            x[:] = add(x, 1)  # one buffer throughout
        assert len(adump.open("a.h5").ops) == 0
        with contextlib.suppress(ValueError):
            x = add(x, trouble)
        assert [op.inputs[0][0] for op in adump.open("a.h5").ops] == [17, 18, 19, 20]
        for _ in range(5):
            add(x, 1)  # these only pass it on
    ops = adump.open("a.h5").ops
    assert [op.status for op in ops] == ["ok"] * 3 + ["ok" if trouble else "failed"]
    assert [op.outputs[0][0] for op in ops[:3]] == [18, 19, 20]


def test_a_mask_does_not_use_up_the_flight_recorder():
    with adump.capture("a.h5", last=1) as recorder:
        for _ in range(3):
            put(recorder, "mask", [], [np.array([-np.inf])])
        put(recorder, "softmax", [np.array([-np.inf])], [np.array([np.nan])])
    assert [op.name for op in adump.open("a.h5").ops] == ["mask", "softmax"]


def test_the_flight_recorder_keeps_enclosing_operators():
    with adump.capture("a.h5", last=2) as recorder, recorder.op(info("layer")):
        [add(np.ones(1), amount) for amount in (1, 2, 3, np.nan)]
    ops = adump.open("a.h5").ops
    assert [(op.name, op.status, op.parent) for op in ops] == [
        ("layer", "ok", None),
        *[("add", "ok", 0)] * 2,
    ]


def test_the_flight_recorder_stays_within_its_memory():
    with adump.capture("a.h5", last=1000, memory=4_500_000):
        tracemalloc.start()
        for n in range(50):
            add(np.full(125_000, float(n)), 1)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        add(np.zeros(1_000_000), 1)
        add(np.zeros(2_000_000), np.nan)
    assert held < 4_600_000
    *kept, large, last = adump.open("a.h5").ops
    assert [op.inputs[0][0] for op in kept] == [48, 49]
    assert "memory cap" in large.inputs[0].note
    assert last.inputs[0].has_data
    assert "read after the kernel ran" in last.notes[0]


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", ">f8", "c8", "i1", "i4", ml_dtypes.bfloat16, ml_dtypes.complex32]
)
def test_poison_proves_what_was_never_written_with_no_reference(dtype):
    @adump.record("Copy")
    def copy(x, rows, out):
        out[:rows] = x[:rows]

    x = np.zeros((8, 20), dtype)  # so that the zeros of an unwritten buffer would look right
    with adump.capture("a.h5", poison=True):
        copy(x, 8, np.zeros_like(x))
        copy(x, 5, np.zeros_like(x))
    for result in (adump.diff("a.h5"), adump.diff("a.h5", "a.h5")):
        assert verdicts(result)[1:] == ["fault"]
        assert result.first_fault.index == 1
        assert result.first_fault.results[0].comparison.mismatched == 60
        assert result.first_fault.diagnosis.text == "never written: these elements hold the poison"
        assert result.first_fault.diagnosis.where.startswith("axis 0 at 5..7")


def test_poison_spares_inputs_and_fills_workspaces():
    x, workspace = np.ones(4), np.zeros(4, np.uint8)
    builder = adump.OperatorInfoBuilder("T", "n").tensor(x, 0).tensor(x[:2], 1).tensor(workspace, 2)
    write("a.h5", builder.build(), poison=True)
    assert x.tolist() == [1] * 4
    assert np.isnan([*workspace.view("f4"), *workspace.view("f2")]).all()


def test_poison_that_is_passed_on_blames_only_the_first():
    first, second = np.zeros(4), np.zeros(4)
    with adump.capture("a.h5", poison=True) as recorder:
        put(recorder, "lazy", [], [first])
        with recorder.op(info("copy", [first], [second])):
            second[:] = first
    assert verdicts(adump.diff("a.h5")) == ["fault", "unchecked"]
