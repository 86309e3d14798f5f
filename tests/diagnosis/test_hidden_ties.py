"""A router's choice that no call shows, at level L0 or in a compiled module, is no fault. Wrong tokens still are."""

import pytest
from recorded_runs import normal, torch
from recordings import since

nn, F = torch.nn, torch.nn.functional
WIDTH, TOKENS = 32, 256
TASKS = ["tensor", "statistics"]


class Mixture(nn.Module):
    """It chooses in its own code. `form` says whether its experts and its router are modules."""

    def __init__(self, form, spoil):
        super().__init__()
        self.form, self.spoil = form, spoil
        self.gate = nn.Parameter(torch.randn(8, WIDTH) / 8) if form == "plain" else nn.Linear(WIDTH, 8)
        if form == "listed":
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(8))
        else:
            self.stack = nn.Parameter(torch.randn(8, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        scores = F.linear(x, self.gate) if self.form == "plain" else self.gate(x)
        shares, chosen = scores.softmax(-1).topk(2)
        if self.form != "listed":
            return self.spoil((F.silu(torch.einsum("tw,tkwv->tkv", x, self.stack[chosen])) * shares[..., None]).sum(1))
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, places = torch.where(chosen == number)
            result = result.index_add(0, tokens, expert(x[tokens]) * shares[tokens, places, None])
        return self.spoil(result), scores


class Dense(nn.Module):
    def __init__(self, _form, spoil):
        super().__init__()
        self.down, self.up, self.spoil = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), spoil

    def forward(self, x):
        return self.spoil(self.up(self.down(x).tanh()))


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(WIDTH), inner

    def forward(self, x):
        result = self.inner(self.norm(x))
        return x + (result[0] if isinstance(result, tuple) else result)


def unspoiled(result):
    return result


def last_tokens(result):
    return result * (torch.arange(TOKENS) < TOKENS - 3)[:, None]


def last_features(result):
    return result * (torch.arange(WIDTH) < WIDTH - 2)


def grown_tokens(result):
    return torch.cat([result[:-2], 6 * result[-2:]])


def swapped_tokens(result):
    return result[[1, 0, *range(2, TOKENS)]]


def record(runs, form, dtype, task, spoil=unspoiled, kind=Mixture, seed=3, backend=None, level="L0"):
    torch.manual_seed(seed)
    model = nn.Sequential(Block(kind(form, spoil)), Block(kind(form, unspoiled))).to(dtype)
    x, gradient = (normal(TOKENS, WIDTH, seed=seed + n).to(dtype) for n in (0, 1))
    if backend:
        torch.compiler.reset()
        model[0].inner.compile(backend=backend)
    return runs.record(lambda: model(x.requires_grad_()).backward(gradient), model, task=task, level=level)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("form", "level", "backend"),
    [("listed", "L0", None), ("plain", "L0", None), pytest.param("stacked", "mix", "eager", marks=since("2.4"))],
)
def test_tipped_tokens_are_a_warning_and_lost_tokens_or_features_an_error(runs, task, form, level, backend):
    bench = record(runs, form, torch.float32, task, level=level)

    clean, *faulty = (
        runs.compare(record(runs, form, torch.bfloat16, task, spoil, backend=backend, level=level), bench)
        for spoil in (unspoiled, last_tokens, last_features)
    )

    assert clean.blamed == [] and any("tipped" in warning for warning in clean.summary.warnings)
    assert all(each.blamed[0].startswith("Module.0.inner.") for each in faulty)


@pytest.mark.parametrize(
    ("kind", "form", "dtype", "task"),
    [
        (Dense, None, torch.bfloat16, "tensor"),  # nothing in it chooses
        (Mixture, "stacked", torch.bfloat16, "tensor"),  # the scores of these tokens are far from a tie
        (Mixture, "plain", torch.float32, "statistics"),  # float32 tips too few tokens
    ],
)
def test_a_few_wrong_tokens_are_an_error_where_no_tie_is_likely(runs, kind, form, dtype, task):
    bench = record(runs, form, torch.float32, task, kind=kind)

    faulty = runs.compare(record(runs, form, dtype, task, swapped_tokens, kind), bench)

    assert faulty.blamed[0] == f"Module.0.inner.{kind.__name__}.forward.0"


@pytest.mark.parametrize("task", TASKS)
def test_a_few_tokens_are_an_error_if_they_are_further_off_than_other_experts_make_them(runs, task):
    bench = record(runs, "plain", torch.float32, task)

    faulty = runs.compare(record(runs, "plain", torch.bfloat16, task, grown_tokens), bench)

    assert faulty.blamed[0] == "Module.0.inner.Mixture.forward.0"
