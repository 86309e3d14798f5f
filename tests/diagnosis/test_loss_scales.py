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


def record_step(runs, finish, scale, task="statistics", level="L1", half=False):
    """Record a step whose forward pass is followed by `finish(loss, scaler, optimizer)`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    x, labels = torch.randn(16, 32), torch.randint(10, (16,))

    def train():
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = nn.functional.cross_entropy(model(x), labels)
        finish(loss, scaler, optimizer)

    return runs.record(train, model, task=task, level=level)


def parameters_of(optimizer):
    return optimizer.param_groups[0]["params"]


def plain_step(loss, scaler, optimizer):
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def two_scaled_losses(loss, scaler, optimizer):
    ((scaler.scale(loss) + scaler.scale(loss.square())) / 4).backward()
    scaler.step(optimizer)


def gradient_penalty(loss, scaler, optimizer):
    gradients = torch.autograd.grad(scaler.scale(loss), parameters_of(optimizer), create_graph=True)
    penalty = sum((gradient * (1 / scaler.get_scale())).pow(2).sum() for gradient in gradients).sqrt()
    plain_step(loss + penalty, scaler, optimizer)


def normalized_gradient(loss, scaler, optimizer):
    scaler.scale(loss).backward()
    gradient = parameters_of(optimizer)[0].grad
    torch.tanh(gradient * (0.5 / (gradient.pow(2).sum().sqrt() + 1e-12)))
    scaler.step(optimizer)


def clipping(is_unscaled):
    def finish(loss, scaler, optimizer):
        scaler.scale(loss).backward()
        if is_unscaled:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters_of(optimizer), 0.1)
        scaler.step(optimizer)

    return finish


@pytest.mark.parametrize("finish", [two_scaled_losses, gradient_penalty, normalized_gradient])
@pytest.mark.parametrize(("task", "scales"), [("statistics", (1024, 1)), ("tensor", (1000, 2000))])
def test_calls_that_read_scaled_losses_and_gradients_are_not_blamed(runs, finish, task, scales):
    result = runs.compare(*(record_step(runs, finish, scale, task) for scale in scales))

    assert result.summary.verdict != "error"


def test_a_loss_that_is_added_without_the_scale_is_found_at_the_sum(runs):
    def one_scaled_loss(loss, scaler, optimizer):
        ((scaler.scale(loss) + loss.square()) / 4).backward()
        scaler.step(optimizer)

    result = runs.compare(record_step(runs, one_scaled_loss, 1024), record_step(runs, two_scaled_losses, 1))

    assert result.blamed == ["Tensor.__add__.0.forward"]


@pytest.mark.parametrize(("task", "level"), [("statistics", "mix"), ("tensor", "L1"), ("statistics", "L0")])
def test_clipping_before_unscaling_is_found_where_the_scale_matters(runs, task, level):
    target, bench = (
        record_step(runs, clipping(False), 1024, task, level),
        record_step(runs, clipping(True), 1, task, level),
    )

    (finding,) = runs.compare(target, bench).summary.findings

    assert finding.call.startswith("Optimizer." if level == "L0" else "Torch.clamp.0")
    assert "before unscale_" in finding.message


@pytest.mark.parametrize("bench_scale", [1, 1024])
def test_a_forgotten_unscaling_is_one_finding_that_names_the_loss_scale(runs, bench_scale):
    def without_unscaling(loss, scaler, optimizer):
        scaler.scale(loss).backward()
        optimizer.step()

    result = runs.compare(record_step(runs, without_unscaling, 1024), record_step(runs, plain_step, bench_scale))

    (finding,) = result.summary.findings
    assert "the target's loss scale of 1024 is still on it" in finding.message


@pytest.mark.parametrize(("level", "side"), [("L1", "target"), ("L0", "bench")])
def test_an_update_that_one_scaler_skips_is_named(runs, level, side):
    dumps = [record_step(runs, plain_step, scale, level=level, half=True) for scale in (2.0**30, 1024)]

    result = runs.compare(*(dumps if side == "target" else dumps[::-1]))

    (text,) = result.summary.incomplete
    assert f"the {side}'s scaler skips this step's update" in text
