"""Monitors one training under each kind of data parallelism, on two gloo ranks. Its argument is the folder."""

import sys
from pathlib import Path

import torch
from layouts.processes import run_on_ranks
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from watched_trainings import batch_of, make_model

from msprobe.pytorch import monitor


def fully_shard_layers(model):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "zero": DistributedDataParallel,
    "fsdp_flat": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fsdp_original": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
    "fsdp2": fully_shard_layers,
}


def train_each(rank, folder):
    for name, wrap in WRAPPERS.items():
        model = wrap(make_model())
        if name == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        else:
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        with monitor(model, optimizer, folder / name):
            for step in range(2):
                optimizer.zero_grad()
                model(batch_of(step).chunk(2)[rank]).square().mean().backward()
                optimizer.step()


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1)  # it imports Dynamo, which each rank would do otherwise
    run_on_ranks(2, train_each, Path(sys.argv[1]))
