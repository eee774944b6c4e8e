import csv
import io
import math
from pathlib import Path

import pytest

import adump
from adump.model.records import Statistics
from tests.support.cann import CANN_CSV, MINDSPORE_CSV, file_name


def read(text, name="statistic.csv"):
    Path(name).write_bytes(text.encode())
    return adump.open(name)


def summary(dump):
    assert not dump.problems
    return [
        (op.type, op.name, t.label, t.signature, repr(t.statistics()))
        for op in dump.ops
        for t in op.tensors
    ]


def test_canns_dialect():
    (op,) = read(CANN_CSV, file_name("conv", type="Conv2D") + ".csv").ops
    assert (op.type, op.name, op.task.task_id, op.task.stream_id) == ("Conv2D", "conv", 2, 7)
    assert [t.signature for t in op.inputs] == ["float32 [4, 50, 50, 16]", "int64 []"]
    assert op.inputs[0].statistics() == Statistics(-0.001, 2.5, 0.25, 40.5, 1, 3, 2)
    assert op.inputs[1].statistics().max == 2**53 + 1
    (output,) = op.outputs
    assert (output.dtype_name, output.has_data) == ("bfloat16", False)
    assert output.statistics().min == -math.inf
    assert "FRACTAL_NZ form" in output.note


@pytest.mark.parametrize("role", ["IO", "Input/Output"])
def test_mindspores_dialect(role):
    ops = read(MINDSPORE_CSV.replace("IO", role), "renamed.txt").ops
    assert [(op.type, len(op.tensors)) for op in ops] == [("Mul", 2), ("Less", 1), ("Mul", 1)]
    assert [t.shape for t in ops[0].tensors] == [(2, 3), (6,)]
    assert ops[0].outputs[0].statistics() == Statistics(0.25, 3)
    assert ops[1].outputs[0].statistics() == Statistics(0, 1)
    assert (ops[0].task.task_id, ops[0].start_ns) == (3, 1733905446819790000)


def rewritten(text, change=lambda cell: cell, **dialect):
    out = io.StringIO()
    rows = csv.reader(text.splitlines())
    csv.writer(out, **dialect).writerows([change(cell) for cell in row] for row in rows)
    return out.getvalue()


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "no final newline": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n"),
    "title": lambda text: "sep=,\nStatistics of step 3\n" + text,
    "header repeated": lambda text: text + text.partition("\n")[0],
    "a size with thousands": lambda text: text.replace("640000", '"640,000"'),
    "tabs": lambda text: rewritten(text, delimiter="\t"),
    "quoted": lambda text: rewritten(text, quoting=csv.QUOTE_ALL),
    "decimal commas": lambda text: rewritten(text, lambda c: c.replace(".", ","), delimiter=";"),
}


@pytest.mark.parametrize("text", [CANN_CSV, MINDSPORE_CSV], ids=["CANN", "MindSpore"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_spreadsheets_save_them(text, variant):
    assert summary(read(VARIANTS[variant](text))) == summary(read(text))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("3,0.25", "three,0.25", "'three' is not a number"),
        ("3,0.25", '"1,234",0.25', "decimals or thousands"),
        (",3,0.25,", "", "10 cells for 12 columns"),
        ('"(6,)"', "six", "'six' is not a shape"),
        ('float32,"(6,)"', ',"(6,)"', "'' is not a data type"),
        ("Default_Mul-op0,3,1,1733905446819791", ",3,1,0", "no Op Name"),
        ("791,output", "791,sideways", "'sideways'"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_read(old, new, words):
    dump = read(MINDSPORE_CSV.replace(old, new))
    (problem,) = dump.problems
    assert "statistic.csv, line 3" in problem
    assert words in problem
    assert sum(len(op.tensors) for op in dump.ops) == 3


def test_a_file_without_the_columns_is_refused():
    with pytest.raises(adump.AdumpError, match="no header names the columns"):
        read("a,b\n1,2\n")


def test_a_tree_of_statistics():
    for step in (0, 1):
        folder = Path(f"dump/20261201093000/3/net/1/{step}")
        folder.mkdir(parents=True)
        (folder / "77.csv").write_text(CANN_CSV)
        (folder / "mapping.csv").write_text(f"77.csv,{file_name('long')}.csv\n")
    found = [(op.name, op.rank, op.step) for op in adump.open("dump").ops]
    assert found == [("long", 3, 0), ("long", 3, 1)]


def test_rows_as_an_npu_writes_them():
    (op,) = read(
        "Input/Output,Index,Data Size,Data Type,Format,Shape,Count,Max Value,Nan Count\n"
        "Input,0,12,-,ND,2x3,6,inf,1\n"
        "Input,1,0,DT_FLOAT,ND,0x3,0,inf,1\n"
        "Input,2,0,DT_FLOAT,ND,-,0,inf,1\n"
        "Input,3,6,DT_BOOL,ND,2x3,NA,NA\n"
        "Input,4,6,-,ND,2x3,6,NA,NA\n"
    ).ops
    assert [t.dtype_name for t in op.inputs] == ["bfloat16", "float32", "float32", "bool", "bytes"]
    assert [t.statistics() for t in op.inputs] == [Statistics(max=math.inf, nan=1), *[None] * 4]


def test_an_empty_tensors_stale_figures_make_no_fault(cli):
    for name, stale in (("a.csv", 1), ("b.csv", 9)):
        header = "Op Name,IO,Slot,Data Type,Shape,Max Value"
        Path(name).write_text(f"{header}\nwhere,output,0,float32,0x3,{stale}\n")
    assert cli("diff", "a.csv", "b.csv").code == 0
