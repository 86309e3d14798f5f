"""`msprobe graph_visualize`: its options, what it prints and how it exits."""

import json

import numpy as np
import pytest
from command import run
from dump_builder import DumpBuilder, record_pair
from small_runs import CULPRIT, X, record_root, two_sides


@pytest.fixture
def visualize(tmp_path):
    return lambda *options: run("graph_visualize", *options, "-o", tmp_path / "out")._replace(folder=tmp_path / "out")


def structure(folder, *calls):
    dump = DumpBuilder(folder)
    dump.parents = dict.fromkeys(calls)
    dump.save().write_text(json.dumps({"task": "structure", "level": "mix", "data": {}}))
    return folder


def test_a_fault_is_named_in_one_file_and_the_status_is_0(visualize, tmp_path):
    target, bench = two_sides(tmp_path, factor=20)

    ran = visualize("-tp", target, "-gp", bench, "-lm", "-fm", "-oc", "--file_type", "db")

    assert (ran.status, ran.names) == (0, ["report_TS.html"])
    assert f"Suspect    {CULPRIT}" in ran.stdout and "in the bench: no NaN or overflow" in ran.stdout
    assert visualize("-tp", target, "-gp", bench, "--fail-on", "error").status == 1


def test_a_layer_mapping_pairs_modules(visualize, tmp_path):
    def record(dump, is_target):
        for name, result in [("a" if is_target else "y", X), ("b" if is_target else "x", -X)][:: 2 * is_target - 1]:
            dump.forward(f"Module.net.{name}.Part.forward.0", [X], [result], parent="Module.net.Net.forward.0")
        dump.forward("Module.net.Net.forward.0", [X], [X])

    target, bench = record_pair(tmp_path, record, "statistics")
    (tmp_path / "layers.yaml").write_text("Net: {a: y, b: x}")

    assert "Verdict    pass" not in visualize("-tp", target, "-gp", bench).stdout
    assert "Verdict    pass" in visualize("-tp", target, "-gp", bench, "-lm", tmp_path / "layers.yaml").stdout


def test_the_logs_list_rows_and_ranks(visualize, tmp_path):
    root = record_root(tmp_path / "dump", "step0/rank0 step0/rank1")

    ran = visualize("-tp", root, "-gp", root, "-tensor_log", "-progress_log")

    assert f"step0 rank1 pass    {CULPRIT}.output.0" in ran.stdout
    assert ran.stderr.splitlines() == ["step0/rank0: 3 calls", "step0/rank1: 3 calls"]


@pytest.mark.parametrize("options", [[], ["-oc"], ["-gp", "dump"]])
def test_a_damaged_rank_makes_the_run_incomplete(visualize, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (record_root(tmp_path / "dump", "step0/rank0 step0/rank1") / "step0/rank1/dump.json").write_text("")

    ran = visualize("-tp", "dump", *options)

    assert (ran.status, ran.names, ran.stdout.count("is empty")) == (1, ["report_TS.html"], 1)


def test_one_dump_is_never_called_a_pass_and_sizes_leave_its_ranks_apart(visualize, tmp_path):
    root = record_root(tmp_path / "dump", "step0/rank0 step0/rank1")

    ran = visualize("-tp", root, "--rank_size", 2, "--tp", 2, "--pp", 1, "--vpp", 1, "--order", "tp-cp-ep-dp-pp")

    assert ran.status == 0 and "pass" not in ran.stdout.partition("Files")[0]
    assert "nothing was checked" in ran.stdout and "each rank has its own tree" in ran.stdout


@pytest.mark.parametrize(("result", "verdict"), [(1, "pass"), (-np.inf, "warning"), (np.inf, "error")])
def test_the_overflow_check_has_the_verdict_of_its_own_command(visualize, tmp_path, result, verdict):
    dump = DumpBuilder(tmp_path / "dump", "statistics").forward("Torch.log.0.forward", [X], [abs(X) * result]).save()

    ran, alone = visualize("-tp", dump, "-oc"), run("overflow_check", "-i", dump, "-o", tmp_path)

    assert ran.status == 0 and ran.stdout.startswith(f"Verdict    {verdict}")
    assert ran.stdout.splitlines()[0] == alone.stdout.splitlines()[0]


def test_a_structure_dump_is_paired_with_any_other_and_does_not_pass(visualize, tmp_path):
    target = structure(tmp_path / "structure", "Torch.neg.0.forward", "Torch.abs.0.forward")
    bench = DumpBuilder(tmp_path / "bench", "statistics")
    for name in ("Torch.neg.0.forward", CULPRIT, "Torch.abs.0.forward"):
        bench.forward(name, [X], [X])

    ran = visualize("-tp", target, "-gp", bench.gradients("Module.fc.Linear.parameters_grad.0", weight=X).save())

    assert ran.status == 0 and ran.stdout.startswith("Verdict    warning")
    assert f"only the bench has {CULPRIT}" in ran.stdout and "parameters_grad" not in ran.stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["-tp", "structure", "--file_type", "json"], "writes no merged dump"),
        (["-tp", "structure", "-oc"], "-oc needs values"),
        (["-tp", "x.npy"], "holds loose tensors"),
        (["-tp", "nowhere"], "nowhere"),
    ],
)
def test_what_cannot_be_done_is_refused_with_a_remedy(visualize, tmp_path, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    structure(tmp_path / "structure", CULPRIT)
    np.save("x.npy", X)

    ran = visualize(*options)

    assert ran.status == 2 and said in ran.stderr and "try:" in ran.stderr and not ran.folder.exists()
