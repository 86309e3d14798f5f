"""The commands that a report gives for an undecided row, run just as it prints them."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from command import run

import msprobe

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

# The gain is more than rounding typically explains, and less than it may at most.
SCRIPT = """
import os, torch

class Sinc(torch.nn.Module):
    def forward(self, x):
        return torch.sinc(x).mul_(1.055 if dtype is torch.bfloat16 else 1.0)

dtype = getattr(torch, os.environ["DTYPE"])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), Sinc()).to(dtype)
model(torch.randn(16, 32).to(dtype))
"""


def test_each_printed_experiment_decides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    Path("my model.py").write_text(SCRIPT)

    def run_as(dtype, command):
        monkeypatch.setenv("DTYPE", dtype)
        return run(*shlex.split(command)[1:])

    for dtype, folder in ("bfloat16", "npu dump"), ("float32", "gpu dump"):
        run_as(dtype, f"msprobe record --task tensor --level L0 -o '{folder}' -- python 'my model.py'")
    undecided = msprobe.compare("npu dump", "gpu dump", jobs=1)

    assert undecided.verdict == "warning"
    for sentence, dtype in zip(undecided.next_steps, ("float32", "bfloat16"), strict=True):
        record, compare = re.findall("`(.*?)`", sentence)
        assert run_as(dtype, record).status == 0
        decided = run_as(dtype, compare)
        assert decided.status == 1 and re.search(r"Suspect +Module\.1\.Sinc", decided.stdout), decided.stdout
        assert "Next " not in decided.stdout
