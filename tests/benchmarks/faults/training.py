"""Trains one rank of one side of a case under the recorder."""

import json
import os
import random
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from cases import Case
from device import Device
from models import Batch
from planting import Run

from msprobe.pytorch import PrecisionDebugger

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, lr=1e-3),
}
FLOAT16_LOSS_SCALE = 256.0


class Recording(NamedTuple):
    seed: int
    task: str
    level: str


def train(case: Case, side: str, rank: int, recording: Recording, dump: Path, scratch: Path) -> None:
    """`side` is "bench" (plain CPU), "control" (the simulated device) or "target" (the device and the fault)."""
    if case.parallel:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=rank, world_size=case.world_size)
    debugger = _debugger(recording, dump, scratch / f"config{rank}.json")
    precision = (side == "bench" and case.bench_precision) or case.precision
    run = _prepare(case, precision, rank, recording.seed)
    if case.fault and side == "target" and rank == case.world_size - 1:
        case.fault(run)
    model = torch.nn.parallel.DistributedDataParallel(run.model) if case.parallel == "data" else run.model

    for step, batch in enumerate(run.batches):
        run.device.step = step
        debugger.start(model)
        with nullcontext() if side == "bench" else run.device:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                loss = model(**batch)
            (loss * FLOAT16_LOSS_SCALE if case.precision == "float16" else loss).backward()
            if run.optimizer and case.records_optimizer:
                run.optimizer.step()
        debugger.stop()
        debugger.step()
        if run.optimizer and not case.records_optimizer:
            run.optimizer.step()
        model.zero_grad()
    if case.parallel:
        dist.barrier()


def _debugger(recording: Recording, dump: Path, config: Path) -> PrecisionDebugger:
    everything = {"scope": [], "list": [], "data_mode": ["all"]}
    settings = {"task": recording.task, "level": recording.level, "dump_path": str(dump), "rank": [], "step": []}
    config.write_text(json.dumps(settings | {recording.task: everything}))
    return PrecisionDebugger(config_path=str(config))


def _prepare(case: Case, precision: str, rank: int, seed: int) -> Run:
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    torch.manual_seed(seed)
    model = case.model()
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm | torch.nn.GroupNorm):  # trained norms are not the identity
            torch.nn.init.normal_(module.weight, 1.0, 0.1)
            torch.nn.init.normal_(module.bias, 0.0, 0.1)
    model.to(dtype)
    torch.manual_seed(1000 * (seed + 1) + (rank if case.parallel == "data" else 0))
    batches = [_in_dtype(model.batch(), dtype) for _ in range(case.steps)]
    optimizer = OPTIMIZERS[case.optimizer](model.parameters()) if case.optimizer else None
    return Run(model, optimizer, batches, Device(seed), random.Random(f"{seed} {precision} {case.kinds}"))


def _in_dtype(batch: Batch, dtype: torch.dtype) -> Batch:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in batch.items()}
