"""`ConfigChecker` in a process of its own, since `apply_patches` lasts as long as the process."""

import subprocess
import sys

import openpyxl
import pytest

pytest.importorskip("torch")

pytestmark = pytest.mark.slow

SCRIPT = """
import argparse, copy, pickle, random, sys, types
import torch
from msprobe.core.config_check import ConfigChecker

def train(name, is_changed):
    ConfigChecker.apply_patches()
    torch.manual_seed(0)
    random.seed(int(is_changed))
    model = torch.nn.Sequential(torch.nn.Embedding(50_000, 3), torch.nn.Linear(3, 4), torch.nn.Dropout(is_changed / 2))
    ids = torch.arange(50_000)
    if is_changed:
        model[1].weight.data = model[1].weight.data.flip(0)
        ids[7] += 1
        random.shuffle([1, 2])
        torch.nn.init.normal_(torch.empty(1))
    arguments = argparse.Namespace(lr=1 + is_changed, params_dtype=torch.bfloat16, save=name)
    sys.modules["megatron.training.global_vars"] = types.SimpleNamespace(_GLOBAL_ARGS=arguments)
    state = torch.get_rng_state()
    ConfigChecker(model.eval(), output_zip_path=f"{name}.zip")
    model(ids)
    assert state.equal(torch.get_rng_state())
    assert b"msprobe" not in pickle.dumps(model) and not copy.deepcopy(model)._forward_pre_hooks

for name in ("bench", "same", "changed"):
    train(name, name == "changed")
    ConfigChecker.compare("bench.zip", f"{name}.zip", name)
"""


@pytest.fixture(scope="module")
def sheets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checker")
    (folder / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    books = {name: openpyxl.load_workbook(folder / name / "result.xlsx") for name in ("same", "changed")}
    return {name: {sheet.title: list(sheet.values)[1:] for sheet in book} for name, book in books.items()}


def test_equal_runs_pass_every_sheet(sheets):
    names = "env", "pip", "dataset", "weights", "hyperparameters", "random"

    assert sheets["same"]["summary"] == [(name, "pass") for name in names]


def test_reversed_rows_and_one_other_token_are_seen(sheets):
    rows = sheets["changed"]["weights"] + sheets["changed"]["dataset"]

    assert [row[2] for row in rows if not row[3]] == ["1.weight", "args.0"]


def test_seeds_dropout_and_the_arguments_of_megatron_are_compared(sheets):
    assert [row[2:5] for row in sheets["changed"]["hyperparameters"]] == [
        ("lr", "1", "2"),
        ("model.dropout_rates", "[]", "[0.5]"),
        ("random.seed", "0", "1"),
    ]


def test_shuffling_and_initialisers_are_counted(sheets):
    failed = [row for row in sheets["changed"]["random"] if not row[6]]

    assert sorted(row[0] for row in failed) == ["random.shuffle", "torch.Tensor.normal_"]
    assert all(row[3].startswith("File train.py, line") for row in failed)
