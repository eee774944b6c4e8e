"""One of two gloo ranks on loopback: `python -m tests.support.two_ranks RANK STORE`.

It trains a model under each kind of parallelism, with and without capture, and saves the results.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import adump


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train(spread, mesh):
    """The trained parameters, and the random state."""
    model = spread(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        batch = torch.randn(4, 8) + (0 if spread is tensor_parallel else dist.get_rank())
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [*(parameter.detach() for parameter in whole), torch.get_rng_state()]


def collectives(rank):
    x = torch.full((4,), rank + 1.0)
    dist.all_reduce(x, async_op=True).wait()
    gathered = [torch.empty(1) for _ in range(2)]
    dist.all_gather(gathered, torch.tensor([float(rank)]))
    got = torch.empty(4)
    for work in [dist.isend(x * rank, 1 - rank), dist.irecv(got, 1 - rank)]:
        work.wait()
    dist.barrier()
    assert (got + 1).tolist() == [3.0 * (1 - rank) + 1] * 4


def main(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    with adump.capture("collectives/{rank}.h5", torch=True, rank=rank):
        collectives(rank)
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for spread in (ddp, fsdp, tensor_parallel):
        for run, setting in {"ops": True, "again": True, "modules": "modules", "plain": 0}.items():
            folder = f"{spread.__name__}-{run}"
            torch.manual_seed(0)
            with (
                adump.capture(f"{folder}/{{rank}}.h5", torch=setting, rank=rank)
                if setting
                else contextlib.nullcontext()
            ):
                results[folder] = train(spread, mesh)
    torch.save(results, f"results{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
