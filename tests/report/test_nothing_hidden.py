"""Files hold every entry of a list, a screen that cuts one counts the rest, and a large error that passes says why."""

from xml.etree import ElementTree

import numpy as np
import openpyxl
import pytest
from command import compare, run
from dump_builder import record_pair
from every_kind import X, cancelling_layers, unchecked_rows

from msprobe.report.sheets import table_files

COUNT = 120


def summary_sheet(path):
    return list(openpyxl.load_workbook(path)["Summary"].values)


def only_in_the_bench(dump, is_target):
    for number in range(COUNT):
        if not is_target:
            dump.forward(f"Torch.cos.{number}.forward", [X - number - 0.5], [])
        dump.forward(f"Torch.neg.{number}.forward", [X + number], [-X - number])


def only_in_the_targets_call(dump, is_target):
    for number in range(COUNT):
        dump.forward(f"Torch.neg.{number}.forward", [X], [-X], {"out": X} if is_target else {})


def malformed(dump, is_target):
    for number in range(COUNT):
        dump.forward(f"Torch.neg.{number}.forward", [X], [{"type": "torch.Tensor", "shape": None} if is_target else X])


def faults(dump, is_target):
    for number in range(COUNT):
        dump.forward(f"Torch.neg.{number}.forward", [X + number], [(-X - number) * (1 + is_target)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "key", "label", "on_screen"),
    [
        (unchecked_rows(COUNT), "unchecked", "Unchecked", 2),
        (only_in_the_bench, "unchecked", "Unchecked", 2),
        (only_in_the_targets_call, "unchecked", "Unchecked", 2),
        (malformed, "incomplete", "Incomplete", 3),
        (faults, "findings", "Suspect", 3),
    ],
    ids=["warnings", "unmatched calls", "unmatched values", "unreadable", "findings"],
)
def test_files_hold_a_whole_list_and_the_terminal_counts_the_rest(tmp_path, record, key, label, on_screen):
    ran = compare(tmp_path, *record_pair(tmp_path, record, "statistics"), "--junit", tmp_path / "junit.xml")

    assert len(ran.summary[key]) == COUNT
    assert [line[0] for line in summary_sheet(ran.tables[0])].count(label) == COUNT
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")) == COUNT + 1  # and "all rows"
    assert f"(and {COUNT - on_screen} more)" in ran.stdout


def test_the_gate_counts_the_rows_that_it_does_not_list(tmp_path):
    ran = compare(tmp_path, *record_pair(tmp_path, faults, "statistics"))

    assert f"{COUNT} calls differ" in ran.stdout
    assert f"and {COUNT - 5} more" in run("gate", ran.folder).stdout


def test_a_suspect_past_those_that_are_replayed_says_so(tmp_path):
    pytest.importorskip("torch")

    findings = compare(tmp_path, *record_pair(tmp_path, faults, "statistics"), "--replay").summary["findings"]

    assert ["only the first 20" in finding["replay"] for finding in findings] == [False] * 20 + [True] * (COUNT - 20)


def test_a_summary_sheet_that_is_full_says_how_many_lines_it_leaves_out(tmp_path, monkeypatch):
    sides = record_pair(tmp_path, unchecked_rows(20), "statistics")
    whole = summary_sheet(compare(tmp_path, *sides).tables[0])
    monkeypatch.setattr(table_files, "MAX_ROWS", 10)

    *kept, (label, text) = summary_sheet(compare(tmp_path, *sides).tables[0])

    assert kept == whole[:9]
    assert label == "Left out" and text.startswith(f"{len(whole) - 9} more lines")


def test_what_several_ranks_leave_unchecked_is_said_once_with_their_numbers(tmp_path):
    for place, count in {"step0/rank0": 1, "step0/rank1": 2, "step0/rank3": 1, "step1/rank0": 1}.items():
        sides = record_pair(tmp_path, unchecked_rows(count), "statistics", inner=place)

    ran = compare(tmp_path, *sides)

    assert str(next(ran.folder.glob("report_*.html"))) in ran.stdout  # however many tables there are
    assert [text.partition(".forward")[0] for text in ran.summary["unchecked"]] == [
        "step 0, ranks 0-1, 3; step 1, rank 0: Torch.add.0",
        "step0/rank1: Torch.add.1",
    ]


def test_a_summary_sheet_gives_no_figure_that_a_later_table_could_change(tmp_path):
    def record(dump, is_target):
        y = np.tanh(X) * (1 + is_target)
        dump.forward("Torch.tanh.0.forward", [X], [y]).forward("Torch.neg.0.forward", [y], [-y])

    def next_step(dump, is_target):
        cached = -np.tanh(X) * (1 + is_target)
        dump.forward("Torch.abs.0.forward", [cached], [abs(cached)])

    record_pair(tmp_path, record, inner="step0/rank0")
    ran = compare(tmp_path, *record_pair(tmp_path, next_step, inner="step1/rank0"))

    assert "4 later rows inherited it" in ran.stdout
    for table in ran.tables:
        lines = summary_sheet(table)
        assert ("Suspect", "Torch.tanh.0.forward  (step 0, rank 0)") in lines
        assert "2 later rows of this table inherited it" in [text for _, text in lines]


def test_each_passing_row_with_a_large_error_says_why_and_no_other(tmp_path):
    rows = compare(tmp_path, *record_pair(tmp_path, cancelling_layers)).rows.values()

    passed = [row for row in rows if row["Verdict"] == "pass"]
    reasons = [row["Reason"] for row in passed if (row["RelativeL2"] or 0) > 0.5]
    assert len(reasons) == 3 and all(reason.startswith("within rounding: the values are near") for reason in reasons)
    assert sum(bool(row["Reason"]) for row in passed) == 3


def test_a_row_that_passes_against_a_bench_of_zeros_says_why(tmp_path):
    def record(dump, is_target):
        x = np.array([[1, -1]] * 8, np.float32)
        dump.forward("Torch.sum.0.forward", [x, 1], [np.full(8, 1e-8 * is_target, np.float32)])

    row = compare(tmp_path, *record_pair(tmp_path, record)).rows["Torch.sum.0.forward.output.0"]

    assert (row["Verdict"], row["Reason"]) == (
        "pass",
        "within rounding: the bench is all zeros, and the target reaches only 1.0e-08",
    )
