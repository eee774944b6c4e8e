import numpy as np
import pytest

import adump
from adump.kernels import interp_with_coeff, interp_workspace_size, linear_coefficients
from adump.runtime import CountBatch, ExecConfig, Executor, Graph, Message, TimeBatch
from tests.support.graphs import boom, captured, double, plus, single


def test_nodes_become_operators_with_ids_priorities_and_offsets():
    def split(a, b, workspace, scale):
        return a * scale, b * scale

    graph = single()
    options = {"outputs": 2, "workspace": 16, "attrs": {"scale": 3}, "type": "Split"}
    graph.add("s", split, ["x", "y"], priority=-4, stream=2, **options)
    graph.add("t", double, "s:1", priority=1)
    with adump.capture("run.h5"):
        for _ in range(2):
            Executor(graph, device_id=3).run({"x": np.arange(2.0)})
    with adump.open("run.h5") as dump:
        tasks = [(op.task.device_id, op.task.stream_id, op.task.task_id) for op in dump.ops]
        assert tasks == [(3, 0, 0), (3, 2, 0), (3, 0, 1), (3, 0, 2), (3, 2, 1), (3, 0, 3)]
        op = dump.ops[1]
        assert (op.type, op.name, op.attrs, op.context["priority"]) == (
            "Split",
            "s",
            {"scale": 3},
            -4,
        )
        assert [tensor.args_offset for tensor in op.tensors] == [0, 1, 2, 3, 4]
        assert [tensor.name for tensor in op.inputs] == ["a", "b"]
        assert [tensor.numpy().tolist() for tensor in op.outputs] == [[0, 3], [0, 6]]
        assert op.call_site.function == "split"
        assert dump.ops[2].context["edges"] == [[0, "s", 1]]


@pytest.mark.parametrize("mode", ["full", "exceptions", "flight"])
def test_a_failure_is_recorded_with_its_inputs_and_stops_its_dependents(mode):
    graph = single()
    graph.add("bad", boom, "y", priority=0, stream=4)
    graph.add("dependent", double, "bad", priority=0)
    with captured(graph, mode=mode) as dump:
        op = dump.ops[-1]
        assert (op.name, op.status, op.exception.task) == ("bad", "failed", op.task)
        assert (op.exception.type, op.exception.message) == ("ValueError", "boom")
        assert "in boom" in op.exception.traceback
        assert op.inputs[0].numpy().tolist() == [0, 2, 4]
        assert not dump.problems


def test_a_late_device_exception_finds_its_node():
    with adump.capture("run.h5") as recorder:
        Executor(single(stream=2)).run({"x": np.ones(2)})
        assert recorder.report_exception(0, 0, 2, 507015)
    with adump.open("run.h5") as dump:
        assert [(op.name, op.status) for op in dump.ops] == [("y", "failed")]


@pytest.mark.parametrize("config", [None, ExecConfig(event_sync_timeout=60_000)])
def test_a_kernel_that_records_itself_is_one_operator(config):
    @adump.record("Halve", precision="float16")
    def halve(x):
        return x / 2

    graph = Graph()
    inputs = [graph.input("x"), graph.input("c")]
    graph.add("interp", interp_with_coeff, inputs, workspace=interp_workspace_size, priority=0)
    graph.add("half", halve, "interp", priority=0)
    graph.add("outer", lambda x: halve(x) + 1, "half", type="Outer", priority=0)
    values = {"x": np.ones((1, 2, 4), "c8"), "c": linear_coefficients([2, 11])}
    with captured(graph, values, config=config) as dump:
        found = [(op.type, op.parent) for op in dump.ops]
        assert found == [("InterpByCoeff", None), ("Halve", None), ("Outer", None), ("Halve", 2)]
        assert dump.ops[1].precision == "float16"
        assert dump.ops[0].outputs[0].axes == ("batch", "symbol", "subcarrier")
    assert adump.diff("run.h5").ops[0].verdict == "match"


def test_an_output_that_is_passed_in_is_recorded_once():
    graph = Graph()
    inputs = [graph.input("x"), graph.input("buffer")]
    graph.add("y", lambda x, out: np.negative(x, out), inputs, priority=0)
    with captured(graph, {"x": np.ones(2), "buffer": np.zeros(2)}) as dump:
        op = dump.ops[0]
        assert (len(op.inputs), [t.numpy().tolist() for t in op.outputs]) == (1, [[-1, -1]])


def streamed(graph, messages, path="run.h5"):
    with adump.capture(path):
        list(Executor(graph).stream(messages))
    return path


def test_all_count_batch_fields_are_stored_and_shown(cli):
    streamed(single(batch=CountBatch(3, 2, 500, padding=True)), [1.0, 2.0])
    stored = {"batch_size": 3, "slide_stride": 2, "timeout": 500, "dim": 0, "flag": 0}
    stored |= {"padding": True, "drop_remainder": False}
    stored = {f"_count_batch_{name}": value for name, value in stored.items()}
    with adump.open("run.h5") as dump:
        assert dump.ops[0].inputs[0].attrs == stored
    shown = cli("show", "run.h5", 0).out
    assert all(name in shown for name in stored)


def test_all_time_batch_fields_are_stored_and_rows_map_to_messages():
    messages = [Message(np.ones((5, 2)), 0, 2, id=17), Message(np.ones((5, 1)), 2, 5, id=18)]
    stored = {"window": 5, "time_interval": 0, "timeout": 0, "dim": 1, "flag": 0}
    stored |= {"padding": False, "drop_remainder": True}
    graph = single(batch=TimeBatch(5, batch_dim=1, drop_remainder=True))
    with adump.open(streamed(graph, messages)) as dump:
        op = dump.ops[0]
        assert op.inputs[0].attrs == {f"_time_batch_{k}": value for k, value in stored.items()}
        assert (op.outputs[0].batch.messages, op.outputs[0].batch.axis) == ((17, 17, 18), 1)


def spoiling(row):
    """A pipeline whose second node is wrong in one row, over messages 14 to 19 in fours."""

    def kernel(x):
        return x + 9 * (np.arange(4) == row)[:, None]

    graph = single(batch=CountBatch(4, padding=True))
    graph.add("z", kernel, "y", priority=0)
    graph.add("w", plus, ["z", "x"], priority=0)
    messages = [Message(np.full(3, float(n)), id=n) for n in range(14, 20)]
    return streamed(graph, messages, f"{row}.h5")


def test_a_diff_names_the_message_and_leaves_padding_out(cli):
    good, bad = spoiling(None), spoiling(3)
    verdicts = [op.verdict for op in adump.diff(bad, good).ops]
    assert verdicts == ["match", "fault", "inherited", "match", "match", "match"]
    assert "batch row 3 is message 17" in cli("diff", bad, good).out


@pytest.mark.parametrize(
    ("kernel", "width", "batched", "carried"),
    [
        (double, 3, None, True),
        (double, 3, False, False),
        (np.transpose, 3, None, False),
        (np.transpose, 4, None, False),
        (lambda x: x.sum(axis=0), 4, None, False),
        (double, 4, True, True),
    ],
)
def test_padding_is_claimed_only_where_the_rows_are_surely_kept(kernel, width, batched, carried):
    graph = single(kernel, CountBatch(4, padding=True), batched=batched)
    with adump.open(streamed(graph, np.ones((2, width)))) as dump:
        assert (dump.ops[0].outputs[0].batch is not None) == carried


def test_two_runs_give_dumps_that_diff_clean():
    graph = single(batch=CountBatch(3, 2, padding=True))
    graph.add("positive", lambda x: x.sum() > 0, "y", priority=0)
    graph.switch("switch", "positive", ["exp", "sin"], priority=0)
    graph.add("exp", np.exp, "y", priority=1, stream=1)
    graph.add("sin", np.sin, "y", priority=1, stream=2)
    graph.merge("merge", ["exp", "sin"], priority=1)
    messages = np.random.default_rng(0).normal(size=(20, 5))
    result = adump.diff(
        *(streamed(graph, messages, path) for path in ("a.h5", "b.h5")), strict=True
    )
    assert result.passed
    assert {op.name for op in result.ops} == set(graph.nodes)
    with adump.open("a.h5") as one, adump.open("b.h5") as other:
        assert [(op.step, op.task) for op in one.ops] == [(op.step, op.task) for op in other.ops]
        assert [op.step for op in one.ops if op.name == "merge"] == list(range(10))
