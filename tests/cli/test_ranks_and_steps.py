"""Which dump is compared with which."""

import json

import pytest
from command import compare, run
from small_runs import CULPRIT, record, record_root

GRID = "step0/rank0 step0/rank1 step1/rank0 step1/rank1"


def roots(folder, target, bench, faulty=""):
    return record_root(folder / "target", target, faulty=faulty.split()), record_root(folder / "bench", bench)


def labels(ran):
    return [name.removeprefix("compare_result").removesuffix("_TS.xlsx") for name in ran.names if "xlsx" in name]


def suspects(ran):
    return [(finding["call"], finding["step"], finding["rank"]) for finding in ran.summary["findings"]]


@pytest.mark.parametrize(
    ("target_part", "bench_part", "expected"),
    [
        ("", "", ["_step0_rank0", "_step0_rank1", "_step1_rank0", "_step1_rank1"]),
        ("step1", "step1", ["_rank0", "_rank1"]),
        ("", "step1", ["_rank0", "_rank1"]),
        ("step1/rank1", "step1/rank1", [""]),
        ("step1/rank1/dump.json", "step1/rank1/dump.json", [""]),
        ("step1/rank1/dump.json", "", [""]),
        ("", "step1/rank1", [""]),
        ("step1/rank0/..", "step1", ["_rank0", "_rank1"]),
    ],
)
def test_a_dump_is_entered_at_any_level_and_a_folder_follows_the_other_side(
    tmp_path, target_part, bench_part, expected
):
    target, bench = roots(tmp_path, GRID, GRID, faulty="step1/rank1")

    ran = compare(tmp_path, target / target_part, bench / bench_part)

    assert (ran.status, labels(ran), suspects(ran)) == (1, expected, [(CULPRIT, 1, 1)])


def test_ranks_pair_by_number_and_never_by_position(tmp_path):
    target, bench = roots(tmp_path, "rank1 rank2 rank10", "rank0 rank2 rank10", faulty="rank1 rank10")

    ran = compare(tmp_path, target, bench)

    assert (ran.status, suspects(ran)) == (1, [(CULPRIT, 0, 10)])
    assert ran.summary["incomplete"] == ["the target has no rank0", "the bench has no rank1"]


@pytest.mark.parametrize(("ours", "theirs"), [("rank", "proc123"), ("proc7", "proc123"), ("proc7", "rank0")])
def test_single_processes_pair_whatever_their_folders_are_called(tmp_path, ours, theirs):
    ran = compare(tmp_path, *roots(tmp_path, f"step0/{ours}", f"step0/{theirs}"))

    assert (ran.summary["verdict"], labels(ran)) == ("pass", [f"_step0_{ours}"])


def test_two_named_folders_pair_whatever_their_numbers(tmp_path):
    target, bench = roots(tmp_path, "step3/rank1", "step0/rank0")

    assert compare(tmp_path, target / "step3/rank1", bench / "step0/rank0").summary["verdict"] == "pass"
    assert compare(tmp_path, target / "step3", bench / "step0").status == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--rank 1", ["_step0_rank1", "_step1_rank1"]),
        ("--step 1", ["_step1_rank0", "_step1_rank1"]),
        ("--step 0-1 --rank 0", ["_step0_rank0", "_step1_rank0"]),
        ("--step [0] --rank 1,0,1", ["_step0_rank0", "_step0_rank1"]),
    ],
)
def test_ranks_and_steps_can_be_chosen(tmp_path, options, expected):
    ran = compare(tmp_path, *roots(tmp_path, GRID, GRID), *options.split())

    assert (ran.status, ran.summary["verdict"], labels(ran)) == (0, "pass", expected)


@pytest.mark.parametrize(
    ("target", "bench", "options", "missing"),
    [
        ("step0/rank0", "step0/rank0 step0/rank1", "", "the target has no step0/rank1"),
        ("step0/rank0", "step0/rank0 step1/rank0", "", "the target has no step1: it stops early"),
        ("step0/rank0 step1/rank0", "step0/rank0", "--step 0,1", "the bench has no step1"),
        ("step0/rank1 step1/rank0", "step0/rank1 step1/rank1", "--rank 1", "the target has no step1/rank1"),
        ("step0/rank1 step1/rank0", "step0/rank1 step1/rank0", "--rank 1", "neither side has step1/rank1"),
    ],
)
def test_a_missing_rank_or_step_leaves_the_run_incomplete(tmp_path, target, bench, options, missing):
    ran = compare(tmp_path, *roots(tmp_path, target, bench), *options.split())

    assert (ran.status, ran.summary["verdict"], ran.summary["coverage"]["compared"]) == (1, "error", 7)
    assert [text.startswith(missing) for text in ran.summary["incomplete"]] == [True]


@pytest.mark.parametrize(
    ("target", "bench", "unchecked"),
    [
        ("step0/rank0 step1/rank0", "step0/rank0", "the bench has no step1"),
        ("step1/rank0", "step0/rank0 step1/rank0", "the target has no step0"),
        ("step0/rank0 step0/proc7", "step0/rank0", "proc7 has no rank number"),
    ],
)
def test_what_only_one_side_chose_to_record_is_a_warning(tmp_path, target, bench, unchecked):
    ran = compare(tmp_path, *roots(tmp_path, target, bench))

    assert (ran.status, ran.summary["verdict"]) == (0, "warning")
    assert [unchecked in text for text in ran.summary["unchecked"]] == [True]


@pytest.mark.parametrize(
    ("target", "bench", "options", "message"),
    [
        ("step0/rank0", "step1/rank0", "", "no step is on both sides"),
        (GRID, GRID, "--rank 2", "neither side has rank 2\n  try: choose among the ranks 0, 1"),
        (GRID, GRID, "--step 5", "neither side has step 5"),
        ("step0/proc1 step0/proc2", "step0/proc3", "", "the dumps of several processes: proc1, proc2"),
        ("rank1 rank01", "rank1", "", "have the same number"),
        (GRID, "rank0 rank1", "", "name a step folder on both sides"),
        ("rank0 rank1", ".", "", "name a rank folder on both sides"),
    ],
)
def test_an_unclear_pairing_is_refused_and_not_guessed(tmp_path, target, bench, options, message):
    ran = compare(tmp_path, *roots(tmp_path, target, bench), *options.split())

    assert (ran.status, ran.folder.exists()) == (2, False)
    assert message in ran.stderr


def test_mindspores_two_execution_modes_go_into_folders_of_their_own(tmp_path):
    places = "pynative/step0/rank0 graph/step0/rank0"
    target, bench = roots(tmp_path, places, places)
    (target / "rank0").mkdir()  # a stray that mindstudio-probe leaves behind

    assert compare(tmp_path, target, bench).names == [
        "graph/step0/compare_result_rank0_TS.xlsx",
        "pynative/step0/compare_result_rank0_TS.xlsx",
        "report_TS.html",
        "summary_TS.json",
    ]


def test_debug_json_gets_a_table_of_its_own(tmp_path):
    for side in ("target", "bench"):
        record(tmp_path / side).with_name("debug.json").write_text(
            '{"data": {"x.0.debug": {"type": "int", "value": 1}}}'
        )

    ran = compare(tmp_path, tmp_path / "target", tmp_path / "bench")

    assert ran.summary["verdict"] == "pass"
    assert ran.names == ["compare_result_TS.xlsx", "debug_compare_result_TS.xlsx", "report_TS.html", "summary_TS.json"]


def test_all_on_the_command_line_overrides_the_ranks_of_an_input_file(tmp_path):
    target, bench = roots(tmp_path, GRID, GRID, faulty="step1/rank1")
    file = tmp_path / "input.json"
    file.write_text(json.dumps({"npu_path": str(target), "bench_path": str(bench), "rank_id": [0], "step_id": [0]}))

    assert CULPRIT in run("compare", "-i", file, "--rank", "all", "--step", "all", "-o", tmp_path / "out").stdout
