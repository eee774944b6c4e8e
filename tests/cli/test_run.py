import subprocess
import sys
from pathlib import Path

import pytest

import adump

SCRIPT = """
import sys, threading, time, numpy as np, adump, helper
@adump.record("Fill")
def fill(x, out):
    out[:-1] = x[:-1]
for step in range(6):
    fill(np.full(4, np.nan if step == 4 else step, "f4"), np.zeros(4, "f4"))
    adump.step()
print(__name__, sys.argv[1:])
exec(sys.argv[1])
"""


def run(*words):
    for name, code in (("job.py", SCRIPT), ("helper.py", "")):
        Path(name).write_text(code)
    command = [sys.executable, "-P", "-m", "adump", "run", "-o", "a.h5", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("target", "ending", "status", "count"),
    [
        (["job.py"], "sys.exit(7)", 7, 6),
        (["-m", "job"], "pass", 0, 6),
        (["job.py"], "raise adump.AdumpError('its own')", 1, 6),
        (["job.py"], "threading.Timer(0.2, fill, [np.ones(2)] * 2).start()", 0, 7),
    ],
)
def test_a_script_keeps_its_arguments_and_exit_status(target, ending, status, count):
    done = run(*target, ending, "-o", "--help")
    assert (done.returncode, done.stdout) == (status, f"__main__ {[ending, '-o', '--help']}\n")
    assert ('/job.py", line' in done.stderr, "runpy" in done.stderr) == (status == 1, False)
    dump = adump.open("a.h5")
    assert (len(dump.ops), dump.incomplete) == (
        count,
        "its run ended in AdumpError" if status == 1 else "",
    )


def test_options_reach_the_capture():
    options = "--step 0|2-3 --type Fill --name f* --rank 0 --tensors outputs --poison --sync"
    assert run(*options.split(), "--max-bytes", "1MiB", "job.py", "pass").returncode == 0
    ops = adump.open("a.h5").ops
    assert [(op.step, op.inputs[0].has_data) for op in ops] == [(0, False), (2, False), (3, False)]
    assert adump.diff("a.h5").counts["fault"] == 3
    assert run("--overwrite", "--last", "2", "--memory", "1MB", "job.py", "pass").returncode == 0
    assert [op.step for op in adump.open("a.h5").ops] == [3, 4]
    done = run("--overwrite", "--mode", "statistics", "--type", "Fil", "job.py", "pass")
    assert done.stderr.startswith("adump: warning: a.h5 recorded nothing: the filter types='Fil'")


@pytest.mark.parametrize(
    "words",
    [["none.py"], ["-m", "nonesuch"], ["--step", "x", "job.py"], ["--inputs", "a.npz", "job.py"]],
)
def test_nothing_is_written_for_a_bad_command(words):
    done = run(*words)
    assert (done.returncode, done.stderr.count("\n"), Path("a.h5").exists()) == (2, 1, False)
