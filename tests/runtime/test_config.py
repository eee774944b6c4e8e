import ctypes
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import adump
from adump import AdumpError
from adump.runtime import ExecConfig, Executor, Graph, NodeError
from tests.support.graphs import captured, double, single

NAMES = [
    "stream_sync_timeout",
    "event_sync_timeout",
    "workspace",
    "workspace_size",
    "mpam_id",
    "aic_qos",
    "aic_ost",
    "mec_time_threshold",
]


def test_a_new_config_is_empty_and_waits_for_ever():
    assert [getattr(ExecConfig(), name) for name in NAMES] == [-1, -1, None, 0, 0, 0, 0, 0]


def test_options_are_set_by_keyword_name_or_id_and_stored_in_the_dump():
    values = [9000, 8000, bytearray(64), 32, 4, 5, 6, 2**64 - 1]
    by_id, by_name = ExecConfig(), ExecConfig()
    for number, (name, value) in enumerate(zip(NAMES, values, strict=True)):
        by_id.set(number, value)
        by_name.set(name, value)
    by_keyword = ExecConfig(**dict(zip(NAMES, values, strict=True)))
    stored = dict(zip(NAMES, [9000, 8000, 64, 32, 4, 5, 6, 2**64 - 1], strict=True))
    assert by_id.to_dict() == by_name.to_dict() == by_keyword.to_dict() == stored
    with captured(single(), config=by_id) as dump:
        assert dump.metadata["exec_config"] == dump.ops[0].context["exec_config"] == stored


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        (8, 1, "option is 8, but must be an id from 0 to 7, or stream_sync_timeout"),
        ("qos", 1, "option is 'qos'"),
        (True, 1, "option is True"),
        (0, None, "stream_sync_timeout is None, but must be -1"),
        (0, 2**31, "stream_sync_timeout is 2147483648, but .* to 2147483647"),
        (1, -2, "event_sync_timeout is -2"),
        (1, 0, "event_sync_timeout is 0"),
        (1, 1.5, "event_sync_timeout is 1.5"),
        (2, None, "workspace is None, but must be a writable, contiguous buffer"),
        (2, b"read-only", "workspace is 'bytes'"),
        (2, 4096, "workspace is 4096"),
        (2, np.zeros(64)[::2], "workspace is 'ndarray'"),
        (2, np.zeros(64, object), "workspace is 'ndarray'"),
        (2, bytearray(4), "workspace_size is 8, but must be at most the workspace's 4 bytes"),
        (3, 17, "workspace_size is 17, but must be at most"),
        (4, -1, "mpam_id is -1, but must be an integer from 0 to 18446744073709551615"),
        (5, 2**64, "aic_qos is 18446744073709551616"),
        (6, True, "aic_ost is True"),
        (7, "3", "mec_time_threshold is '3'"),
    ],
)
def test_a_bad_option_is_refused_and_changes_nothing(option, value, words):
    config = ExecConfig(workspace=bytearray(16), workspace_size=8)
    before = config.to_dict()
    with pytest.raises(AdumpError, match=words) as caught:
        config.set(option, value)
    assert (caught.value.code, config.to_dict()) == (100000, before)


def test_keywords_and_assignments_are_checked_too():
    with pytest.raises(AdumpError, match="option is 'timeout'"):
        ExecConfig(timeout=3)
    with pytest.raises(AdumpError, match="aic_qos is -1"):
        ExecConfig().aic_qos = -1


def writing(count):
    """A kernel that writes `count` bytes through a raw pointer, as compiled code would."""

    def kernel(x, workspace):
        ctypes.memset(workspace.ctypes.data, 0, count)
        return workspace.nbytes

    return kernel


def test_a_kernel_gets_the_callers_workspace_and_nothing_else_of_it_changes():
    memory = np.full(25, 7, np.int32)
    result = Executor(single(writing(40), workspace=40), ExecConfig(workspace=memory)).run({"x": 0})
    assert result["y"] == 40
    assert memory.tolist() == [0] * 10 + [7] * 15


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workspace": bytearray(39)}, "workspace_size is 39, but must be at least 40 bytes for"),
        ({"workspace": bytearray(99), "workspace_size": 8}, "workspace_size is 8, but"),
        ({"workspace_size": 99}, "workspace is None, but must be a buffer"),
    ],
)
def test_too_small_a_workspace_is_refused_before_anything_runs(options, words):
    graph, ran = single(writing(0), workspace=40), []
    graph.add("first", ran.append, "x", priority=-1)
    with pytest.raises(AdumpError, match=words) as caught:
        Executor(graph, ExecConfig(**options)).run({"x": 0})
    assert (caught.value.code, ran) == (100000, [])


def test_a_size_that_depends_on_the_inputs_is_checked_before_the_launch():
    memory = bytearray(b"\1" * 16)
    graph = single(writing(1), workspace=lambda x: x.nbytes)
    with captured(graph, config=ExecConfig(workspace=memory)) as dump:
        assert dump.ops[0].exception.return_code == 100000
        assert "at least 24 bytes" in dump.ops[0].exception.message
    assert memory == b"\1" * 16


@pytest.mark.parametrize("buffer", [None, bytearray(100)])
def test_guard_bytes_expose_an_overrun_of_one_byte(buffer):
    with captured(single(writing(41), workspace=40), config=ExecConfig(workspace=buffer)) as dump:
        op = dump.ops[0]
        assert (op.status, op.exception.return_code) == ("failed", 507053)
        assert "overran its workspace of 40 bytes: it changed 1 of" in op.exception.message
        assert op.workspaces[0].numpy().shape == (40,)


def test_the_dump_says_when_there_was_no_room_for_guard_bytes():
    config = ExecConfig(workspace=bytearray(40))
    with captured(single(writing(40), workspace=40), config=config) as dump:
        assert dump.ops[0].status == "ok"
        assert "no room for guard bytes" in dump.ops[0].notes[0]


def test_each_stream_has_a_workspace_of_its_own_from_the_allocator():
    graph, made = Graph(), []
    for name, stream in [("a", 0), ("b", 1), ("c", 0)]:
        graph.add(name, lambda workspace: workspace, stream=stream, workspace=8, priority=0)
    result = Executor(graph, allocator=lambda n: made.append(np.zeros(n, "u1")) or made[-1]).run()
    shared = [[np.shares_memory(result[name], memory) for memory in made] for name in "abc"]
    assert shared == [[True, False], [False, True], [True, False]]


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda x: released.wait()
    released.set()


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"stream_sync_timeout": 30}, 507046),
        ({"event_sync_timeout": 30}, 507047),
        ({"stream_sync_timeout": 60_000, "event_sync_timeout": 30}, 507047),
        ({"stream_sync_timeout": 30, "event_sync_timeout": 60_000}, 507046),
    ],
)
def test_a_timeout_records_a_hung_kernel_and_ends_the_run(hang, options, code):
    graph = single(hang)
    graph.add("queued", double, "x", priority=1)
    with adump.capture("run.h5"), pytest.raises(NodeError, match="_sync_timeout=30 ms") as caught:
        Executor(graph, ExecConfig(**options)).run({"x": np.arange(3)})
    assert (caught.value.code, caught.value.result.skipped) == (code, ["queued"])
    with adump.open("run.h5") as dump:
        (op,) = dump.ops
        assert (op.status, op.exception.return_code) == ("failed", code)
        assert op.inputs[0].numpy().tolist() == [0, 1, 2]


def test_the_stream_timeout_covers_all_kernels_of_a_stream():
    graph = Graph()
    for number in range(20):
        graph.add(f"n{number}", lambda: time.sleep(0.02), priority=0)
    with pytest.raises(NodeError, match="stream 0 did not finish"):
        Executor(graph, ExecConfig(stream_sync_timeout=100)).run()


def test_a_kernels_own_timeout_error_is_no_sync_timeout():
    def kernel(x):
        raise TimeoutError("its own")

    with pytest.raises(NodeError, match="TimeoutError: its own") as caught:
        Executor(single(kernel), ExecConfig(event_sync_timeout=60_000)).run({"x": 1})
    assert caught.value.code == 507011


def test_the_process_exits_while_a_kernel_still_hangs():
    script = """
import threading
from adump.runtime import *
graph = Graph()
graph.add("hung", threading.Event().wait, priority=0)
print(Executor(graph, ExecConfig(stream_sync_timeout=20)).run(check=False).failed["hung"].code)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"507046\n", b"")
