import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import adump
from tests.support.dumps import python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
REFERENCES = {"K": lambda x: x + 1}


@adump.record("K")
def kernel(x):
    return x + (99 if x[0] == 13 else 1)


def work(number, rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    kernel(np.full(4, float(number)))


def forked(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    child.join()


def numbers(path):
    with adump.open(path) as dump:
        return [int(op.inputs[0].numpy()[0]) for op in dump.ops]


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


EVERY_WAY = """
    import multiprocessing, os, subprocess, sys, numpy as np, adump
    kernel = adump.record("K")(lambda x: x + 1)
    def work(number):
        kernel(np.full(4, float(number)))
    def pooled(method, number):
        with multiprocessing.get_context(method).Pool(1) as pool:  # which ends by terminating it
            pool.map(work, [number])
    if __name__ == "__main__" and sys.argv[1:]:
        work(sys.argv[1])
    elif __name__ == "__main__":
        multiprocessing.set_forkserver_preload(["adump.builders.calls"])
        with adump.capture("earlier/{pid}.h5"):
            pooled("forkserver", 100)  # the server keeps this capture's environment
        with adump.capture("run/{rank}.h5", steps=3):
            adump.step(3)
            work(0)
            os.chdir("run")
            for number, method in enumerate(["fork", "spawn", "forkserver"], 1):
                pooled(method, number)
            if not (pid := os.fork()):
                work(4)
                os._exit(0)
            os.waitpid(pid, 0)
            own = {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
            subprocess.run([sys.executable, __file__, "5"], env=own, check=True)
            os.chdir("..")
        pooled("forkserver", 200)
"""


def test_children_are_recorded_however_they_start(cli):
    done = python(EVERY_WAY)
    assert (done.returncode, done.stderr) == (0, "")
    assert (numbers("earlier"), numbers("run")) == ([100], [0, 1, 2, 3, 4, 5])
    assert adump.diff("run", references=REFERENCES, strict=True).counts["match"] == 6
    assert adump.diff("run", references=REFERENCES, strict=True).passed
    assert all(name in cli("ls", "run").out for name in names("run"))
    alone = adump.diff("run/0.h5", references=REFERENCES, strict=True)
    assert (alone.exit_code, "give the folder" in alone.unrecorded[0]) == (1, True)


def family(path, *children, **options):
    with adump.capture(path, **options):
        work(0)
        for number in children:
            forked(work, number)


def test_two_runs_are_paired_process_by_process():
    for folder, children in (("a", [1, 13]), ("b", [1, 13]), ("short", [1])):
        family(folder + "/{pid}.h5", *children)
    assert adump.diff("a", "b").counts["match"] == 3
    assert adump.diff("a", references=REFERENCES).first_fault.index == 2
    assert adump.diff("a", "short").problems == [
        "child process 2 of rank 0 is missing from the expected run"
    ]
    assert not adump.diff("a", f"b/{os.getpid()}.h5").passed


@pytest.mark.parametrize("word", ["parent", "child"])
def test_a_missing_process_fails_the_run(word):
    family("run/{rank}.h5", 1, 2)
    Path("run", names("run")[word == "child"]).unlink()
    (problem,) = adump.diff("run", references=REFERENCES).problems
    assert f"the dump of {word} process" in problem


def test_overwriting_replaces_the_children_too_and_two_runs_do_not_mix():
    family("run/{rank}.h5", 1, 2)
    Path("run/0.pid7.h5").write_text("the user's")
    family("run/{rank}.h5", 3, overwrite=True)
    Path("run/0.pid7.h5").unlink()
    assert numbers("run") == [0, 3]
    family("other/{rank}.h5", 4)
    shutil.copy(Path("other", names("other")[1]), "run")
    with pytest.raises(adump.AdumpError, match="both rank 0"):
        adump.open("run")


def test_a_launchers_workers_take_the_names_of_their_ranks():
    def worker(rank):
        if rank:
            work(7)  # before it has a rank
        work(1, rank)
        forked(work, 10 + rank)  # as a loader's worker

    for _ in range(2):
        with adump.capture("run/{rank}.h5", overwrite=True):
            for rank in range(2):
                forked(worker, rank)
    assert (numbers("run/0.h5"), numbers("run/1.h5")) == ([1], [7, 1])
    assert (numbers("run"), len(names("run"))) == ([1, 10, 7, 1, 11], 4)
    assert adump.diff("run", references=REFERENCES, strict=True).passed
    across = adump.diff("run", across_ranks=True)
    assert {op.index for op in across.ops if op.verdict == "unchecked"} == {1, 4}


def test_the_filter_of_ranks_applies_to_children():
    with adump.capture("run/{rank}.h5", ranks=1):
        for rank in range(2):
            forked(work, rank, rank)
    assert (names("run"), adump.open("run").incomplete) == (["1.h5"], "")


def test_children_without_a_file_are_written_in_the_dump(cli):
    with pytest.warns(adump.AdumpWarning, match="put {pid} in the path") as warned:
        family("run/a.h5", 1, 13)
    result = adump.diff("run/a.h5", "run/a.h5", strict=True)
    assert (result.exit_code, len(warned), names("run")) == (1, 1, ["a.h5"])
    assert "child processes" in cli("diff", "run/a.h5", "run/a.h5").out


def test_children_with_nothing_to_record_leave_no_trace():
    before, popen = dict(os.environ), subprocess.Popen.__init__
    for path in ("plain/a.h5", "each/{rank}.h5"):
        with adump.capture(path, steps=0):
            work(0)
            subprocess.run([sys.executable, "-c", "import adump"], check=True)
            adump.step()
            forked(work, 1)
    assert (names("plain"), names("each")) == (["a.h5"], ["0.h5"])
    assert adump.diff("plain/a.h5", "each", strict=True).passed
    assert (dict(os.environ), subprocess.Popen.__init__) == (before, popen)


@pytest.mark.parametrize("used", [False, True])
def test_a_pool_from_before_the_capture_is_reported_if_it_worked(used):
    with FORK.Pool(1) as pool:
        pool.map(work, [1])
        time.sleep(0.2)  # until it waits again
        with adump.capture("run/{pid}.h5"):
            work(0)
            pool.map(work, [2] * used)
    assert bool(adump.diff("run").unrecorded) == (used or sys.platform != "linux")


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "ended without closing"),
        (lambda: os._exit(1), "ended without closing"),
        (lambda: 1 / 0, "ended in ZeroDivisionError"),
    ],
)
def test_a_child_that_ends_badly_fails_the_run(ending, said):
    with adump.capture("run/{pid}.h5"):
        forked(lambda: (work(1), ending()))
    assert said in adump.diff("run", references=REFERENCES).problems[0]


def test_a_child_that_hangs_in_a_kernel_can_be_terminated():
    inside = FORK.Event()
    hang = adump.record("K")(lambda x: (inside.set(), sum(range(10**15))))
    with adump.capture("run/{pid}.h5"):
        child = FORK.Process(target=hang, args=[np.ones(2)])
        child.start()
        inside.wait()
        child.terminate()
        child.join()
    assert "terminated inside an operator" in adump.open("run").incomplete


def test_hooks_reach_a_child_that_never_imports_adump(tmp_path, monkeypatch):
    Path("toy-1.dist-info").mkdir()
    Path("toy-1.dist-info/entry_points.txt").write_text("[adump.frameworks]\ntoy = toy_hooks")
    Path("toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1")
    Path("toy.py").write_text("def double(x): return 2 * x")
    Path("toy_hooks.py").write_text(
        "import adump, toy, unittest.mock\n"
        "def recording(recorder):\n"
        "    return unittest.mock.patch('toy.double', adump.record('toy.double')(toy.double))"
    )
    Path("sitecustomize.py").write_text("OWN = True")
    Path("child.py").write_text(
        "import sitecustomize, sys\n"
        "assert sitecustomize.OWN and 'numpy' not in sys.modules\n"
        "import importlib.util; importlib.util.find_spec('toy')\n"
        "import numpy, toy; toy.double(numpy.ones(2)); print(type(toy.__loader__).__name__)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = python("""
        import os, subprocess, sys, adump
        with adump.capture("run/{pid}.h5", frameworks=["toy"]):
            os.system(f"{sys.executable} child.py")
            subprocess.run([sys.executable, "-I", "-c", "pass"])
    """)
    assert (done.stdout, done.stderr) == ("SourceFileLoader\n", "")
    assert numbers("run") == [1]
    assert adump.diff("run").unrecorded == ["a child process started as `python -I`, without hooks"]
