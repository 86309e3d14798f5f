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
