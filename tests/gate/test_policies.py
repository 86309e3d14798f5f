"""A policy gives one ruling, whether `compare` applies it or `gate` does."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from command import compare, run
from dump_builder import record_pair
from small_runs import CULPRIT, X, two_sides

SAMPLE = Path(__file__).parents[2] / "configs" / "policy.yaml"


@pytest.fixture(params=["compare", "gate"])
def ruled(request, tmp_path):
    """Returns the exit status, the verdict's word and the screen."""

    def rule(sides, policy):
        path = tmp_path / "policy.yaml"
        path.write_text(policy if "version" in policy else f"version: 1\n{policy}")
        if request.param == "compare":
            ran = compare(tmp_path, *sides, "--policy", path, "--fail-on", "error")
        else:
            ran = run("gate", compare(tmp_path, *sides).folder, "--policy", path)
        return ran.status, ran.stdout[11:].partition(":")[0], ran.stdout + ran.stderr

    return rule


def one_call(folder, output, name="Functional.gelu.0.forward"):
    return record_pair(folder, lambda dump, is_target: dump.forward(name, [X], [output if is_target else X]))


@pytest.mark.slow
def test_an_accepted_cause_passes_and_its_inherited_rows_stay_unchecked(ruled, tmp_path):
    status, verdict, screen = ruled(
        two_sides(tmp_path, "tensor", 2.01), "accept: [{match: Torch.mul.*, reason: known to the vendor}]"
    )

    assert (status, verdict) == (0, "warning")
    assert "known to the vendor" in screen
    assert "2 rows unchecked" in screen


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "expected"), [(1.0005, (0, "pass")), (1.002, (1, "error"))])
def test_the_sample_accepts_a_difference_up_to_its_limit(ruled, tmp_path, factor, expected):
    assert ruled(one_call(tmp_path, X * np.float32(factor)), SAMPLE.read_text())[:2] == expected


@pytest.mark.slow
def test_a_tolerance_can_be_stricter_than_rounding(ruled, tmp_path):
    sides = one_call(tmp_path, np.nextafter(X, np.float32(9)))

    assert ruled(sides, "tolerances: []")[:2] == (0, "pass")
    assert ruled(sides, "tolerances: [{match: '*.output.*', max_abs: 0}]")[:2] == (1, "error")


@pytest.mark.slow
def test_a_second_fault_behind_an_accepted_one_still_fails(ruled, tmp_path):
    def record(dump, is_target):
        y = X * np.float32(1 + 1e-4 * is_target)
        dump.forward("Functional.gelu.0.forward", [X], [y])
        dump.forward("Custom.kernel.0.forward", [y], [y * np.float32(2 + is_target)])

    status, _, screen = ruled(record_pair(tmp_path, record), SAMPLE.read_text())

    assert status == 1
    assert "Custom.kernel.0.forward" in screen


@pytest.mark.slow
@pytest.mark.parametrize(("also", "status"), [("", 1), (", also: [nonfinite]", 0)])
def test_nan_is_accepted_only_by_name(ruled, tmp_path, also, status):
    sides = one_call(tmp_path, X * np.float32("nan"))

    assert ruled(sides, f"accept: [{{match: '*.output.*', reason: known{also}}}]")[0] == status


@pytest.mark.slow
def test_a_policy_that_accepts_everything_never_passes(ruled, tmp_path):
    status, _, screen = ruled(two_sides(tmp_path, "tensor"), "accept: [{match: '*', reason: all is well}]")

    assert status == 1
    assert "nothing was checked" in screen


@pytest.mark.slow
def test_no_policy_waives_a_missing_file(ruled, tmp_path):
    sides = two_sides(tmp_path, "tensor")
    (sides[0] / "dump_tensor_data" / f"{CULPRIT}.output.0.npy").unlink()

    assert ruled(sides, "accept: [{match: Torch.mul.*, reason: known}]")[:2] == (1, "error")


def test_an_entry_that_fits_no_row_is_reported(ruled, tmp_path):
    assert "Torch.mull" in ruled(two_sides(tmp_path), "accept: [{match: Torch.mull.*, reason: known}]")[2]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("version: 2", "reads version 1"),
        ("tolerance: []", 'did you mean "tolerances"?'),
        ("accept: [{match: x}]", 'no text under "reason"'),
        ("tolerances: [{match: x}]", "sets no limit"),
        ("tolerances: [{match: x, cosine: 99}]", "from 0 to 1"),
        ("tolerances: [{match: x, max_abs: true}]", '"max_abs" is True'),
    ],
)
def test_a_faulty_policy_is_refused(ruled, tmp_path, policy, message):
    status, _, screen = ruled(two_sides(tmp_path), policy)

    assert status == 2
    assert message in screen


@pytest.mark.slow
@pytest.mark.parametrize("command", ["compare", "gate"])
@pytest.mark.parametrize("factor", [2, 20])
def test_junit_fails_the_cause_and_not_its_inherited_rows(tmp_path, command, factor):
    sides, junit = two_sides(tmp_path, "tensor", factor), tmp_path / "ci" / "junit.xml"
    if command == "compare":
        compare(tmp_path, *sides, "--junit", junit)
    else:
        run("gate", compare(tmp_path, *sides).folder, "--junit", junit)

    cases = list(ElementTree.parse(junit).iter("testcase"))
    failed = [case.get("name") for case in cases if case.find("failure") is not None]
    assert cases
    assert failed == ([] if factor == 2 else ["all rows", f"{CULPRIT}.output.0"])


def test_junit_of_an_earlier_run_does_not_survive_a_refusal(tmp_path):
    junit = tmp_path / "junit.xml"
    compare(tmp_path, *two_sides(tmp_path), "--junit", junit)

    assert run("gate", tmp_path / "absent.xlsx", "--junit", junit).status == 2
    assert ElementTree.parse(junit).findall(".//testcase/failure")


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_a_waived_argument_covers_no_more_than_it_changed(ruled, tmp_path, factor, status):
    def record(dump, is_target):
        y = X * np.float32(2.001 if is_target else 2)
        dump.forward("Torch.mul.0.forward", [X, 2.001 if is_target else 2.0], [y])
        dump.forward("Custom.kernel.0.forward", [y], [y * np.float32(factor if is_target else 1)])

    assert ruled(record_pair(tmp_path, record), "accept: [{match: '*mul.0.forward.input.1', reason: ok}]")[0] == status


def ruling(ruled, sides, match, limit=""):
    return ruled(sides, f"accept: [{{match: '{match}', reason: known{limit}}}]")[:2]


@pytest.mark.slow
def test_a_fault_of_a_call_without_a_partner_is_accepted_at_the_row_that_shows_it(ruled, tmp_path):
    def record(dump, is_target):
        x = X * np.float32(1.01) if is_target else X
        if is_target:
            dump.forward("Torch.mul.0.forward", [X, 1.01], [x])
        dump.forward("Torch.neg.0.forward", [x], [-x])
        dump.forward("Torch.abs.0.forward", [-x], [abs(x)])

    sides = record_pair(tmp_path, record)

    assert ruling(ruled, sides, "Torch.neg.0.forward.input.0") == (0, "warning")
    assert ruling(ruled, sides, "Torch.neg.0.forward.input.0", ", inherited_l2: 0.001") == (1, "error")
    assert ruling(ruled, sides, "Torch.mul.0.forward") == (1, "error")


@pytest.mark.slow
def test_an_update_is_accepted_at_its_first_weight_for_later_steps_too(ruled, tmp_path):
    for step in range(3):

        def record(dump, is_target, step=step):
            for number, name in enumerate(("first", "second")):
                weight = np.eye(4, dtype=np.float32) * np.float32(1 + number + step * (0.01 + is_target / 10))
                dump.forward(f"Module.{name}.Linear.forward.0", [X], [X @ weight], parameters={"weight": weight})

        sides = record_pair(tmp_path, record, inner=f"step{step}/rank0")

    assert ruling(ruled, sides, "Module.first.Linear.forward.0.parameters") == (0, "warning")
    assert ruling(ruled, sides, "Module.second") == (1, "error")


@pytest.mark.slow
def test_a_copy_that_only_the_target_makes_passes(ruled, tmp_path):
    def record(dump, is_target):
        if is_target:
            dump.forward("Tensor.clone.0.forward", [X], [X])
        dump.forward("Torch.neg.0.forward", [X], [-X])

    assert ruled(record_pair(tmp_path, record), "tolerances: [{match: '*', max_abs: 0}]")[:2] == (0, "pass")


@pytest.mark.slow
@pytest.mark.parametrize(("also", "status"), [("", 1), (", also: [nonfinite]", 0)])
def test_nan_from_a_call_without_a_partner_is_accepted_only_by_name(ruled, tmp_path, also, status):
    def record(dump, is_target):
        dump.forward("Torch.neg.0.forward", [X], [-X])
        if is_target:
            dump.forward("Torch.log.0.forward", [X], [X * np.float32("nan")])
        dump.forward("Torch.abs.0.forward", [X], [abs(X)])

    assert ruling(ruled, record_pair(tmp_path, record), "Torch.log.0.forward", also)[0] == status


@pytest.mark.slow
def test_no_tolerance_applies_to_values_that_a_call_does_not_read(ruled, tmp_path):
    def record(dump, is_target):
        dump.forward("Tensor.copy_.0.forward", [X * np.float32(7 + is_target), X], [X])

    assert ruled(record_pair(tmp_path, record), "tolerances: [{match: '*', max_abs: 0}]")[:2] == (0, "pass")
