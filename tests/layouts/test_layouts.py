"""Some of the pairs in cases.py, recorded on real gloo processes and compared with both tasks.

`python tests/benchmarks/layout_hit_rate.py CASE --keep DIR` repeats a case that fails here. Without CASE it runs all.
"""

import functools
import json
import os
import re
import shutil
from pathlib import Path

import pytest

pytest.importorskip("torch", minversion="2.7")  # for `fully_shard` on a CPU, and pipelining's `scale_grads`

from command import run

import msprobe
from layouts.cases import CASES
from layouts.scoring import TASKS, Outcome, record_cases, score_case
from layouts.truth import check_truth

pytestmark = pytest.mark.slow

# Chosen so that they share jobs, since recording takes most of the time.
CLEAN = [
    "tp4",
    "tp4_against_tp2",
    "tp2_pp2_against_fsdp4",
    "cp2_dp2_against_tp2_dp2",
    "megatron_sp2_pp2_against_fsdp4",
    "pp2_virtual",
    "pipelining_1f1b",
    "ep4",
    "packed",
    "left_padded",
    "prompt_alone",
    "decoding_bf16",
    "generation_forks",
    "images_ddp4",
    "server",
]
FAULTY = [
    "tp4_missing_reduction",
    "tp4_against_tp2_wrong_shard",
    "tp2_dp2_drifted_replica",
    "tp2_pp2_against_fsdp4_narrow_activations",
    "cp2_dp2_against_tp2_dp2_kernel",
    "cp2_zigzag_mask",
    "ep4_wrong_expert",
    "ddp4_summed",
    "micro_batches_mean_of_means",
    "packed_positions",
    "decoding_cache_rows",
    "server_stale_weight",
    "megatron_qkv_not_interleaved",
]
LEAST_NAMED_FIRST_FROM_STATISTICS = 0.8


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    record_cases(CLEAN + FAULTY, root)
    return root


@pytest.fixture(scope="module")
def score(root):
    return functools.cache(lambda name, task: score_case(CASES[name], root, task))


def test_unrecorded_runs_agree_in_clean_pairs_and_differ_in_faulty_ones(root):
    for name in CLEAN + FAULTY:
        check_truth(CASES[name], root)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_pair_raises_no_alarm(score, name, task):
    outcome, answer = score(name, task)

    assert outcome is Outcome.CLEAN, answer


@pytest.mark.parametrize("name", FAULTY)
def test_tensors_name_the_fault_first(score, name):
    outcome, answer = score(name, "tensor")

    assert outcome is Outcome.NAMED_FIRST, answer


@pytest.mark.parametrize("name", FAULTY)
def test_statistics_let_no_fault_pass(score, name):
    outcome, answer = score(name, "statistics")

    assert outcome is not Outcome.MISSED, answer


def test_statistics_name_most_faults_first(score):
    scores = {name: score(name, "statistics") for name in FAULTY}

    wrong = {name: answer for name, (outcome, answer) in scores.items() if outcome is not Outcome.NAMED_FIRST}

    assert 1 - len(wrong) / len(FAULTY) >= LEAST_NAMED_FIRST_FROM_STATISTICS, wrong


def sides(root, name, task="tensor"):
    return [root / job.name / f"{task}-mix" for job in (CASES[name].target, CASES[name].bench)]


def copied(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / f"copy{len(list(tmp_path.iterdir()))}"))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("tp4_missing_reduction", "wrong reduction", "a reduction is missing"),
        ("tp4_against_tp2_wrong_shard", "wrong shard", "rank 3 holds the shard that belongs on rank 0"),
        ("tp2_dp2_drifted_replica", "drifted replica", "(on rank 2, in "),
        ("tp2_pp2_against_fsdp4_narrow_activations", "another dtype", "crosses between ranks as bfloat16"),
        ("ddp4_summed", "wrong reduction", "4 times the bench's"),
        ("micro_batches_mean_of_means", "wrong reduction", "as a mean of means does"),
    ],
)
def test_one_finding_speaks_of_the_layout(root, name, kind, words, task):
    (finding,) = msprobe.compare(*sides(root, name, task), jobs=1).findings

    assert finding.kind == kind and words in finding.message, finding


def test_the_results_say_how_each_side_was_put_together_and_the_gate_agrees(root, tmp_path):
    out, junit = tmp_path / "out", tmp_path / "junit.xml"

    ran = run("compare", *sides(root, "tp2_pp2_against_fsdp4_narrow_activations"), "-o", out, "--junit", junit)

    target, bench = ran._replace(folder=out).summary["layouts"]
    assert ran.status == 1 and "<failure" in junit.read_text()
    assert "2 pipeline stages" in target and "split by features" in target and "the batch split 4 ways" in bench
    assert "2 pipeline stages" in next(out.glob("report_*.html")).read_text()
    assert run("gate", out).status == 1


def test_a_trainer_against_a_server_leads_with_the_log_probabilities(root):
    clean, faulty = (
        msprobe.compare(*sides(root, name), jobs=1).effects[0] for name in ("server", "server_stale_weight")
    )

    gaps = [float(re.search(r"log-probabilities of \d+ tokens differ by (\S+)", text)[1]) for text in (clean, faulty)]
    assert gaps[0] < 1e-5 < gaps[1]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda step: shutil.rmtree(step / "rank2"), "no modules of rank 2; record every rank"),
        (lambda step: os.truncate(step / "rank1/row_sums.bin", 100), "row_sums.bin is cut off"),
        (lambda step: os.truncate(step / "rank1/layout.json", 100), "layout.json is cut off"),
        (lambda step: os.truncate(step / "rank3/dump.json", 50_000), "dump.json is cut off"),
    ],
)
def test_a_side_that_cannot_be_put_together_gets_one_message_and_no_rows(root, tmp_path, damage, words):
    target, bench = sides(root, "tp4", "statistics")
    damage((target := copied(target, tmp_path)) / "step0")

    comparison = msprobe.compare(target, bench, jobs=1)

    (message,) = comparison.incomplete
    assert words in message and comparison.verdict == "error" and not comparison.coverage.compared


def as_mindstudio_probe_writes(folder, tmp_path):
    """Take from a dump all that only msprobe records."""
    folder, own = copied(folder, tmp_path), ("row_sums", "placement", "sketch", "sample", "source", "argument_names")
    for path in folder.rglob("dump.json"):
        dump = json.loads(path.read_text(), object_hook=lambda node: {k: v for k, v in node.items() if k not in own})
        data = {name: record for name, record in dump["data"].items() if not name.startswith("Optimizer.")}
        path.write_text(json.dumps({key: dump[key] for key in ("task", "level", "framework")} | {"data": data}))
        path.with_name("layout.json").unlink()
        path.with_name("row_sums.bin").unlink()
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_mindstudio_probes_dumps_are_put_together_from_their_sizes(root, tmp_path, task):
    clean, faulty = (
        [as_mindstudio_probe_writes(side, tmp_path) for side in sides(root, name, task)]
        for name in ("tp2_pp2_against_fsdp4", "tp2_pp2_against_fsdp4_narrow_activations")
    )
    sizes = ("--rank_size", 4, "--tp", 2, 1, "--pp", 2, 1)

    passed = run("compare", *clean, *sizes, "-o", tmp_path / "clean")
    failed = msprobe.compare(*faulty, sizes=({"tp": 2, "pp": 2}, {}), jobs=1)

    assert passed.status == 0 and "were not compared as the optimizers get them" in passed.stdout
    assert failed.findings[0].call.startswith("Module.model.layers.1.input_layernorm.")
