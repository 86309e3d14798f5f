"""Records a DDP training on four gloo processes, and links its ranks until there are as many as wanted.

    python tests/benchmarks/ddp_dumps.py FOLDER RANKS STEPS

The target's products round differently, and its rank 1 has a wrong GELU, whose error reaches all ranks' gradients.
"""

import json
import multiprocessing
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch import PrecisionDebugger

REAL_RANKS, WIDTH, LAYERS = 4, 32, 12


class Device(TorchDispatchMode):
    def __init__(self, is_faulty):
        super().__init__()
        self.is_faulty = is_faulty

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if name in ("mm", "addmm"):
            return func(*(each.double() for each in args), **(kwargs or {})).float()
        result = func(*args, **(kwargs or {}))
        return result * 1.1 if name == "gelu" and self.is_faulty else result


def train(folder, side, rank, steps):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / f"{side}.store").as_uri(), rank=rank, world_size=REAL_RANKS)
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, "gelu", norm_first=True) for _ in range(LAYERS))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    config = folder / f"{side}{rank}.json"
    config.write_text(json.dumps({"task": "statistics", "level": "mix", "dump_path": str(folder / side)}))
    debugger = PrecisionDebugger(config)
    torch.manual_seed(1 + rank)
    with Device(is_faulty=rank == 1) if side == "target" else nullcontext():
        for _ in range(steps):
            with debugger.start(model):
                loss = model(torch.randn(8, 2, WIDTH)).square().mean()
                loss.backward()
                dist.all_reduce(loss.detach().clone())
                optimizer.step()
            optimizer.zero_grad()
            debugger.step()
    dist.barrier()


def main():
    folder, ranks, steps = Path(sys.argv[1]).absolute(), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for side in ("target", "bench"):
        with multiprocessing.get_context("fork").Pool(REAL_RANKS) as pool:
            pool.starmap(train, [(folder, side, rank, steps) for rank in range(REAL_RANKS)], chunksize=1)
        for step in (folder / side).glob("step*"):
            for rank in range(REAL_RANKS, ranks):
                shutil.copytree(step / f"rank{rank % REAL_RANKS}", step / f"rank{rank}", copy_function=os.link)
    (folder / "done").touch()


if __name__ == "__main__":
    main()
