"""Pairing the calls of two real recordings that differ in dtype, settings or form."""

import json

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import msprobe
from msprobe.comparison.request import Request
from msprobe.core.pools.pool import WorkerPool
from msprobe.pipeline.stages import pairing_for


class Block(nn.Module):
    def __init__(self, activation=functional.silu, dropout=0.0):
        super().__init__()
        self.up, self.down, self.activation, self.dropout = nn.Linear(16, 32), nn.Linear(32, 16), activation, dropout

    def forward(self, x):
        wide = x.to(torch.float32)
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        hidden = self.activation(self.up(torch.cat([-normed[:, 8:], normed[:, :8]], -1)))
        return x + self.down(functional.dropout(hidden, self.dropout))


@pytest.fixture
def train(record):
    def train(name, dtype=torch.float32, call=lambda block, x: block(x), block=Block, scale=1.0, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), block(), block()).to(dtype)
        model[2].down.weight.data *= scale
        x = torch.randn(24, 16).to(dtype)

        def work():
            call(model[2], call(model[1], model[0](x))).float().square().sum().backward()

        return record(work, model, name, **settings).root

    return train


def paired(target, bench):
    pairing = pairing_for(Request(target, bench))
    with WorkerPool() as pool:
        return pairing.pair_calls(pairing.plan.pairs[0], pool).table


def partners(table):
    return {pair.target.name: pair.bench and pair.bench.name for pair in table.calls}


def notes(table):
    return [note for note in table.summary.notes if not note.startswith("sketches")]


@pytest.mark.parametrize("order", [1, -1])
def test_casts_on_one_side_leave_the_calls_paired_by_name(train, order):
    sides = (train("narrow", torch.bfloat16), train("wide"))[::order]
    table = paired(*sides)

    assert all(name == partner or (".to." in name or ".float." in name) for name, partner in partners(table).items())
    assert (table.summary.unmatched, notes(table)) == ([], [])
    assert msprobe.compare(*sides, jobs=1).verdict == "pass"


def test_an_extra_cast_does_not_pair_with_the_cast_that_has_its_number(record):
    x = torch.randn(8, 8)
    target = record(lambda: x.to(torch.float64).exp().to(torch.float16).sin(), name="target").root
    bench = record(lambda: x.exp().to(torch.float16).sin(), name="bench").root

    found = partners(paired(target, bench))

    assert (found["Tensor.to.0.forward"], found["Tensor.to.1.forward"]) == (None, "Tensor.to.0.forward")


def test_a_cast_on_one_side_that_changes_values_is_unmatched(record):
    x = torch.randn(8, 8) * 1e6
    target = record(lambda: x.half().float().tanh(), name="target").root

    assert "Tensor.half.0.forward" in paired(target, record(x.tanh, name="bench").root).summary.unmatched[0]


NARROWER = {
    "L0": {"level": "L0"},
    "L1": {"level": "L1"},
    "FOCUS": {"common": {"risk_level": "FOCUS"}},
    "CORE": {"common": {"risk_level": "CORE"}},
    "list": {"list": ["down"]},
    "scope": {"scope": ["Module.1.down.Linear.forward.0", "Module.2.Block.forward.0"]},
    "forward": {"data_mode": ["forward"]},
    "output": {"data_mode": ["output"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("settings", NARROWER.values(), ids=NARROWER)
def test_what_the_settings_of_one_side_leave_out_is_one_note(train, settings):
    whole, part, faulty = train("whole"), train("part", **settings), train("faulty", scale=2.0)

    for sides in ((whole, part), (part, whole)):
        (note,) = notes(paired(*sides))
        assert "leaves out" in note
        assert msprobe.compare(*sides, jobs=1).verdict == "pass"
    first = msprobe.compare(faulty, part, jobs=1).findings[0].call
    assert first in ("Functional.linear.4.forward", "Module.2.down.Linear.forward.0")


def test_a_run_that_stops_early_is_incomplete_also_at_another_risk_level(record):
    x = torch.randn(8, 8)
    target = record(lambda: x.tanh(), name="target", common={"risk_level": "FOCUS"}).root
    bench = record(lambda: x.tanh().clamp(0).exp().sin(), name="bench").root

    assert "the target stops early" in paired(target, bench).absent[0]


def test_modules_alone_against_apis_alone_compare_nothing(train):
    assert "nothing was compared" in paired(train("target", level="L0"), train("bench", level="L1")).absent[0]


def test_what_format_1_lacks_is_not_unmatched(record):
    def run(name):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        return record(lambda: model(-torch.ones(8, 4).cumsum(0)).exp(), model, name)

    new, old = run("new"), run("old")
    data = {name: call for name, call in old.data.items() if not name.startswith(("Torch.ones", "Tensor.__neg__"))}
    for call in data.values():
        call["output"] = call["output"][:1]
        call.pop("buffers", None), call.pop("changed_buffers", None)
    (old.folder / "dump.json").write_text(
        json.dumps(old.header | {"format_version": 1, "has_edges": False, "data": data})
    )

    assert msprobe.compare(new.root, old.root, jobs=1).verdict == "pass"
    assert msprobe.compare(old.root, new.root, jobs=1).verdict == "pass"


def checkpointed(reentrant, **options):
    return lambda block, x: block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant, **options)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["L1", "mix"])
@pytest.mark.parametrize("on_the_bench", [None, False, True])
@pytest.mark.parametrize("on_the_target", [False, True])
def test_a_recomputation_with_other_values_finds_its_first_run(train, on_the_target, on_the_bench, level):
    settings = {"block": lambda: Block(dropout=0.5), "level": level}
    target = train("target", call=checkpointed(on_the_target, preserve_rng_state=False), **settings)
    table = paired(target, train("bench", call=checkpointed(on_the_bench), **settings))
    pairs = {pair.target.name: pair for pair in table.calls}

    assert table.summary.unmatched == []
    assert all(bool(pair.target.first_run) == pair.target.recomputed for pair in table.calls)
    for again, first in ((2, 1), (3, 0)):
        pair = pairs[f"Functional.dropout.{again}.forward"]
        assert pair.target.first_run == f"Functional.dropout.{first}.forward"
        assert pair.bench.number == (first if on_the_bench is None else again)


@pytest.mark.slow
def test_the_recomputation_of_the_bench_alone_is_not_unmatched(train):
    assert msprobe.compare(train("target"), train("bench", call=checkpointed(False)), jobs=1).verdict == "pass"


def gelu_by_tanh(x):
    return x * 0.5 * (1.0 + torch.tanh(0.7978845608 * (x + x.pow(3) * 0.044715)))


def gelu_by_sigmoid(x):
    return x * torch.sigmoid(x * 1.5957691216 * (1.0 + x * x * 0.044715))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["L1", "mix"])
@pytest.mark.parametrize("order", [1, -1])
def test_calls_of_two_formulas_that_play_other_parts_do_not_pair(train, level, order):
    formulas = gelu_by_tanh, gelu_by_sigmoid
    sides = [train(each.__name__, block=lambda each=each: Block(each), level=level) for each in formulas][::order]

    assert msprobe.compare(*sides, jobs=1).findings == []
    assert all(partner for name, partner in partners(paired(*sides)).items() if "linear" in name)


@pytest.mark.slow
def test_a_wrong_number_beside_another_formula_keeps_its_pair(train):
    target = train("target", block=lambda: Block(lambda x: functional.gelu(x * 3.0, approximate="tanh")))
    bench = train("bench", block=lambda: Block(lambda x: gelu_by_tanh(x * 2.0)))

    assert msprobe.compare(target, bench, jobs=1).verdict == "error"


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_generation_whose_tokens_fork_pairs_step_by_step(record, level):
    def generate(name, activation, tokens):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 16), Block(activation)).eval()
        steps = [torch.tensor([token]) for token in tokens]
        return record(lambda: [model(step).argmax(-1) for step in steps], model, name, level=level).root

    target = generate("target", gelu_by_tanh, [1, 2, 4, 5, 6, 7, 8, 9])
    table = paired(target, generate("bench", functional.gelu, [1, 2, 3, 4, 5, 6, 7, 8]))

    once = ("linear", "embedding", "argmax", "rsqrt", "Module")
    assert all(name == partner for name, partner in partners(table).items() if any(word in name for word in once))
