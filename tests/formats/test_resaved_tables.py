"""Each command that reads a table gives the same answer after the table was saved again."""

import shutil

import numpy as np
import openpyxl
import pytest
from command import compare, run
from resaving import FORMS, as_bytes, load, save_again
from small_runs import record_root, two_sides

from msprobe.replay.outcomes import Status
from msprobe.replay.run_ut import standards
from msprobe.replay.run_ut.result_files import CheckTables

each_form = pytest.mark.parametrize("form", FORMS)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def graph_dump(root, factor=1, shape="(4)"):
    header = (
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,Avg Value"
    )
    rows = [
        f"Mul,Default_Mul-op0,7,0,1000,{role},0,16,float32,{shape},{3.5 * scale},-1.25,0.25"
        for role, scale in (("input", 1), ("output", factor))
    ]
    return write(root / "rank_0/Net/0/0/statistic.csv", "\n".join([header, *rows, ""]))


def details(path, balance=-0.00001):
    row = dict.fromkeys(standards.DETAIL_COLUMNS, " ") | {
        standards.NAME: "Torch.abs.0.forward.output.0",
        standards.DEVICE_DTYPE: "torch.float32",
        standards.UNEQUAL: "0.25",
        standards.BALANCE: str(balance),
    }
    path.write_bytes(as_bytes([row, row.values()], "utf-8-sig"))
    return path


@pytest.mark.slow
@each_form
@pytest.mark.parametrize("columns", [None, -4], ids=["ours", "without our columns"])
def test_a_result_table(tmp_path, form, columns):
    (table,) = compare(tmp_path, *two_sides(tmp_path, "tensor", 2.2), form="-tp").tables
    (copy := tmp_path / "copy.csv").write_bytes(as_bytes([row[:columns] for row in load(table)]))
    before = run("gate", copy)

    assert before.status == 1 and run("gate", save_again(copy, form)) == before


@pytest.mark.slow
@pytest.mark.parametrize("form", [*FORMS, "LibreOffice"])
def test_the_tables_of_merge_result(tmp_path, form, request):
    sides = [record_root(tmp_path / side, "step0/rank0 step0/rank1", faulty=side) for side in ("step0/rank1", "b")]
    ran = compare(tmp_path, *sides, form="-tp")
    choice = write(tmp_path / "choice.yaml", "api: [mul]\n")

    def merged(output):
        assert run("merge_result", "-i", ran.folder, "-o", output, "-config", choice).status == 0
        rows = (row for sheet in openpyxl.load_workbook(next(output.glob("*.xlsx"))) for row in sheet.values)
        return [float(cell[:-1]) if str(cell).endswith("%") else cell for row in rows for cell in row]

    before, table = merged(tmp_path / "before"), ran.tables[1]
    if form == "LibreOffice":
        shutil.copy(request.getfixturevalue("resave")(table), ran.folder)
        table.unlink()
    else:
        save_again(table, form)

    assert merged(tmp_path / "after") == pytest.approx(before)


@each_form
def test_the_statistics_of_a_graph(tmp_path, form):
    table, _ = graph_dump(tmp_path / "t", 3), graph_dump(tmp_path / "b")
    before = compare(tmp_path, tmp_path / "t", tmp_path / "b").rows
    save_again(table, form)

    assert len(before) == 2 and compare(tmp_path, tmp_path / "t", tmp_path / "b").rows == before


def test_a_shape_that_became_a_negative_number_is_restored_where_that_is_certain(tmp_path):
    for side, shape in (("short", "-4"), ("long", "-4128"), ("b", "(4)")):
        graph_dump(tmp_path / side, shape=shape)

    assert compare(tmp_path, tmp_path / "short", tmp_path / "b").summary["verdict"] == "pass"
    assert "turned the shape into" in compare(tmp_path, tmp_path / "long", tmp_path / "b").summary["incomplete"][0]


@each_form
def test_a_profilers_table(tmp_path, form):
    table = write(
        tmp_path / "a.csv", "Name,Type,Start Time(us),Duration(us)\nAdd1,Add,10.5,1.25\nMul1,Mul,20.5,3.125\n"
    )
    before = run("profile", "summary", table)

    assert before.status == 0 and run("profile", "summary", save_again(table, form)) == before


@each_form
def test_a_summary_of_gradients(tmp_path, form):
    for side, norm in (("t", 2.5), ("b", 1.25)):
        write(tmp_path / side / "grad_summary_0.csv", f"param_name,max,min,norm,shape\nw,1.0,-1.0,{norm},[4]\n")
        (tmp_path / side / "step0").mkdir()
        np.save(tmp_path / side / "step0/w.npy", np.ones(4, bool))
    save_again(tmp_path / "t/grad_summary_0.csv", form)

    ran = run("grad_compare", tmp_path / "t", tmp_path / "b", "-o", tmp_path / "out", "--no-plots")

    assert "its norm is 2.5, against 1.25" in " ".join(ran.stdout.split())


@each_form
def test_the_details_of_api_precision_compare(tmp_path, form):
    npu, gpu = save_again(details(tmp_path / "npu.csv"), form), details(tmp_path / "gpu.csv")

    ran = run("api_precision_compare", "-npu", npu, "-gpu", gpu, "-o", tmp_path / "out")

    assert ran.status == 1 and "25.00% of the elements fail" in ran.stdout


@each_form
def test_the_tables_that_run_ut_resumes(tmp_path, form):
    result = write(
        tmp_path / "accuracy_checking_result_1.csv", ",".join(standards.RESULT_COLUMNS) + "\nTorch.abs.0,error, \n"
    )
    save_again(result, form)
    save_again(details(tmp_path / "accuracy_checking_details_1.csv"), form)

    tables, done = CheckTables.resume(result)

    row = dict(zip(*load(tables.details), strict=True))
    assert done == {"Torch.abs.0": [Status.ERROR]}
    assert list(row)[: len(standards.DETAIL_COLUMNS)] == list(standards.DETAIL_COLUMNS)
    assert (float(row[standards.UNEQUAL]), float(row[standards.BALANCE])) == (0.25, -0.00001)
    assert ("Checked by" in row) == (form == "own column")
