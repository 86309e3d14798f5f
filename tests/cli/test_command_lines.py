import json
import subprocess
import sys

import pytest
from command import compare, run
from small_runs import CULPRIT, two_sides


@pytest.mark.parametrize(
    ("form", "options", "files"),
    [
        ("paths", "", ["compare_result_TS.xlsx"]),
        ("-i", "", ["advisor_TS.txt", "compare_result_TS.xlsx"]),
        ("-i", "-s -c -hl", ["compare_result_TS.xlsx"]),
        ("-tp", "-m auto", ["compare_result_TS.csv"]),
        ("-tp", "--xlsx", ["compare_result_TS.xlsx"]),
    ],
)
def test_each_command_line_writes_the_files_that_its_scripts_expect(tmp_path, form, options, files):
    ran = compare(tmp_path, *two_sides(tmp_path / "精度 a+b", factor=20), *options.split(), form=form)

    status = 1 if form == "paths" else 0
    assert (ran.status, ran.stderr, ran.names) == (status, "", [*files, "report_TS.html", "summary_TS.json"])
    assert [row["Verdict"] for row in ran.rows.values()] == ["pass"] * 4 + ["error"] * 3
    assert all(path.name in ran.stdout for path in ran.folder.iterdir())


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_a_leading_framework_and_a_bare_o_are_accepted(tmp_path, monkeypatch, framework):
    monkeypatch.chdir(tmp_path)

    assert run("-f", framework, "compare", *two_sides(tmp_path), "-o").status == 0
    assert len(list(tmp_path.glob("output/compare_result_*"))) == 1


def test_a_second_run_keeps_the_results_of_the_first(tmp_path):
    sides = two_sides(tmp_path)
    for _ in range(2):
        run("compare", *sides, "-o", tmp_path / "out")

    assert len(list((tmp_path / "out").iterdir())) == 6


def test_the_summary_holds_the_verdict_the_findings_and_the_coverage(tmp_path):
    ran = compare(tmp_path, *two_sides(tmp_path, "tensor", factor=20))
    summary = ran.summary
    (finding,) = summary["findings"]

    assert (summary["schema"], summary["verdict"], summary["files"][0]) == (1, "error", ran.tables[0].name)
    assert summary["coverage"] == {"compared": 7, "target_only": 0, "bench_only": 0, "unreadable": 0}
    assert summary["rows"] == {"pass": 4, "warning": 0, "error": 3}
    assert (finding["call"], finding["rank"], finding["step"], finding["error_out"]) == (CULPRIT, 0, 0, 9.0)
    assert finding["stack"] == ["File /home/user/model.py, line 7, in forward, \n z = y * 2.0"]
    assert finding["kind"] and finding["message"]


@pytest.mark.parametrize(("factor", "line", "node"), [(20, "4", f"{CULPRIT}.output.0"), (2, "NA", "NA")])
def test_the_advisor_counts_data_rows_from_0(tmp_path, factor, line, node):
    ran = compare(tmp_path, *two_sides(tmp_path, factor=factor), form="-i")
    fields = dict(text.split(": ", 1) for text in next(ran.folder.glob("advisor_*")).read_text().splitlines())

    assert list(fields) == ["Line", "Suspect Nodes", "Expert Advice"]
    assert (fields["Line"], fields["Suspect Nodes"]) == (line, node)


def test_rows_are_logged_only_on_request(tmp_path):
    target, bench = two_sides(tmp_path)
    given = tmp_path / "input.json"
    given.write_text(json.dumps({"npu_path": str(target), "bench_path": str(bench), "is_print_compare_log": True}))
    runs = [
        compare(tmp_path, target, bench, form="-i"),
        compare(tmp_path, target, bench, "-tensor_log", form="-tp"),
        run("compare", "-i", given, "-o", tmp_path / "out"),
    ]

    assert [sum(line.startswith("pass ") for line in ran.stdout.splitlines()) for ran in runs] == [0, 7, 7]


@pytest.mark.parametrize(
    ("words", "unwanted"), [("--help", "msprobe.pipeline.job"), ("compare target bench", "pandas")]
)
def test_the_command_imports_nothing_heavy(tmp_path, words, unwanted):
    two_sides(tmp_path, "tensor")
    command = [sys.executable, "-X", "importtime", "-m", "msprobe", *words.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert "msprobe.cli.main" in imported
    assert not imported & {unwanted, "numpy", "openpyxl", "rich", "torch"}


def test_the_demo_finds_its_planted_fault_and_can_be_run_again(tmp_path):
    for _ in range(2):
        ran = run("demo", "-o", tmp_path)

        assert ran.status == 0
        assert "1 call differs" in ran.stdout
        assert "Suspect    Torch.matmul.12.forward" in ran.stdout
        assert "hidden = device.matmul(" in ran.stdout
    assert run("compare", "-i", tmp_path / "demo/input.json", "-o", tmp_path, "--fail-on", "error").status == 1


def test_the_demo_leaves_a_folder_of_the_users_alone(tmp_path):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/mine.txt").touch()

    assert run("demo", "-o", tmp_path).status == 2
    assert (tmp_path / "demo/mine.txt").exists()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("-m atb", "TARGET.bin BENCH.bin"),
        ("--mode=torchair", "-m offline_data"),
        ("-m offline_model --input_shape x:1,3", "offline_dump"),
        ("-ofs False", "offline_dump"),
        ("--config rotations.yaml", "msprobe.load"),
    ],
)
def test_an_option_that_is_left_out_is_refused_with_what_to_do_instead(tmp_path, options, remedy):
    junit = tmp_path / "junit.xml"
    ran = compare(tmp_path, *two_sides(tmp_path), *options.split(), "--junit", junit, form="-tp")

    assert ran.status == 2 and "is left out" in ran.stderr and remedy in ran.stderr
    assert not ran.folder.exists() and "refused" in junit.read_text()


def test_options_that_are_left_out_take_no_abbreviation_away(tmp_path):
    assert run("compare", *two_sides(tmp_path), "--output", tmp_path / "out", "--com").status == 0
