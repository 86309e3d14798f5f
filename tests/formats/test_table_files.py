"""The one reader of CSV files and workbooks."""

import openpyxl
import pytest
from resaving import FORMS

from msprobe.core.errors import UserError
from msprobe.formats.long_names import read_long_names
from msprobe.formats.tables.headers import Columns
from msprobe.formats.tables.read_table import read_rows, read_whole_rows

ROWS = [["Op Name", "Shape", "Norm", "Note"], ["Add", "(4,8)", "1.5", "a;b"], ["Mul", "(2)", "-2.25e-05", "x\ny"]]
COLUMNS = Columns(ROWS[0], needed=[("Op Name", "Norm")], numbers=["Norm"], may_end_early=["Note"])
HEADER = "Op Name,Shape,Norm,Note\n"


def save(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def cells_of(path):
    return [cells for _, cells in read_whole_rows(path, COLUMNS)]


def norms(tmp_path, *texts):
    path = save(tmp_path, "Op Name;Norm\n" + "".join(f"Add;{text}\n" for text in texts))
    return [cells["Norm"] for cells in cells_of(path)]


@pytest.mark.parametrize("form", FORMS)
def test_a_table_that_was_saved_again_has_the_same_cells(tmp_path, form):
    assert cells_of(save(tmp_path, FORMS[form](ROWS))) == [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


@pytest.mark.parametrize(
    ("texts", "plain"),
    [
        (["1.234", "7"], ["1.234", "7"]),
        (["1,234", "0,5"], ["1.234", "0.5"]),
        (["1,234", "0.5"], ["1234", "0.5"]),
        (["1.234", "0,5"], ["1234", "0.5"]),
        (["1,234", "1,234,567"], ["1234", "1234567"]),
        (["1.234", "1,234", "0.5", "0,5"], ["1.234", "1.234", "0.5", "0.5"]),
        (["1\u00a0234,5", "\u22121,5E-03", "0,5 %"], ["1234.5", "-1.5E-03", "0.5%"]),
        (["N/A", "[1, 2]", "1,2,3", "-inf"], ["N/A", "[1, 2]", "1,2,3", "-inf"]),
    ],
)
def test_the_other_numbers_of_a_file_settle_what_a_comma_means(tmp_path, texts, plain):
    assert norms(tmp_path, *texts) == plain


@pytest.mark.parametrize("texts", [["7", "1,234"], ["0.5", "1.976.110"]])
def test_a_number_with_two_readings_is_refused_with_its_line(tmp_path, texts):
    with pytest.raises(UserError, match=f"line 3, {texts[1]} "):
        norms(tmp_path, *texts)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ("Mul,(2),1.5,", ""),
        ("Mul,(2),1.5\n", ""),
        ("Mul,(2),1.5,,,\n", ""),
        ("Mul,(2),1.", "cut off"),
        ("Mul,(2)\n", "cut off"),
        ('Mul,(2),1.5,"x\n', "cut off inside a quoted cell"),
        ("Mul,(2),1,5,x\n", "does not fit"),
        ('Mul,"(2,3),1.5,\nNeg,"(2,3)",1.5,\n', "stray quote"),
    ],
)
def test_a_row_that_is_cut_off_or_does_not_fit_is_told_from_a_whole_one(tmp_path, row, fault):
    first, last = read_rows(save(tmp_path, f"{HEADER}Add,(2),1.5,\n{row}"), COLUMNS)

    assert first.cells and (last.cells is None) == bool(fault) and fault in last.fault


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Op Name;Shape\nAdd;(2)\n", 'has no column "Norm"'),
        ("a,b\n1,2\n", 'no rows under a header with "Op Name" and "Norm"'),
        ("Op Name,范数\n".encode("gbk"), "is not UTF-8"),
        (f'"{HEADER.strip()}"\n"Add,(2),1.5,"\n', "whole header in one cell"),
        (f"Add,(2),1.5,x\n{HEADER}Sub,(2),1.5,x\n", "line 1: a row of the table stands above the header"),
        ("Op Name,Norm,norm\nAdd,1,1\nMul,1,2\n", 'line 3: the column "Norm" stands twice'),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        cells_of(save(tmp_path, content))


def test_a_workbook_is_read_from_every_sheet_that_has_the_header(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for name in ("Add", "Mul"):
        sheet = book.create_sheet()
        for row in ([], [None, "NORM", "op name", "Note"], [None, 0.005, name]):
            sheet.append(row)
    sheet.sheet_state, sheet["B3"].number_format = "hidden", "0.00%"
    book.save(tmp_path / "table.XLSX")

    assert [list(cells.values()) for cells in cells_of(tmp_path / "table.XLSX")] == [
        ["0.005", "Add", ""],
        ["0.5%", "Mul", ""],
    ]


@pytest.mark.parametrize(
    "form", ["semicolons", "tabs in UTF-16", "BOM and quotes", "sep line", "title", "moved columns"]
)
def test_long_names_survive_saving_again(tmp_path, form):
    rows = [["11", "Add.a,b.1.2.3"], ["12.npy", "Mul.c.1.2.3.input.0.npy"]]
    save(tmp_path, FORMS[form](rows), "mapping.csv")

    assert read_long_names(tmp_path).items() >= dict(rows).items()


def test_short_names_that_were_rounded_are_refused(tmp_path):
    save(tmp_path, "1.23457E+31,Add.a.1.2.3\n", "mapping.csv")

    with pytest.raises(UserError, match="line 1: a spreadsheet program has rounded"):
        read_long_names(tmp_path)
