"""Time `msprobe compare` on sixteen ranks against one process, beside two single processes with as many bytes.

    python tests/benchmarks/layout_scale.py [--tp 16 --dp 1] [--layers 2] [--keep DIR]

The ranks are real gloo processes. Each has its own copy of the activations that tensor parallelism does not split, so
the single processes get more layers, until their dumps are about as large. Memory is the peak of the proportional set
sizes of the command and its workers together, which needs Linux. The goals are at most twice the memory, and 1.5 times
the time for each byte.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("MSPROBE_LOG_LEVEL", "3")

import torch
import torch.distributed as dist
import torch.nn.functional as F
from layouts.groups import Groups
from layouts.job import Job
from layouts.processes import run_on_ranks
from layouts.recording import load_lazy_imports
from layouts.tensor_parallel import ColumnParallelLinear, Region, RowParallelLinear
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch import PrecisionDebugger

VOCABULARY, WIDTH, HEAD, HIDDEN, ROWS, LENGTH = 2048, 1024, 64, 2816, 4, 96
MOST_MEMORY, MOST_TIME = 2.0, 1.5


class Block(nn.Module):
    def __init__(self, region):
        super().__init__()

        def linear(kind, inputs, outputs):
            whole = nn.Linear(inputs, outputs, bias=False)
            return kind(region, whole.weight) if region.group.size > 1 else whole

        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q_proj, self.k_proj, self.v_proj = (linear(ColumnParallelLinear, WIDTH, WIDTH) for _ in range(3))
        self.o_proj = linear(RowParallelLinear, WIDTH, WIDTH)
        self.gate_proj, self.up_proj = (linear(ColumnParallelLinear, WIDTH, HIDDEN) for _ in range(2))
        self.down_proj = linear(RowParallelLinear, HIDDEN, WIDTH)

    def forward(self, x):
        normed = self.input_layernorm(x)
        qkv = (p(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj))
        x = x + self.o_proj(F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Model(nn.Module):
    def __init__(self, layers, region):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block(region) for _ in range(layers)))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, input_ids):
        return self.lm_head(self.norm(self.layers(self.embed_tokens(input_ids))))


class ProductsInFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            return func(*(x.double() for x in args)).float()
        return func(*args, **(kwargs or {}))


def record_rank(rank, job, level, task, folder):
    """A job with a seed rounds differently, since equal tensors are compared faster than those of two devices."""
    torch.manual_seed(0)
    groups = Groups(job)
    model = Model(job.layers, Region(groups.tp))
    ids = groups.dp.own_part(torch.randint(VOCABULARY, (ROWS, LENGTH + 1)), 0)
    kernels = ProductsInFloat64() if job.seed else contextlib.nullcontext()
    with PrecisionDebugger(task=task, level=level, dump_path=folder).start(model), kernels:
        logits = model(ids[:, :-1].contiguous())
        (F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()) / job.dp).backward()
        for parameter in model.parameters() if job.dp > 1 else ():
            dist.all_reduce(parameter.grad, group=groups.dp.handle)
    PrecisionDebugger.close()


def record(job, options, root):
    folder = root / f"{job.name}-{options.task}-{options.level}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            run_on_ranks(job.ranks, record_rank, job, options.level, options.task, Path(scratch, "dump"))
            Path(scratch, "dump").rename(folder)
    return folder


def bytes_on_disk(*folders):
    """Equal tensors are hard links to one file, which counts once."""
    files = (file.stat() for folder in folders for file in folder.rglob("*") if file.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def memory_of_tree(pid):
    """In bytes, of a process and its descendants. A page that several of them share counts once."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
    except OSError:  # it has ended
        return 0
    own = sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    return own + sum(map(memory_of_tree, children))


def compare(target, bench):
    """Return the seconds, the peak memory and the verdict."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", "msprobe", "compare", target, bench, "-o", out]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
            while process.poll() is None:
                peak = max(peak, memory_of_tree(process.pid))
                time.sleep(0.02)
        seconds = time.perf_counter() - start
        for summary in Path(out).glob("summary_*.json"):
            return seconds, peak, json.loads(summary.read_text())["verdict"]
        log.seek(0)
        sys.exit(f"msprobe compare failed:\n{log.read().decode(errors='replace')[-2000:]}")


def record_pairs(options, root):
    many = record(Job(layers=options.layers, tp=options.tp, dp=options.dp), options, root)
    one = record(Job(layers=options.layers), options, root)
    shallow = record(Job(layers=options.layers - 1), options, root)
    per_layer = bytes_on_disk(one) - bytes_on_disk(shallow)
    layers = options.layers + round((bytes_on_disk(many) - bytes_on_disk(one)) / (2 * per_layer))
    twins = tuple(record(Job(layers=layers, seed=seed), options, root) for seed in (1, 0))
    return {
        f"{options.tp * options.dp} against 1, {options.layers} layers": (many, one),
        f"1 against 1, {layers} layers": twins,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=int, choices=(1, 2, 4, 8, 16), default=16)
    parser.add_argument("--dp", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--task", choices=("tensor", "statistics"), default="tensor")
    parser.add_argument("--level", choices=("mix", "L0"), default="L0", help="at L0, both pairs compare the same calls")
    parser.add_argument("--rounds", type=int, default=3, help="the pairs take turns, and the medians count")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep recordings here, and reuse those that are")
    options = parser.parse_args()

    torch.set_num_threads(1)
    load_lazy_imports()
    with tempfile.TemporaryDirectory() as scratch:
        (root := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        pairs = record_pairs(options, root)
        sizes = {name: bytes_on_disk(*pair) for name, pair in pairs.items()}
        rounds = [{name: compare(*pair) for name, pair in pairs.items()} for _ in range(options.rounds)]

    figures = []
    for name, size in sizes.items():
        seconds, peaks, verdicts = zip(*(one_round[name] for one_round in rounds), strict=True)
        median, peak = statistics.median(seconds), statistics.median(peaks)
        print(f"{name:26}{size / 1e6:7,.0f} MB on disk {median:7.2f} s {peak / 1e6:6,.0f} MB of memory  {verdicts[0]}")
        figures.append((median / size, peak))
    time_ratio, memory_ratio = (many / one for many, one in zip(*figures, strict=True))
    print(f"memory: {memory_ratio:.2f} times (goal: at most {MOST_MEMORY})")
    print(f"time for each byte: {time_ratio:.2f} times (goal: at most {MOST_TIME})")


if __name__ == "__main__":
    main()
