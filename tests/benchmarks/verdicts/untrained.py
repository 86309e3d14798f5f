"""The set `untrained`: the cases of tests/benchmarks/faults."""

import re
from functools import partial
from pathlib import Path

import torch
from benchmarks.verdicts.pairs import Pair, Selection, Truth
from record import CASES, Recording, record_case


def list_pairs(selection: Selection) -> list[Pair]:
    return [
        Pair(name, task, partial(_record, name, Recording(selection.seed, task, selection.level)))
        for name, task in selection.choose(CASES)
    ]


def _record(name: str, recording: Recording, folder: Path) -> Truth:
    torch.backends.mkldnn.enabled = False  # its fused LSTM would bypass the simulated device's kernels
    found = record_case(name, recording, folder.resolve())
    accept = tuple(f"^{re.escape(call)}$" for call in found["accept"])
    return Truth(name, accept, found.get("step"), found.get("rank") if found["ranks"] > 1 else None)
