"""A small training under `TrainerMon` or `TrainerMonitorV2`, and reading the tables that they write."""

import csv
import json
import os
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from msprobe.core.monitor_v2.trainer import TrainerMonitorV2
from msprobe.pytorch import TrainerMon

COLLECTORS = dict.fromkeys(("wg_distribution", "xy_distribution", "mv_distribution", "param_distribution"), True)
MONITORS = {name: {"enabled": True} for name in ("module", "weight_grad", "optimizer", "param")}


class Net(nn.Module):
    """One tensor feeds three consumers, an in-place ReLU changes a view, and dropout draws random numbers."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.act, self.drop, self.last = nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.drop(x + self.act(self.left(x)) * self.right(x)))


def build(**settings):
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.Adam(model.parameters(), **{"lr": 0.01} | settings)


def train(model, optimizer, steps=2, micro_batches=1, factor=lambda step, micro_step: 1):
    for step in range(steps):
        for micro_step in range(micro_batches):
            model(torch.randn(6, 5, 4) * factor(step, micro_step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer_mon(folder, **config):
    """Make a `TrainerMon` that has its config in `folder` and writes there."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    with patch.dict(os.environ, MONITOR_OUTPUT_DIR=str(folder)):
        return TrainerMon(folder / "config.json")


def monitor_v2(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"output_dir": str(folder / "out")} | config))
    return TrainerMonitorV2(folder / "config.json", fr="pytorch")


def rows(folder, kind):
    paths = sorted([*Path(folder).glob(f"*/{kind}_[0-9]*.csv"), *Path(folder).glob(f"out/*/{kind}_step*.csv")])
    return [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]


def norms(folder, kind, name):
    return [float(row["norm"]) for row in rows(folder, kind) if row["name"] == name]
