"""The workbook and the CSV file, as spreadsheet programs see them."""

import csv
import io
import re
import zipfile

import openpyxl
import pytest
from command import compare, read_table
from dump_builder import record_pair
from small_runs import CULPRIT, X, record, two_sides

from msprobe.formats.tables.xlsx_writer import MAX_ROWS, MAX_TEXT, Look, Workbook
from msprobe.report.summary_text import EVIDENCE

FORMULAS = [
    "=1+1",
    "+1+1",
    "-1+1",
    "@SUM(1)",
    " =1+1",
    "\t=1+1",
    "\uff1d1+1",
    "a;=1+1",
    "a\n=1+1",
    "a\r=1+1",
    'a;"=1+1',
]
AWKWARD = ["<a> & 'b'", "语言 😀", "two\nlines", " padded ", "007"]
SAVED_TRUE = "=TRUE()"  # how LibreOffice saves any cell that holds True
UNSTORABLE = ["bell\x07", "nul\x00", "half \ud83d", "\uffff", "_x0041_"]


def with_texts(folder, texts, *options, form="paths"):
    """Each text as an argument, and the first as a call's name and source line too."""

    def record_texts(dump, is_target):
        dump.forward(f"{texts[0]}.0.forward", [*texts, -3, X], [X + 9 * is_target], line=texts[0])

    return compare(folder, *record_pair(folder, record_texts, "statistics"), *options, form=form)


def formulas_in(path):
    rows = (row for sheet in openpyxl.load_workbook(path) for row in sheet.iter_rows())
    return [cell.value for row in rows for cell in row if cell.data_type == "f" and cell.value != SAVED_TRUE]


def test_the_table_comes_first_with_a_frozen_header_and_a_filter_and_then_the_summary(tmp_path):
    table, summary = openpyxl.load_workbook(compare(tmp_path, *two_sides(tmp_path, "md5", factor=20)).tables[0])

    assert (table.title, table.freeze_panes, table.auto_filter.ref) == ("Sheet1", "B2", "A1:R8")
    assert table["A1"].font.bold
    assert table.column_dimensions["A"].width > len(f"{CULPRIT}.output.0")
    assert (summary.title, dict(summary.values)["Suspect"]) == ("Summary", CULPRIT)


def test_the_terminal_and_the_summary_sheet_name_the_rule_after_the_evidence(tmp_path):
    ran = compare(tmp_path, *two_sides(tmp_path, "tensor", factor=20))

    (finding,) = ran.summary["findings"]
    line = f"evidence: {EVIDENCE[finding['evidence']]} (rule {finding['rule']})"
    assert finding["rule"] and line in ran.stdout
    assert line in [text for _, text in openpyxl.load_workbook(ran.tables[0])["Summary"].values]


@pytest.mark.parametrize(
    ("form", "options", "is_coloured"),
    [("paths", "", True), ("-i", "", True), ("-tp", "--xlsx", False), ("-tp", "--xlsx -hl", True)],
)
def test_only_the_row_that_introduced_the_error_is_red(tmp_path, form, options, is_coloured):
    sides = record(tmp_path / "target", factor=20), record(tmp_path / "bench")
    sheet = openpyxl.load_workbook(compare(tmp_path, *sides, *options.split(), form=form).tables[0]).active

    colours = [{cell.fill.fgColor.rgb for cell in row} for row in sheet.iter_rows(min_row=2)]

    plain, red, yellow = {"00000000"}, {"FFFF0000"}, {"00FFFF00"}
    assert colours == [plain] * 4 + ([red, yellow, yellow] if is_coloured else [plain] * 3)


@pytest.mark.slow
def test_libreoffice_opens_the_workbook_with_every_cell_the_filter_and_no_formula(tmp_path, resave):
    texts = [*AWKWARD, *(text for text in FORMULAS if "\r" not in text)]
    (ours,) = with_texts(tmp_path, [*texts, *UNSTORABLE]).tables

    theirs = resave(ours)

    table, summary = openpyxl.load_workbook(theirs)
    # Without a window LibreOffice saves no frozen panes, whoever wrote the file.
    assert (table.auto_filter.ref, summary["A1"].value) == (table.dimensions, "Verdict")
    assert table.cell(table.max_row, 1).fill.fgColor.rgb == "FFFF0000"
    rows = read_table(theirs)
    assert [row["NPU max"] for row in rows[: len(texts)]] == texts
    assert rows[-1] == pytest.approx(read_table(ours)[-1] | {"Requires_grad Consistent": SAVED_TRUE})
    assert formulas_in(theirs) == []


@pytest.mark.slow
def test_libreoffice_finds_no_formula_in_the_csv_file(tmp_path, resave):
    (ours,) = with_texts(tmp_path, FORMULAS, form="-tp").tables

    assert formulas_in(resave(ours)) == []


def test_text_stays_text_in_the_workbook(tmp_path):
    ran = with_texts(tmp_path, FORMULAS[:7] + AWKWARD)

    assert formulas_in(ran.tables[0]) == []
    assert [row["NPU max"] for row in ran.rows.values()] == [*FORMULAS[:7], *AWKWARD, -3, 4, 13]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_csv_cell_starts_a_formula_whatever_the_list_separator(tmp_path, separator):
    ran = with_texts(tmp_path, [*FORMULAS, *UNSTORABLE], form="-tp")
    text = io.StringIO(ran.tables[0].read_bytes().decode(), newline="")

    starts = [
        cell for row in csv.reader(text, delimiter=separator) for cell in row if re.match(r"\s*[=+\-@\uff1d]", cell)
    ]

    assert all(re.fullmatch(r"-[0-9.]+", cell) for cell in starts)
    assert [row["NPU min"] for row in ran.rows.values()][-3:] == ["-3", "-2.0", "7.0"]


def test_integers_that_a_double_would_merge_are_kept_as_text(tmp_path):
    sides = record_pair(tmp_path, lambda dump, n: dump.forward("Torch.f.0.forward", [2**62 + n], [X]), "statistics")

    row = compare(tmp_path, *sides).rows["Torch.f.0.forward.input.0"]

    assert (row["NPU max"], row["Bench max"]) == (str(2**62 + 1), str(2**62))


def test_text_is_cut_to_what_a_cell_holds(tmp_path):
    rows = list(with_texts(tmp_path, ["short", "😀" * MAX_TEXT]).rows.values())

    assert rows[1]["NPU max"] == "😀" * 16_382 + "..."


@pytest.mark.slow
@pytest.mark.parametrize(("extra", "sheets"), [(0, {"Sheet1": 1_048_576}), (2, {"part_0": 1_048_576, "part_1": 3})])
def test_a_table_past_excels_row_limit_goes_on_in_further_sheets(tmp_path, extra, sheets):
    count = MAX_ROWS + extra
    with Workbook(tmp_path / "long.xlsx") as workbook:
        rows = ((Look.PLAIN, (max(n - MAX_ROWS, 0),)) for n in range(1, count + 1))
        workbook.add_table(("beyond",), rows, count, [10], "Sheet1")

    book = openpyxl.load_workbook(tmp_path / "long.xlsx", read_only=True)
    with zipfile.ZipFile(tmp_path / "long.xlsx") as archive:
        written = [archive.read(name).count(b"<row ") for name in archive.namelist() if "worksheets" in name]

    assert {sheet.title: sheet.max_row for sheet in book} == sheets
    assert written == list(sheets.values())
    if extra:
        assert list(book["part_1"].values) == [("beyond",), (1,), (2,)]
