import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.model.values import Opaque
from tests.support.dumps import info, put, write


@adump.record("Scale")
def scale(x, factor=2.0):
    return x * factor


def test_a_call_is_recorded_with_its_circumstances():
    assert scale(np.ones(1)).tolist() == [2]  # outside a capture
    before = time.time_ns()
    with adump.capture("a.h5", rank=3):
        adump.step(7)
        line = inspect.currentframe().f_lineno + 1
        scale(np.ones(2), factor=3)
        adump.step()
        scale(np.ones(2))
    dump = adump.open("a.h5")
    first, second = dump.ops
    assert (first.type, first.name, first.status) == ("Scale", "scale", "ok")
    assert [(op.step, op.attrs) for op in dump.ops] == [(7, {"factor": 3}), (8, {"factor": 2.0})]
    assert (first.inputs[0].name, first.outputs[0].numpy().tolist()) == ("x", [3, 3])
    assert (first.call_site.file, first.call_site.line) == (__file__, line)
    assert before <= first.start_ns <= first.end_ns <= second.start_ns <= time.time_ns()
    assert (dump.metadata["host"], dump.metadata["rank"]) == (os.uname().nodename, 3)
    assert dump.metadata["versions"]["numpy"] == np.__version__


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_kernel_that_works_in_place_cannot_spoil_its_inputs(size):
    @adump.record
    def add_to(x, y):
        x += y

    with adump.capture("a.h5"):
        add_to(np.zeros(size), np.ones(size))
    x, y = adump.open("a.h5").ops[0].inputs
    assert (x.numpy().max(), x.after.numpy().min(), y.after) == (0, 1, None)


def test_outputs_by_parameter_and_by_result():
    @adump.record("K", outputs="y")
    def kernel(xs, y, workspace, *more, **options):
        y[:] = 5
        return y.reshape(1, 2), {"extra": np.ones(3)}, 0

    with adump.capture("a.h5"):
        kernel([np.ones(1), np.ones(4)], np.zeros(2), np.zeros(6), np.ones(5), flag=True)
        adump.record("Sum")(np.sum)(np.ones(4))
    op, total = adump.open("a.h5").ops
    sizes = [[t.size for t in side] for side in (op.inputs, op.outputs, op.workspaces)]
    assert (sizes, op.attrs) == ([[1, 4, 5], [2, 3], [6]], {"flag": True})
    assert (op.outputs[0].numpy()[0], total.outputs[0].numpy()) == (5, 4)


def test_an_output_declared_first_may_be_replaced_inside():
    builder = adump.OperatorInfoBuilder("K", "k").tensor(np.zeros(2), 1).tensor(x := np.ones(2), 0)
    with adump.capture("a.h5") as recorder, recorder.op(builder.build()) as launch:
        launch.tensors = launch.tensors[1:]  # as PyTorch's capture does with `out`
        launch.output(x * 2)
        x += 5
    (op,) = adump.open("a.h5").ops
    assert (op.inputs[0].after[0], op.outputs[0][0]) == (6, 2)


def test_a_misspelt_output_is_refused():
    with pytest.raises(adump.AdumpError, match="outputs is 'z'"):
        adump.record("K", outputs="z")(lambda x, y: None)


@pytest.mark.parametrize("error", [ValueError("bad \0 \udcff"), KeyboardInterrupt()])
def test_an_exception_is_recorded_and_goes_on_unchanged(error):
    @adump.record("Inner")
    def inner(x):
        raise error

    with pytest.raises(type(error)) as caught, adump.capture("a.h5"):
        adump.record("Outer")(lambda x: inner(scale(x)))(np.ones(1))
    assert caught.value is error
    ops = adump.open("a.h5").ops
    assert [(op.status, op.parent) for op in ops] == [("failed", None), ("ok", 0), ("failed", 0)]
    assert (ops[2].exception.type, ops[2].exception.message) == (type(error).__name__, str(error))
    assert "raise error" in ops[2].exception.traceback
    assert adump.diff("a.h5").first_fault.type == "Inner"


def test_what_cannot_be_stored_is_noted():
    loop = []
    loop.append(loop)
    with adump.capture("a.h5"):
        adump.record("K")(lambda *a: None)(np.array(["a"]), open, loop, np.ones(1))
        adump.record("K")(lambda text: None)("x" * (65 << 20))
    first, second = adump.open("a.h5").ops
    assert "not a numeric dtype" in first.inputs[0].note
    assert first.inputs[1].numpy() == 1
    assert [type(value) for value in first.attrs.values()] == [Opaque, Opaque]
    assert "'a[1]' was not stored" in first.notes[0]
    assert (second.status, "64 MiB" in second.notes[0]) == ("ok", True)


def test_an_existing_file_is_kept():
    Path("a.h5").write_text("mine")
    with pytest.raises(adump.AdumpError, match=r"a\.h5 already exists"):
        adump.capture("a.h5")
    assert Path("a.h5").read_text() == "mine"
    assert len(adump.open(write("a.h5", info(), overwrite=True)).ops) == 1


def test_threads_record_at_once():
    outer = adump.record("Outer")(lambda x: scale(x))
    with adump.capture("a.h5"), ThreadPoolExecutor(8) as pool:
        list(pool.map(outer, (np.full(1 + n % 5 * 10_000, n) for n in range(200))))
    ops = list(adump.open("a.h5").ops)
    assert sorted(op.outputs[0][0] for op in ops) == sorted([*range(0, 400, 2)] * 2)
    for op in ops:
        assert op.type == "Outer" or ops[op.parent].inputs[0].digest == op.inputs[0].digest


def test_the_innermost_capture_records():
    with adump.capture("outer.h5"):
        with adump.capture("inner.h5"):
            scale(np.ones(1))
        scale(np.ones(2))
    sizes = [[op.inputs[0].size for op in adump.open(f"{n}.h5").ops] for n in ("inner", "outer")]
    assert sizes == [[1], [2]]


def test_rank_and_pid_in_the_path(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    write("run/{rank}-{pid}.h5", info())
    write("run/{rank}{x}.h5", info(), rank=2)
    assert {path.name for path in Path("run").iterdir()} == {f"5-{os.getpid()}.h5", "2{x}.h5"}


def run_steps(**options):
    with adump.capture("a.h5", **options) as recorder:
        for step in range(25):
            put(recorder, f"layer{step % 2}/conv", [np.ones(2)], [np.zeros(3)], "Conv")
            put(recorder, "head[0]", op_type="Add")
            recorder.step()
    return adump.open("a.h5").ops


def test_filters():
    ops = run_steps(steps="0|5|10-13", names="layer1/*", types=["Conv", "Add"])
    assert [op.step for op in ops] == [5, 11, 13]
    assert len(run_steps(names="head[0]", ranks=0, overwrite=True)) == 25


@pytest.mark.parametrize(("side", "kept"), [("inputs", [True, False]), ("outputs", [False, True])])
def test_one_side_keeps_its_data(side, kept):
    tensors = run_steps(tensors=side)[0].tensors
    assert [(t.has_data, bool(t.digest)) for t in tensors] == [(flag, True) for flag in kept]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"types": "Cnov", "steps": 3}, "the filter types='Cnov' excluded all 50"),
        ({"steps": "30-40"}, "steps='30-40'"),
        ({"types": "Add", "names": "layer*"}, "names='layer.' and types='Add'"),
    ],
)
def test_an_empty_capture_names_its_filter(options, words):
    with pytest.warns(adump.AdumpWarning, match=words):
        assert len(run_steps(**options)) == 0


def test_an_excluded_rank_writes_no_file():
    with pytest.warns(adump.AdumpWarning, match="ranks='1-3'"):
        write("a.h5", info(), ranks="1-3")
    assert not Path("a.h5").exists()
    with pytest.warns(adump.AdumpWarning, match="no operator ran"):
        write("a.h5")


@pytest.mark.parametrize(
    "options",
    [{"mode": "stats"}, {"steps": "5-2"}, {"last": 0}, {"last": 3, "mode": "full"}, {"names": 3}],
)
def test_bad_options_are_refused_before_a_file_is_made(options):
    with pytest.raises(adump.AdumpError) as caught:
        adump.capture("a.h5", **options)
    assert (caught.value.code, Path("a.h5").exists()) == (100000, False)
