"""The advisor file says what the terminal says."""

import pytest
from command import compare, read_table
from dump_builder import record_pair
from every_kind import MODULE, SCENES, SOURCE, G, X, one_wrong_epsilon, record_kind, record_update
from small_runs import CULPRIT, record

from msprobe.comparison.results import Kind
from msprobe.report.summary_text import ADVICE, EVIDENCE


def advice(ran, pattern="advisor_*"):
    (path,) = ran.folder.glob(pattern)
    return dict(line.split(": ", 1) for line in path.read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCENES)
def test_both_name_the_same_call_cause_line_module_and_next_step(tmp_path, kind):
    ran = compare(tmp_path, *record_kind(tmp_path, kind), form="-i")

    finding, fields = ran.summary["findings"][0], advice(ran)
    assert finding["kind"] == kind
    for fact in (
        finding["call"],
        kind,
        finding["message"],
        SOURCE,
        MODULE,
        ADVICE[kind],
        EVIDENCE[finding["evidence"]],
    ):
        assert fact in ran.stdout
        assert fact in fields["Expert Advice"]
    assert read_table(ran.tables[0])[int(fields["Line"])]["NPU Name"] == fields["Suspect Nodes"] == finding["row"]


def test_further_suspects_and_missing_tensors_are_told_too(tmp_path):
    def two_faults(dump, is_target):
        dump.forward("Torch.neg.0.forward", [X], [-X * (1 + is_target)])
        dump.forward("Torch.abs.0.forward", [G], [abs(G) + is_target])
        dump.forward("Torch.sign.0.forward", [G], [G / abs(G)])

    target, bench = record_pair(tmp_path, two_faults)
    (bench / "dump_tensor_data/Torch.sign.0.forward.output.0.npy").unlink()

    ran = compare(tmp_path, target, bench, form="-i")

    for fact in ("Torch.abs.0.forward (constant offset)", "the comparison is incomplete", "torch.sign.0.forward"):
        assert fact.lower() in ran.stdout.lower()
        assert fact.lower() in advice(ran)["Expert Advice"].lower()


def test_each_rank_gets_its_own_outcome(tmp_path):
    for rank, factor in enumerate((2.0, 20.0)):
        record(tmp_path / f"target/rank{rank}", factor=factor)
        record(tmp_path / f"bench/rank{rank}")

    ran = compare(tmp_path, tmp_path / "target", tmp_path / "bench", form="-i")

    assert advice(ran, "advisor_rank0_*")["Suspect Nodes"] == "NA"
    assert advice(ran, "advisor_rank1_*")["Expert Advice"].startswith(f"{CULPRIT} is at fault")


def test_every_kind_has_a_scene():
    without_source_line = {Kind.UPDATE, Kind.REDUCTION}
    of_other_comparisons = {
        Kind.MISSING,
        Kind.SHARD,
        Kind.REPLICA,
        Kind.NONDETERMINISM,
        Kind.SPIKE,
        Kind.COLLAPSE,
    }  # see tests/layouts, test_repeatability.py and test_single_run.py

    assert {*SCENES, *without_source_line, *of_other_comparisons} == set(Kind) == set(ADVICE)


def test_an_update_is_shown_at_the_first_wrong_weight(tmp_path):
    ran = compare(tmp_path, *record_update(tmp_path), form="-i")

    fields, weight = advice(ran, "advisor_step1_*"), "Module.first.Linear.forward.0.parameters.weight"
    assert fields["Expert Advice"].startswith("Optimizer.step is at fault: another update")
    assert read_table(ran.tables[1])[int(fields["Line"])]["NPU Name"] == fields["Suspect Nodes"] == weight


def test_repeats_are_counted(tmp_path):
    ran = compare(tmp_path, *record_pair(tmp_path, one_wrong_epsilon), form="-i")

    assert "wrong in the same way in 4 later calls" in advice(ran)["Expert Advice"]
