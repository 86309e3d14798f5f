"""`msprobe monitor` and `check_run` on one small training, healthy or with a fault from a known step."""

import math
import xml.etree.ElementTree as ElementTree

import pytest

pytest.importorskip("torch")

import torch
from command import run
from torch import nn

import msprobe
from msprobe.diagnosis.long_runs.single_run import stretches
from msprobe.pytorch import monitor

AT, STEPS = 40, 60


class Masking(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(x.shape[-1]) == 0, -math.inf)


class Net(nn.Sequential):
    """Has a mask of infinities, an adapter that begins at zero, and an expert that is seldom used."""

    def __init__(self):
        super().__init__(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), Masking(), nn.Softmax(-1), nn.Linear(16, 2))
        self.down, self.up, self.rare = nn.Linear(6, 2, False), nn.Linear(2, 2, False), nn.Linear(6, 2)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        hidden = x
        for number in range(6):
            hidden = self[number](hidden)
        return hidden + self.up(self.down(x)) + self.rare(x) * 0.1 * (x[0, 0] > 1.5)


class Step:
    """What a scene may change in one step."""

    rate, rows, input_factor, label_offset = 0.01, 32, 1.0, 0.0
    output_factor = gradient_factor = loss_factor = 1.0  # the first two act on layer 2
    is_undone = False


def train(folder, scene, steps=STEPS, scaler=None, clips=False, **options):
    """`scene(number)` gives the changes to each `Step`."""
    torch.manual_seed(0)
    model, step, before = Net(), Step(), []
    optimizer = torch.optim.Adam(model.parameters())
    scaler = scaler or getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)(enabled=False)
    model[2].register_forward_hook(lambda module, args, output: output * step.output_factor)
    model[2].weight.register_hook(lambda gradient: gradient * step.gradient_factor)
    optimizer.register_step_post_hook(lambda *_: [weight.data.copy_(old) for weight, old in before])
    with monitor(model, optimizer, folder, **options):
        for number in range(steps):
            step.__dict__ = scene(number) or {}
            before = [(weight, weight.detach().clone()) for weight in model.parameters() if step.is_undone]
            optimizer.param_groups[0]["lr"] = step.rate
            x = torch.randn(step.rows, 6)
            labels = x[:, :2] + 0.3 * torch.randn(step.rows, 2) + step.label_offset
            scaler.scale((model(x * step.input_factor) - labels).square().mean() * step.loss_factor).backward()
            scaler.unscale_(optimizer)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return folder


def once(**changes):
    return lambda number: number == AT and changes


def from_then_on(**changes):
    return lambda number: number >= AT and changes


def found(folder):
    return [(each.step, each.kind, each.stage, each.call) for each in msprobe.check_run(folder).findings]


HEALTHY = {
    "plain": lambda number: None,
    "warm-up, and decay to zero": lambda number: {"rate": 0.02 * max(min(number / 10, (AT - number) / 30), 0)},
    "a rate that drops to zero": from_then_on(rate=0.0),
    "a loss that goes to zero": lambda number: {"loss_factor": 0.5**number if number < AT else 0.0},
    "a summed loss and one long batch": once(rows=1600, loss_factor=50),
    "harder data": from_then_on(label_offset=1.5),
}


@pytest.mark.parametrize("scene", HEALTHY)
def test_a_healthy_run_passes(tmp_path, scene):
    result = msprobe.check_run(train(tmp_path, HEALTHY[scene]))

    assert result.verdict == "pass", result
    assert ("as after a change of data" in repr(result)) == (scene == "harder data")


OUTPUT, GRADIENT = "Module.2.Linear.forward.0", "Optimizer.2.Linear.parameters_grad.0"
FAULTS = {
    "NaN in a batch": (once(input_factor=math.nan), "overflow or NaN", "data", "Batch"),
    "NaN in an output": (once(output_factor=math.nan), "overflow or NaN", "forward", OUTPUT),
    "an infinite loss": (once(loss_factor=math.inf), "overflow or NaN", "forward", "Loss"),
    "an infinite gradient": (once(gradient_factor=math.inf), "overflow or NaN", "backward", GRADIENT),
    "an infinite rate": (once(rate=math.inf), "overflow or NaN", "update", "Optimizer.step"),
    "a large gradient": (once(gradient_factor=1e3), "spike", "backward", GRADIENT),
    "a large rate": (once(rate=3.0), "spike", "update", "Optimizer.step"),
    "three bad batches": (lambda number: AT <= number < AT + 3 and {"label_offset": 1.5}, "spike", "forward", "Loss"),
    "a zero output": (from_then_on(output_factor=0.0), "collapse", "forward", OUTPUT),
    "a tiny gradient": (from_then_on(gradient_factor=1e-6), "collapse", "backward", GRADIENT),
    "lost updates": (from_then_on(is_undone=True), "collapse", "update", "Optimizer.step"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_its_step_however_the_steps_are_read(tmp_path, monkeypatch, fault):
    scene, *expected = FAULTS[fault]
    train(tmp_path, scene)

    assert found(tmp_path) == [(AT, *expected)]
    monkeypatch.setattr(stretches, "_VALUES_AT_ONCE", 1)
    assert found(tmp_path) == [(AT, *expected)]


def test_clipping_does_not_hide_a_spike(tmp_path):
    assert found(train(tmp_path, once(gradient_factor=1e4), clips=True)) == [(AT, "spike", "backward", GRADIENT)]


@pytest.mark.parametrize(
    ("watched", "scene", "call"),
    [("gradients", once(gradient_factor=1e3), GRADIENT), ("outputs", once(output_factor=math.nan), OUTPUT)],
)
def test_one_watched_quantity_is_enough(tmp_path, watched, scene, call):
    assert [each[::3] for each in found(train(tmp_path, scene, watch=[watched]))] == [(AT, call)]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a scaler for the CPU")
@pytest.mark.parametrize(
    ("scene", "verdict", "step"),
    [
        (lambda number: (number < 10 or number == AT) and {"gradient_factor": math.inf}, "pass", None),
        (once(output_factor=math.nan), "warning", None),
        (from_then_on(gradient_factor=math.inf), "error", AT),
        (lambda number: {"gradient_factor": math.inf}, "error", 0),
        (lambda number: number >= 20 and number % 2 == 0 and {"gradient_factor": math.inf}, "error", 20),
    ],
)
def test_skipped_steps_are_a_fault_only_if_the_scale_never_settles(tmp_path, scene, verdict, step):
    result = msprobe.check_run(train(tmp_path, scene, scaler=torch.amp.GradScaler("cpu")))

    assert result.verdict == verdict
    assert [(each.step, each.call) for each in result.findings] == ([] if step is None else [(step, GRADIENT)])


@pytest.fixture(scope="module")
def spike_then_nan(tmp_path_factory):
    changes = {AT: {"gradient_factor": 1e3}, AT + 10: {"output_factor": math.nan}}
    return train(tmp_path_factory.mktemp("run"), changes.get)


def test_the_command_fails_and_writes_the_usual_files(spike_then_nan, tmp_path):
    out, junit = tmp_path / "out", tmp_path / "junit.xml"

    ran = run("monitor", spike_then_nan, "-o", out, "--junit", junit)._replace(folder=out)

    assert ran.status == 1 and f"spike at step {AT}, in the backward stage" in ran.stdout
    assert [finding["step"] for finding in ran.summary["findings"]] == [AT, AT + 10]
    assert ran.names == ["compare_result_TS.xlsx", "report_TS.html", "summary_TS.json"]
    assert ran.rows[f"{GRADIENT}.weight"]["Verdict"] == "error"
    assert f"{GRADIENT}.weight" in [case.get("name") for case in ElementTree.parse(junit).findall(".//*[failure]")]
    assert run("gate", out).status == 1
    assert run("monitor", spike_then_nan, "-o", out, "--fail-on", "never").status == 0


@pytest.mark.slow
def test_the_page_marks_each_findings_step(spike_then_nan, tmp_path, browser):
    page = browser.open(
        next(file for file in msprobe.check_run(spike_then_nan, tmp_path).files if file.suffix == ".html")
    )

    canvas = ".course figure:first-of-type canvas"
    left, _, right, _ = page.painted(canvas, "error")
    for across, expected in ((left, f"1begins at step {AT}"), (right, f"2begins at step {AT + 10}")):
        page.point_at(canvas, across, 0.5).perform()
        assert page.texts(".course .tip > *")[-1] == expected


def test_tensorboard_reads_the_curves(spike_then_nan, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    msprobe.check_run(spike_then_nan, tensorboard=tmp_path)

    curves = reader.EventAccumulator(str(tmp_path / "rank0")).Reload()
    assert max(curves.Scalars("gradient/2.weight")[: AT + 10], key=lambda point: point.value).step == AT
    assert [math.isnan(point.value) for point in curves.Scalars("loss")] == [step >= AT + 10 for step in range(STEPS)]
    assert curves.Scalars("lr/group0")[0].value == pytest.approx(0.01)


def test_a_training_that_raised_is_incomplete(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", lambda number: 1 / (3 - number) and None)

    ran = run("monitor", tmp_path / "run", "-o", tmp_path, "--fail-on", "never")

    assert ran.status == 1 and "ends after step 2" in ran.stdout


def test_another_folder_is_refused(tmp_path):
    ran = run("monitor", tmp_path, "-o", tmp_path / "out")

    assert ran.status == 2 and "holds no monitored run" in ran.stderr and not (tmp_path / "out").exists()
