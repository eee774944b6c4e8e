import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import adump
from tests.support.dumps import info, put, write


@pytest.fixture
def dump():
    x = np.arange(24.0).reshape(2, 3, 4)
    with adump.capture("a.h5") as recorder:
        put(recorder, "enc/conv", [x], [x + 1], "Conv", stride=2)
        put(recorder, "enc/mask", [x + 1], [np.array([0, -np.inf])], "Mask")
        recorder.step()
        put(recorder, "dec/soft", [np.array([0, -np.inf])], [np.array([np.nan, 1])], "Softmax")
        put(recorder, "dec/conv", [np.array([np.nan, 1])], [np.array([np.nan] * 2)], "Conv")
        with pytest.raises(KeyError), recorder.op(info("dec/conv", op_type="Conv")):
            raise KeyError("lost")
    return "a.h5"


@pytest.mark.parametrize(
    ("words", "indices"),
    [
        ([], [0, 1, 2, 3, 4]),
        (["--type", "Conv"], [0, 3, 4]),
        (["--name", "enc/*", "--name", "dec/soft"], [0, 1, 2]),
        (["--status", "FAILED"], [4]),
        (["--step", "1|7-9", "--type", "C*"], [3, 4]),
        (["--nonfinite"], [1, 2, 3]),
    ],
)
def test_ls_filters(cli, dump, words, indices):
    assert [op["index"] for op in cli("ls", dump, *words, "--json").json["ops"]] == indices
    rows = csv.DictReader(io.StringIO(cli("ls", dump, *words, "--csv").out))
    assert [int(row["index"]) for row in rows] == indices


def test_nonfinite_tells_made_from_received(cli, dump):
    found = cli("ls", dump, "--nonfinite", "--json").json
    assert [op["nonfinite"] for op in found["ops"]] == ["made", "made", "received"]
    text = cli("ls", dump, "--nonfinite").out
    assert text.startswith("FIRST infinity  op 1")
    assert "FIRST NaN  op 2" in text
    write("fed.h5", info(inputs=[np.array([np.nan])]), mode="statistics")
    assert "received it" in cli("ls", "fed.h5", "--nonfinite").out
    assert "no NaN or infinity" in cli("ls", dump, "--nonfinite", "--name", "enc/conv").out


def test_show(cli, dump):
    found = cli("show", dump, "enc/conv", "--slice", "1,::2,-1", "--json").json
    assert (found["attrs"], found["outputs"][0]["values"]) == ({"stride": 2}, [16, 24])
    assert found["inputs"][0]["statistics"]["mean"] == 11.5
    assert found["inputs"][0]["histogram"] == np.histogram(np.arange(24), 16)[0].tolist()
    assert cli("show", dump, 2, "--tensor", "output0", "--json").json["outputs"][0]["values"] == [
        "nan",
        1,
    ]
    assert "KeyError: 'lost'" in cli("show", dump, 4).out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["9"], "its indices are 0 to 4"),
        (["enc/cnov"], "Did you mean 'enc/conv'"),
        (["dec/conv"], "give an index: 3, 4"),
        (["0", "--tensor", "output3"], "it has input0, output0"),
        (["0", "--slice", "5"], "does not fit"),
        (["0", "--slice", "::0"], "does not fit"),
        (["0", "--slice", "a"], "such as 0,:,0:8"),
        (["0", "--plot", "a.gif"], ".png"),
        (["4", "--plot", "a.png"], "no tensor data"),
    ],
)
def test_show_names_what_is_wrong(cli, dump, words, message):
    outcome = cli("show", dump, *words)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_text_from_a_dump_stays_text(cli):
    name = "=cmd|\x1b[31m\x9b\u202e\ud800\nPASS  [bold]"
    for path, value in (("a.h5", 1.0), ("e.h5", 2.0)):
        with adump.capture(path) as recorder:
            put(recorder, name, [], [np.array([value, np.nan])], name, **{name: name})
            with pytest.raises(ValueError, match="cmd"), recorder.op(info("x")):
                raise ValueError(name)
    commands = [["ls"], ["ls", "--nonfinite"], ["show", 0], ["show", 1], ["diff", "e.h5", "--all"]]
    for command, *rest in [*commands, ["ls", "--csv"], ["diff", "e.h5", "--csv"]]:
        text = cli(command, "a.h5", *rest).out
        assert "\\x1b[31m" in text
        assert all(line.isprintable() and not line.startswith("PASS") for line in text.split("\n"))
        if "--csv" in rest:
            assert next(csv.DictReader(io.StringIO(text)))["name"].startswith("'=cmd")
    assert cli("diff", "a.h5", "e.h5", "--json").json["first_fault"]["name"] == name


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "adump", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"pandas", "ml_dtypes", "numpy", "h5py", "torch", "matplotlib", "rich"}


def test_the_demo_runs_twice_and_spares_other_files(cli):
    for _ in range(2):
        outcome = cli("demo", "out")
        assert outcome.code == 0
    assert "batches 40..63, every symbol, every subcarrier" in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 100
    assert [cli("diff", f"out/{name}.h5").code for name in ("good", "faulty")] == [0, 1]
    suggested = outcome.out.partition("Try next:\n")[2].splitlines()
    assert [cli(*line.split()[1:]).code for line in suggested] == [0, 0, 1, 1]
    mine = write("mine/faulty.h5", info()).read_bytes()
    assert cli("demo", "mine").code == 2
    assert Path("mine/faulty.h5").read_bytes() == mine


def test_a_terminal_gets_a_progress_bar(dump):
    import os
    import pty

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "adump", "diff", dump, dump, "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    assert done.stdout.startswith(b'{"passed": false')
    assert b"judging" in os.read(ours, 1 << 16)
