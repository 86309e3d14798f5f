"""Runs that are stale, cut off or unchecked must fail every gate, and their clean twins must pass."""

from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from command import compare, run
from dump_builder import DumpBuilder, record_pair
from small_runs import record, record_root, two_sides

from msprobe.formats.tables import xlsx_writer
from msprobe.gate.junit import write_failure

X = np.linspace(-2, 3, 24, dtype=np.float32).reshape(4, 6)
NAN = np.full_like(X, np.nan)


@pytest.mark.parametrize(
    ("form", "options", "status"),
    [
        ("paths", [], 1),
        ("paths", ["--fail-on", "never"], 0),
        ("-i", [], 0),
        ("-tp", [], 0),
        ("-i", ["--fail-on", "error"], 1),
    ],
)
def test_a_fault_fails_our_command_line_by_default_and_the_originals_on_request(tmp_path, form, options, status):
    assert compare(tmp_path, *two_sides(tmp_path, factor=3), *options, form=form).status == status


def test_an_incomplete_run_fails_even_under_never(tmp_path):
    sides = record(tmp_path / "target", calls=1), record(tmp_path / "bench")
    ran = compare(tmp_path, *sides, "--fail-on", "never")

    assert ran.status == run("gate", ran.folder, "--fail-on", "never").status == 1


@pytest.mark.slow
@pytest.mark.parametrize("side", ["target", "bench"])
@pytest.mark.parametrize("inner", ["", "step0", "step0/rank0/dump.json"])
@pytest.mark.parametrize("later_step", ["step0", "step5"])
def test_a_recording_with_a_later_one_beside_it_fails(tmp_path, side, inner, later_step):
    target, bench = (record_root(tmp_path / name, "step0/rank0") for name in ("target", "bench"))
    record_root(tmp_path / side / "run2", f"{later_step}/rank0")

    ran = compare(tmp_path, target / inner, bench / inner, form="-i")

    assert ran.status == 1 and "run2 holds a later recording" in ran.stdout
    assert ran.rows["(incomplete)"]["Result"] == "Warning"
    assert run("overflow_check", "-i", tmp_path / side / inner).status == 1


def test_a_later_recording_passes_when_it_is_named_also_against_the_first(tmp_path):
    first, later = record_root(tmp_path / "dump", "step0/rank0"), record_root(tmp_path / "dump/run2", "step0/rank0")
    bench = record_root(tmp_path / "bench", "step0/rank0")

    assert [compare(tmp_path, *sides).status for sides in ((later, bench), (later, first), (first, later))] == [0] * 3


def test_a_named_recording_is_stale_once_a_still_later_one_lies_beside_it(tmp_path):
    first, second, third, bench = (
        record_root(tmp_path / name, "step0/rank0") for name in ("dump", "dump/run2", "dump/run3", "bench")
    )

    stale = compare(tmp_path, second, bench)

    assert stale.status == 1 and "run3 holds a later recording" in stale.stdout
    assert [compare(tmp_path, *sides).status for sides in ((third, bench), (second, first), (second, third))] == [0] * 3


def test_folders_that_the_user_named_run2_and_run3_are_not_stale(tmp_path):
    first, second, _ = (record_root(tmp_path / "experiments" / f"run{n}", "step0/rank0") for n in (1, 2, 3))

    assert compare(tmp_path, second, first).status == 0


def test_a_link_to_a_step_does_not_hide_a_later_recording(tmp_path):
    dump, _, bench = (record_root(tmp_path / name, "step0/rank0") for name in ("dump", "dump/run2", "bench"))
    (tmp_path / "latest").symlink_to(dump / "step0")

    assert compare(tmp_path, tmp_path / "latest", bench / "step0").status == 1


def chain(builder, length):
    x = X
    for index in range(length):
        builder.forward(f"Torch.sin.{index}.forward", [x], [x := np.sin(x) * np.float32(index + 2)])
    return x


ENDINGS = {
    "a check": lambda builder, x: builder.forward("Torch.isnan.0.forward", [x], [np.isnan(x)]),
    "a sum for the log": lambda builder, x: builder.forward("Tensor.sum.0.forward", [x], [x.sum()]),
    "a maximum for each call that it lacks": lambda builder, x: [
        builder.forward(f"Tensor.max.{index}.forward", [x], [x.max()]) for index in range(20)
    ],
    "the next step by another name": lambda builder, x: builder.forward("NPU.sin.0.forward", [x], [np.sin(x) * 4]),
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("both_end_in_a_barrier", [False, True])
def test_a_target_that_stops_after_a_call_of_its_own_is_incomplete(tmp_path, ending, both_end_in_a_barrier):
    def model(builder, is_target):
        x = chain(builder, 2 if is_target else 12)
        if is_target:
            ENDINGS[ending](builder, x)
        if both_end_in_a_barrier:
            builder.forward("Distributed.barrier.0.forward", [], [None])

    ran = compare(tmp_path, *record_pair(tmp_path, model), form="-i")

    assert ran.status == 1 and "the target stops early" in ran.summary["incomplete"][0]


def test_a_check_that_resembles_the_next_result_does_not_stand_for_the_later_ones(tmp_path):
    def model(builder, is_target):
        x = chain(builder, 2)
        if is_target:
            for index in range(4):
                builder.forward(f"Torch.abs.{index}.forward", [x], [abs(x)])
            return
        builder.forward("Torch.hypot.0.forward", [x, x * 0], [x := abs(x)])
        for index in range(3):
            builder.forward(f"Torch.diff.{index}.forward", [x], [x := np.diff(x)])

    ran = compare(tmp_path, *record_pair(tmp_path, model))

    assert ran.status == 1 and "the target stops early" in ran.summary["incomplete"][0]


def test_a_bench_that_misses_most_of_the_run_is_incomplete(tmp_path):
    ran = compare(tmp_path, *record_pair(tmp_path, lambda builder, is_target: chain(builder, 12 if is_target else 2)))

    assert ran.status == 1 and "the bench stops early" in ran.summary["incomplete"][0]


def test_a_target_that_ends_in_a_fused_call_has_not_stopped(tmp_path):
    def model(builder, is_target):
        x = chain(builder, 2)
        if is_target:
            builder.forward("NPU.npu_fused_loss.0.forward", [x], [np.log(np.exp(x).sum())])
        else:
            builder.forward("Torch.exp.0.forward", [x], [np.exp(x)])
            builder.forward("Torch.sum.0.forward", [np.exp(x)], [np.exp(x).sum()])
            builder.forward("Torch.log.0.forward", [np.exp(x).sum()], [np.log(np.exp(x).sum())])

    ran = compare(tmp_path, *record_pair(tmp_path, model))

    assert (ran.status, ran.summary["verdict"]) == (0, "warning")


@pytest.mark.parametrize(("busy_steps", "status"), [([0, 1], 0), ([1, 2], 0), ([], 1)])
def test_a_step_in_which_neither_side_ran_anything_fails_only_if_all_are_such(tmp_path, busy_steps, status):
    for side in ("target", "bench"):
        for step in range(3):
            record(tmp_path / side / f"step{step}" / "rank0", calls=3 if step in busy_steps else 0)

    ran = compare(tmp_path, tmp_path / "target", tmp_path / "bench")

    assert ran.status == run("gate", ran.folder).status == run("overflow_check", tmp_path / "target").status == status
    assert ("neither side ran a call" in ran.stdout) == (status == 0)


def test_a_step_in_which_only_the_target_ran_nothing_fails(tmp_path):
    bench = record_root(tmp_path / "bench", "step0/rank0 step1/rank0")
    record(record_root(tmp_path / "target", "step0/rank0") / "step1" / "rank0", calls=0)

    assert compare(tmp_path, tmp_path / "target", bench).status == 1


def test_parameter_gradients_pair_where_one_side_counts_them_across_steps(tmp_path):
    def model(builder, is_target):
        builder.forward("Module.fc.Linear.forward.0", [X], [X * 2], parameters={"weight": X + 1})
        for batch in range(2):
            builder.gradients(
                f"Module.fc.Linear.parameters_grad.{batch + (0 if is_target else 1)}", weight=X * 3**batch
            )

    assert compare(tmp_path, *record_pair(tmp_path, model)).summary["verdict"] == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "word"), [(2, None), (3, "No")])
def test_the_first_sheet_fails_for_a_fault_on_a_later_one(tmp_path, monkeypatch, factor, word):
    monkeypatch.setattr(xlsx_writer, "MAX_ROWS", 3)

    ran = compare(tmp_path, *two_sides(tmp_path, "tensor", factor), form="-i")

    sheets = pandas.read_excel(ran.tables[0], sheet_name=None)
    first = sheets["part_0"]
    assert ("No" in set(first["Accuracy Reached or Not"])) == ("error" in set(first["Verdict"])) == bool(word)
    names = [name for title, sheet in sheets.items() if title != "Summary" for name in sheet["NPU Name"]]
    assert len(set(names) - {"(continued)"}) == 7
    assert run("gate", ran.folder).status == bool(word)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize(("ending", "verdict"), [("cleared", "warning"), ("NaN", "error"), ("a check", "error")])
def test_nan_on_both_sides_is_unchecked_and_an_error_at_the_end(tmp_path, mode, ending, verdict):
    def model(builder, _):
        builder.forward("Torch.neg.0.forward", [X], [-X])
        builder.forward("Torch.div.0.forward", [X * 0, X * 0], [NAN])
        builder.forward("Torch.tanh.0.forward", [NAN], [NAN])
        if ending == "cleared":
            builder.forward("Torch.nan_to_num.0.forward", [NAN], [X * 0])
        elif ending == "a check":
            builder.forward("Torch.isnan.0.forward", [NAN], [np.isnan(NAN)])

    sides = record_pair(tmp_path, model, mode)
    (tmp_path / "policy.yaml").write_text("version: 1\ntolerances: [{match: '*', relative_l2: 0.1}]")
    ran = compare(tmp_path, *sides)

    assert ran.summary["verdict"] == verdict and ran.rows["Torch.tanh.0.forward.input.0"]["Verdict"] == "warning"
    expected = ["Torch.div.0.forward"] if verdict == "error" else []
    assert [finding["call"] for finding in ran.summary["findings"]] == expected
    assert compare(tmp_path, *sides, "--policy", tmp_path / "policy.yaml").summary["verdict"] == verdict
    assert run("gate", ran.folder, "--policy", tmp_path / "policy.yaml").status == ran.status


def test_nan_in_a_few_places_on_both_sides_leaves_the_rest_checked(tmp_path):
    y = np.where(X < 0, NAN, X)
    sides = record_pair(tmp_path, lambda builder, _: builder.forward("Torch.sqrt.0.forward", [X], [y]))

    assert compare(tmp_path, *sides).summary["verdict"] == "pass"


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "a", "b", "--junit", "JUNIT", "--rank", "x"],
        ["compare", "a", "b", "--no-such-option", "--junit=JUNIT"],
        ["-f", "torch", "compare", "a", "b", "--junit", "JUNIT"],
        ["compar", "a", "b", "--junit", "JUNIT"],
        ["gate", "--junit", "JUNIT"],
    ],
)
def test_a_refused_command_line_leaves_no_earlier_pass_in_the_junit_file(tmp_path, words):
    junit = tmp_path / "junit.xml"
    compare(tmp_path, *two_sides(tmp_path), "--junit", junit)
    assert "<failure" not in junit.read_text()

    assert run(*(word.replace("JUNIT", str(junit)) for word in words)).status == 2
    assert "<failure" in junit.read_text()


@pytest.mark.parametrize(
    ("mode", "factor", "headline"),
    [
        ("tensor", 2, "pass"),
        ("tensor", 300, "warning: no NaN or inf, but a -inf"),
        ("statistics", 300, "warning: none found, but in 2 float16 results a mask would hide"),
    ],
)
def test_a_mask_does_not_hide_an_overflow(tmp_path, mode, factor, headline):
    scores, mask = np.float16([[1, -400, -400], [2, -400, -400]]), np.float16([0, 0, -np.inf])
    builder = DumpBuilder(tmp_path / "dump", mode).forward("Torch.add.0.forward", [scores, mask], [scores + mask])
    with np.errstate(over="ignore"):
        builder.forward("Torch.mul.0.forward", [scores + mask, factor], [(scores + mask) * np.float16(factor)])

    ran = run("overflow_check", builder.save(), "-o", tmp_path)

    assert headline in ran.stdout and ("Torch.mul.0.forward" in ran.stdout) == ("a -inf" in headline)


def test_overflow_check_fails_by_default_unless_it_is_called_as_the_original(tmp_path):
    dump = DumpBuilder(tmp_path / "dump").forward("Torch.log.0.forward", [X], [NAN]).save()

    assert [run("overflow_check", *words, dump, "-o", tmp_path).status for words in ([], ["-i"])] == [1, 0]


def test_junit_holds_all_of_a_long_reason_and_its_message_says_that_it_is_cut(tmp_path):
    write_failure(tmp_path / "junit.xml", reason := "x" * 2500)

    failure = ElementTree.parse(tmp_path / "junit.xml").find(".//failure")
    assert failure.text == reason and failure.get("message").endswith("x... (500 more characters)")
