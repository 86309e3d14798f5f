"""Two models in one process, whose code draws random numbers, keeps state, or shares tensors."""

import copy
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from msprobe.pytorch import compare_models
from msprobe.testing import assert_models_close


class Calling(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture(autouse=True)
def x():
    torch.manual_seed(0)
    return torch.randn(16, 32)


def linear():
    return nn.Linear(32, 32)


def twins(bench, dtype=torch.float32, function=None):
    target = copy.deepcopy(bench).to(dtype)
    if function:
        target.function = function
    return target, bench


def named(comparison):
    assert comparison.verdict == "error", comparison
    return [finding.call for finding in comparison.findings]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_that_draws_the_same_numbers_is_judged(dtype, x):
    def attend(is_causal):
        attention = nn.functional.scaled_dot_product_attention
        return lambda self, x: self.drop(self.out(attention(x, x, x, dropout_p=0.1, is_causal=is_causal)))

    target, bench = twins(Calling(attend(True), out=linear(), drop=nn.Dropout(0.1)), dtype)
    assert_models_close(target, bench, x[None] / 4)
    target.function, target.drop.p = attend(False), 0.5

    assert named(compare_models(target, bench, x[None] / 4)) == [
        "Module.Calling.forward.0",
        "Module.drop.Dropout.forward.0",
    ]


def test_the_same_numbers_in_another_order_are_only_a_warning(x):
    target = Calling(lambda self, x: nn.functional.dropout(x.T.contiguous()).T)

    assert compare_models(target, Calling(lambda self, x: nn.functional.dropout(x)), x).verdict == "warning"


def test_nested_containers_and_generators_are_left_as_they_were(x):
    def forward(self, x):
        self.cache["keys"][0].append(x)
        self.queue[0].add_(1)
        self.queue.append(x)
        own, python, numpy = self.generators
        return x + torch.randn(32, generator=own) + python.random() + numpy.random()

    def state():
        own, python, numpy = bench.generators
        drawn = own.get_state().tolist(), python.getstate(), numpy.bit_generator.state
        return repr(bench.cache), repr(bench.queue), drawn

    def build():
        generators = torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)
        return Calling(forward, cache={"keys": ([],)}, queue=deque([torch.zeros(1)], 1), generators=generators)

    bench = build()
    before = state()

    assert_models_close(build(), bench, x)
    assert state() == before


def test_what_a_module_does_to_a_container_argument_reaches_its_caller(x):
    def inner(self, stack, named):
        stack.insert(0, stack.pop() * 2)
        named["y"] = named.pop("x") + 1
        return stack[0] + 1

    def outer(self, x):
        stack, named = [x, self.a(x)], {"x": x}
        result = self.inner(stack, named)
        assert stack[1] is x and list(named) == ["y"]
        return result + stack[0] + named["y"]

    bench = Calling(outer, a=linear(), inner=Calling(inner))

    assert_models_close(*twins(bench, torch.bfloat16), x, msprobe_backward=True)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="vmap refuses hooks on saved tensors")
def test_a_module_under_vmap_counts_as_code_of_the_one_around_it(x):
    target, bench = twins(Calling(lambda self, x: torch.vmap(self.a)(x), a=linear()), torch.bfloat16)
    assert_models_close(target, bench, x, msprobe_backward=True)
    target.a.register_forward_hook(lambda module, args, output: output * 1.1)

    assert named(compare_models(target, bench, x)) == ["Module.Calling.forward.0"]


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 1.15)])
def test_a_write_through_an_alias_is_found_by_the_free_runs(dtype, factor, x):
    def scaling(multiply):
        return lambda self, x: self.b(multiply(self.same(hidden := self.a(x)), factor)) + hidden

    bench = Calling(scaling(torch.mul), a=linear(), same=nn.Identity(), b=linear())

    comparison = compare_models(*twins(bench, dtype, scaling(torch.Tensor.mul_)), x)

    assert named(comparison) == ["Module.Calling.forward.0"]
    assert "rounding alone moves the bench's" in str(comparison)


def test_free_runs_that_rounding_drives_apart_are_no_error(x):
    deep = nn.Sequential(*(module for _ in range(10) for module in (linear(), nn.Tanh())))
    for layer in deep[::2]:
        nn.init.normal_(layer.weight, std=1.5)
    choosing = Calling(lambda self, x: self.b(self.a(x).argmax(-1)), a=nn.Linear(32, 500), b=nn.Embedding(500, 8))

    for bench in (deep, choosing):
        assert compare_models(*twins(bench, torch.bfloat16), torch.randn(256, 32)).verdict == "warning"


@pytest.mark.parametrize("has_head", [True, False])
def test_a_fault_in_one_reader_of_a_weight_is_not_laid_on_the_other(has_head):
    def forward(factor):
        return lambda self, tokens: self.embed(tokens).tanh() @ self.embed.weight.T * factor

    embed, head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
    head.weight = embed.weight
    if has_head:
        target, bench = twins(nn.Sequential(embed, nn.Tanh(), head))
        target[2].register_forward_hook(lambda module, args, output: output * 1.01)
    else:
        target, bench = twins(Calling(forward(1), embed=embed), function=forward(1.01))

    comparison = compare_models(target, bench, torch.arange(40), msprobe_backward=True)

    assert named(comparison) == ["Module.2.Linear.forward.0" if has_head else "Module.Calling.forward.0"]


def test_the_cast_of_the_arguments_is_no_fault():
    def forward(self, steps):
        seen.add(steps[0].item())
        return self.a((steps.float()[:, None] * torch.logspace(0, -3, 32)).sin().to(self.a.weight.dtype))

    models, steps, seen = twins(Calling(forward, a=linear()), torch.bfloat16), torch.tensor([999.0, 501, 333]), set()

    assert_models_close(*models, steps)
    assert 1000 not in seen
    assert_models_close(*models, steps + 0.3)
    assert_models_close(*twins(nn.Linear(3, 32), torch.bfloat16), steps)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_of_one_side_is_no_pass(register, x):
    models = twins(linear())
    for model, verdict in zip(models, ["warning", "pass"], strict=True):
        getattr(model.weight, register)(lambda gradient: gradient * 2)

        comparison = compare_models(*models, x, msprobe_backward=True)

        assert comparison.verdict == verdict
        assert "hooks on parameters do not run" in str(comparison)


def test_a_tie_within_a_module_is_no_error_and_a_wrong_index_is():
    def choose(self, x):
        return (x @ self.weight).topk(2).indices

    def shift_first(self, x):
        return choose(self, x) + (torch.arange(len(x)) == 0)[:, None] * 4

    for seed in (17, 34, 70):  # the first control run tips none of their ties
        torch.manual_seed(seed)
        bench, x = Calling(choose, weight=nn.Parameter(torch.randn(32, 4))), torch.randn(64, 32)
        assert compare_models(*twins(bench, torch.bfloat16), x).verdict != "error"
    assert compare_models(*twins(bench, function=shift_first), x).verdict == "error"
