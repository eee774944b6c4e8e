"""Collectives, DDP, FSDP2 and tensor parallelism, in a real run of two ranks."""

import os
import subprocess
import sys

import pytest
import torch

import adump
from tests.support.dumps import ROOT
from tests.support.torch_models import only

KINDS = pytest.mark.parametrize("kind", ["ddp", "fsdp", "tensor_parallel"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT)}
    command, store = [sys.executable, "-m", "tests.support.two_ranks"], (folder / "store").as_uri()
    ranks = [subprocess.Popen([*command, n, store], cwd=folder, env=environment) for n in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def test_collectives_are_read_once_they_are_done(run):
    with adump.open(run / "collectives/0.h5") as dump:
        reduced = only(dump, "c10d.allreduce_.default")
        assert [tensor.numpy().tolist() for tensor in reduced.tensors] == [[1] * 4, [3] * 4]
        gathered = only(dump, "c10d.allgather_.default")
        assert [tensor.numpy().tolist() for tensor in gathered.outputs] == [[0], [1]]
        assert not any(tensor.has_data for tensor in only(dump, "c10d.recv_.default").tensors)
        assert "unrecorded" not in dump.metadata
    assert adump.diff(run / "collectives/0.h5").passed


@KINDS
@pytest.mark.parametrize("rank", [0, 1])
def test_results_and_random_state_are_as_without_capture(run, kind, rank):
    results = torch.load(run / f"results{rank}.pt")
    for recorded in (results[f"{kind}-ops"], results[f"{kind}-modules"]):
        pairs = zip(recorded, results[f"{kind}-plain"], strict=True)
        assert all(torch.equal(*pair) for pair in pairs)


@KINDS
def test_a_right_run_passes_alone_and_against_its_repeat(run, kind, cli):
    assert adump.diff(run / f"{kind}-ops/1.h5").passed
    again = cli("diff", run / f"{kind}-ops", run / f"{kind}-again")
    assert again.code == 0, again.out
    assert "unrecorded" not in again.out
    assert "non-finite" not in again.out


@KINDS
@pytest.mark.parametrize("capture", ["ops", "modules"])
def test_variables_calls_and_steps_are_found(run, kind, capture, cli):
    layer = "module.0" if kind == "ddp" else "0"
    with adump.open(run / f"{kind}-{capture}/1.h5") as dump:
        inside = [op for op in dump.ops if op.module == layer]
        names = {tensor.variable for op in inside for tensor in op.tensors}
        assert f"{layer}.weight" in names
        assert f"{layer}.weight.grad" in names
        assert [call.name for call in dump.modules or dump.ops].count(f"{layer}/backward") == 2
        assert [(step.number, step.sharded) for step in dump.steps] == [
            (number, kind != "ddp") for number in (0, 1)
        ]
    assert ("this rank's shards" in cli("ls", run / f"{kind}-{capture}").out) == (kind != "ddp")


def test_a_module_under_fsdp_has_the_gradients_that_it_has_under_ddp(run):
    def gradients(kind, name):
        with adump.open(run / f"{kind}-modules/1.h5") as dump:
            first = next(op for op in dump.ops if op.name == name)
            return {t.name: t.numpy().tolist() for t in first.outputs if t.name.startswith("self")}

    found = gradients("fsdp", "0/backward")
    assert found.keys() == {"self.weight.grad", "self.bias.grad"}
    assert found == gradients("ddp", "module.0/backward")
