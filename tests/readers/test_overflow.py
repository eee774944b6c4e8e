import numpy as np
import pytest

import adump
from tests.support.cann import TIME, file_name, new_record, old_record, write, write_record

X = np.ones(2, np.float16)


@pytest.fixture(autouse=True)
def three_operators(isolated):
    for task, name in enumerate(("first", "second", "third"), 1):
        write(f"dump/{file_name(name, task)}", [X], [X])


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (old_record(7, 2, core=0x8), "negation of the minimum integer (AI Core, block 5"),
        (old_record(7, 2, core=0x30), "integer arithmetic overflow and floating-point overflow"),
        (old_record(7, 2, core=0x80), "a negative float converted to unsigned"),
        (old_record(7, 2, dha=1), "atomic add (DHA"),
        (old_record(7, 2, l2=1), "atomic add (L2"),
        (new_record(7, 2, 0, [0, 16, 32, 3, 4, 0x100]), "converting to float16 (AI Core, thread"),
        (new_record(7, 2, 1, [0, 16, 32, 3, 4, 0x400]), "cube accumulation overflow (AI Vector"),
        (new_record(7, 2, 0, [0, 0, 0, 3, 4, 8, 0, 0, 1], version=1), "status 0x8 0x0 0x0 0x1"),
        (new_record(7, 2, 2, [6, 1, 8]), "overflow (AI CPU, cpu 6, thread 1, status 0x8)"),
        (new_record(7, 2, 3, [1, 16, 32, 9, 1]), "source 0x10, destination 0x20, channel 9"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_record_is_put_in_words_on_the_operator_that_it_names(record, words):
    write_record("dump", record)
    ops = adump.open("dump").ops
    assert [op.status for op in ops] == ["ok", "failed", "ok"]
    assert ops[1].exception.type == "Overflow"
    assert words in ops[1].exception.message


def test_the_bits_of_a_four_word_status_are_not_guessed_at():
    write_record("dump", new_record(7, 2, 0, [0, 0, 0, 3, 4, 8, 0, 0, 0], version=1))
    assert adump.open("dump").ops[1].exception.message.startswith("overflow (AI Core")


def test_a_reused_task_id_goes_to_the_nearest_operator_in_the_same_folder():
    write(f"dump/{file_name('again', 2, time=900)}", [X])
    write(f"dump/other/{file_name('elsewhere', 2, time=901)}", [X])
    write_record("dump", old_record(7, 2, core=0x20), time=901)
    assert [op.name for op in adump.open("dump").ops if op.exception] == ["again"]


def test_the_context_tells_apart_the_parts_of_one_task():
    for context in (3, 4):
        write(f"dump/Mul.part{context}.9.7.{TIME + 50 + context}.1.{context}.0.0", [X])
    write_record("dump", new_record(7, 9, 2, [0, 0, 1], context=4))
    assert [op.name for op in adump.open("dump").ops if op.exception] == ["part4"]


def test_a_record_without_its_operator_stands_for_itself():
    path = write_record("dump", old_record(7, 44, core=0x20))
    for op in (adump.open("dump").ops[3], adump.open(path).ops[0]):
        assert op.status == "failed"
        assert "stream 7, task 44" in op.exception.message


@pytest.mark.parametrize("record", [old_record(7, 2), new_record(7, 2, 2, [0, 0, 1], valid=0)])
def test_a_clean_record_fails_nothing(record):
    write_record("dump", record)
    dump = adump.open("dump")
    assert ({op.status for op in dump.ops}, dump.problems) == ({"ok"}, [])


@pytest.mark.parametrize("record", [new_record(7, 2, 0, [1]), b"neither layout"])
def test_a_bad_record_is_a_problem(record):
    write_record("dump", record)
    (problem,) = adump.open("dump").problems
    assert "its overflow record" in problem
