"""What the monitor adds to a training step, beside mindstudio-probe's `TrainerMon`: CPU time, and bytes on disk.

    python tests/benchmarks/monitor_cost.py --original ENV/bin/python

Each setting runs in a process of its own, on one thread. The process has two copies of the model, watches one of them,
and lets them take turns, so that both meet the same load of the machine. The medians of their steps are reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_UP, STEPS = 3, 40
VOCABULARY, WIDTH, DEPTH, BATCH, LENGTH = 448, 128, 4, 8, 64
OPERATIONS = {"ops": ["min", "max", "mean", "norm"]}
COLLECTORS = ("wg_distribution", "xy_distribution", "mv_distribution", "param_distribution")
SETTINGS = {
    "msprobe, gradients and updates": {"watch": ["gradients", "updates"]},
    "original, wg_distribution": {"wg_distribution": True, **OPERATIONS},
    "msprobe, defaults": {},
    "original, four collectors": {**dict.fromkeys(COLLECTORS, True), **OPERATIONS},
}


def make_training():
    """A transformer with 0.92 million parameters in 53 tensors."""
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

        def forward(self, x):
            heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(self.first_norm(x)).chunk(3, -1))
            x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
            return x + self.mlp(self.second_norm(x))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
            self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

        def forward(self, ids):
            return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(torch.arange(LENGTH)))))

    torch.manual_seed(0)
    model = Transformer()
    return model, torch.optim.AdamW(model.parameters())


def time_step(model, optimizer):
    import torch

    ids = torch.randint(VOCABULARY, (BATCH, LENGTH))
    start = time.process_time()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
    optimizer.step()
    return time.process_time() - start


def measure(name):
    import torch

    torch.set_num_threads(1)
    bare, watched = make_training(), make_training()
    if name.startswith("original"):
        from msprobe.pytorch import TrainerMon

        Path("config.json").write_text(json.dumps(SETTINGS[name]))
        TrainerMon("config.json", params_have_main_grad=False).set_monitor(*watched)
    else:
        from msprobe.pytorch import monitor

        monitor(*watched, "monitor_output", **SETTINGS[name]).start()
    for _ in range(WARM_UP):
        time_step(*watched), time_step(*bare)
    earlier_bytes = bytes_written()
    # A monitor's wrappers also pass the other copy's calls on, which takes microseconds.
    seconds = [(time_step(*bare), time_step(*watched)) for _ in range(STEPS)]
    result = {
        "bare": statistics.median(without for without, _ in seconds),
        "added": statistics.median(with_it - without for without, with_it in seconds),
        "bytes": (bytes_written() - earlier_bytes) / STEPS,
    }
    Path("result.json").write_text(json.dumps(result))


def bytes_written():
    return sum(file.stat().st_size for file in Path("monitor_output").rglob("*") if file.is_file())


def in_a_process(name, original):
    is_original = name.startswith("original")
    environment = {key: value for key, value in os.environ.items() if not (is_original and key == "PYTHONPATH")}
    with tempfile.TemporaryDirectory() as folder:
        command = [original if is_original else sys.executable, Path(__file__).absolute(), "--measure", name]
        ran = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
        if ran.returncode:
            sys.exit(ran.stderr[-2000:])
        return json.loads(Path(folder, "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", metavar="PYTHON")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    for name in SETTINGS:
        if arguments.original or not name.startswith("original"):
            bare, added, size = in_a_process(name, arguments.original).values()
            print(f"{name:32} bare {bare * 1e3:5.1f} ms  adds {added * 1e3:6.1f} ms  {size / 1e3:5.1f} KB a step")
    return None


if __name__ == "__main__":
    main()
