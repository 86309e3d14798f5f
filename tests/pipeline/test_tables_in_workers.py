"""Whole tables in worker processes give the bytes of tables that this process makes."""

import os
import re
import signal

import numpy as np
import pytest
from command import run
from dump_builder import DumpBuilder
from scenes import normal, rounded

import msprobe
from msprobe.core.pools import pool
from msprobe.diagnosis import ranks
from msprobe.pipeline import step_tables

pytestmark = pytest.mark.slow

RANKS, FAULTY = 8, 5


def write_run(folder, mode, steps=2):
    """Each rank multiplies, and an all-reduce brings the fault of one rank to all. The target has no last rank."""
    for side, step in ((side, step) for side in ("target", "bench") for step in range(steps)):
        is_target = side == "target"
        x, w = normal(16, 32, seed=step), [normal(32, 32, seed=9 + rank) for rank in range(RANKS)]
        parts = [rounded(x @ own.T, is_target) for own in w]
        parts[FAULTY] *= np.float32(1.1 if is_target else 1)
        for rank in range(RANKS - is_target):
            dump = DumpBuilder(folder / side / f"step{step}/rank{rank}", mode)
            dump.forward("Functional.linear.0.forward", [x, w[rank]], [parts[rank]])
            dump.forward("Distributed.all_reduce.0.forward", [parts[rank]], [sum(parts)])
            dump.save()
    return folder / "target", folder / "bench"


def result_bytes(folder):
    without_stamp = re.compile(rb"_\d{14}\.|" + re.escape(os.fsencode(folder)))
    return [without_stamp.sub(b"", path.read_bytes()) for path in sorted(folder.glob("[!.]*"))]


@pytest.fixture(autouse=True)
def small_tables_go_to_workers(monkeypatch):
    monkeypatch.setattr(step_tables, "_JSON_WORTH_A_PROCESS", 0)
    monkeypatch.setattr(ranks, "_GATHERED_AT_ONCE", 3)


@pytest.mark.parametrize(("mode", "steps"), [("statistics", 2), ("tensor", 1)])
def test_all_files_are_the_same_with_one_job_and_with_two(tmp_path, monkeypatch, mode, steps):
    sides = write_run(tmp_path, mode, steps)
    (tmp_path / "policy.yaml").write_text("version: 1\naccept:\n  - match: Functional.linear\n    reason: known\n")

    def compare(jobs):
        out = tmp_path / f"out{jobs}"
        options = ["--policy", tmp_path / "policy.yaml"] if mode == "statistics" else []
        ran = run("compare", *sides, "-o", out, "--jobs", jobs, "--junit", out / "junit.xml", *options)
        assert ran.status == 1 and (f"{steps} rows under" if options else "(step 0, rank 5)") in ran.stdout
        return result_bytes(out)

    alone = compare(1)
    monkeypatch.delattr(step_tables, "make_table")  # so this process cannot make any

    assert compare(2) == alone and len(alone) == RANKS * steps + 3


def test_python_gets_the_same_findings_and_rows_from_workers(tmp_path):
    sides = write_run(tmp_path, "statistics")

    alone, shared = (msprobe.compare(*sides, jobs=jobs) for jobs in (1, 2))

    assert shared.findings == alone.findings and shared.to_dataframe().equals(alone.to_dataframe())
    assert [(found.step, found.rank, found.inherited_rows) for found in shared.findings] == [(0, 5, 8), (1, 5, 8)]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGSTOP])
def test_a_table_whose_worker_dies_or_freezes_is_made_by_the_command(tmp_path, monkeypatch, caplog, ending):
    sides = write_run(tmp_path, "statistics", steps=1)
    run("compare", *sides, "-o", tmp_path / "whole", "--jobs", 1)
    send, endings = pool._Worker.send, [ending]

    def end_and_send(worker, *message):
        if worker.started and endings:
            worker.process.send_signal(endings.pop())
        send(worker, *message)

    monkeypatch.setattr(pool._Worker, "send", end_and_send)

    ran = run("compare", *sides, "-o", tmp_path / "out", "--jobs", 2, "--timeout", 0.5)

    assert "a worker could not finish step0/rank" in ran.stderr + caplog.text
    assert result_bytes(tmp_path / "out") == result_bytes(tmp_path / "whole")
