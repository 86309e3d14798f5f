"""The same values in another form are no fault, and hide none."""

from contextlib import nullcontext

import pytest
from recorded_runs import Kernel, normal, torch

F = torch.nn.functional
TOKENS, WIDTH = 8, 16
CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
PADDED = CAUSAL & (torch.arange(TOKENS) >= 2)  # on the left, so that the first two queries see no key

pytestmark = pytest.mark.parametrize("task", ["tensor", "statistics"])


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)


def fused_attention(mask):
    return lambda query, key, value: F.scaled_dot_product_attention(query, key, value, attn_mask=mask)


def eager_attention(mask, scale=WIDTH**-0.5):
    bias = additive(mask)
    return lambda query, key, value: F.softmax(query @ key.transpose(-1, -2) * scale + bias, -1) @ value


def fused_norm(x):
    return F.layer_norm(x, [WIDTH])


def unfused_norm(x, correction=0):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.pow(2).sum(-1, keepdim=True) / (WIDTH - correction) + 1e-5)


class Block(torch.nn.Module):
    def __init__(self, attention, norm, last_kernel):
        super().__init__()
        self.attention, self.norm, self.last_kernel = attention, norm, last_kernel
        self.first, self.query, self.key, self.value, self.last = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x):
        x = self.norm(self.first(x))
        x = self.attention(self.query(x), self.key(x), self.value(x))
        with self.last_kernel:
            return self.last(x)


@pytest.fixture
def block(runs, task):
    def block(attention=None, norm=fused_norm, last_gain=None):
        torch.manual_seed(0)
        kernel = Kernel(lambda y: y * last_gain, "addmm") if last_gain else nullcontext()
        model, x = Block(attention or fused_attention(CAUSAL), norm, kernel), normal(2, 1, TOKENS, WIDTH)
        return runs.record(lambda: model(x), model, task=task)

    return block


FORMS = {
    "eager attention": {"attention": eager_attention(CAUSAL)},
    "additive mask": {"attention": fused_attention(additive(CAUSAL))},
    "causal flag": {"attention": lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=True)},
    "unfused norm": {"norm": unfused_norm},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_another_form_is_no_finding_and_hides_no_later_fault(runs, block, form):
    bench = block()

    assert runs.compare(block(**FORMS[form]), bench).blamed == []
    assert runs.compare(block(**FORMS[form], last_gain=1.01), bench).blamed == ["Functional.linear.4.forward"]


WRONG_FORMS = {
    "attention without its scale": ({"attention": eager_attention(CAUSAL, scale=1.0)}, "Tensor.__matmul__.0"),
    "a mask that shows the next token": (
        {"attention": fused_attention(additive(torch.ones_like(CAUSAL).tril(1)))},
        "Functional.scaled_dot_product_attention.0",
    ),
    "a norm with the unbiased variance": ({"norm": lambda x: unfused_norm(x, correction=1)}, "Tensor.mean.0"),
}


@pytest.mark.parametrize("form", WRONG_FORMS)
def test_another_form_with_other_results_is_blamed_at_its_first_call(runs, block, form):
    settings, call = WRONG_FORMS[form]

    assert runs.compare(block(**settings), block()).blamed == [f"{call}.forward"]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="earlier kernels give NaN for a query that sees no key")
def test_attention_may_differ_in_rows_of_padding_and_in_no_others(runs, block):
    bench = block(fused_attention(PADDED))
    clean = runs.compare(block(eager_attention(PADDED)), bench)

    assert clean.blamed == []
    assert any("as in padding" in warning for warning in clean.summary.warnings)
    assert runs.compare(block(eager_attention(PADDED, scale=1.0)), bench).blamed == ["Tensor.__matmul__.0.forward"]


@pytest.mark.parametrize("loss_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_close_loss_does_not_clear_a_difference_that_ruins_the_scores(runs, task, loss_dtype):
    """Near the start of training, scores that are wholly different give almost the same loss."""
    query, keys, head = normal(1, 64, WIDTH), normal(1, 30, WIDTH, seed=1), normal(512, WIDTH, seed=2) / 8
    labels = torch.arange(64)

    def recorded(dtype, visible_keys=30):
        tensors = [tensor.to(dtype) for tensor in (query, keys, head)]

        def work():
            query, keys, head = tensors
            keys = torch.tanh(keys)[:, :visible_keys]
            scores = F.linear(F.scaled_dot_product_attention(query, keys, keys), head).to(loss_dtype)
            F.cross_entropy(scores.view(-1, 512), labels)

        return runs.record(work, task=task)

    bench = recorded(torch.float32)

    assert runs.compare(recorded(torch.bfloat16), bench).blamed == []
    faulty = runs.compare(recorded(torch.bfloat16, visible_keys=8), bench)
    assert faulty.blamed == ["Functional.scaled_dot_product_attention.0.forward"]


def test_a_sum_that_agrees_does_not_clear_a_wrong_result(runs, task):
    def recorded(norm):
        x = normal(16, WIDTH) + 1
        return runs.record(lambda: F.softmax(norm(torch.tanh(x)), -1).sum(-1), task=task)

    bench = recorded(lambda x: 3 * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)))

    assert runs.compare(recorded(fused_norm), bench).blamed == ["Functional.layer_norm.0.forward"]


def test_another_loss_function_is_a_fault_unless_it_gives_the_same_loss(runs, task):
    scores, labels = normal(16, WIDTH), torch.arange(16)

    def recorded(loss):
        return runs.record(lambda: loss(torch.tanh(scores), labels), task=task)

    bench = recorded(F.cross_entropy)

    assert runs.compare(recorded(lambda x, y: F.nll_loss(F.log_softmax(x, -1), y)), bench).blamed == []
    assert runs.compare(recorded(F.nll_loss), bench).blamed == ["Functional.nll_loss.0.forward"]


def test_the_padding_that_an_encoders_fast_path_drops_is_no_fault(runs, task):
    def recorded(is_fast, masks_result=True):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)
        model, x = torch.nn.TransformerEncoder(layer, 2).train(not is_fast), normal(2, TOKENS, WIDTH)
        padding = torch.arange(TOKENS) >= torch.tensor([[5], [TOKENS]])

        @torch.no_grad()
        def work():
            result = model(x, src_key_padding_mask=padding)
            result * ~padding[..., None] if masks_result else result.tanh()

        return runs.record(work, model, task=task)

    assert runs.compare(recorded(True), recorded(False)).blamed == []
    assert runs.compare(recorded(True, False), recorded(False, False)).summary.verdict == "error"


class WithWeights(torch.nn.Module):
    """Attention that returns its weights only in its eager form, as many do."""

    def __init__(self, is_eager):
        super().__init__()
        self.is_eager = is_eager

    def forward(self, x):
        if not self.is_eager:
            return F.scaled_dot_product_attention(x, x, x), None
        weights = F.softmax(x @ x.transpose(-1, -2) * WIDTH**-0.5, -1)
        return weights @ x, weights


def test_a_result_that_one_form_lacks_is_no_fault_in_a_recomputation_either(runs, task):
    from torch.utils.checkpoint import checkpoint

    class Model(torch.nn.Module):
        def __init__(self, is_eager):
            super().__init__()
            self.first, self.attention = torch.nn.Linear(WIDTH, WIDTH), WithWeights(is_eager)

        def forward(self, x):
            return checkpoint(lambda x: self.attention(x)[0].tanh(), self.first(x), use_reentrant=False)

    def recorded(is_eager):
        torch.manual_seed(0)
        model, x = Model(is_eager), normal(2, 1, TOKENS, WIDTH)
        return runs.record(lambda: model(x).sum().backward(), model, task=task)

    assert runs.compare(recorded(False), recorded(True)).blamed == []


def test_leftovers_that_a_scatter_overwrites_are_no_fault(runs, task):
    x, order = normal(16, WIDTH), normal(16, WIDTH, seed=1).argsort()

    def recorded(leftover):
        def work():
            with Kernel(lambda y: torch.full(y.shape, leftover), "empty_like"):
                torch.empty_like(x).scatter(-1, order, x).tanh()

        return runs.record(work, task=task)

    assert runs.compare(recorded(torch.nan), recorded(1.0)).blamed == []
