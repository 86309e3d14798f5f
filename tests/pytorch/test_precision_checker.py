import copy
import csv

import pytest
import torch
from compiled_models import Block, Model, backend_with, other_rounding, wrong_backward, wrong_forward
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe import UserError
from msprobe.pytorch.compile_accuracy_checker.precision_checker import PrecisionChecker

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def train(model):
    tokens = torch.arange(24).view(2, 12) % 20
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    return loss


def check(model, step=train, choose=Block, **settings):
    checker = PrecisionChecker(**settings)
    checker.install(checker.wrap_by_policy(model, (choose,)))
    return checker, checker.collect(step(model))


def failures(result):
    return {(row[0], row[1]) for row in result.rows() if row[3] != "PASS"}


def test_a_right_compiler_passes_and_training_gets_its_gradients(tmp_path, capsys):
    model = Model()
    train(bare := copy.deepcopy(model))

    checker, result = check(model, dump_graphs=True, graph_dir=tmp_path / "graphs")
    checker.report(result, csv_path=tmp_path / "result.csv")

    assert result.all_pass and "pass: 3 compiled modules" in capsys.readouterr().out
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in bare.parameters()])
    assert (
        list(model.state_dict()) == list(bare.state_dict()) and "tanh" in (tmp_path / "graphs/graph_0.py").read_text()
    )
    with (tmp_path / "result.csv").open() as file:
        header, *rows = csv.reader(file)
    columns = "module_name,check_type,tensor_index,status,max_abs_diff,mean_abs_diff,max_rel_diff,shape,note"
    assert ",".join(header) == columns
    assert [row[:4] for row in rows[:3]] == [
        ["LOSS", "loss", "0", "PASS"],
        ["blocks.0", "fwd_output", "0", "PASS"],
        ["blocks.0", "grad_input", "0", "PASS"],
    ]


def test_the_limit_goes_by_the_dtype_and_not_by_a_fixed_tolerance():
    def in_float32(x):
        return (x.float() * 1.002).tanh().to(x.dtype)  # less than one rounding of bfloat16

    _, narrow = check(Model(), backend=backend_with(in_float32), cast_dtype=torch.bfloat16)
    _, wide = check(Model(), backend=backend_with(in_float32))

    assert narrow.diffs[0].fwd_output[0].max_abs > 1e-3 and narrow.diffs[0].fwd_output[0].allclose
    assert narrow.verdict != "error"
    assert wide.diffs[0].fwd_output[0].max_abs < 1e-3 and not wide.diffs[0].fwd_output[0].allclose


@pytest.mark.parametrize(
    ("tanh", "kinds"),
    [(wrong_forward, {"fwd_output", "grad_input", "grad_param"}), (wrong_backward, {"grad_input", "grad_param"})],
)
def test_a_fault_fails_the_module_that_has_it_and_no_later_one(tanh, kinds):
    model, checker = Model(), PrecisionChecker(backend=backend_with(tanh))
    checker.wrap(model.blocks[1], name="middle")
    checker.wrap(model.head)

    result = checker.compare(train, model)

    assert failures(result) == {("LOSS", "loss"), *(("middle", kind) for kind in kinds)}
    assert not result.all_pass and (result.loss_diff > 1e-5) is (tanh is wrong_forward)
    assert model.head.weight.grad is None and "forward" not in vars(model.head)


def test_an_ignored_module_is_not_judged_and_an_unused_one_is_no_pass():
    model, checker = Model(), PrecisionChecker(backend=backend_with(wrong_forward))
    model.unused = nn.Tanh()
    checker.ignore(checker.wrap_all_children(model, depth=0).blocks)
    checker.install(model)

    first, second = checker.collect(train(model)), checker.collect()

    notes = {diff.name: diff.note for diff in first.diffs}
    assert notes == {"embed": "", "blocks": "IGNORED", "head": "", "unused": "not checked: it was not called"}
    assert (first.verdict, second.verdict) == ("warning", "error")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, x, cache):
        cache.append(x.sum())
        return {"y": self.layers(x)}


def test_the_eager_run_leaves_arguments_buffers_and_random_numbers_alone():
    def step(model):
        torch.manual_seed(1)
        x, cache = torch.randn(8, 4, requires_grad=True), []
        model(x * 2, cache)["y"].mul_(3).square().sum().backward()
        seen.append([x.grad, cache, model.layers[1].running_mean, torch.rand(1)])

    seen = []
    step(Stateful())
    _, result = check(Stateful(), step, Stateful)

    torch.testing.assert_close(*seen)
    assert result.all_pass, list(result.rows())


class FusedProduct(torch.autograd.Function):
    """Adds the weight's gradient to `main_grad`, and gives autograd a placeholder, as Megatron does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.main_grad.add_(ctx.x.T @ gradient)
        ctx.weight.grad_added_to_main_grad = True
        return gradient @ ctx.weight.T, torch.randn_like(ctx.weight)


class Fused(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, weight=None):
        return torch.tanh(torch._dynamo.disable(FusedProduct.apply)(x, self.weight if weight is None else weight))


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("tanh", [other_rounding, wrong_backward])
def test_a_fused_backward_adds_to_main_grad_once_and_is_judged_by_what_it_adds(tanh, is_argument):
    x, weight = torch.randn(8, 4), nn.Parameter(torch.randn(4, 4) / 2)
    weight.main_grad, weight.grad_added_to_main_grad = torch.ones(4, 4), False
    (wanted,) = torch.autograd.grad(tanh(x @ weight).sum(), weight)

    def step(model):
        for _ in range(2):
            model(x, weight if is_argument else None).sum().backward()

    _, result = check(Fused(None if is_argument else weight), step, Fused, backend=backend_with(tanh))

    torch.testing.assert_close(weight.main_grad, 1 + 2 * wanted)
    faults = {("LOSS", "loss"), ("root", "grad_input" if is_argument else "grad_param")}
    assert failures(result) == (faults if tanh is wrong_backward else set())


def test_the_hook_of_a_parameter_sees_only_the_real_gradient():
    model, seen = Model(), []
    model.blocks[0].out.weight.register_hook(seen.append)

    _, result = check(model)

    assert result.all_pass
    torch.testing.assert_close(seen, [model.blocks[0].out.weight.grad])


def test_a_module_that_sets_itself_up_in_its_first_call_does_so_once():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.calls = nn.Parameter(torch.ones(2)), 0

        def forward(self, x):
            if not self.calls:
                self.bias.data.sub_(x.mean(0))
            self.calls += 1
            return x + self.bias

    model = Centred()

    _, result = check(model, lambda model: model(torch.full((3, 2), 5.0)).sum().backward(), Centred)

    assert result.all_pass and (model.calls, model.bias.tolist()) == (1, [-4, -4])


class Cache:
    def __init__(self):
        self.keys = []


class Writing(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where = where
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x, slots, cache):
        value = torch.tanh(x)
        if self.where == "args.1":
            slots[7] = value
        elif self.where == "kwargs.cache.keys.0":
            cache.keys.append(value)
        elif self.where == "mean":
            self.mean.lerp_(value, 0.1)
        return x * 2


@pytest.mark.parametrize("where", ["args.1", "kwargs.cache.keys.0", "mean"])
@pytest.mark.parametrize("tanh", [other_rounding, wrong_forward])
def test_what_a_call_writes_is_judged(tanh, where):
    def step(model):
        return model(torch.randn(4), torch.full((1000, 4), 1e4), cache=Cache()).sum()

    _, result = check(Writing(where), step, Writing, backend=backend_with(tanh))

    (diff,) = result.diffs
    assert [(own.name, own.allclose) for own in diff.fwd_written] == [(where, tanh is other_rounding)]
    assert diff.fwd_output[0].allclose and result.verdict == ("pass" if tanh is other_rounding else "error")


def test_a_running_mean_that_cancels_is_no_fault():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

        def forward(self, x):
            return self.second(self.first(torch.tanh(x)))

    backend = backend_with(lambda x: torch.tanh(x) * (1 + 2**-23))

    _, result = check(Normed(), lambda model: model(torch.randn(64, 4)).sum(), Normed, backend=backend)

    assert result.verdict == "warning"
    assert [own.name for own in result.diffs[0].fwd_written if not own.allclose] == ["second.running_mean"]


def test_a_write_that_shows_in_another_argument_raises_no_alarm():
    slots = torch.zeros(8, 4)

    _, result = check(Writing("args.1"), lambda model: model(torch.randn(4), slots, slots[7]), Writing, backend="eager")

    assert result.all_pass and [own.name for own in result.diffs[0].fwd_written] == ["args.1", "args.2"]


def test_a_write_that_only_the_compiled_call_makes_is_a_fault():
    _, result = check(
        Writing("mean"), lambda model: model(torch.randn(4), None, None), Writing, backend=backend_with(torch.tanh_)
    )

    assert [own.name for own in result.diffs[0].fwd_written if not own.allclose] == ["args.0"]


def test_a_backward_that_cannot_run_aside_is_no_pass_and_the_step_goes_on():
    class Checkpointed(Block):
        def forward(self, x):
            return torch._dynamo.disable(checkpoint)(self.out, x, use_reentrant=True).tanh()

    model = Checkpointed()

    _, result = check(model, lambda model: model(torch.randn(2, 16, requires_grad=True)).sum().backward())

    assert result.verdict == "warning" and "backward was not checked" in result.diffs[0].note
    assert model.out.weight.grad is not None


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("tanh", [other_rounding, wrong_backward])
def test_the_backward_of_a_checkpointed_module_is_checked(tanh, is_reentrant):
    def step(block):
        checkpoint(
            block, torch.randn(2, 5, 16, requires_grad=True), use_reentrant=is_reentrant
        ).square().sum().backward()

    _, result = check(Block(), step, backend=backend_with(tanh))

    assert result.diffs[0].grad_input and result.all_pass is (tanh is other_rounding)


def test_a_weight_that_an_earlier_module_shares_raises_no_alarm():
    model = Model()
    model.head.weight = model.embed.weight

    assert check(model, choose=nn.Linear, backend="eager")[1].all_pass


def test_a_module_that_is_never_compiled_is_no_pass():
    class Uncompiled(nn.Module):
        @torch._dynamo.disable
        def forward(self, x):
            return x.sin()

    _, result = check(Uncompiled(), lambda model: model(torch.ones(3)), Uncompiled, backend="eager")

    assert not result.all_pass and "made no graph" in result.diffs[0].note


def test_mistakes_get_a_remedy():
    with pytest.raises(UserError, match="no backend"):
        PrecisionChecker(backend="nothing")
    with pytest.raises(UserError, match="call wrap"):
        PrecisionChecker().install(Model())
    with pytest.raises(UserError, match="call install"):
        PrecisionChecker().collect()
