"""`compare -da`, `overflow_check` and `merge_result`."""

import json

import numpy as np
import openpyxl
import pytest
from command import compare, run
from dump_builder import DumpBuilder, record_pair
from small_runs import CULPRIT, X, record_root

NAN = X * np.float32("nan")
RANKS = "rank0 rank1"


def only_json(folder, pattern):
    (path,) = folder.glob(pattern)
    return json.loads(path.read_text())


def test_diff_analysis_names_the_first_call_that_differs_and_its_rank(tmp_path):
    sides = record_root(tmp_path / "t", RANKS, faulty=["rank1"]), record_root(tmp_path / "b", RANKS)

    out = compare(tmp_path, *sides, "-da", form="-tp").folder

    found = only_json(out, "diff_analyze_*.json")
    assert {rank: [call["op_name"] for call in calls] for rank, calls in found.items()} == {"rank_1": [CULPRIT]}
    assert [call["is_same"] for call in only_json(out, "compare_result_rank1_*.json").values()] == [True, False, False]
    assert "z = y" in only_json(out, "compare_result_rank1_*.json")[CULPRIT]["op_items"][0]["NPU_Stack_Info"][0]
    assert all(call["is_same"] for call in only_json(out, "compare_result_rank0_*.json").values())


def test_diff_analysis_of_equal_runs_names_nothing(tmp_path):
    out = compare(tmp_path, *(record_root(tmp_path / side, RANKS) for side in "tb"), "-da").folder

    assert len(list(out.glob("compare_result_rank*.json"))) == 2
    assert not list(out.glob("diff_analyze_*"))


@pytest.mark.parametrize("command", ["overflow_check", "-f pytorch nan_analyze"])
def test_overflow_is_followed_back_through_a_collective(tmp_path, command):
    for rank in range(2):
        dump, y = DumpBuilder(tmp_path / "step0" / f"rank{rank}", "statistics"), NAN if rank else X
        dump.forward("Torch.empty.0.forward", [4], [NAN])
        dump.forward("Torch.log.0.forward", [X], [y], parent="Module.head.Head.forward.0", line="y = x.log()")
        dump.forward("Distributed.all_reduce.0.forward", [y], [NAN])
        dump.forward("Torch.neg.0.forward", [NAN], [NAN]).save()

    ran = run(*command.split(), "-i", tmp_path / "step0", "-o", tmp_path / "out")

    ((rank, (call,)),) = only_json(tmp_path / "out", "anomaly_analyze_*.json").items()
    assert (ran.status, rank, call["op_name"]) == (0, "rank_1", "Torch.log.0.forward")
    assert call["construct_info"] == ["Module.head.Head.forward.0", "Torch.log.0.forward"]
    assert "y = x.log()" in ran.stdout


def test_a_mask_of_minus_infinity_does_not_hide_the_nan_that_follows(tmp_path):
    masked = np.array([1, -np.inf, 2, 3], np.float32)
    dump = DumpBuilder(tmp_path / "step0" / "rank0", "statistics")
    dump.forward("Tensor.masked_fill.0.forward", [X, X < 0, float("-inf")], [masked])
    dump.forward("Torch.softmax.0.forward", [masked], [NAN]).save()

    run("overflow_check", "-i", tmp_path / "step0", "-o", tmp_path / "out")

    assert only_json(tmp_path / "out", "anomaly_analyze_*")["rank_0"][0]["op_name"] == "Torch.softmax.0.forward"


def test_a_finite_run_gets_no_anomaly_file(tmp_path):
    ran = run("overflow_check", "-i", record_root(tmp_path / "step0", RANKS), "-o", tmp_path / "out")

    assert (ran.status, list(tmp_path.glob("out/*"))) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["-i", "-tp"])
def test_merging_sets_the_ranks_side_by_side(tmp_path, form):
    sides = record_root(tmp_path / "t", RANKS, "tensor", ["rank1"]), record_root(tmp_path / "b", RANKS, "tensor")
    tables = compare(tmp_path, *sides, form=form).folder
    (tmp_path / "merge.yaml").write_text("api: [Torch.mul]\ncompare_index: [MaxAbsErr]")

    run("merge_result", "-i", tables, "-o", tmp_path / "merged", "-config", tmp_path / "merge.yaml")

    (path,) = tmp_path.glob("merged/multi_ranks_compare_merge_*.xlsx")
    rows = list(openpyxl.load_workbook(path)["MaxAbsErr"].values)
    assert (rows[0], rows[-1]) == (("NPU Name", "rank0", "rank1"), (f"{CULPRIT}.output.0", 0, 72))


@pytest.mark.parametrize(("steps", "status", "first"), [(1, 0, "Torch.log.0.forward"), (2, 1, "Torch.exp.0.forward")])
def test_a_minus_infinity_is_a_warning_that_does_not_end_the_search(tmp_path, steps, status, first):
    calls = [("Torch.log.0.forward", np.array([-np.inf, 1])), ("Torch.exp.0.forward", NAN)]
    for step, (name, output) in enumerate(calls[:steps]):
        DumpBuilder(tmp_path / "dump" / f"step{step}" / "rank0", "statistics").forward(name, [X], [output]).save()

    ran = run("overflow_check", tmp_path / "dump", "-o", tmp_path / "out", "--fail-on", "error")

    assert (ran.status, only_json(tmp_path / "out", "anomaly_*")["rank_0"][0]["op_name"]) == (status, first)


def test_diff_analysis_gives_an_update_the_wrong_weight_as_its_result(tmp_path):
    for step in range(2):

        def record(dump, is_target, step=step):
            weight = np.eye(4, dtype=np.float32) * np.float32(1 + step * (0.01 + is_target))
            dump.forward("Module.fc.Linear.forward.0", [X], [X @ weight], parameters={"weight": weight})

        sides = record_pair(tmp_path, record, inner=f"step{step}/rank0")

    (call,) = only_json(compare(tmp_path, *sides, "-da").folder, "diff_analyze_*.json")["rank_0"]

    assert (call["op_name"], call["repeats"]) == ("Optimizer.step", [])
    assert list(call["data_info"]["output"]) == ["Module.fc.Linear.forward.0.parameters.weight"]
