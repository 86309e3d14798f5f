"""A run with a `GradScaler` against one with another loss scale, or with none."""

import pytest
from recorded_runs import Kernel, torch
from recordings import since

import msprobe

nn = torch.nn
pytestmark = since("2.4")


class Double(torch.autograd.Function):
    """Its backward makes a call of its own, which is recorded as a forward call and reads a scaled gradient."""

    @staticmethod
    def forward(_context, x):
        return x * 2

    @staticmethod
    def backward(_context, gradient):
        return gradient * 2


def record(runs, task, level, scale, stops_after, weight=1.0, fault=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    x, labels = torch.randn(16, 32), torch.randint(10, (16,))

    def train():
        with torch.autocast("cpu", torch.float16, enabled=scale > 1):
            loss = nn.functional.cross_entropy(Double.apply(model(x)), labels) * weight
        scaler.scale(loss).backward()
        if stops_after != "backward":
            scaler.unscale_(optimizer)
        if stops_after == "update":
            scaler.step(optimizer)

    with Kernel(lambda gradient: gradient * fault, "gelu_backward"):
        return runs.record(train, model, task=task, level=level)


@pytest.mark.parametrize(
    ("task", "level", "scales", "stops_after"),
    [
        ("statistics", "L1", (65536, 1), "update"),  # some gradients are then as low as a mask
        ("tensor", "L1", (1, 1000), "unscaling"),
        ("tensor", "mix", (1024, 2048), "backward"),
        ("statistics", "L0", (1024, 64), "update"),
    ],
)
def test_the_scales_are_taken_off_and_hide_no_fault(runs, task, level, scales, stops_after):
    bench = record(runs, task, level, scales[1], stops_after)

    clean = runs.compare(record(runs, task, level, scales[0], stops_after), bench)
    faulty = runs.compare(record(runs, task, level, scales[0], stops_after, fault=1.1), bench)

    assert clean.summary.verdict == "pass"
    assert any(f"a loss scale of {scales[0]}" in note for note in clean.summary.notes)
    assert faulty.blamed == ["Module.1.GELU.backward.0" if level == "L0" else "Functional.gelu.0.backward"]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_gradients_that_would_underflow_without_the_scale_are_judged_as_closely(runs, task):
    bench = record(runs, task, "L0", 1, "backward", weight=1e-6)

    clean = runs.compare(record(runs, task, "L0", 2**20, "backward", weight=1e-6), bench)
    faulty = runs.compare(record(runs, task, "L0", 2**20, "backward", weight=1e-6, fault=1.1), bench)

    assert (clean.blamed, faulty.blamed) == ([], ["Module.1.GELU.backward.0"])


def test_the_scales_are_taken_off_in_logical_runs_too(runs):
    target, bench = (record(runs, "statistics", "L0", scale, "update") for scale in (1024, 1))

    result = msprobe.compare(target, bench, consistent_check=True, jobs=1)

    assert result.verdict == "pass" and "a loss scale of 1024" in result.layouts[0]
