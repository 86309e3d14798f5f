"""The Python functions: ours, and mindstudio-probe's."""

import gc
import logging
import math
import subprocess
import sys

import openpyxl
import pytest
from command import Ran
from small_runs import CULPRIT, record_root, two_sides

import msprobe
from msprobe.pytorch import compare, compare_distributed
from msprobe.pytorch.compare.pt_compare import pt_compare

GRID = "step0/rank0 step0/rank1 step1/rank0 step1/rank1"


def written(folder):
    return Ran(0, "", "", folder)


def input_param(folder):
    target, bench = two_sides(folder, factor=20)
    return {
        "npu_json_path": str(target / "dump.json"),
        "bench_json_path": bench / "dump.json",
        "stack_json_path": str(target / "stack.json"),
    }


def test_compare_returns_its_result_and_neither_prints_nor_writes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    two_sides(tmp_path, "tensor", factor=20)

    comparison = msprobe.compare("target", "bench")

    assert comparison.verdict == "error" == msprobe.Verdict.ERROR
    assert [(finding.call, finding.error_out) for finding in comparison.findings] == [(CULPRIT, 9.0)]
    assert (comparison.coverage.compared, comparison.incomplete, comparison.files) == (7, [], [])
    assert repr(comparison).startswith("Verdict    error")
    assert capfd.readouterr() == ("", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench", "target"]
    assert gc.isenabled()


def test_with_a_folder_it_writes_the_commands_files(tmp_path):
    comparison = msprobe.compare(*two_sides(tmp_path), tmp_path / "out")

    assert written(tmp_path / "out").names == ["compare_result_TS.xlsx", "report_TS.html", "summary_TS.json"]
    assert sorted(comparison.files) == sorted((tmp_path / "out").iterdir())


def test_the_dataframe_holds_numbers_where_the_table_holds_words(tmp_path):
    frame = msprobe.compare(*two_sides(tmp_path, "tensor", factor=20)).to_dataframe().set_index("NPU Name")

    assert frame.loc[f"{CULPRIT}.output.0", ["MaxAbsErr", "RelativeL2", "Origin"]].tolist() == [72, 9, "introduced"]
    assert math.isnan(frame.loc[f"{CULPRIT}.input.1", "Cosine"])
    assert len(frame.query("Verdict == 'error'")) == 3


def test_the_dataframe_spans_the_chosen_ranks_and_steps(tmp_path):
    target = record_root(tmp_path / "target", GRID, faulty=["step1/rank1"])

    frame = msprobe.compare(target, record_root(tmp_path / "bench", GRID), ranks=[1], steps=range(2)).to_dataframe()

    assert frame.groupby(["Step", "Rank"])["NormRelativeErr"].max().to_dict() == {(0, 1): 0, (1, 1): pytest.approx(9)}


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": "0"}, {"steps": [0.5]}, {"jobs": 0}, {"timeout": -1}])
def test_a_bad_argument_is_echoed_with_its_name(tmp_path, options):
    ((name, value),) = options.items()

    with pytest.raises(msprobe.UserError) as refusal:
        msprobe.compare(*two_sides(tmp_path), **options)

    assert refusal.value.cause == f"{name} is {value!r}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["script.py", "-"], ids=["file", "no file, as in a notebook"])
def test_a_script_without_a_main_guard_runs_once(tmp_path, source):
    two_sides(tmp_path, "tensor")
    script = 'import msprobe\nprint("start")\nprint(msprobe.compare("target", "bench", jobs=2).verdict)\n'
    (tmp_path / "script.py").write_text(script)

    done = subprocess.run([sys.executable, source], input=script, cwd=tmp_path, capture_output=True, text=True)

    assert (done.stdout, done.stderr) == ("start\npass\n", "")


def test_the_originals_import_paths_need_no_pytorch():
    script = (
        "import sys\n"
        "from msprobe.pytorch.compare.distributed_compare import compare_distributed\n"
        "from msprobe.pytorch import *\n"
        "assert callable(compare) and 'torch' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "files", "word"),
    [
        (compare, (), {"stack_mode": True}, ["advisor_TS.txt", "compare_result_TS.xlsx"], "Warning"),
        (compare, (True, False, False), {}, ["compare_result_TS.xlsx"], "Warning"),
        (
            compare,
            (),
            {"suffix": "_a", "data_mapping": None},
            ["advisor_a_TS.txt", "compare_result_a_TS.xlsx"],
            "Warning",
        ),
        (pt_compare, (), {}, ["compare_result_TS.csv"], "error"),
        (pt_compare, (), {"xlsx": True}, ["compare_result_TS.xlsx"], "error"),
    ],
)
def test_the_originals_functions_write_their_generations_files(tmp_path, function, arguments, keywords, files, word):
    assert function(input_param(tmp_path), str(tmp_path / "out"), *arguments, **keywords) is None

    assert written(tmp_path / "out").names == [*files, "report_TS.html", "summary_TS.json"]
    assert written(tmp_path / "out").rows[f"{CULPRIT}.output.0"]["Result"] == word


@pytest.mark.parametrize(("keywords", "colour"), [({}, "FFFF0000"), ({"highlight": False}, "00000000")])
def test_the_originals_highlight_keyword_is_honoured(tmp_path, keywords, colour):
    compare(input_param(tmp_path), tmp_path / "out", **keywords)

    assert openpyxl.load_workbook(written(tmp_path / "out").tables[0]).active["A6"].fill.fgColor.rgb == colour


def test_compare_distributed_writes_a_table_for_each_rank(tmp_path):
    sides = (record_root(tmp_path / side, "rank0 rank1") for side in ("target", "bench"))

    compare_distributed(*sides, tmp_path / "out", auto_analyze=False)

    assert written(tmp_path / "out").names[:2] == ["compare_result_rank0_TS.xlsx", "compare_result_rank1_TS.xlsx"]


def test_the_originals_functions_log_a_failure_and_on_request_each_row(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "msprobe"):
        compare(input_param(tmp_path) | {"is_print_compare_log": True}, tmp_path / "out")

    assert [record.levelname for record in caplog.records] == ["INFO"] * 7 + ["WARNING"]
    assert CULPRIT in caplog.messages[-1]


@pytest.mark.parametrize(
    ("keywords", "cause"), [({"stack_mod": True}, "stack_mod"), ({"suffix": "/../x"}, "suffix is")]
)
def test_the_originals_functions_refuse_what_they_cannot_honour(tmp_path, keywords, cause):
    with pytest.raises(msprobe.UserError, match=cause):
        compare(input_param(tmp_path), tmp_path / "out", **keywords)
