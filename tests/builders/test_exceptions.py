import struct
import threading
import weakref

import numpy as np
import pytest

import adump
from adump import OperatorInfoBuilder, TensorType
from adump.builders.exception_registry import ExceptionRegistry
from adump.builders.launch import Launch
from adump.model.records import Task
from tests.support.dumps import info, put


@pytest.mark.parametrize("how", ["register", "full", "exceptions", "flight"])
def test_a_late_report_from_another_thread(cli, how):
    args, workspace = bytearray(struct.pack("<3Q", 0x1000, 0x2000, 7)), np.zeros(4, np.uint8)
    launch = (
        OperatorInfoBuilder("MatMul", "fc")
        .task(0, 7, 1)
        .tensor(np.arange(3.0), TensorType.INPUT)
        .tensor(np.ones(2), TensorType.OUTPUT)
        .tensor(workspace, TensorType.WORKSPACE)
        .device_info("args before execute", args)
        .build()
    )
    with adump.capture("a.h5", mode=None if how == "register" else how) as recorder:
        if how == "register":
            recorder.register(launch)
        else:
            with recorder.op(launch):
                pass
        del launch
        recorder.register(info("other", task=(0, 8, 1)))
        args[8:16], workspace[:] = bytes(8), 9
        thread = threading.Thread(target=recorder.report_exception, args=(0, 7, 1, 507015))
        thread.start()
        thread.join()
    (op,) = adump.open("a.h5").ops
    assert (op.name, op.status, op.exception.kind) == ("fc", "failed", "AICORE")
    assert [t.numpy().tolist() for t in op.tensors] == [[0, 1, 2], [1, 1], [9] * 4]
    shown = cli("show", "a.h5", "fc").out
    assert "AI Core exception (507015)" in shown
    assert "slot 1: 0000000000002000 became 0000000000000000" in shown
    assert adump.diff("a.h5").first_fault.verdict == "failed"


def test_ffts_plus_is_found_by_context_and_not_by_thread(cli):
    with adump.capture("a.h5") as recorder:
        for context in (1, 2):
            put(recorder, f"context{context}", task=(0, 7, 1, context))
        assert recorder.report_exception(
            0, 7, 1, 507049, context_id=1, thread_id=30, args_after=b"x"
        )
        assert not recorder.report_exception(0, 7, 1, 507014, message="stalled")
    first, second, unknown = adump.open("a.h5").ops
    assert (first.exception.kind, first.exception.thread_id, second.status) == (
        "FFTS_PLUS",
        30,
        "ok",
    )
    assert first.device_infos[0].data == b"x"
    assert (unknown.status, str(unknown.exception)) == (
        "failed",
        "AI Core timeout (507014): stalled",
    )
    assert (
        "FFTS_PLUS on device 0, stream 1, task 7, context 1, thread 30"
        in cli("show", "a.h5", 0).out
    )


def test_the_newest_of_reused_ids_is_taken_and_no_report_is_lost():
    with adump.capture("a.h5") as recorder:
        for name, aging in (("old", True), ("resident", False), ("new", True)):
            recorder.register(info(name, task=(0, 1, 0), aging=aging))
        recorder.report_exception(0, 1, 0, 507015)
        recorder.report_exception(0, 1, 0, 507016)
    first, second = adump.open("a.h5").ops
    assert (first.name, first.notes[0][:9]) == ("new", "2 earlier")
    assert [op.exception.return_code for op in (first, second)] == [507015, 507016]


def test_a_report_during_the_kernel_outlasts_its_return():
    with adump.capture("a.h5") as recorder, recorder.op(info(task=(0, 1, 0))):
        recorder.report_exception(0, 1, 0, 507046)
    assert [op.status for op in adump.open("a.h5").ops] == ["failed"]


def test_aging_entries_leave_in_turn_and_resident_ones_when_cleared():
    registry = ExceptionRegistry(memory=0)
    aging, resident = (Launch(None, info(aging=flag), None) for flag in (True, False))
    for stream in (1, 2):
        registry.add(resident, Task(0, 0, stream))
    for task in range(209_716):
        registry.add(aging, Task(0, task, 0))
    registry.clear(0, 2)
    tasks = Task(0, 0, 0), Task(0, 1, 0), Task(0, 0, 1), Task(0, 0, 2)
    assert [registry.find(task)[0] is not None for task in tasks] == [False, True, True, False]


@pytest.mark.parametrize("aging", [True, False])
def test_old_tensors_are_let_go_but_dumped_while_the_program_has_them(aging):
    weight, watched = np.ones(3), []
    with adump.capture("a.h5", mode="exceptions", memory=3_000_000) as recorder:
        for task in range(40):
            x = np.zeros(125_000)
            watched.append(weakref.ref(x))
            put(recorder, f"op{task}", [x[:5], weight], task=(0, task, 0), aging=aging)
        assert sum(ref() is not None for ref in watched) == 2
        recorder.report_exception(0, 0, 0)
    freed, kept = adump.open("a.h5").ops[0].inputs
    assert (freed.shape, freed.has_data, kept.numpy().tolist()) == ((5,), False, [1] * 3)
    assert "freed" in freed.note


def test_a_full_capture_keeps_no_tensor_alive():
    with adump.capture("a.h5") as recorder:
        watched = weakref.ref(x := np.ones(3))
        put(recorder, "op", [x], task=(0, 1, 0))
        del x
        assert watched() is None
