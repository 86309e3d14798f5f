"""`msprobe gate` on tables as people keep them."""

import csv

import pandas
import pytest
from command import compare, read_table, run
from small_runs import CULPRIT, record, record_root, two_sides

OURS = ["Verdict", "Origin", "Reason", "RelativeL2"]


def save_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def as_the_originals(table):
    return [{key: cell for key, cell in row.items() if key not in OURS} for row in read_table(table)]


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

    assert "error" not in {row["Result"] for row in rows}
    assert run("gate", save_csv(tmp_path / "original.csv", rows)).status == 1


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
        {key: "N/A" if key.startswith("Bench") else row[key] for key in row if key not in OURS} for row in rows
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
