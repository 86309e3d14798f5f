import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from command import run
from many_ranks import table_bytes, write_ranks

from msprobe.comparison.measure.resume import ResumeFolder
from msprobe.core.files.user_state import signing_key, state_folder

# The command, which kills itself when it comes to judge its second table, or to move its second file into place.
DOOMED = """
import os, pathlib, sys
from msprobe.cli.main import main
from msprobe.pipeline import table_job
owner, name = (table_job, "diagnose_rank") if sys.argv[1] == "measuring" else (pathlib.Path, "rename")
methods = [lambda *_: os.kill(os.getpid(), 9), getattr(owner, name)]
setattr(owner, name, lambda *arguments: methods.pop()(*arguments))
main(sys.argv[2:])
"""


@pytest.fixture
def words(tmp_path):
    """Rank 0 has 12 measurements. Rank 1 has 5, since its calls from the fault on are measured as one group."""
    target, bench = write_ranks(tmp_path, ranks=3, faults={1: [2]})
    return ["compare", "-tp", target, "-gp", bench, "-o"]


def kill(moment, *words):
    assert subprocess.run([sys.executable, "-c", DOOMED, moment, *words]).returncode == -signal.SIGKILL


@pytest.mark.slow
def test_a_killed_comparison_goes_on_and_gives_the_same_tables(words, tmp_path):
    run(*words, tmp_path / "whole")
    kill("measuring", *words, tmp_path / "out")

    ran = run(*words, tmp_path / "out", "--resume")

    assert "1 table and 5 measurements were taken over" in ran.stdout
    assert table_bytes(tmp_path / "out") == table_bytes(tmp_path / "whole")
    assert not list(tmp_path.glob("out/.*"))


@pytest.mark.slow
def test_a_file_that_changed_is_measured_again_though_it_kept_its_size_and_time(words, tmp_path):
    kill("measuring", *words, tmp_path / "out")
    path = tmp_path / "target/step0/rank0/dump_tensor_data/Torch.cos.0.forward.output.0.npy"
    before = path.stat()
    np.save(path, -np.load(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    ran = run(*words, tmp_path / "out", "--resume")

    assert "0 tables and 16 measurements" in ran.stdout and "Torch.cos.0.forward" in ran.stdout


@pytest.mark.slow
def test_damaged_notes_cost_only_their_own_measurements(words, tmp_path):
    run(*words, tmp_path / "whole")
    kill("measuring", *words, tmp_path / "out")
    for path in tmp_path.glob("out/.resume-*/*"):
        path.write_bytes(path.read_bytes().replace(b'"Difference", 1.0', b'"Difference", 0.5', 1)[:-9])

    ran = run(*words, tmp_path / "out", "--resume")

    assert "0 tables and 12 measurements" in ran.stdout and table_bytes(tmp_path / "out") == table_bytes(
        tmp_path / "whole"
    )


def test_the_gate_does_not_pass_a_run_that_was_killed_between_two_of_its_files(words, tmp_path):
    kill("publishing", *words, tmp_path / "out")

    ran = run("gate", tmp_path / "out")

    assert len(table_bytes(tmp_path / "out")) == 1
    assert ran.status == 1 and "has not put all its files in place" in ran.stdout


@pytest.mark.slow
def test_a_look_at_one_rank_keeps_the_measurements_of_the_others(words, tmp_path):
    kill("measuring", *words, tmp_path / "out")
    run(*words, tmp_path / "out", "--rank", 0)

    assert "0 tables and 5 measurements were taken over" in run(*words, tmp_path / "out", "--resume").stdout


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """The words of a comparison of statistics that has left all its tables in `out`, as if killed at its end."""
    target, bench = write_ranks(tmp_path, ranks=3, steps=2, faults={1: [2]}, mode="statistics")
    words = ["compare", "-tp", target, "-gp", bench, "-o", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(ResumeFolder, "__exit__", lambda *_: None)
        run(*words)
    (tmp_path / "whole").mkdir()
    for path in tmp_path.glob("out/[!.]*"):
        path.rename(tmp_path / "whole" / path.name)
    return words


def test_finished_tables_of_statistics_are_kept(stopped, tmp_path):
    ran = run(*stopped, "--resume", "--jobs", 2)

    assert "6 tables and 0 measurements" in ran.stdout and "Torch.cos.2.forward" in ran.stdout
    assert table_bytes(tmp_path / "out") == table_bytes(tmp_path / "whole") and not list(tmp_path.glob("out/.*"))


def test_a_dump_that_changed_is_compared_again_with_the_steps_after_it(stopped, tmp_path):
    shutil.copy(tmp_path / "bench/step0/rank1/dump.json", tmp_path / "target/step0/rank1")

    ran = run(*stopped, "--resume")

    assert "2 tables and" in ran.stdout and "(step 1, rank 1)" in ran.stdout


def test_tables_that_were_made_with_other_options_are_not_kept(stopped, tmp_path):
    assert "0 tables and" in run(*stopped, "--resume", "--xlsx").stdout and not list(tmp_path.glob("out/.*"))


def test_a_saved_table_cannot_run_code(stopped, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for path in tmp_path.glob("out/.resume-*/*"):
        path.write_bytes(path.read_bytes()[:32] + pickle.dumps(Call()))

    ran = run(*stopped, "--resume")

    assert "0 tables and" in ran.stdout and not (tmp_path / "ran").exists()
    assert table_bytes(tmp_path / "out") == table_bytes(tmp_path / "whole")


def test_a_saved_table_cannot_stand_for_another(stopped, tmp_path):
    paths = list(tmp_path.glob("out/.resume-*/*"))
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, [*contents[1:], contents[0]], strict=True):
        path.write_bytes(content)

    assert "0 tables and" in run(*stopped, "--resume").stdout


@pytest.mark.parametrize("state", ["another_user", "whole/a_file/state"])
def test_tables_are_made_again_without_the_key_that_signed_them(stopped, tmp_path, monkeypatch, state):
    (tmp_path / "whole/a_file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / state))

    ran = run(*stopped, "--resume")

    assert "0 tables and" in ran.stdout and table_bytes(tmp_path / "out") == table_bytes(tmp_path / "whole")


def test_a_key_that_others_could_know_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    key = signing_key()
    assert signing_key() == key

    (state_folder() / "signing_key").chmod(0o644)
    assert signing_key() not in (key, None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", ".")
    assert signing_key() is None
