"""A second fault, a tie or an accepted difference anywhere else in a run never turns a finding into a pass."""

import random

import pytest
from random_programs import GROSS_FAULTS, LENGTH, TIES, Program
from recorded_runs import Kernel, normal, torch

# Where a call cannot be computed again, a gross fault is told from the error of its inputs while that is this small.
SMALL = 0.02


def assert_still_fails(compared, call, task):
    result = compared.rows[f"{call}.output.0"]
    inputs = [row for name, row in compared.rows.items() if name.startswith(f"{call}.input") and row.deviation]
    has_reference = task == "tensor" and not call.startswith("Torch.i0.")
    if has_reference or max(row.deviation.relative_l2 for row in inputs) <= SMALL:
        assert compared.summary.verdict == "error"
        assert any(call in (finding.call, *finding.repeats) for finding in compared.summary.findings)
    assert result.verdict != "pass"


# The other place lies downstream of the fault for seeds 0 and 14, beside it for 1 and 3, and upstream for the rest.
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("seed", [0, 1, 3, 7, 12, 13, 14, 22])
def test_nothing_elsewhere_in_a_run_hides_a_gross_fault(runs, seed, task, dtype):
    draw, program = random.Random(seed), Program(seed)
    place, elsewhere = draw.sample(range(LENGTH), 2)
    fault, second_fault = draw.choices(list(GROSS_FAULTS.values()), k=2)
    tie = {"ties": {elsewhere: draw.choice(list(TIES.values()))}, "reach": draw.choice([0.02, 1.0])}
    call, gain = program.call(place), 1.001 if dtype is torch.float32 else 1.015

    def faulty(others=(), **settings):
        return runs.record(program.work(dtype, {place: fault, **dict(others)}, **settings), task=task)

    bench = runs.record(program.work(torch.float32), task=task)
    alone = runs.compare(faulty(), bench)
    assert alone.blamed == [call]
    assert alone.summary.findings[0].error_out > 0.25

    twice_wrong = faulty({elsewhere: second_fault})
    both = runs.compare(twice_wrong, bench)
    assert both.summary.verdict == both.rows[f"{call}.output.0"].verdict == "error"
    assert_still_fails(both, call, task)

    for target in (twice_wrong, faulty({elsewhere: lambda result: result * gain})):
        assert_still_fails(runs.compare(target, bench, accept={"match": program.call(elsewhere)}), call, task)

    tipped = runs.compare(faulty(tips=True, **tie), runs.record(program.work(torch.float32, **tie), task=task))
    assert tipped.rows["Functional.embedding.0.forward.input.0"].deviation.differing
    assert_still_fails(tipped, call, task)


@pytest.mark.parametrize("operator", ["mm", "sinc"], ids=["known operator", "unknown operator"])
def test_statistics_find_a_gross_fault_right_behind_a_small_accepted_difference(runs, operator):
    x, weight = normal(16, 32), normal(32, 32, seed=1) / 6

    def recorded(first_gain=1.0, second_gain=1.0):
        def work():
            with Kernel(lambda y: y * first_gain, "tanh"), Kernel(lambda y: y * second_gain, operator):
                torch.mm(torch.tanh(x), weight) if operator == "mm" else torch.sinc(torch.tanh(x))

        return runs.record(work, task="statistics")

    bench, accept = recorded(), {"match": "Torch.tanh.*", "relative_l2": 0.03}

    assert runs.compare(recorded(1.02), bench, accept).summary.verdict == "warning"
    assert runs.compare(recorded(1.02, 1.4), bench, accept).blamed == [f"Torch.{operator}.0.forward"]
