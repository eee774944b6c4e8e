import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.analysis.schedule import executors
from adump.report.diff_view import diff_data
from adump.report.formats import to_json
from tests.support.dumps import ROOT, info, normal, put


def write_run(folder, ranks, faults=None, count=6, own_data=False):
    """`faults` maps a rank to the operator that goes wrong there, and by what factor."""
    for rank in ranks:
        with adump.capture(f"{folder}/{{rank}}.h5", rank=rank) as recorder:
            if own_data:
                put(recorder, "load", [], [normal(rank + 1, 4)], "Load")
            x = normal(0, 64)
            for index in range(count):
                at, factor = (faults or {}).get(rank, (None, 1))
                y = x * np.float32(1.25) * np.float32(factor if index == at else 1)
                put(recorder, f"op{index}", [x], [y], "Scale")
                x = y
    return folder


def test_a_folder_is_one_run(cli):
    dump = adump.open(write_run("run", range(12)))
    assert [(op.index, op.rank) for op in dump.ops] == [(n, n // 6) for n in range(72)]
    assert cli("show", "run", 61, "--json").json["inputs"][0]["producer"]["index"] == 60
    assert len(cli("ls", "run", "--rank", "2-3", "--json").json["ops"]) == 12
    assert cli("convert", "run", "-o", "one.h5").code == cli("verify", "run").code == 0
    assert cli("diff", "one.h5", "run").code == cli("diff", "one.h5", "--across-ranks").code == 0


def test_the_earliest_fault_over_all_ranks(cli):
    write_run("a", range(4), {0: (4, 2), 3: (1, 2)}), write_run("e", range(4))
    result = adump.diff("a", "e")
    assert [(op.rank, op.name) for op in result.faults] == [(3, "op1"), (0, "op4")]
    lines = cli("diff", "a", "e").out.splitlines()
    assert lines[0].startswith("FAULT  the results differ")
    assert "FAULT  op 19  op1  Scale  (rank 3)" in lines


@pytest.mark.parametrize("odd", [0, 2])
def test_the_odd_rank_is_named_even_for_one_bit(odd):
    write_run("run", range(3), {odd: (2, 1 + 2**-23)}, own_data=True)
    result = adump.diff("run", across_ranks=True)
    assert [(op.rank, op.name) for op in result.faults] == [(odd, "op2")]
    assert {op.verdict for op in result.ops if op.rank != odd} == {"match", "unchecked"}
    assert adump.diff(write_run("good", range(3), own_data=True), across_ranks=True).passed


@pytest.mark.parametrize(
    ("factors", "options", "odd"),
    [
        ([1, 1, np.nan, np.nan], {}, [2, 3]),
        ([1, 1, 2, 3], {}, [2, 3]),
        ([1, 1 + 2e-7, 1 - 2e-7, 2], {"rtol": 1e-4}, [3]),
    ],
)
def test_equal_inputs_must_agree_even_without_a_majority(factors, options, odd):
    write_run("run", range(4), {rank: (2, factor) for rank, factor in enumerate(factors)})
    result = adump.diff("run", across_ranks=True, **options)
    assert [(op.rank, op.name) for op in result.faults] == [(rank, "op2") for rank in odd]


def test_a_missing_rank_is_a_finding(cli, monkeypatch):
    write_run("gap", [0, 1, 3]), write_run("short", [0, 1]), write_run("whole", range(3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    write_run("last", [0, 1])
    for words in (["gap", "--across-ranks"], ["last", "last"], ["short", "whole"]):
        outcome = cli("diff", *words)
        assert (outcome.code, "rank 2 is missing" in outcome.out) == (1, True)
    assert "rank 2 is missing" in cli("ls", "gap").out
    assert cli("diff", "whole/0.h5", "--across-ranks").code == 2


def test_where_a_nan_began_and_where_each_rank_stopped(cli):
    write_run("run", range(3), {0: (4, np.nan), 2: (1, np.nan)})
    first = cli("ls", "run", "--nonfinite", "--json").json["first_nonfinite"]
    assert (first["rank"], first["name"], first["nonfinite"]) == (2, "op1", "made")
    with adump.capture("run/3.h5", rank=3) as recorder, recorder.op(info("all_reduce")):
        listed = cli("ls", "run").out
    assert "after op 5  op5" in listed
    assert "inside op 18  all_reduce" in listed


GLOO = """
import os, sys, torch, torch.distributed as dist, adump
torch.set_num_threads(1)
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=size)

@adump.record("Gelu")
def gelu(x):
    y = x.numpy().clip(0)
    if rank == 1:
        y.view("u4")[2, 3] ^= 1 << 22
    return torch.from_numpy(y)

torch.manual_seed(0)
x, w = torch.rand(8, 16), torch.rand(16, 16)
with adump.capture("run/{rank}.h5", torch=True):
    h = x @ w
    dist.all_reduce(h)
    y = gelu(h) @ w
    dist.all_reduce(y)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("size", [2, 3])
def test_a_real_distributed_run_with_one_corrupted_rank(size):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = {**os.environ, "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, "-c", GLOO], env={**shared, "RANK": str(rank)})
        for rank in range(size)
    ]
    assert [process.wait(100) for process in ranks] == [0] * size
    result = adump.diff("run", across_ranks=True)
    assert [(op.type, op.rank) for op in result.faults] == [("Gelu", 1)]
    assert result.first_fault.diagnosis.where == "one element, [2, 3]"
    assert any("no majority" in note for note in result.notes) == (size == 2)


def test_local_workers_give_the_same_result_and_load_references(cli):
    write_run("a", range(3), {1: (3, 2)})
    Path("refs.py").write_text("import adump\n@adump.reference('Scale')\ndef f(x): return x * 1.25")
    alone, spread = (
        cli("diff", "a", "--reference", "refs.py", "--json", "--jobs", n) for n in (1, 2)
    )
    assert alone.out == spread.out
    assert (spread.code, spread.json["first_fault"]["index"]) == (1, 9)


@pytest.fixture
def cluster():
    """The manual's own `dask scheduler` and `dask worker` commands, on loopback."""
    from distributed import Client

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    manual = (ROOT / "docs/ranks.md").read_text().replace("HOST", "127.0.0.1").replace("8786", port)
    processes = [
        subprocess.Popen([sys.executable, "-m", *line.split()], start_new_session=True)
        for line in re.findall(r"^\$ (dask .*)", manual, re.M)
    ]
    try:
        with Client(address := f"tcp://127.0.0.1:{port}", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            pids = list(client.run(os.getpid).values())
        yield address, pids
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_a_dask_cluster_gives_the_same_result_even_if_a_worker_dies(cli, cluster):
    address, workers = cluster
    write_run("a", range(64), {40: (2, 2), 7: (5, -1)}), write_run("e", range(64))
    local = cli("diff", "a", "e", "--json", "--jobs", 1)
    assert cli("diff", "a", "e", "--json", "--scheduler", address).out == local.out

    def kill_midway(done, total):
        if len(workers) == 2 and done > total / 8:
            os.kill(workers.pop(), signal.SIGKILL)

    with executors.on_cluster(address) as executor:
        result = adump.diff("a", "e", executor=executor, progress=kill_midway)
    assert (len(workers), result.first_fault.rank) == (1, 40)
    assert to_json(diff_data(result)) == local.out.strip()


def test_a_scheduler_that_is_not_there_or_has_no_workers(cli, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 1)
    monkeypatch.setattr(executors, "_WORKERLESS_SECONDS", 1)
    write_run("a", [0])
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        outcome = cli("diff", "a", "--scheduler", f"tcp://127.0.0.1:{ours.getsockname()[1]}")
    assert (outcome.code, "no Dask scheduler answers" in outcome.err) == (2, True)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        outcome = cli("diff", "a", "--scheduler", cluster.scheduler_address)
    assert (outcome.code, "no workers" in outcome.err) == (2, True)
