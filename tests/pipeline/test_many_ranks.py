import gc
import shutil

import pytest
from command import compare
from many_ranks import write_ranks

import msprobe
from msprobe.comparison import kept_tables
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.diagnosis.findings import ranking as findings
from msprobe.pipeline.job import run_job
from msprobe.report.result_names import Output


def test_the_odd_rank_comes_first_and_the_others_are_one_group(tmp_path):
    ran = compare(tmp_path, *write_ranks(tmp_path, ranks=6, faults={3: [2]}, mode="statistics"))

    assert [(group["ranks"], group["verdict"], group["is_odd"]) for group in ran.summary["ranks"]] == [
        ([3], "error", True),
        ([0, 1, 2, 4, 5], "pass", False),
    ]
    assert "rank 3 stands out: an error begins at Torch.cos.2.forward" in ran.stdout
    assert "step 0, ranks 0-2, 4-5: pass" in ran.stdout


def test_a_fault_on_all_ranks_is_told_once_and_crowds_out_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "MAX_REPEATS", 1)
    faults = {rank: [1] for rank in range(6)} | {5: [4]}

    ran = compare(tmp_path, *write_ranks(tmp_path, ranks=6, faults=faults, mode="statistics"))

    assert [(found["call"], found["ranks"]) for found in ran.summary["findings"]][1:] == [
        ("Torch.cos.1.forward", [0, 1, 2, 3, 4]),
        ("Torch.cos.4.forward", [5]),
    ]
    assert "Torch.cos.1.forward  (step 0, ranks 0-4)" in ran.stdout and "2 calls differ" in ran.stdout


@pytest.mark.slow
def test_no_table_is_alive_while_the_next_is_measured(tmp_path):
    sides, alive = write_ranks(tmp_path, ranks=3, steps=2, faults={1: [2]}), set()

    def count(*_):
        alive.add(
            sum(
                type(thing) is Table and tmp_path in thing.target.parents
                for thing in gc.get_objects()
                if type(thing) is Table and thing.target
            )
        )

    run_job(Request(*sides), Output(tmp_path / "out"), progress=lambda _, done, total: done == total and count())

    assert alive == {1}


def test_tables_that_python_keeps_on_disk_give_the_same_frame(tmp_path, monkeypatch):
    sides = write_ranks(tmp_path, ranks=3, faults={1: [2]}, mode="statistics")
    in_memory = msprobe.compare(*sides).to_dataframe()
    monkeypatch.setattr(kept_tables, "_ROWS_IN_MEMORY", 20)

    assert msprobe.compare(*sides).to_dataframe().equals(in_memory)


def test_a_step_that_the_target_lacks_is_blamed_on_no_rank(tmp_path):
    target, bench = write_ranks(tmp_path, ranks=2, steps=2, mode="statistics")
    shutil.rmtree(target / "step1")

    summary = compare(tmp_path, target, bench).summary

    assert summary["verdict"] == "error" and [group["steps"] for group in summary["ranks"]] == [[0]]
