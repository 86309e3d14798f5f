import json

import pytest
from command import compare, run, run_on_full_disk
from small_runs import CULPRIT, record, record_root, two_sides


def edit_calls(folder, change):
    dump = json.loads((folder / "dump.json").read_text())
    (folder / "dump.json").write_text(json.dumps(dump | {"data": change(dump["data"])}))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


OUTPUT_FILE = f"dump_tensor_data/{CULPRIT}.output.0.npy"
DAMAGE = {
    "is missing": lambda folder: (folder / OUTPUT_FILE).unlink(),
    "cannot read the target's": lambda folder: cut(folder / OUTPUT_FILE, -4),
    "cut off or damaged after 2 calls": lambda folder: cut(folder / "dump.json", -100),
    "the bench goes on with Torch.abs.0.forward": lambda folder: edit_calls(folder, lambda d: dict([*d.items()][:2])),
    "Torch.abs.0.forward, has no output": lambda folder: edit_calls(
        folder, lambda calls: calls | {"Torch.abs.0.forward": calls["Torch.abs.0.forward"] | {"output": []}}
    ),
    "nothing was compared": lambda folder: edit_calls(folder, lambda calls: {}),
}


@pytest.mark.parametrize(("verdict", "statuses"), [("pass", [0, 0, 0]), ("warning", [0, 0, 1]), ("error", [1, 1, 1])])
def test_a_whole_comparison_exits_with_0_unless_it_reaches_fail_on(tmp_path, verdict, statuses):
    target = record(tmp_path / "target", factor=20 if verdict == "error" else 2)
    bench = record(tmp_path / "bench", calls=2 if verdict == "warning" else 3)

    runs = [compare(tmp_path, target, bench, *words) for words in ([], ["--fail-on=error"], ["--fail-on=warning"])]

    assert [ran.status for ran in runs] == statuses
    assert {ran.summary["verdict"] for ran in runs} == {verdict}


@pytest.mark.slow
@pytest.mark.parametrize("cause", DAMAGE)
def test_an_incomplete_run_exits_with_1_and_fails_every_verdict_column(tmp_path, cause):
    target, bench = two_sides(tmp_path, "tensor")
    DAMAGE[cause](target)

    ran = compare(tmp_path, target, bench, form="-i")

    assert (ran.status, ran.summary["verdict"], ran.summary["findings"]) == (1, "error", [])
    assert cause in ran.summary["incomplete"][0]
    assert "Incomplete" in ran.stdout
    failing = [row for row in ran.rows.values() if row["Verdict"] == "error"]
    assert [(row["Accuracy Reached or Not"], row["Result"]) for row in failing] == [("No", "error")]


def test_calls_in_another_order_are_no_early_stop(tmp_path):
    target, bench = two_sides(tmp_path)
    edit_calls(target, lambda calls: dict(reversed(calls.items())))

    assert compare(tmp_path, target, bench).summary["incomplete"] == []


@pytest.mark.parametrize("content", [None, "", "not JSON"])
def test_one_dead_rank_does_not_cost_the_others_their_comparison(tmp_path, content):
    target = record_root(tmp_path / "target", "rank1", faulty=["rank1"])
    (target / "rank0").mkdir()
    if content is not None:
        (target / "rank0" / "dump.json").write_text(content)

    ran = compare(tmp_path, target, record_root(tmp_path / "bench", "rank0 rank1"))

    assert (ran.status, len(ran.summary["incomplete"]), ran.summary["findings"][0]["rank"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("target absent", "absent does not exist"),
        ("target/stack.json bench", "stack.json is not a dump"),
        ("target/dump_tensor_data bench", "holds no dump.json"),
        ("-i absent.json", "cannot read absent.json"),
        ("input.json", "try: msprobe compare -i input.json"),
        ("target/dump.json", "try: compare TARGET BENCH"),
        ("-tp target bench", "each named once"),
        ("target bench -i input.json", "each named once"),
        ("target bench -o bench/dump.json", "it is a file"),
        ("target bench --jobs 0", "jobs is 0"),
    ],
)
def test_unusable_input_gets_one_short_message_and_no_result(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    two_sides(tmp_path)

    ran = run("compare", *words.split())

    assert (ran.status, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 2)
    assert message in ran.stderr
    assert not list(tmp_path.glob("output/*"))


@pytest.mark.parametrize(
    "words",
    ["compar a b", "compare a b --rank x", "compare a b --step 3-1", "compare a b --fail", "compare a b --timeout nan"],
)
def test_a_usage_error_exits_with_2(words):
    assert run(*words.split()).status == 2


def test_results_that_cannot_be_written_exit_with_3_and_leave_nothing(tmp_path):
    done = run_on_full_disk(tmp_path, "compare", *two_sides(tmp_path), "-o", tmp_path / "out", room=1000)

    assert (done.status, len(done.stderr.splitlines())) == (3, 2)
    assert "could not write the results" in done.stderr
    assert not list((tmp_path / "out").iterdir())
