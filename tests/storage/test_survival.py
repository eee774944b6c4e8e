import itertools
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

import adump
from tests.support import kills
from tests.support.dumps import info, put, python, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CRASHER = """
    import ctypes, os, sys, time, numpy as np, adump

    @adump.record("Kernel")
    def kernel(x, action):
        exec(action)
        return x + 1

    with adump.capture("run.h5"):
        kernel(np.arange(3.0), "")
        kernel(np.arange(50_000.0), sys.argv[1])
"""


def test_kills_at_random_moments(tmp_path):
    for number, delay in enumerate(np.random.default_rng(3).uniform(0, 0.03, 25)):
        path = tmp_path / f"{number}.h5"
        killed, entered, finished = kills.run_and_kill(path, 10**6, after_seconds=delay)
        assert killed
        assert kills.check(path, entered, finished) == []
        path.unlink()


@pytest.mark.parametrize("torn", [False, True])
def test_a_kill_at_every_write(tmp_path, torn):
    for number in itertools.count(1):  # before write 0 there is only an empty file
        path = tmp_path / f"{number}.h5"
        killed, entered, finished = kills.run_and_kill(path, 6, at_write=number, torn=torn)
        # Half a link or half a header is seen for what it is; each has a twin.
        harmless = ("a link", "one copy of the header") if torn else ()
        assert [d for d in kills.check(path, entered, finished) if not d.startswith(harmless)] == []
        path.unlink()
        if not killed:
            break
    assert number > 25


@pytest.mark.parametrize(
    ("action", "status"),
    [("ctypes.string_at(0)", -signal.SIGSEGV), ("os.abort()", -signal.SIGABRT), ("os._exit(3)", 3)],
)
def test_every_command_reads_a_crashed_dump(cli, action, status):
    assert python(CRASHER, action).returncode == status
    before = Path("run.h5").read_bytes()
    assert cli("recover", "run.h5", "-o", "closed.h5").code == 0
    assert Path("run.h5").read_bytes() == before
    with h5py.File("closed.h5") as file:
        assert list(file["operators"]["status"]) == [b"ok", b"unfinished"]
    for path in ("run.h5", "closed.h5"):
        assert np.array_equal(adump.open(path).ops[1].inputs[0].numpy(), np.arange(50_000))
        assert "unfinished op 1" in cli("ls", path).out
        assert "ended without closing" in cli("show", path, 1).out
        assert cli("verify", path).code == cli("export", path, "-o", f"{path}.npz").code == 0
        outcome = cli("diff", path, "--json")
        assert (outcome.code, outcome.json["first_fault"]["index"]) == (1, 1)


def test_a_hung_capture_is_read_live_and_never_replaced(cli):
    python(CRASHER, "os._exit(0)")
    Path("run.h5").unlink()
    action = "print(flush=True); time.sleep(100)"
    with subprocess.Popen([sys.executable, "script.py", action], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        try:
            listed = cli("ls", "run.h5", "--json").json
            assert [op["status"] for op in listed["ops"]] == ["ok", "unfinished"]
            assert listed["incomplete"] == "it is still being written"
            assert (
                cli("show", "run.h5", 1, "--json").json["inputs"][0]["statistics"]["max"] == 49_999
            )
            with pytest.raises(adump.AdumpError, match="another capture is writing"):
                adump.capture("run.h5", overwrite=True)
        finally:
            child.kill()


def test_reading_races_with_writing():
    code = """
import numpy as np, adump
f = adump.record("F")(lambda x: x + 1)
with adump.capture("run.h5"):
    x = f(np.zeros(300))
    print(flush=True)
    for _ in range(8000):
        x = f(x)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        while child.poll() is None:
            with adump.open("run.h5") as dump:
                assert list(dump.problems) == []
                assert dump.ops[-1].inputs[0].numpy()[0] == len(dump.ops) - 1


def test_a_crash_between_operators_is_no_pass(cli):
    python("""
        import os, numpy as np, adump
        adump.capture("run.h5")
        adump.kernels.interp_with_coeff(*[np.ones((1, 2, 2), "c8")] * 2)
        os._exit(0)
    """)
    outcome = cli("diff", "run.h5")
    assert outcome.code == 1
    assert outcome.out.startswith("INCOMPLETE")


@pytest.mark.parametrize(("size", "limit"), [(100, 200_000), (100_000, 3_000_000), (100, 2_000)])
def test_a_file_size_limit_stops_capture_and_not_the_program(cli, size, limit):
    done = python(f"""
        import resource, warnings, numpy as np, adump
        warnings.simplefilter("always")
        f = adump.record("F")(lambda x: x + 1)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        x = np.zeros({size})
        with adump.capture("run.h5"):
            for _ in range(300):
                x = f(x)
        print(x[0])
    """)
    assert (done.returncode, done.stdout) == (0, "300.0\n")
    assert done.stderr.count("AdumpWarning") == 1
    assert "File too large" in done.stderr
    if limit > 10_000:
        dump = adump.open("run.h5")
        assert [op.outputs[0].numpy()[0] for op in dump.ops[:2]] == [1, 2]
        assert cli("verify", "run.h5").code == 0
        result = adump.diff(dump, references={"F": lambda x: x + 1})
        assert (result.passed, result.first_fault) == (False, None)
        assert "File too large" in result.problems[0]


def test_a_full_disk_at_any_write(monkeypatch):
    real = os.pwrite
    for allowed in itertools.count(3):
        left = iter(range(allowed, -(10**6), -1))

        def pwrite(fd, data, address, left=left):
            if next(left) <= 0 and address:  # the header's block is allocated already
                raise OSError(28, "No space left on device")
            return real(fd, memoryview(data)[:50_000], address)  # and writes are short

        monkeypatch.setattr(os, "pwrite", pwrite)
        with warnings.catch_warnings(record=True, action="always") as caught:
            write(
                "a.h5",
                *(info("op", *([t] for t in kills.tensors(n))) for n in range(4)),
                overwrite=True,
            )
        dump = adump.open("a.h5")
        assert len(caught) == bool(dump.incomplete)
        for op in dump.ops:
            assert np.array_equal(op.inputs[0].numpy(), kills.tensors(op.index)[0])
        assert list(dump.problems) == []
        if not dump.incomplete:
            break
    assert len(dump.ops) == 4


@pytest.mark.parametrize("size", [10, 5_000, 100_000])
def test_a_budget_is_kept(cli, size):
    with (
        pytest.warns(adump.AdumpWarning, match="max_bytes=2000000 is spent") as caught,
        adump.capture("a.h5", max_bytes=2_000_000) as recorder,
    ):
        [put(recorder, "op", [np.full(size, n)], [np.full(size, -n - 1)]) for n in range(2500)]
    assert len(caught) == 1
    assert 1_000_000 < Path("a.h5").stat().st_size <= 2_000_000
    assert {op.status for op in adump.open("a.h5").ops} == {"ok"}
    assert h5py.is_hdf5("a.h5")
    outcome = cli("diff", "a.h5", "a.h5")
    assert outcome.code == 1
    assert "incomplete" in outcome.out


@pytest.mark.parametrize("sync", [False, True])
def test_sync_reaches_the_disk_before_the_kernel_runs(monkeypatch, sync):
    calls = []
    with adump.capture("a.h5", sync=sync) as recorder:
        monkeypatch.setattr(os, "fsync", calls.append)
        with recorder.op(info()):
            assert len(calls) == sync
        assert len(calls) == 2 * sync


def test_forked_children_leave_the_parents_file_alone(cli):
    done = python("""
        import os, sys, numpy as np, adump
        f = adump.record("F")(lambda x: x + 1)
        with adump.capture("run.h5"):
            f(np.zeros(50_000))
            read, write = os.pipe()
            if not (pid := os.fork()):
                os.read(read, 1)
                f(np.ones(7))
                sys.exit()  # through the `with` block and every exit handler
            f(np.ones(60_000))
        os.write(write, b".")
        assert os.waitpid(pid, 0)[1] == 0
    """)
    assert done.returncode == 0
    assert "put {pid} in the path" in done.stderr
    assert [op.inputs[0].shape for op in adump.open("run.h5").ops] == [(50_000,), (60_000,)]
    assert cli("verify", "run.h5").code == 0


def test_forked_children_get_a_file_each():
    done = python("""
        import multiprocessing, numpy as np, adump
        f = adump.record("F")(lambda x: x + 1)
        with adump.capture("{pid}.h5"):
            f(np.zeros(1))
            for size in (2, 3):
                child = multiprocessing.get_context("fork").Process(target=f, args=[np.zeros(size)])
                child.start()
                child.join()
    """)
    assert (done.returncode, done.stderr) == (0, "")
    dumps = [adump.open(path) for path in Path().glob("*.h5")]
    assert sorted((d.incomplete, *(op.inputs[0].size for op in d.ops)) for d in dumps) == [
        ("", 1),
        ("", 2),
        ("", 3),
    ]
