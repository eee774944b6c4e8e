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


LIFE = """
import atexit, logging, os, pickle, sys, threading, time, warnings, weakref, numpy as np, adump
kernel = adump.record("K")(lambda x, when: x + 1)
class Model:
    def __init__(self):
        self.cycle, self.log = self, open("log.txt", "w")
        self.log.write("never flushed")
    def __del__(self):
        self.log.close()
def late(when):
    time.sleep(0.05 * (when == "thread"))
    kernel(np.ones(2), when)
    print(when, pickle.loads(pickle.dumps(Model)) is Model, warnings.showwarning.__module__)
Model()
logging.captureWarnings(True)
weakref.finalize(Model, late, "finalizer")
atexit.register(late, "atexit")
threading.Thread(target=late, args=["thread"]).start()
about = sys.argv, sys.path[:2], __file__, __package__, __spec__ and __spec__.name, type(__loader__)
print(about, sorted(name for name in globals() if name[0] == "_"), type(__builtins__))
os.chdir("/")
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "words",
    [
        ["app/__main__.py", "1 / 0"],
        ["-m", "app", "sys.exit('why')"],
        ["app", "sys.excepthook = lambda *_: (print(sys.exc_info()), sys.exit(3)); 1 / 0"],
    ],
)
def test_a_program_lives_and_ends_as_under_python(words):
    def outcome(*command):
        done = subprocess.run([sys.executable, *command, *words], capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr, Path("log.txt").read_text()

    Path("app").mkdir()
    Path("app/__main__.py").write_text(LIFE)
    assert outcome("-m", "adump", "run", "-o", "a.h5") == outcome()
    with adump.open("a.h5") as dump:
        assert sorted(op.attrs["when"] for op in dump.ops) == ["atexit", "finalizer", "thread"]
        assert dump.header.closed


def test_called_from_a_program_it_closes_the_dump_and_gives_main_back(cli, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    main = sys.modules["__main__"]
    Path("job.py").write_text("import adump, numpy; adump.record('K')(abs)(numpy.ones(2))")
    assert cli("run", "-o", "a.h5", "job.py").code == 0
    assert (adump.open("a.h5").incomplete, sys.modules["__main__"]) == ("", main)
