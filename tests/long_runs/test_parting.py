"""The step, the stage and the place at which two monitored trainings part."""

import math

import pytest

torch = pytest.importorskip("torch")

from recordings import since  # noqa: E402
from torch import nn  # noqa: E402
from trainings import EVENT, STEPS, Model, adamw, at, batch, change_output, from_step, train  # noqa: E402

import msprobe  # noqa: E402
from msprobe.comparison.long_runs.merged_ranks import MergedCurves  # noqa: E402
from msprobe.dump.curves.find_runs import open_run  # noqa: E402


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "autocast"])
def against_bench(request, tmp_path_factory):
    """Trains a target that rounds differently and has the given changes, and compares it."""
    bench = train(tmp_path_factory.mktemp("bench"), autocast=request.param)

    def compare(**changes):
        target = train(tmp_path_factory.mktemp("target"), is_target=True, autocast=request.param, **changes)
        return msprobe.compare(target, bench)

    return compare


def compare_pair(folder, both=(), **changes):
    bench = train(folder / "bench", **dict(both))
    return msprobe.compare(train(folder / "target", is_target=True, **dict(both) | changes), bench)


def in_two_groups(model):
    matrices, others = ([each for each in model.parameters() if (each.dim() == 2) == wanted] for wanted in (1, 0))
    return torch.optim.AdamW([{"params": others}, {"params": matrices}], 3e-3, foreach=True)


@pytest.mark.parametrize(
    "changes",
    [{}, {"micro_batches": 2}, {"make_optimizer": in_two_groups}],
    ids=["rounding", "micro-batches", "groups"],
)
def test_the_same_training_done_in_another_way_passes(against_bench, changes):
    result = against_bench(**changes)

    assert (result.verdict, result.findings) == ("pass", [])
    assert 0 < result.to_dataframe()["RelativeL2"].max() < 0.5


def change_one_token(loop):
    loop.ids[3, 5] = (loop.ids[3, 5] + 1) % 32


def repeat_batch(loop):
    loop.ids, loop.labels = batch(loop.step - 1)


def shift_labels(loop):
    loop.labels = loop.labels.roll(1, 1)


def round_weights(loop):
    for parameter in loop.model.parameters():
        parameter.data.copy_(parameter.data.bfloat16())


def halve_gradients(loop):
    for parameter in loop.model.parameters():
        parameter.grad /= 2


def zero_last_rows(tensor):
    return tensor * (torch.arange(tensor.shape[-2]) < tensor.shape[-2] - 2)[:, None]


def stretch_updates(loop):
    """A kernel that steps 30% too far, which no setting shows."""

    def stretch(optimizer, *_, factor):
        optimizer.param_groups[0]["lr"] *= factor

    loop.optimizer.register_step_pre_hook(lambda *args: stretch(*args, factor=1.3))
    loop.optimizer.register_step_post_hook(lambda *args: stretch(*args, factor=1 / 1.3))


def set_in_group(**settings):
    return lambda loop: loop.optimizer.param_groups[0].update(settings)


# The change, whether it comes before the step or before its update, its stage, and words of the finding.
FAULTS = {
    "token": (change_one_token, "before_step", "data", "Batch.ids"),
    "repeated batch": (repeat_batch, "before_step", "data", "the batches differ"),
    "shorter batch": (
        lambda loop: vars(loop).update(ids=loop.ids[1:], labels=loop.labels[1:]),
        "before_step",
        "data",
        "84 elements, against 96",
    ),
    "weights": (round_weights, "before_step", "data", "Weights.embed.weight"),
    "scaled output": (
        change_output("up", lambda y: y * 1.1),
        "before_step",
        "forward",
        "Module.up.Linear.forward.0 the output is 1.1",
    ),
    "lost rows": (change_output("down", zero_last_rows), "before_step", "forward", "Module.down.Linear"),
    "NaN": (
        change_output("activation", lambda y: y * math.nan),
        "before_step",
        "forward",
        "Module.activation.GELU only target NaN",
    ),
    "gradient": (
        lambda loop: loop.model.up.weight.grad[:12].zero_(),
        "before_update",
        "backward",
        "Optimizer.up.Linear alone",
    ),
    "frozen": (
        lambda loop: loop.model.norm.bias.requires_grad_(False),
        "before_step",
        "backward",
        "norm.LayerNorm only the bench",
    ),
    "all gradients": (halve_gradients, "before_update", "backward", "all gradients are"),
    "rate": (set_in_group(lr=3.01e-3), "before_step", "update", "(lr) is 0.00301 against 0.003"),
    "beta": (set_in_group(betas=(0.9, 0.99)), "before_step", "update", "betas.1 is 0.99 against 0.999"),
    "decay": (set_in_group(weight_decay=0.0), "before_step", "update", "weight_decay is 0 against 0.01"),
    "kernel": (stretch_updates, "before_step", "update", "all updates are 1.3"),
}


@pytest.mark.parametrize("step", [0, EVENT])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_at_its_step(against_bench, name, step):
    change, when, stage, words = FAULTS[name]

    result = against_bench(**{when: at(step, change)}, steps=step + 2)

    (finding,) = result.findings
    assert (result.verdict, finding.step, finding.stage) == ("error", step, stage)
    assert [word for word in words.split() if word not in f"{finding.row} {finding.message}"] == []


def test_other_labels_are_laid_on_the_loss(against_bench):
    (finding,) = against_bench(before_step=at(EVENT, shift_labels)).findings

    assert (finding.step, finding.call) == (EVENT, "Loss")


def test_a_batch_that_comes_a_step_late_is_said_to(against_bench):
    (finding,) = against_bench(before_step=from_step(EVENT, repeat_batch)).findings

    assert "the target has the batch that the bench had in the step before" in finding.message


def test_a_lost_state_is_named(against_bench):
    (finding,) = against_bench(before_step=at(EVENT, lambda loop: loop.optimizer.state.clear())).findings

    assert (finding.step, finding.rule) == (EVENT, "other_state")
    assert "the target has lost the optimizer's state" in finding.message


def test_a_cast_to_bfloat16_between_modules_is_found_in_float32(tmp_path):
    (finding,) = compare_pair(tmp_path, before_step=at(0, change_output("up", lambda y: y.bfloat16().float()))).findings

    assert (finding.step, finding.call) == (0, "Module.up.Linear.forward.0")


@pytest.mark.parametrize("kept", [0.0, 1.0], ids=["no update", "weight decay"])
def test_a_kernel_that_is_wrong_for_one_small_parameter_is_found_in_the_first_step(against_bench, kept):
    def faulty_adamw(model):
        optimizer, weight, before = adamw(model), model.norm.weight.data, model.norm.weight.data.clone()

        def spoil(*_):
            weight.copy_(before + kept * (weight - before - 1e-3 * before))

        optimizer.register_step_post_hook(spoil)  # ahead of the monitor's hook, as a kernel's work is
        return optimizer

    (finding,) = against_bench(make_optimizer=faulty_adamw, steps=2).findings

    assert (finding.step, finding.row) == (0, "Optimizer.step.norm.weight.update")


def test_a_setting_counts_from_the_step_at_which_it_has_an_effect(tmp_path):
    warm_up = {"before_update": lambda loop: loop.optimizer.param_groups[0].update(lr=1e-3 * max(loop.step - 2, 0))}

    (finding,) = compare_pair(tmp_path, warm_up, before_step=set_in_group(eps=1e-6)).findings

    assert (finding.step, finding.rule) == (3, "other_settings")


def test_an_output_that_never_reaches_the_loss_is_a_warning_and_hides_no_fault(tmp_path):
    def with_padding():
        model = Model()
        model.head.register_forward_pre_hook(lambda _, args: zero_last_rows(args[0]))
        return model

    def fill_padding(loop):
        loop.model.norm.register_forward_hook(lambda _, __, y: y + (1 - zero_last_rows(torch.ones_like(y))))

    both = {"build": with_padding}
    harmless = compare_pair(tmp_path / "a", both, before_step=at(0, fill_padding))
    faulty = compare_pair(
        tmp_path / "b", both, before_step=at(0, fill_padding), before_update=at(EVENT, halve_gradients)
    )

    assert (harmless.verdict, harmless.findings) == ("warning", [])
    assert [finding.step for finding in faulty.findings] == [EVENT]


def tip_one_element(loop):
    """Passes the gradient of one element that is below zero, as rounding does for one that is nearly zero."""

    def tip(_, args, output):
        handle.remove()
        is_tipped = torch.zeros_like(output, dtype=torch.bool)
        is_tipped.view(-1)[(args[0].view(-1) < 0).nonzero()[0]] = True
        return output + torch.where(is_tipped, args[0] - args[0].detach(), 0)

    handle = loop.model.activation.register_forward_hook(tip)


@pytest.mark.parametrize(("activation", "verdict"), [(nn.ReLU, "warning"), (nn.GELU, "error")])
def test_a_small_leap_in_the_gradients_is_excused_only_where_there_is_a_kink(tmp_path, activation, verdict):
    result = compare_pair(tmp_path, {"build": lambda: Model(activation)}, before_step=at(EVENT, tip_one_element))

    assert result.verdict == verdict
    assert f"step {EVENT}" in str(result)


def spoil_head(loop):
    """Changes the gradient that the backward pass begins with, by less than a kink of this model could."""
    loop.model.head.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] + 0.1 * gradients[0].flip(1),))


@pytest.mark.parametrize(
    ("fault", "module"),
    [(spoil_head, "head"), (change_output("up", lambda y: 1.1 * y - 0.1 * y.detach()), "up")],
    ids=["ahead of the kink", "a factor"],
)
def test_a_kink_excuses_no_leap_that_it_cannot_cause(tmp_path, fault, module):
    both = {"build": lambda: Model(nn.ReLU), "steps": EVENT + 1}

    (finding,) = compare_pair(tmp_path, both, before_step=at(EVENT, fault)).findings

    assert (finding.step, finding.call) == (EVENT, f"Optimizer.{module}.Linear.parameters_grad.0")


class Routed(Model):
    """Each token takes the best of four biases."""

    def __init__(self):
        super().__init__()
        self.router, self.biases, self.mix = nn.Linear(24, 4), nn.Parameter(torch.randn(4, 24)), nn.Identity()

    def forward(self, ids):
        x = self.down(self.activation(self.up(self.embed(ids))))
        weight, choice = (self.router(x) + getattr(self, "nudge", 0)).softmax(-1).topk(1)
        return self.head(self.norm(self.mix(x + weight * self.biases[choice[..., 0]])))


def send_one_token_elsewhere(loop):
    loop.model.nudge = torch.zeros(*loop.ids.shape, 4)
    loop.model.nudge[0, 0] = torch.arange(4) * 9.0


def test_a_token_that_goes_another_way_is_excused_after_a_router_and_not_before_it(tmp_path):
    both = {"build": Routed, "steps": EVENT + 1}
    first_token = torch.arange(96).view(8, 12, 1) == 0

    tipped = compare_pair(tmp_path / "tipped", both, before_step=at(EVENT, send_one_token_elsewhere))
    faulty = compare_pair(
        tmp_path / "faulty", both, before_step=at(EVENT, change_output("up", lambda y: y * ~first_token))
    )

    assert (tipped.verdict, tipped.findings) == ("warning", [])
    assert "tipped a choice" in str(tipped)
    assert [finding.call for finding in faulty.findings] == ["Module.up.Linear.forward.0"]


def test_a_kink_does_not_excuse_a_gradient_that_differs_alone(tmp_path):
    fault = at(EVENT, lambda loop: loop.model.down.weight.grad[0].zero_())

    (finding,) = compare_pair(tmp_path, {"build": lambda: Model(nn.ReLU)}, before_update=fault).findings

    assert (finding.step, finding.row) == (EVENT, "Optimizer.down.Linear.parameters_grad.0.weight")


def overflow(loop):
    loop.model.up.weight.grad[0, 0] = math.inf


@since("2.4")
def test_a_step_that_both_scalers_skip_is_no_finding_and_one_that_only_one_skips_is(tmp_path):
    def run(name, *skipped):
        change = lambda loop: loop.step in skipped and overflow(loop)  # noqa: E731
        return train(tmp_path / name, scaler=torch.amp.GradScaler("cpu"), before_update=change, is_target=name != "b")

    bench = run("b", 3)
    (finding,) = msprobe.compare(run("one", 3, EVENT), bench).findings

    assert msprobe.compare(run("both", 3), bench).verdict == "pass"
    assert (finding.step, finding.call) == (EVENT, "Optimizer.up.Linear.parameters_grad.0")
    assert "only the target skips the update" in finding.message


def test_runs_that_both_end_in_nan_do_not_pass(tmp_path):
    result = compare_pair(tmp_path, {"before_update": at(EVENT, overflow)})

    assert (result.verdict, result.findings[0].step) == ("error", EVENT)
    assert "both runs end in NaN" in str(result)


def test_runs_that_drift_far_apart_without_a_leap_do_not_pass(tmp_path):
    def drift(loop):
        for parameter in loop.model.parameters():
            parameter.grad += torch.randn_like(parameter) * parameter.grad.std() * min(1e-5 * 1.6**loop.step, 0.5)

    result = compare_pair(tmp_path, {"steps": 2 * STEPS}, before_update=drift)

    assert (result.verdict, result.findings) == ("warning", [])
    assert "drifted so far apart" in str(result)


def test_one_gradient_that_leaps_is_found_in_runs_that_have_drifted_apart(tmp_path):
    def add_noise(loop):
        for parameter in loop.model.parameters():
            noise = torch.randn_like(parameter) * parameter.grad.std()
            parameter.grad += noise * min(1e-5 * 1.6**loop.step, 0.2)
        if loop.step == 190:
            loop.model.up.weight.grad[:18] = 0

    still = {"steps": 200, "make_optimizer": lambda model: torch.optim.SGD(model.parameters(), 1e-3)}

    (finding,) = compare_pair(tmp_path, still, before_update=add_noise).findings

    assert (finding.step, finding.call) == (190, "Optimizer.up.Linear.parameters_grad.0")
    assert finding.error_out < finding.allowed


def test_gradients_that_are_never_cleared_are_named_in_the_second_step(against_bench):
    (finding,) = against_bench(before_step=lambda loop: setattr(loop.optimizer, "zero_grad", list), steps=4).findings

    assert finding.step == 1
    assert "the target's gradients still hold those of the step before" in finding.message


def test_an_update_that_one_side_leaves_out_is_said_to_be(against_bench):
    def pass_without_update(loop):
        ids, labels = batch(99)
        nn.functional.cross_entropy(loop.model(ids).flatten(0, 1), labels.flatten()).backward()

    (finding,) = against_bench(before_update=at(EVENT, pass_without_update)).findings

    assert finding.step == EVENT
    assert "number 2 against 1, after 1 against 1" in finding.message


def clip(loop):
    nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)


class Deep(Model):
    """Most of its parameters lie ahead of `down`."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 24), self.up)


@pytest.mark.parametrize("before_update", [clip, lambda loop: None], ids=["clipped", "not clipped"])
def test_a_factor_in_the_middle_of_the_backward_pass_is_named_where_it_begins(tmp_path, before_update):
    both = {"build": Deep, "before_update": before_update, "steps": 1}
    tripled = change_output("activation", lambda y: 3 * y - 2 * y.detach())

    (finding,) = compare_pair(tmp_path, both, before_step=tripled).findings

    assert finding.call == "Optimizer.up.3.Linear.parameters_grad.0"


def test_a_factor_on_the_loss_that_clipping_hides_is_a_warning(tmp_path):
    both = {"before_update": clip, "steps": 4}

    result = compare_pair(tmp_path, both, reduction="sum")

    assert (result.verdict, result.findings) == ("warning", [])
    assert "clipping may hide a factor" in str(result)


def test_a_small_factor_on_an_output_shows_in_its_norm(tmp_path):
    both = {"autocast": True, "steps": 22}

    (finding,) = compare_pair(tmp_path, both, before_step=at(20, change_output("up", lambda y: y * 1.015))).findings

    assert (finding.step, finding.call, finding.kind) == (20, "Module.up.Linear.forward.0", "constant scale")


def test_a_momentum_that_is_rounded_to_bfloat16_is_found(against_bench):
    def round_momentum(loop):
        for state in loop.optimizer.state.values():
            state["exp_avg"].copy_(state["exp_avg"].bfloat16())

    (finding,) = against_bench(before_step=at(EVENT, round_momentum)).findings

    assert (finding.step, finding.rule) == (EVENT, "other_state")


def test_a_weight_decay_that_no_setting_shows_is_found_in_a_later_step(tmp_path):
    def decaying_adamw(model):
        def decay(optimizer, *_):
            if optimizer.state[model.up.weight]["step"] > EVENT:
                model.up.weight.data.mul_(1 - 3e-4)

        optimizer = adamw(model)
        optimizer.register_step_post_hook(decay)  # ahead of the monitor's hook, as a kernel's work is
        return optimizer

    (finding,) = compare_pair(tmp_path, make_optimizer=decaying_adamw).findings

    assert (finding.step, finding.row) == (EVENT, "Optimizer.step.up.weight.update")


def test_a_weight_decay_that_no_single_update_shows_is_a_warning(tmp_path):
    def decaying_adamw(model):
        def decay(optimizer, *_):
            for parameter in (model.up.weight, model.down.weight):
                parameter.data.mul_(1 - 1e-5 * optimizer.state[parameter]["step"])

        optimizer = adamw(model)
        optimizer.register_step_post_hook(decay)
        return optimizer

    result = compare_pair(tmp_path, {"autocast": True, "steps": 2 * STEPS}, make_optimizer=decaying_adamw)

    assert (result.verdict, result.findings) == ("warning", [])
    assert "compare the weight decay" in str(result)


def test_other_betas_are_named_while_the_learning_rate_is_zero(tmp_path):
    both = {"before_update": set_in_group(lr=0.0), "steps": 2}

    (finding,) = compare_pair(tmp_path, both, before_step=set_in_group(betas=(0.9, 0.95))).findings

    assert (finding.step, finding.rule) == (0, "other_settings")


def test_a_weight_that_begins_at_zero_may_pass_on_the_error_of_its_first_update(tmp_path):
    def with_zeros():
        model = Model()
        nn.init.zeros_(model.head.weight)
        nn.init.zeros_(model.head.bias)
        return model

    result = compare_pair(tmp_path, {"build": with_zeros, "steps": 6}, autocast=True)

    assert result.findings == []


def test_a_momentum_of_updates_may_differ_as_the_updates_do(tmp_path):
    both = {"make_optimizer": lambda model: torch.optim.RMSprop(model.parameters(), 1e-4, momentum=0.9), "steps": 4}

    assert compare_pair(tmp_path, both, autocast=True).findings == []


@since("2.4")
def test_a_skipped_update_against_a_run_without_a_scaler_is_a_warning(tmp_path):
    result = compare_pair(tmp_path, scaler=torch.amp.GradScaler("cpu"), before_update=at(EVENT, overflow))

    assert (result.verdict, result.findings) == ("warning", [])
    assert "the other side has none" in str(result)


def test_gradients_may_leap_as_far_as_the_last_output_does(tmp_path):
    """The last output triples its distance, as on a hard batch, and stays within its limit."""

    def add_noise(loop):
        if loop.step == 0:
            loop.model.head.register_forward_hook(
                lambda _, __, y: y + torch.randn_like(y) * y.detach().std() * (3e-4 if loop.step == EVENT else 1e-4)
            )

    def disturb_gradient(loop):
        gradient = loop.model.down.weight.grad
        gradient += torch.randn_like(gradient) * gradient.std() * (4.5e-3 if loop.step == EVENT else 4e-4)

    both = {"steps": EVENT + 1, "make_optimizer": lambda model: torch.optim.SGD(model.parameters(), 1e-2)}

    assert compare_pair(tmp_path / "a", both, before_step=add_noise, before_update=disturb_gradient).findings == []
    assert compare_pair(tmp_path / "b", both, before_update=disturb_gradient).findings


def test_a_factor_that_a_small_loss_makes_of_the_outputs_error_is_no_finding(tmp_path):
    class Certain(nn.Module):
        """Its loss is near zero, and proportional to the exponential of the lead of the first class."""

        def __init__(self):
            super().__init__()
            self.head, self.lead = nn.Linear(1, 2), 5.0

        def forward(self, ids):
            return self.head(torch.ones(*ids.shape, 1)) + torch.tensor([self.lead, 0.0])

    def first_class(loop):
        loop.labels = torch.zeros_like(loop.labels)

    def lead_off_by_rounding(loop):
        first_class(loop)
        loop.model.lead = 5.0 + 4e-4 * (loop.step == EVENT)

    both = {"build": Certain, "before_step": first_class, "modules": [""], "steps": EVENT + 1}

    assert compare_pair(tmp_path, both, before_step=lead_off_by_rounding).findings == []


def test_a_leap_that_the_softmax_makes_of_the_error_of_large_logits_is_a_warning(tmp_path):
    """The logits lie equally far apart in all steps, but only in one does the error vary from class to class."""

    def with_large_logits():
        model = Model()
        model.head.bias.data += 200
        return model

    def add_error(loop):
        if loop.step == 0:
            change_output("head", lambda y: y + 0.01 * (torch.randn_like(y) if loop.step == EVENT else 1))(loop)

    result = compare_pair(tmp_path, {"build": with_large_logits, "steps": EVENT + 1}, before_step=add_error)

    assert (result.verdict, result.findings) == ("warning", []) and "magnified the error" in str(result)


@since("2.13")
@pytest.mark.parametrize(("autocast", "verdict"), [(False, "error"), (True, "pass")])
def test_a_compiled_model_has_the_limits_of_the_dtypes_that_it_computes_in(tmp_path, autocast, verdict):
    both = {"build": lambda: torch.compile(Model(), backend="aot_eager"), "autocast": autocast, "steps": 2}
    bench = train(tmp_path / "bench", **both)

    target = train(tmp_path / "target", **both, before_update=lambda loop: loop.model.up.weight.grad.mul_(1.01))

    assert msprobe.compare(target, bench).verdict == verdict


def test_merged_ranks_have_the_choices_and_the_later_dtypes_of_each(tmp_path):
    narrowed = at(1, change_output("head", lambda y: y.bfloat16()))
    folders = train(tmp_path / "a", steps=2), train(tmp_path / "b", steps=2, build=Routed, before_step=narrowed)

    merged = MergedCurves({rank: open_run(folder)[0][0] for rank, folder in enumerate(folders)}).description

    assert merged.graph.after_choices == {"mix"} and {each.dtype for _, each in merged.changes} == {"bfloat16"}


def test_gradients_and_updates_alone_show_the_step(tmp_path):
    both = {"watch": ["gradients", "updates"], "autocast": True}

    clean = compare_pair(tmp_path / "clean", both)
    faulty = compare_pair(tmp_path / "faulty", both, before_step=at(EVENT, change_output("down", zero_last_rows)))

    assert (clean.verdict, faulty.findings[0].step) == ("pass", EVENT)
