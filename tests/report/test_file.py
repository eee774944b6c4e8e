"""The offline file: what it holds, and how large it gets."""

import base64
import gzip
import json
import re
from pathlib import Path

import numpy as np

import adump
from adump.report.html import write_report
from adump.report.page import excerpts, runs, table
from tests.support import stack
from tests.support.dumps import info, normal, write


def data_of(path):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', Path(path).read_text())[1])


def test_markup_is_escaped_in_the_page_and_in_notebooks(stack_result):
    write_report(stack_result, Path("report.html"), False)
    dump = stack.run(faulty=True)
    tail = adump.Dump(dump.path, dump.format, dump.ops[stack.LARGE_FAULT :])
    for text in (Path("report.html").read_text(), tail._repr_html_(), stack_result._repr_html_()):
        assert "&lt;img src=" in text
        assert "<img src=" not in text
    assert f"and {stack.COUNT - 30} more" in dump._repr_html_()


def test_a_report_replaces_no_file_and_names_the_command_for_the_rest(cli):
    write("my run.h5", info("op", [], [normal(0, 4)]))
    Path("report.html").write_text("mine")
    words = "diff", "my run.h5", "my run.h5", "--rtol", "0.5", "--strict", "--html", "report.html"
    assert "already exists" in cli(*words).err
    assert "already exists" in cli("precision", "my run.h5", "--html", "report.html").err
    assert Path("report.html").read_text() == "mine"
    assert cli(*words, "--overwrite").code == 0
    command = "adump view 'my run.h5' 'my run.h5' --rtol 0.5 --strict"
    assert data_of("report.html")["commands"]["view"] == command
    assert data_of("report.html")["valuesBudget"] is None  # nothing was left out for lack of room


def test_a_file_of_references_is_named_once(cli):
    registered = "import adump\nfor name in 'AB':\n    adump.reference(name)(lambda x: -x)\n"
    Path("mine.py").write_text(registered)
    write("a.h5", *(info(name, [normal(0, 4)], [-normal(0, 4)], name) for name in "AB"))
    assert cli("diff", "a.h5", "--reference", "mine.py", "--html", "report.html").code == 0
    assert data_of("report.html")["commands"]["view"] == "adump view a.h5 --reference mine.py"


def test_each_part_keeps_to_its_budget_and_the_first_faults_come_first(monkeypatch, verdicts_only):
    monkeypatch.setattr(excerpts, "VALUES_BUDGET", 40_000)
    monkeypatch.setattr(excerpts, "DETAILS_BUDGET", 40_000)
    monkeypatch.setattr(table, "_BUDGET", 30_000)
    names = [np.random.default_rng(at).bytes(100).hex() for at in range(500)]

    def run(error):
        outputs = (
            normal(at, 50, 50) + error if 100 <= at < 125 else np.float32([at]) for at in range(500)
        )
        ops = [stack.operator("Op", n, [], [y]) for n, y in zip(names, outputs, strict=True)]
        return adump.Dump(Path("run.h5"), "test", ops)

    write_report(result := adump.diff(run(1), run(0)), Path("report.html"), False)
    data = data_of("report.html")
    assert 15_000 < len(json.dumps(data["values"], separators=(",", ":"))) <= 40_000
    faults = [f"{row}|output 0|dump" for row in range(100, 125)]
    assert next(iter(data["values"])) == faults[0]
    assert data["values"].keys() >= {*faults}
    chunks = data["details"]["chunks"]
    assert "1" in chunks
    assert sum(map(len, chunks.values())) <= 40_000
    assert len(data["table"]) <= 30_000
    columns = json.loads(gzip.decompress(base64.b64decode(data["table"])))
    assert len(columns["texts"]["name"]["words"]) == 500
    monkeypatch.setattr(excerpts, "VALUES_BUDGET", 5_000)
    with runs.opened(result) as opened:
        assert excerpts.values_excerpt(opened)["valuesBudget"] == 5_000
