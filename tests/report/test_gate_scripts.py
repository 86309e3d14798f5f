"""Gates of the kind that users wrote for mindstudio-probe, and the one that the manual teaches."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas
import pytest
from command import compare
from small_runs import record_root, two_sides

MANUAL = Path(__file__).parents[2] / "docs" / "ci.md"
RANKS = "rank0 rank1"


def pandas_gate(folder, column, word):
    for path in folder.glob("compare_result_*"):
        table = pandas.read_csv(path) if path.suffix == ".csv" else pandas.read_excel(path)
        if (table[column] == word).any():
            return "fail"
    return "pass"


def openpyxl_gate(folder, column, word):
    for path in folder.glob("compare_result_*.xlsx"):
        rows = openpyxl.load_workbook(path, read_only=True).active.iter_rows(values_only=True)
        index = next(rows).index(column)
        if any(row[index] == word for row in rows):
            return "fail"
    return "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gate", "form", "mode", "column", "word"),
    [
        (pandas_gate, "-i", "tensor", "Accuracy Reached or Not", "No"),
        (openpyxl_gate, "-i", "tensor", "Accuracy Reached or Not", "No"),
        (pandas_gate, "-i", "statistics", "Result", "Warning"),
        (openpyxl_gate, "-i", "md5", "Result", "Different"),
        (pandas_gate, "-tp", "tensor", "Result", "error"),
        (pandas_gate, "-tp", "statistics", "Result", "error"),
    ],
)
def test_a_users_gate_passes_a_clean_run_and_fails_a_fault_or_a_missing_rank(tmp_path, gate, form, mode, column, word):
    bench = record_root(tmp_path / "bench", RANKS, mode)
    targets = {
        "clean": record_root(tmp_path / "clean", RANKS, mode),
        "faulty": record_root(tmp_path / "faulty", RANKS, mode, faulty=["rank1"]),
        "no rank 0": record_root(tmp_path / "one", "rank1", mode),
        "no such rank": record_root(tmp_path / "other", "rank2", mode),
    }

    found = {
        name: gate(compare(tmp_path, path, bench, form=form).folder, column, word) for name, path in targets.items()
    }

    assert found == {"clean": "pass", "faulty": "fail", "no rank 0": "fail", "no such rank": "fail"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["paths", "-i", "-tp"])
def test_the_originals_columns_fail_a_fault_that_its_rules_pass(tmp_path, form):
    ran = compare(tmp_path, *two_sides(tmp_path, "tensor", 2.02), form=form)

    assert pandas_gate(ran.folder, "Accuracy Reached or Not", "No") == "fail"
    assert pandas_gate(ran.folder, "Result", "error") == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "status", "printed"),
    [("clean", 0, ""), ("small fault", 1, "Torch.mul.0.forward.output.0"), ("no result", 1, "")],
)
def test_the_gate_in_the_manual_works_as_printed(tmp_path, case, status, printed):
    (script,) = re.findall(r"```python\n(# gate\.py.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    ran = compare(tmp_path, *two_sides(tmp_path, factor=2.02 if case == "small fault" else 2), form="-i")
    if case == "no result":
        shutil.rmtree(ran.folder)

    done = subprocess.run([sys.executable, "-c", script, ran.folder], capture_output=True, text=True)

    assert done.returncode == status
    assert printed in done.stderr
