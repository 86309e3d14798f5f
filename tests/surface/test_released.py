"""What has been released stays. Nothing in `released.txt` or `stored/` is ever changed or removed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import surface
from command import run
from dump_builder import DumpBuilder

import msprobe
from msprobe.dump.model import FORMAT_VERSION
from msprobe.pytorch import PrecisionDebugger
from msprobe.report.summary_json import SCHEMA

STORED = Path(__file__).with_name("stored")
X = np.array([1, -2, 3], np.float32)


def test_the_public_surface_loses_nothing_and_grows_only_on_purpose():
    current, released = surface.current(), surface.released()

    assert released - current == set(), "programs depend on these"
    assert current - released == set(), surface.__doc__


def test_each_format_that_is_written_has_a_stored_sample():
    assert (STORED / f"dump-{FORMAT_VERSION}").is_dir() and (STORED / f"summary-{SCHEMA}").is_dir()


@pytest.mark.parametrize("dump", sorted(STORED.glob("dump-*")), ids=lambda path: path.name)
@pytest.mark.parametrize(("task", "factor"), [("tensor", 3.0), ("statistics", 2.0)])
def test_a_stored_dump_opens_whole(dump, task, factor, tmp_path):
    """Each holds `torch.mul(X, factor)`, forward and backward."""
    itself = msprobe.compare(dump / task, dump / task)
    assert (itself.verdict, itself.coverage.compared, itself.incomplete) == ("pass", 6, [])

    for name, result in (("same", X * factor), ("other", X * factor + 1)):
        fresh = DumpBuilder(tmp_path / name, task)
        fresh.forward("Torch.mul.0.forward", [X, factor], [result])
        rows = msprobe.compare(fresh.save(), dump / task / "dump.json").to_dataframe().set_index("NPU Name")
        assert (rows.loc["Torch.mul.0.forward.output.0", "Verdict"] == "error") == (name == "other")


def test_todays_recording_agrees_with_a_stored_one(tmp_path):
    torch = pytest.importorskip("torch")
    x, arriving = torch.tensor(X, requires_grad=True), torch.ones(3)
    with PrecisionDebugger(task="statistics", dump_path=tmp_path, level="L1").start(rank_id=0):
        torch.mul(x, 2.0).backward(arriving)
    PrecisionDebugger.close()

    for dump in STORED.glob("dump-*"):
        rows = msprobe.compare(tmp_path / "step0/rank0", dump / "statistics").to_dataframe()
        assert list(rows["Verdict"]) == ["pass"] * 6 and rows["RelativeL2"].max() == 0


def test_todays_layout_and_row_sums_agree_with_stored_ones(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Embedding.from_pretrained(torch.arange(6.0).view(2, 3))
    with PrecisionDebugger(task="statistics", dump_path=tmp_path, level="L0").start(model, rank_id=0):
        model(torch.tensor([[1, 0]]))
    PrecisionDebugger.close()

    fresh, stored = tmp_path / "step0/rank0", STORED / "layout-1"
    assert (fresh / "row_sums.bin").read_bytes() == (stored / "row_sums.bin").read_bytes()
    today, earlier = (json.loads((folder / "layout.json").read_text()) for folder in (fresh, stored))
    ids = [layout.pop("passes")[0]["record"]["input_args"][0]["row_sums"] for layout in (today, earlier)]
    assert ids[0] == ids[1] and {key: today[key] for key in earlier} == earlier


@pytest.mark.parametrize("results", sorted(STORED.glob("summary-*")), ids=lambda path: path.name)
def test_stored_results_are_judged_again(results, tmp_path):
    ran = run("gate", results)
    assert ran.status == 1 and "Torch.mul.0.forward" in ran.stdout

    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    (table,) = tmp_path.glob("*.csv")
    table.rename(tmp_path / table.name.replace("rank0", "rank1"))
    assert table.name in run("gate", tmp_path).stdout  # which only the summary knows of
