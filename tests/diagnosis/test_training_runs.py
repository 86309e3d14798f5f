"""Gradients, checkpointing and what an optimizer does between two steps."""

from contextlib import nullcontext
from functools import partial

import pytest
from recorded_runs import Kernel, normal, torch

nn, F = torch.nn, torch.nn.functional
SGD, ADAM = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.Adam, lr=0.01)

pytestmark = pytest.mark.parametrize("task", ["tensor", "statistics"])


@pytest.fixture
def train(runs, task):
    """Records forward and backward passes. The optimizer runs between them, unrecorded."""

    def train(build, optimizer=SGD, steps=1, autocast=False, kernel=None):
        torch.manual_seed(0)
        model = build()
        optimizer = optimizer(model.parameters())
        batches = iter([(normal(2, 8, 16, seed=step), normal(2, 8, 16, seed=step + 9)) for step in range(steps)])

        def work():
            x, wanted = next(batches)
            with kernel or nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = F.mse_loss(model(x), wanted)
                loss.backward()

        def update():
            optimizer.step()
            optimizer.zero_grad()

        return runs.record(work, model, task=task, steps=steps, after_step=update)

    return train


def perceptron():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


def other_rounding():
    return Kernel(lambda y: torch.nextafter(y, normal(*y.shape) * torch.inf), "mm", "addmm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (SGD, partial(SGD, lr=0.11)),
        (ADAM, partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)),
        (ADAM, partial(ADAM, lr=0.0)),
    ],
    ids=["another rate", "weight decay", "no update"],
)
def test_another_update_is_laid_on_the_optimizer(runs, train, right, wrong):
    bench = train(perceptron, right, steps=2)
    clean = runs.compare(train(perceptron, right, steps=2, kernel=other_rounding()), bench)
    faulty = runs.compare(train(perceptron, wrong, steps=2, kernel=other_rounding()), bench)

    assert clean.summary.verdict == "pass"
    assert [(each.call, each.step, each.kind) for each in faulty.summary.findings] == [
        ("Optimizer.step", 1, "another update")
    ]


class Gated(nn.Linear):
    """Reads its weight twice: whole, and one column of it."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        return super().forward(x) * torch.sigmoid(x @ self.weight[:, :1])


def test_a_slice_of_a_weight_is_followed_apart_from_the_whole(runs, train):
    bench = train(Gated, steps=3)

    assert runs.compare(train(Gated, steps=3, autocast=True), bench).blamed == []
    faulty = runs.compare(train(Gated, partial(SGD, lr=0.2), steps=3, autocast=True), bench)
    assert faulty.blamed == ["Optimizer.step"]


def test_running_statistics_are_the_result_of_their_norm_and_no_update(runs, train):
    def normalized(momentum=0.1):
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(8, momentum=momentum), nn.Linear(16, 16))

    bench = train(normalized, steps=3)

    assert runs.compare(train(normalized, steps=3, autocast=True), bench).blamed == []
    faulty = runs.compare(train(partial(normalized, momentum=0.5), steps=3, autocast=True), bench)
    assert set(faulty.blamed) == {"Functional.batch_norm.0.forward"}


class Branches(nn.Module):
    def __init__(self, leave=lambda x: x):
        super().__init__()
        self.kept, self.side, self.leave = nn.Linear(16, 16), nn.Linear(16, 16), leave

    def forward(self, x):
        return self.kept(x) + self.leave(self.side(x))


def test_a_module_whose_parameters_get_no_gradient_on_one_side_is_named(runs, train):
    bench, detached = train(Branches), train(partial(Branches, torch.Tensor.detach))

    assert runs.compare(train(partial(Branches, torch.Tensor.clone)), bench).blamed == []
    for side, sides in (("target", (detached, bench)), ("bench", (bench, detached))):
        finding = runs.compare(*sides).summary.findings[0]
        assert (finding.call, finding.kind) == ("Module.side.Linear.forward.0", "wrong gradient")
        assert f"the {side} gives this module's parameters no gradient" in finding.message


class Checkpointed(nn.Module):
    """Without `options` it keeps its activations."""

    def __init__(self, **options):
        super().__init__()
        self.first, self.options = nn.Linear(16, 16), options
        self.block = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 16), nn.Tanh())

    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(self.block, self.first(x), **self.options) if self.options else self.block(self.first(x))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_on_one_side_passes_and_hides_no_wrong_gradient(runs, train, use_reentrant):
    bench, model = train(Checkpointed), partial(Checkpointed, use_reentrant=use_reentrant)

    assert runs.compare(train(model, kernel=other_rounding()), bench).summary.verdict == "pass"
    (finding,) = runs.compare(train(model, kernel=Kernel(lambda y: y * 1.01, "tanh_backward")), bench).summary.findings
    assert finding.call.startswith("Torch.tanh.")
    assert finding.call.endswith(".backward")


def test_a_recomputation_that_differs_from_its_first_run_fails_although_both_sides_agree(runs, train):
    right, wrong = (partial(Checkpointed, use_reentrant=False, preserve_rng_state=keeps) for keeps in (True, False))

    assert runs.compare(train(right), train(right)).summary.verdict == "pass"
    (finding,) = runs.compare(train(wrong), train(wrong)).summary.findings
    assert (finding.call, finding.kind) == ("Functional.dropout.1.forward", "random state")
    assert "its first run, Functional.dropout.0.forward" in finding.message


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return F.softmax(self.query(x) @ self.key(x).transpose(1, 2) / 4, -1) @ self.value(x)


def test_the_gradient_of_a_keys_bias_may_be_all_rounding_but_no_more(runs, train):
    """A softmax ignores what is added to all of its scores, so that this gradient is zero."""
    bench = train(Attention)
    clean = runs.compare(train(Attention, autocast=True), bench)
    bias, _ = (row for name, row in clean.rows.items() if ".key." in name and name.endswith("parameters_grad.0.bias"))

    assert bias.deviation.relative_l2 > 1
    assert clean.summary.verdict == "pass"
    leaking = Kernel(lambda y: y + y.abs().mean(), "_softmax_backward_data")
    faulty = runs.compare(train(Attention, autocast=True, kernel=leaking), bench)
    assert faulty.blamed[0] == "Functional.softmax.0.backward"


def test_an_optimizer_whose_kernels_leave_no_records_is_no_early_stop(runs, task):
    def recorded(foreach, lr=0.01):
        torch.manual_seed(0)
        model, x = perceptron(), normal(8, 16)
        optimizer = torch.optim.Adam(model.parameters(), lr, foreach=foreach)

        def work():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return runs.record(work, model, task=task, steps=2)

    bench = recorded(foreach=False)

    assert runs.compare(recorded(foreach=True), bench).summary.verdict == "warning"
    assert runs.compare(recorded(foreach=True, lr=0.02), bench).blamed == ["Optimizer.step"]


def test_a_tiny_gradient_is_no_rounding_unless_its_forward_call_shows_that(runs, task):
    def recorded(gain):
        x = (7 + normal(8, 8) / 10).requires_grad_()

        def work():
            with Kernel(lambda y: y * gain, "tanh_backward"):
                torch.tanh(x).backward(normal(8, 8, seed=1))

        return runs.record(work, task=task, data_mode=["backward"])

    assert runs.compare(recorded(-1), recorded(1)).blamed == ["Torch.tanh.0.backward"]


@pytest.mark.parametrize("level", ["mix", "L0"])
def test_a_running_mean_that_is_zero_but_for_rounding_is_no_fault(runs, task, level):
    def recorded(autocast, shift=0.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(16), nn.Conv1d(16, 16, 1, bias=False), nn.BatchNorm1d(16))
        x = normal(8, 16, 32)

        def work():
            with Kernel(lambda y: y + shift, "convolution"), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                model(x)

        return runs.record(work, model, task=task, level=level)

    bench = recorded(False)

    assert runs.compare(recorded(True), bench).blamed == []
    assert runs.compare(recorded(True, shift=0.2), bench).summary.verdict == "error"


def test_the_gradient_of_a_scattered_maximum_may_go_to_another_element(runs, task):
    def recorded(dtype):
        x = (1 + normal(256, 16) / 8).to(dtype).requires_grad_()
        empty, index = torch.zeros(32, 16, dtype=dtype), (torch.arange(256) % 32)[:, None].expand(-1, 16)
        gradient = normal(32, 16, seed=1).to(dtype)
        return runs.record(
            lambda: empty.scatter_reduce(0, index, x, "amax", include_self=False).backward(gradient), task=task
        )

    assert runs.compare(recorded(torch.bfloat16), recorded(torch.float32)).blamed == []
