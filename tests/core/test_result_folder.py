import errno
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from msprobe.core.errors import ToolError, UserError
from msprobe.core.files.output import ResultFolder


def write(results, stem, text="new"):
    return results.write(stem, "csv", text)


def files(folder):
    return {path: path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_files_appear_together_under_one_stamp_when_the_block_ends(tmp_path):
    folder = tmp_path / "new" / "结果 a+b"
    with ResultFolder(folder) as results:
        first, second = write(results, "result"), write(results, "step0/result")
        assert not list(folder.rglob("result*"))

    assert first == folder / f"result_{results.stamp}.csv"
    assert files(folder) == {first: "new", folder / "step0" / first.name: "new"}
    assert set(folder.iterdir()) == {first, second.parent}


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (ValueError(), ValueError), (OSError(errno.ENOSPC, "full"), ToolError)],
)
def test_a_run_that_fails_leaves_nothing(tmp_path, raised, seen):
    with pytest.raises(seen), ResultFolder(tmp_path) as results:
        write(results, "result")
        raise raised

    assert not list(tmp_path.iterdir())


def test_when_one_file_cannot_be_put_in_place_the_others_are_taken_back(tmp_path):
    (tmp_path / "step0").write_text("in the way")

    with pytest.raises(ToolError), ResultFolder(tmp_path) as results:
        for stem in ("first", "step0/second", "third"):
            write(results, stem)

    assert files(tmp_path) == {tmp_path / "step0": "in the way"}


def test_a_killed_run_leaves_nothing_that_looks_like_a_result(tmp_path):
    script = """
import os, pathlib, sys
from msprobe.core.files.output import ResultFolder
with ResultFolder(pathlib.Path(sys.argv[1])) as results:
    results.stage("result", "csv").write_text("half")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)

    assert sorted(files(tmp_path).values()) == ["", "half"]  # its lock, and its draft
    assert not [*tmp_path.rglob("result*"), *tmp_path.rglob("*.csv")]


def test_the_stamp_moves_on_past_earlier_results(tmp_path):
    now = datetime.now()
    stamps = [f"{now + timedelta(seconds=seconds):%Y%m%d%H%M%S}" for seconds in range(101)]
    for stamp in stamps[:-1]:
        (tmp_path / f"result_{stamp}.csv").write_text("old")
    earlier = files(tmp_path)

    with ResultFolder(tmp_path) as results:
        final = write(results, "result")

    assert results.stamp == stamps[-1]
    assert files(tmp_path) == earlier | {final: "new"}


def test_runs_at_the_same_time_get_different_stamps(tmp_path):
    with ResultFolder(tmp_path) as one, ResultFolder(tmp_path) as other:
        expected = {write(one, "result", "one"): "one", write(other, "result", "other"): "other"}

    assert one.stamp < other.stamp
    assert files(tmp_path) == expected


def test_a_file_that_took_the_name_during_the_run_is_not_replaced(tmp_path):
    with pytest.raises(ToolError, match="exists"), ResultFolder(tmp_path) as results:
        write(results, "first")
        taken = write(results, "second")
        taken.write_text("another program's")

    assert files(tmp_path) == {taken: "another program's"}


def test_two_results_with_one_name_do_not_silently_become_one(tmp_path):
    with pytest.raises(ToolError, match="exists"), ResultFolder(tmp_path) as results:
        write(results, "result", "rank 0")
        write(results, "result", "rank 1")

    assert files(tmp_path) == {}


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_a_file_in_place_of_the_folder_is_the_users_to_fix(tmp_path, name):
    (tmp_path / "file").touch()

    with pytest.raises(UserError, match="cannot write into"), ResultFolder(tmp_path / name):
        pass
