"""A tie that rounding tipped excuses what it explains, and nothing more."""

import pytest
from recorded_runs import normal, torch
from torch.utils._python_dispatch import TorchDispatchMode

import msprobe

nn, F = torch.nn, torch.nn.functional
WIDTH = 32
TASKS = ["tensor", "statistics"]


class Router(nn.Linear):
    def forward(self, x):
        return tuple(F.softmax(super().forward(x), -1).topk(2))


class OtherKernel(TorchDispatchMode):
    """Scales what `index_add_` adds, which no record shows."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_changed = function is torch.ops.aten.index_add_.default
        return function(*args, **({"alpha": self.factor} if is_changed else kwargs or {}))


class Experts(nn.Module):
    """A mixture whose experts' weights are stacked in one parameter. It skips those that get no token."""

    def __init__(self, count, activation, factors=None, capacity=None):
        super().__init__()
        self.factors, self.capacity = factors or {}, capacity
        self.router, self.activation = Router(WIDTH, count), activation
        self.weights = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        shares, chosen = self.router(x)
        result = torch.zeros_like(x)
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, places = (each[: self.capacity] for each in torch.where(chosen == expert))
            hidden = self.activation(F.linear(x[tokens], self.weights[expert]))
            with OtherKernel(self.factors.get(expert, 1)):
                result.index_add_(0, tokens, hidden * shares[tokens, places, None])
        return result


def record_experts(runs, dtype, seed, tokens, count, activation=F.silu, **settings):
    torch.manual_seed(seed)
    model, x = nn.Sequential(Experts(count, activation)).to(dtype), normal(tokens, WIDTH, seed=seed).to(dtype)
    return runs.record(torch.no_grad()(lambda: model(x)), model, **settings)


def has_tie(compared):
    return any("tipped" in warning for warning in compared.summary.warnings)


@pytest.mark.parametrize("task", TASKS)
def test_experts_that_take_other_turns_after_a_tie_have_no_other_weights(runs, task):
    def compared(seed):
        dtypes = torch.bfloat16, torch.float32
        return runs.compare(*(record_experts(runs, dtype, seed, 12, 48, task=task) for dtype in dtypes))

    results = [compared(seed) for seed in range(8)]

    assert any(map(has_tie, results))
    assert [result.blamed for result in results] == [[]] * len(results)


def test_a_few_tipped_tokens_do_not_hide_a_fault_in_all_experts(runs):
    bench = record_experts(runs, torch.float32, 0, 512, 4, level="L0")
    clean = runs.compare(record_experts(runs, torch.bfloat16, 0, 512, 4, level="L0"), bench)
    faulty = runs.compare(record_experts(runs, torch.bfloat16, 0, 512, 4, torch.tanh, level="L0"), bench)

    assert has_tie(clean) and clean.blamed == []
    assert faulty.blamed == ["Module.0.Experts.forward.0"]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def record_layer(runs, dtype, task, level, seed=0, **options):
    torch.manual_seed(seed)
    model, x = Residual(Experts(4, F.silu, **options)).to(dtype), normal(512, WIDTH, seed=seed).to(dtype)
    return runs.record(torch.no_grad()(lambda: model(x)), model, task=task, level=level)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_a_tie_hides_neither_a_factor_on_all_experts_nor_a_lost_expert(runs, task, level):
    bench = record_layer(runs, torch.float32, task, level)

    clean, scaled, lost = (
        runs.compare(record_layer(runs, torch.bfloat16, task, level, factors=factors), bench)
        for factors in ({}, dict.fromkeys(range(4), 1.2), {3: 0})
    )

    assert has_tie(clean) and clean.blamed == []
    assert scaled.blamed
    assert lost.blamed or (task, level) == ("statistics", "L1")  # it shows no single tokens
    if task == "tensor" and level != "L0":
        assert "index_add_" in lost.blamed[0]


@pytest.mark.parametrize("task", TASKS)
def test_tokens_that_a_tipped_one_pushes_out_of_a_full_expert_are_no_fault(runs, task):
    for seed in range(3):
        dtypes = torch.bfloat16, torch.float32
        compared = runs.compare(*(record_layer(runs, dtype, task, "L0", seed, capacity=200) for dtype in dtypes))

        assert has_tie(compared) and compared.blamed == []


@pytest.mark.parametrize("terms", [8, 2000])
def test_a_sum_at_one_index_may_be_rounded_after_each_term(runs, terms):
    def recorded(dtype):
        total, source = torch.zeros(4, WIDTH, dtype=dtype), (1 + normal(4 * terms, WIDTH)).to(dtype)
        index = torch.arange(4 * terms, dtype=torch.int32) % 4
        return runs.record(lambda: total.index_add(0, index, source), task="tensor", level="L1")

    findings = runs.compare(recorded(torch.bfloat16), recorded(torch.float32)).summary.findings

    assert "wrong_for_own_inputs" not in [each.rule for each in findings]


@pytest.mark.parametrize("task", TASKS)
def test_another_function_behind_a_tie_is_found(runs, task):
    class Pick(nn.Embedding):
        def forward(self, routed):
            return super().forward(routed[1]).sum(1)

    def recorded(dtype, last):
        torch.manual_seed(0)
        model, x = nn.Sequential(Router(WIDTH, 16), Pick(16, WIDTH), last).to(dtype), normal(256, WIDTH).to(dtype)
        return runs.record(lambda: model(x), model, task=task)

    bench = recorded(torch.float32, nn.Sigmoid())

    assert runs.compare(recorded(torch.bfloat16, nn.Tanh()), bench).blamed == ["Torch.tanh.0.forward"]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head, self.angles = nn.Embedding(300, WIDTH), nn.Linear(WIDTH, 300), Angles()

    def forward(self, token, position):
        return self.head(self.tokens(token) * self.angles(position))


class Angles(nn.Module):
    def forward(self, position):
        return torch.cos(position[:, None] / 4).to(torch.bfloat16)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("level", "wrong"), [("mix", {"token": 90}), ("mix", {"position": 0}), ("L0", {"position": 0})], ids=str
)
def test_another_integer_that_nothing_picked_is_no_tie(runs, task, level, wrong):
    def recorded(dtype, token=5, position=7):
        torch.manual_seed(0)
        model = Decoder().to(dtype)
        steps = [(torch.tensor([1]), torch.tensor([6])), (torch.tensor([token]), torch.tensor([position]))]
        return runs.record(lambda: [model(*step) for step in steps], model, task=task, level=level)

    bench = recorded(torch.float32)

    assert runs.compare(recorded(torch.bfloat16), bench).blamed == []
    assert [each.kind for each in runs.compare(recorded(torch.bfloat16, **wrong), bench).summary.findings] == [
        "other input data"
    ]


def test_a_tipped_choice_may_be_an_index_far_above_the_benchs(record):
    def choose(lead):
        scores = torch.linspace(-1, 0, 5000).bfloat16()
        scores[3], scores[4900] = 1, 1 + lead
        return lambda: scores.argmax()

    target, bench = record(choose(2**-7), name="target"), record(choose(0), name="bench")

    assert msprobe.compare(target.root, bench.root, jobs=1).verdict == "warning"


@pytest.mark.parametrize("activation", [nn.ReLU, nn.PReLU])
def test_an_input_that_crossed_a_modules_kink_is_no_fault_but_a_factor_is(runs, activation):
    def recorded(dtype, factor=1.0):
        model, x = nn.Sequential(activation()).to(dtype), normal(32, WIDTH)
        x[3, 5] = 1e-4 if dtype is torch.float32 else -1e-4
        x, gradient = x.to(dtype).requires_grad_(), (1 + normal(32, WIDTH, seed=1) / 8).to(dtype)
        forward = model[0].forward

        def faulty(given):
            given = given.view_as(given)
            given.register_hook(lambda leaving: leaving * factor)
            return forward(given)

        model[0].forward = faulty
        return runs.record(lambda: model(x).backward(gradient), model, task="statistics", level="L0")

    bench = recorded(torch.float32)

    assert runs.compare(recorded(torch.float16), bench).blamed == []
    assert runs.compare(recorded(torch.float16, 1.1), bench).blamed == [f"Module.0.{activation.__name__}.backward.0"]


def second_choice(dtype, fill, after=torch.softmax):
    """Mask each token's best score, as Phi-MoE's router does. Rounding makes a few pairs of best scores equal."""
    scores = normal(64, 8)
    scores[:2, :2] = torch.tensor([3.0, 3.001])
    scores = scores.to(dtype)
    return lambda: after(torch.scatter(scores, -1, scores.argmax(-1, keepdim=True), fill), -1)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("fill", "after", "verdict"),
    [
        (-torch.inf, torch.softmax, "warning"),
        (torch.nan, torch.softmax, "error"),
        (-torch.inf, lambda masked, _: masked * 0, "error"),
    ],
)
def test_a_tie_may_move_an_infinite_mask_but_makes_no_nan(runs, task, fill, after, verdict):
    dumps = (runs.record(second_choice(dtype, fill, after), task=task) for dtype in (torch.bfloat16, torch.float32))

    assert runs.compare(*dumps).summary.verdict == verdict
