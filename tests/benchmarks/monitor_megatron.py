"""Checks the monitor on Megatron Core's own optimizers, on two gloo ranks.

    PYTHONPATH=tests python tests/benchmarks/monitor_megatron.py

Each of its optimizers trains a small model for three steps. With float16, its scaler skips the second. The ranks'
sketches of the first step must give those of a single process in float32.
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import torch.distributed as dist
from layouts.processes import run_on_ranks
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from watched_trainings import Run, assert_close, batch_of, make_model, make_training, train

from msprobe.pytorch import monitor
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.step_counter import StepCounter, StepEnds

CASES = list(itertools.product([torch.float32, torch.bfloat16, torch.float16], [False, True]))


def put_cuda_on_host():
    """Megatron names the device in many places."""

    def on_host(make):
        return lambda *args, **options: make(*args, **options | {"device": "cpu"})

    torch.cuda.current_device = lambda: "cpu"
    torch.tensor, torch.zeros = on_host(torch.tensor), on_host(torch.zeros)
    torch.cuda.FloatTensor = torch.FloatTensor
    kind = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *args: kind(tensor, *args) if args else kind(tensor).replace(".", ".cuda.")


def train_each(rank, folder):
    put_cuda_on_host()
    parallel_state.initialize_model_parallel()
    for number, (dtype, is_distributed) in enumerate(CASES):
        precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
        config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, **precision)
        reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=is_distributed)
        (bare := make_model().to(dtype)).config = config
        model = DistributedDataParallel(config, reduction, bare)
        settings = {"lr": 1e-3, "weight_decay": 0, "clip_grad": 0, "initial_loss_scale": 64, "hysteresis": 1}
        optimizer = get_megatron_optimizer(
            OptimizerConfig(use_distributed_optimizer=is_distributed, **settings, **precision), [model]
        )
        counted = []
        hooks = LoopHooks(StepCounter(StepEnds(lambda counted=counted: counted.append(1)), counts_batches=False))
        with monitor(model, optimizer, folder / str(number)):
            for step in range(3):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                loss = model(batch_of(step).chunk(2)[rank].to(dtype)).float().square().mean()
                optimizer.scale_loss(loss * (torch.inf if step == 1 and precision["fp16"] else 1)).backward()
                model.finish_grad_sync()
                optimizer.step()
        hooks.remove()
        assert len(counted) == 3, "msprobe record counts other steps"
        dist.barrier()


def main(folder):
    run_on_ranks(2, train_each, folder)
    with monitor(*(training := make_training(lr=1e-3)), folder / "single"):
        train(*training, [0])
    single = Run(folder / "single")
    for number, (dtype, is_distributed) in enumerate(CASES):
        ranks = [Run(folder / str(number), rank) for rank in range(2)]
        tolerance = 1e-4 if dtype is torch.float32 else 5e-2
        for rank in ranks:
            assert rank.block.is_skipped.tolist() == [False, dtype is torch.float16, False]
            assert not rank.description.omissions, rank.description.omissions
        assert_close((ranks[0].losses[0] + ranks[1].losses[0]) / 2, single.losses[0], tolerance)
        for key in (key for key, channel in single.channels.items() if channel.group is not None):
            parts = [rank.sketches(*key)[0] for rank in ranks if key in rank.channels]
            assert_close(sum(parts) if is_distributed else np.mean(parts, 0), single.sketches(*key)[0], tolerance)
        scales = ranks[0].block.loss_scales.tolist()
        sys.stdout.write(f"{dtype}, distributed optimizer: {is_distributed}, loss scales {scales}: right\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
