import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.storage.files import InputFile
from tests.support import atb
from tests.support.atb import LAYER, LINEAR, SCALE, X, write_round, write_tensor


@pytest.mark.parametrize("task", ["tensor", "statistics", "all"])
def test_devices_are_ranks_rounds_are_steps_and_layers_are_parents(task):
    places = [(rank, step) for rank in (2, 10) for step in (2, 10)]
    for rank, step in places:
        write_round("dump", task, f"{rank}_77", step)
    dump = adump.open("dump")
    assert [(op.rank, op.step, op.name, op.parent, op.damage) for op in dump.ops] == [
        (*place, name, None if name == LAYER else 3 * at, "")
        for at, place in enumerate(places)
        for name in (LAYER, LINEAR, SCALE)
    ]
    assert (dump.ops[1].type, dump.problems) == ("LinearOperation", [])
    result = dump.ops[0].outputs[0]
    assert (result.signature, result.statistics().max) == ("bfloat16 [2, 3]", 8.5)
    if task != "statistics":
        np.testing.assert_array_equal(result.numpy().astype(float), 2 * (X.astype(float) + 3))


@pytest.mark.parametrize(
    "tasks", [("tensor", "all"), ("statistics", "statistics"), ("tensor", "statistics")]
)
def test_a_diff_finds_the_operation_inside_its_layer(cli, verdicts_only, tasks):
    write_round("good", tasks[0], "0_1")
    write_round("bad", tasks[0], "0_1", error=1)
    write_round("golden", tasks[1], "0_2")
    assert cli("diff", "good", "golden").code == 0
    verdicts = [op["verdict"] for op in cli("diff", "bad", "golden", "--json").json["ops"]]
    assert verdicts == ["inherited", "fault", "inherited"]


def test_parameters_structure_files_and_other_commands(cli):
    folder = write_round("dump")
    (folder / LINEAR / "op_param.json").write_text('{"hasBias": false}')
    info = Path("dump/atb_dump_data/info/layer/1_4242")
    info.mkdir(parents=True)
    (info / "Layer_2.json").write_text("{}")
    assert adump.open("dump").op(LINEAR).attrs == {"hasBias": False}
    assert cli("convert", "dump", "-o", "copy.h5").code == cli("verify", "dump").code == 0
    assert cli("export", "dump", "-o", "all.npz").code == cli("show", "dump", SCALE).code == 0
    for copy in ("copy.h5", "all.npz"):
        assert cli("diff", "dump", copy, "--strict").code == 0


def test_any_part_of_a_dump_opens():
    folder = write_round("dump", count=3)
    renamed = shutil.copytree(folder, "1_golden")
    for path, count in ((folder / "statistic.csv", 3), (folder / SCALE, 1), (renamed, 3)):
        ops = adump.open(path).ops
        assert (len(ops), ops[-1].name, ops[-1].rank, ops[-1].step) == (count, SCALE, 1, 3)
        assert ops[-1].inputs[0].numpy().max() == 5.25
    assert adump.open(folder / LAYER / "after/outtensor0.bin").ops[0].outputs[0][0, 0] == 8


@pytest.mark.parametrize("dtype", atb.TYPES)
def test_a_loose_file_describes_itself_whatever_dtype_is_given(dtype):
    array = X.astype(np.float32).astype(dtype)
    write_tensor("golden/x.bin", array)
    for path in ("golden", "golden/x.bin"):
        (op,) = adump.open(path, dtype="uint8").ops
        np.testing.assert_array_equal(op.outputs[0], array, strict=True)


@pytest.mark.parametrize(
    "name",
    [
        "../../before/intensor0.bin",
        f"{LAYER}/before/intensor0.bin",
        f"/moved/atb_dump_data/data/1_4242/0/{LAYER}/before/intensor0.bin",
        "2_9_intensor0.bin",
    ],
)
def test_data_in_another_file(name):
    write_tensor(write_round("dump") / SCALE / "before/intensor1.bin", X.reshape(6), data=name)
    np.testing.assert_array_equal(adump.open("dump").ops[2].inputs[1], X.reshape(6))


def test_a_filtered_tensor_keeps_its_statistics():
    write_tensor(write_round("dump") / LINEAR / "before/intensor0.bin", X, data="intensor0.bin")
    op = adump.open("dump").ops[1]
    assert (op.damage, op.inputs[0].has_data, op.inputs[0].statistics().max) == ("", False, 1.25)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.truncate(path, 5), "no header"),
        (Path.unlink, "is missing"),
        (lambda path: write_tensor(path, X, dims="2,2"), "is too long"),
        (lambda path: write_tensor(path, X, dims="3,2"), "the statistics say bfloat16 [2, 3]"),
        (lambda path: write_tensor(path, X, dims="2x3"), "dims='2x3'"),
        (lambda path: write_tensor(path, X, data="../before/intensor0.bin"), "in a circle"),
        (lambda path: write_tensor(path, X, data=Path("x.bin").absolute()), "is not in"),
        (lambda path: write_tensor(path, X, data="../" * 8 + "x.bin"), "is not in"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_are_read(spoil, words):
    write_tensor("x.bin", X)
    spoil(write_round("dump") / SCALE / "before/intensor0.bin")
    ops = adump.open("dump").ops
    assert [t.has_data for op in ops for t in op.tensors] == [True] * 4 + [False, True]
    assert f"{SCALE}/before/intensor0.bin" in ops[2].damage
    assert words in ops[2].damage


def rows(*cells):
    lines = (f"0_1,0,L/Op,Op,2_0,output,{at},{row},N/A\n" for at, row in enumerate(cells))
    return atb.TITLES + "".join(lines)


def test_figures_as_the_writer_prints_them(cli):
    Path("s.csv").write_text(
        rows(
            "float,nd,3,1.000000,-3.000000,-nan,nan",
            "complex64,nd,2,(3.000000,-1.000000),(1.000000,2.000000),(2.000000,0.500000),3.872983",
            "undefined(99),undefined(77),,N/A,N/A,N/A,N/A",
            "float,nd,two,1,1,1,1",
        )
    )
    dump = adump.open("s.csv")
    with_nan, complex_one, unknown = dump.ops[1].outputs
    assert (dump.ops[0].name, dump.ops[1].parent) == ("2_L", 0)
    assert (with_nan.statistics().max, math.isnan(with_nan.statistics().mean)) == (1, True)
    assert (complex_one.statistics().norm, unknown.signature) == (3.872983, "bytes []")
    assert "s.csv, line 5: 'two' is not a shape" in dump.problems[0]
    assert cli("ls", "s.csv", "--nonfinite", "--json").json["first_nonfinite"]["index"] == 1


@pytest.mark.parametrize(("figure", "code"), [("0.000101", 0), ("0.000103", 1)])
def test_the_last_printed_decimal_is_no_difference(cli, figure, code):
    for name, value in (("a.csv", figure), ("b.csv", "0.000100")):
        Path(name).write_text(rows(f"float,nd,1,{value},{value},{value},{value}"))
    assert cli("diff", "a.csv", "b.csv").code == code


def test_listing_reads_only_headers(monkeypatch):
    for at in range(20):
        write_tensor(f"0_1/0/{at}_Op/after/outtensor0.bin", np.zeros(1000))
    ends, read = [], InputFile.read
    monkeypatch.setattr(InputFile, "read", lambda *a: ends.append(a[1] + a[2]) or read(*a))
    monkeypatch.delattr(InputFile, "read_array")
    assert [op.outputs[0].shape for op in adump.open("0_1").ops] == [(1000,)] * 20
    assert max(ends) <= 128


def test_ls_names_a_damaged_operation(cli):
    (write_round("dump") / SCALE / "op_param.json").write_text("{")
    assert f"damaged    op 2  {SCALE}" in cli("ls", "dump").out


@pytest.mark.parametrize("lost", [1, 2])
def test_a_lost_input_is_damage_without_statistics_too(cli, lost):
    for root in ("full", "less"):
        write_tensor(f"{root}/0_1/0/0_Op/after/outtensor0.bin", X)
        for at in {0, 1, 2} - {lost if root == "less" else None}:
            write_tensor(f"{root}/0_1/0/0_Op/before/intensor{at}.bin", X)
    assert cli("verify", "less").code == (lost == 1)
    for sides in (("less", "full"), ("full", "less")):
        (problem,) = adump.diff(*sides).problems
        assert (
            "intensor1.bin is missing" if lost == 1 else "input 2 of 0_Op is missing"
        ) in problem


def test_a_lost_row_is_damage():
    lines = rows(*["float,nd,1,1,1,1,1"] * 3).splitlines(keepends=True)
    Path("s.csv").write_text("".join(lines[:2] + lines[3:]))
    assert "statistics for output 1" in adump.open("s.csv").ops[1].damage


@pytest.mark.parametrize("same_values", [True, False])
@pytest.mark.parametrize("kept", [(0,), (0, 2), (1, 2)])
def test_a_missing_round_is_named_and_pairs_with_no_other(kept, same_values):
    every = range(len(kept) + 1)
    for root, counts in (("full", every), ("less", kept)):
        for count in counts:
            write_round(root, count=count, error=-count * same_values)
    (lost,) = set(every) - set(kept)
    for sides, run in ((("less", "full"), "actual"), (("full", "less"), "expected")):
        result = adump.diff(*sides)
        assert result.problems == [f"step {lost} is missing from the {run} run"]
        assert [(op.step, op.verdict) for op in result.ops] == [
            (step, "unmatched" if step == lost else "match") for step in every for _ in range(3)
        ]


def test_statistics_in_utf_16_are_refused_for_that():
    path = write_round("dump", "statistics") / "statistic.csv"
    path.write_text(path.read_text(), "utf-16")
    with pytest.raises(adump.AdumpError, match="save it as CSV UTF-8"):
        adump.open("dump")
