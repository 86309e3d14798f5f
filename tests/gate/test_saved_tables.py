"""`msprobe gate` on tables as people keep them."""

import csv

import numpy as np
import openpyxl
import pandas
import pytest
from command import compare, read_table, run
from dump_builder import DumpBuilder
from resaving import as_bytes, load
from small_runs import CULPRIT, record, record_root, two_sides

from msprobe.formats.tables import xlsx_writer

MSPROBE_COLUMNS = ["Verdict", "Origin", "Reason", "RelativeL2"]


def save_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def as_the_originals(table):
    return [{key: cell for key, cell in row.items() if key not in MSPROBE_COLUMNS} for row in read_table(table)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["paths", "-i", "-tp"])
@pytest.mark.parametrize("mode", ["tensor", "statistics", "md5"])
@pytest.mark.parametrize(("factor", "status"), [(2, 0), (20, 1)])
def test_a_table_is_judged_with_and_without_our_columns(tmp_path, form, mode, factor, status):
    (table,) = compare(tmp_path, *two_sides(tmp_path, mode, factor), form=form).tables

    for path in (table, save_csv(tmp_path / "original.csv", as_the_originals(table))):
        ran = run("gate", path)
        assert (ran.status, CULPRIT in ran.stdout) == (status, bool(status))


def test_an_error_of_a_tenth_fails_although_the_original_passed_it(tmp_path):
    rows = as_the_originals(compare(tmp_path, *two_sides(tmp_path, "statistics", 2.2), form="-tp").tables[0])
    rows = [row | {"Result": "pass", "Err_message": "[]"} for row in rows]  # as mindstudio-probe's rules have it

    assert run("gate", save_csv(tmp_path / "original.csv", rows)).status == 1


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "status"), [(2, 0), (2.01, 1)])
def test_a_table_that_was_saved_again_gets_the_same_verdict(tmp_path, resave, factor, status):
    (table,) = compare(tmp_path, *two_sides(tmp_path, "tensor", factor)).tables
    pandas.read_excel(table).to_excel(tmp_path / "indexed.xlsx")
    copies = [
        resave(table),
        tmp_path / "indexed.xlsx",
        save_csv(tmp_path / "marked.csv", read_table(table), "utf-8-sig"),
        save_csv(tmp_path / "semicolons.csv", read_table(table), delimiter=";"),
    ]

    assert [run("gate", copy).status for copy in copies] == [status] * len(copies)


def test_a_table_with_nothing_checked_never_passes(tmp_path):
    rows = read_table(compare(tmp_path, *two_sides(tmp_path)).tables[0])
    (tmp_path / "header.csv").write_text(",".join(rows[0]) + "\n")
    unmatched = [
        {key: "N/A" if key.startswith("Bench") else row[key] for key in row if key not in MSPROBE_COLUMNS}
        for row in rows
    ]

    for path in (tmp_path / "header.csv", save_csv(tmp_path / "unmatched.csv", unmatched)):
        ran = run("gate", path)
        assert (ran.status, "nothing was checked" in ran.stdout) == (1, True)


def test_a_folder_that_lost_one_of_its_tables_fails(tmp_path):
    ran = compare(tmp_path, *(record_root(tmp_path / side, "step0/rank0 step0/rank1") for side in "tb"))
    assert run("gate", ran.folder).status == 0

    ran.tables[1].unlink()

    assert run("gate", ran.folder).status == 1


def test_an_incomplete_run_fails(tmp_path):
    ran = compare(tmp_path, record(tmp_path / "target", calls=1), record(tmp_path / "bench"))

    assert run("gate", ran.tables[0]).status == 1


@pytest.mark.parametrize(("name", "content"), [("a.csv", ""), ("a.csv", "x,y\n1,2\n"), ("a.xlsx", "no workbook")])
def test_another_file_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_text(content)

    ran = run("gate", tmp_path / name)

    assert (ran.status, name in ran.stderr) == (2, True)


def said(ran):
    return " ".join((ran.stdout + ran.stderr).split())


def failing_table(tmp_path, form="paths"):
    return compare(tmp_path, *two_sides(tmp_path, "tensor", 20), form=form).tables[0]


def waiver(tmp_path, match):
    (tmp_path / "policy.yaml").write_text(f"version: 1\naccept:\n- {{match: '{match}', reason: known}}\n")
    return "--policy", tmp_path / "policy.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xlsx", "csv", "csv:Text - txt - csv (StarCalc):59,34,65535"])
def test_a_table_that_libreoffice_saved_again_gets_the_same_report(tmp_path, resave, kind):
    table = failing_table(tmp_path)

    assert run("gate", resave(table, kind)) == run("gate", table)


def delete_failing_rows(sheet):
    sheet.delete_rows(5, 100)


def pass_all_rows(sheet):
    for row in sheet.iter_rows(min_row=2):
        row[-4].value = "pass"


def delete_one_passing_row(sheet):
    sheet.delete_rows(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "cause"),
    [(delete_failing_rows, "were lost"), (delete_one_passing_row, "were lost"), (pass_all_rows, "were changed")],
)
def test_a_workbook_is_held_against_its_summary_sheet(tmp_path, edit, cause):
    book = openpyxl.load_workbook(failing_table(tmp_path))
    edit(book.worksheets[0])
    book["Summary"].title = "Overview"
    book.save(tmp_path / "edited.xlsx")

    ran = run("gate", tmp_path / "edited.xlsx")

    assert ran.status == 1 and f"rows {cause}: its Summary sheet" in said(ran)


def test_a_workbook_that_lost_its_marker_row_is_still_incomplete(tmp_path):
    book = openpyxl.load_workbook(compare(tmp_path, record(tmp_path / "t", calls=1), record(tmp_path / "b")).tables[0])
    book.worksheets[0].delete_rows(book.worksheets[0].max_row)
    book.save(tmp_path / "edited.xlsx")

    ran = run("gate", tmp_path / "edited.xlsx")

    assert ran.status == 1 and "Summary sheet says that the comparison is incomplete" in said(ran)


def test_hidden_rows_and_sheets_are_judged(tmp_path):
    table = failing_table(tmp_path)
    before, book = run("gate", table), openpyxl.load_workbook(table)
    book.worksheets[0].row_dimensions.group(2, 100, hidden=True)
    book.worksheets[0].sheet_state, book.active = "veryHidden", 1
    book.save(table)

    assert run("gate", table) == before


def test_a_csv_file_that_is_cut_off_anywhere_never_passes_beside_its_summary(tmp_path):
    table = compare(tmp_path, *two_sides(tmp_path), form="-tp").tables[0]
    whole = table.read_bytes()
    assert run("gate", table).status == 0

    row_ends = [place + 1 for place, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for size in (*row_ends, *range(0, whole.rindex(b","), 97)):
        table.write_bytes(whole[:size])
        assert run("gate", table).status in (1, 2)


def test_one_table_of_a_run_is_counted_together_with_the_others(tmp_path):
    places = "step0/rank0 step0/rank1"
    sides = record_root(tmp_path / "t", places, faulty=["step0/rank1"]), record_root(tmp_path / "b", places)
    clean, faulty = compare(tmp_path, *sides, form="-tp").tables
    assert run("gate", clean).status == 0

    faulty.write_bytes(as_bytes(load(faulty)[:3]))
    assert "rows were lost" in said(run("gate", faulty))

    faulty.unlink()
    ran = run("gate", clean)
    assert ran.status == 0 and "could not be counted" in said(ran)


@pytest.mark.parametrize(("stamp", "status"), [("20000101000000", 0), ("29990101000000", 1)])
def test_a_folder_is_stale_when_a_later_run_did_not_finish(tmp_path, stamp, status):
    folder = compare(tmp_path, *two_sides(tmp_path)).folder
    (folder / f".unfinished-{stamp}").mkdir()

    assert run("gate", folder).status == status


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "status"), [(None, 0), (3, 1)])
def test_a_marker_for_later_sheets_fails_only_without_them(tmp_path, monkeypatch, kept, status):
    rows = read_table(failing_table(tmp_path))
    marker = rows[-1] | {"NPU Name": "(continued)", "Origin": ""}
    monkeypatch.setattr(xlsx_writer, "MAX_ROWS", 3)
    table = save_csv(tmp_path / "long.csv", [*rows[:2], marker, *rows[2:]][:kept])

    assert run("gate", table, *waiver(tmp_path, CULPRIT)).status == status


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_sorting_does_not_hide_a_second_fault_behind_a_waived_argument(tmp_path, order):
    x = np.arange(1, 9, dtype=np.float32)
    for side, factor in (("t", 2.002), ("b", 2.0)):
        dump, y = DumpBuilder(tmp_path / side, "tensor"), x * np.float32(factor)
        dump.forward(CULPRIT, [x, factor], [y])
        dump.forward("Torch.neg.0.forward", [y], [-y])
        dump.save()
    rows = read_table(compare(tmp_path, tmp_path / "t", tmp_path / "b").tables[0])
    rows[-1]["RelativeL2"] = 5  # far more than the argument accounts for

    ran = run("gate", save_csv(tmp_path / "sorted.csv", rows[::order]), *waiver(tmp_path, f"{CULPRIT}.input.1"))

    assert ran.status == 1 and "does not account for" in said(ran)


def gate_gradient(tmp_path, mode, target, bench, names=("Torch.tanh.0.forward", "Torch.tanh.0.backward")):
    """Each side is a pair: the factors on the gradient that arrives, and on the one that leaves."""
    x, arriving = np.random.default_rng(0).standard_normal((2, 16, 8)).astype(np.float32)
    for side, (factor_in, factor_out) in (("t", target), ("b", bench)):
        dump = DumpBuilder(tmp_path / side, mode)
        dump.forward(names[0], [x], [np.tanh(x)])
        dump.backward(names[1], [arriving * np.float32(factor_in)], [arriving * np.float32(factor_out)])
        dump.save()
    rows = as_the_originals(compare(tmp_path, tmp_path / "t", tmp_path / "b").tables[0])
    rows = [{key: row[key] for key in row if key != "Accuracy Reached or Not"} | {"Result": "pass"} for row in rows]
    return run("gate", save_csv(tmp_path / "original.csv", rows))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize(
    ("target", "bench", "verdict"),
    [
        ((1e-4, 1e-2), (1e-4, 1e-4), "error"),
        ((1, 0.5), (1, 1), "error"),
        ((1, 0), (1, 1), "error"),
        ((1, 1), (1, 0), "error"),
        ((1, 3e-7), (1, -1e-7), "pass"),  # all rounding
        ((1, 3e-7), (1, 0), "pass"),
        ((3, 3), (1, 1), "error"),  # it arrived like that
    ],
)
def test_a_gradient_of_the_original_fails_when_its_input_agrees(tmp_path, mode, target, bench, verdict):
    assert said(gate_gradient(tmp_path, mode, target, bench)).startswith(f"Verdict {verdict}")


def test_a_modules_gradient_fails_too(tmp_path):
    names = "Module.act.Tanh.forward.0", "Module.act.Tanh.backward.0"

    assert gate_gradient(tmp_path, "tensor", (1, 100), (1, 1), names).status == 1


def test_a_number_that_was_lost_from_the_originals_table_is_refused(tmp_path):
    rows = as_the_originals(compare(tmp_path, *two_sides(tmp_path, "tensor")).tables[0])
    rows[0]["NPU min"] = "#NAME?"

    ran = run("gate", save_csv(tmp_path / "original.csv", rows))

    assert ran.status == 2 and """'#NAME?' under "NPU min" is not a number""" in said(ran)
