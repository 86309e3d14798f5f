"""Trainings on three real ranks, each laid out in another way. Run as a script, it monitors them all into a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from layouts.processes import run_on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from msprobe.pytorch import monitor

AT, STEPS, RANKS = 5, 9, 3
SCENES = (
    *("data_parallel", "fully_sharded", "tensor_parallel", "expert_parallel", "copied_experts", "pipeline"),
    *("reduced_inside_the_step", "never_reduced", "reduction_stops", "wrong_update", "wrong_last_update"),
    *("overwritten", "never_broadcast", "gradients_only"),
)


def reduce_gradients(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)


def train(rank, scene, folder):
    torch.manual_seed(rank if scene == "never_broadcast" else 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    own = []  # the parameters whose gradients stay on their rank
    if scene in ("tensor_parallel", "expert_parallel"):  # their biases are equal at first
        own = list(model[2].parameters())
        nn.init.normal_(model[2].weight, generator=torch.Generator().manual_seed(rank))
        nn.init.zeros_(model[2].bias)
    elif scene == "copied_experts":
        own = [*model[2].parameters(), *model[4].parameters()]
        model[4].load_state_dict(model[2].state_dict())
    elif scene in ("pipeline", "fully_sharded", "reduced_inside_the_step"):
        own = list(model.parameters())
    if scene == "fully_sharded":
        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def spoil_update(*_):
        if rank == 0 and (scene, step) in (("wrong_update", AT), ("wrong_last_update", STEPS - 1)):
            model[2].weight.data[0, 0] += 1e-3

    optimizer.register_step_post_hook(spoil_update)
    torch.manual_seed(0 if scene == "tensor_parallel" else 100 + rank)
    with monitor(model, optimizer, folder / scene, **({"watch": ["gradients"]} if scene == "gradients_only" else {})):
        if scene == "reduced_inside_the_step":
            optimizer.register_step_pre_hook(lambda *_: reduce_gradients(own))
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = 0.001 * step
            if (scene, step, rank) == ("overwritten", AT, 2):
                model[2].weight.data *= 1.01
            if scene == "never_reduced" or (scene in ("reduction_stops", "gradients_only") and step >= AT):
                own = [model[1].weight]
            output = model(torch.randn(16, 8))
            if scene == "pipeline" and rank < RANKS - 1:
                output.backward(torch.randn_like(output))
            else:
                output.square().mean().backward()
            if scene != "fully_sharded":
                reduce_gradients(each for each in model.parameters() if not any(each is other for other in own))
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    run_on_ranks(RANKS, lambda rank: [train(rank, scene, Path(sys.argv[1])) for scene in SCENES])
