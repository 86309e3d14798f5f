"""The numbers in the two monitors' tables, and that taking them changes nothing."""

import copy
import json
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from monitored import COLLECTORS, MONITORS, build, monitor_v2, norms, rows, train, trainer_mon
from recordings import since
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe.core.errors import UserError

FEATURES = {"recording_l2_features": True, "l2_targets": {"linear_hook": []}}


def approx(value):
    return pytest.approx(value.item() if isinstance(value, torch.Tensor) else value, rel=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_the_weights_and_the_random_state_keep_every_bit(tmp_path, version):
    train(*(plain := build()), steps=3, micro_batches=2)
    state = torch.get_rng_state()
    model, optimizer = build()
    if version == 1:
        trainer_mon(tmp_path, **COLLECTORS, **FEATURES, mg_direction=True).set_monitor(model, optimizer)
    else:
        monitor_v2(tmp_path, monitors=MONITORS).start(model, optimizer)

    train(model, optimizer, steps=3, micro_batches=2)

    assert all(map(torch.equal, model.parameters(), plain[0].parameters()))
    assert torch.equal(state, torch.get_rng_state())
    assert rows(tmp_path, "actv_grad" if version == 1 else "module")[-1]["step"] == "2"


def test_copies_of_the_model_hold_nothing_of_the_monitor(tmp_path):
    model, optimizer = build()
    trainer_mon(tmp_path, **COLLECTORS, **FEATURES, stack_info=True).set_monitor(model, optimizer)
    train(model, optimizer, steps=1)

    saved = pickle.dumps((model, optimizer))
    train(*pickle.loads(saved))
    train(*copy.deepcopy((model, optimizer)))

    assert b"msprobe" not in saved and len(norms(tmp_path, "actv", "first.input")) == 1


def test_the_fast_path_of_a_transformer_stays_on(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    trainer_mon(tmp_path, xy_distribution=True).set_monitor(model, torch.optim.SGD(model.parameters(), 0.1))

    with torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.ones(1, 2, 4))

    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_a_row_has_each_statistic_and_keeps_small_numbers(tmp_path):
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ops = ["min", "max", "mean", "norm", "zeros", "nans"]
    trainer_mon(tmp_path, wg_distribution=True, ops=ops, eps=1e-12).set_monitor(model, optimizer, start_iteration=7)

    model(torch.tensor([3e-9, -4e-9, 0, 0])).backward()
    optimizer.step()

    assert next(tmp_path.glob("*-rank0-*/grad_reduced_7-7.csv")).read_text() == (
        "vpp_stage,name,step,min,max,mean,norm,zeros,nans,shape,dtype\n"
        '0,weight,7,-4e-09,3e-09,-2.5e-10,5e-09,0.5,0,"[1, 4]",torch.float32\n'
    )


def test_a_modules_gradients_are_its_own_share_also_around_an_in_place_call(tmp_path):
    model, optimizer = build()
    model.drop.p, x = 0, torch.randn(2, 5, 4)
    twin = copy.deepcopy(model)
    trainer_mon(tmp_path, xy_distribution=True).set_monitor(model, optimizer)
    model(x).sum().backward()
    optimizer.step()

    hidden = twin.first(x)
    left = twin.left(own_input := hidden.clone())
    total = twin.last(summed := hidden + left.relu() * twin.right(hidden)).sum()
    expected = torch.autograd.grad(total, [hidden, own_input, left, left, summed])
    names = ("first.output", "left.input", "left.output", "act.input", "drop.input")
    for name, gradient in zip(names, expected, strict=True):
        assert norms(tmp_path, "actv_grad", name) == [approx(gradient.norm())], name
    assert norms(tmp_path, "actv", "act.input") == [approx(left.norm())]
    assert math.isnan(*norms(tmp_path, "actv_grad", "first.input"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation_evaluation_and_copies_add_no_rows(tmp_path, is_reentrant):
    model, optimizer = build()
    trainer_mon(tmp_path, xy_distribution=True).set_monitor(model, optimizer)
    x = torch.randn(2, 4, requires_grad=True)

    copy.deepcopy(model)(x)
    model.eval()(x)
    checkpoint(model.train(), x, use_reentrant=is_reentrant).sum().backward()
    optimizer.step()

    assert len(norms(tmp_path, "actv", "first.input")) == 1
    assert norms(tmp_path, "actv_grad", "first.input") == [approx(x.grad.norm())]


@pytest.mark.parametrize("has_main_grad", [False, True])
@pytest.mark.parametrize(("each", "expected"), [(False, [6]), (True, [1, 3, 6])])
def test_micro_batches_are_counted_whatever_grad_acc_steps_says(tmp_path, has_main_grad, each, expected):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = trainer_mon(tmp_path, wg_distribution=True, xy_distribution=True, monitor_mbs_grad=each)
    monitor.set_monitor(model, optimizer, grad_acc_steps=2)
    if has_main_grad:
        model.weight.main_grad = torch.zeros(1, 1)

    for value in (1.0, 2.0, 3.0):
        model(torch.tensor([value])).backward()
        if has_main_grad:
            model.weight.main_grad += model.weight.grad
            model.weight.grad = None
    optimizer.step()

    assert norms(tmp_path, "actv", ".input") == [1, 2, 3]
    assert norms(tmp_path, "grad_unreduced", "weight") == expected
    assert norms(tmp_path, "grad_reduced", "weight") == [6]


@pytest.mark.parametrize("is_fused", [False, True])
@since("2.4")
def test_a_step_that_a_scaler_skips_is_written_and_no_row_carries_the_scale(tmp_path, is_fused):
    model = nn.Linear(1, 1, bias=False)
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=is_fused), torch.amp.GradScaler("cpu", 1024)
    alert = {"rules": [{"rule_name": "AnomalyNan"}], "dump": True}
    trainer_mon(tmp_path, wg_distribution=True, xy_distribution=True, alert=alert).set_monitor(model, optimizer)

    for value in (2.0, 1e37, 3.0):
        scaler.scale(model(torch.tensor([value]))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    assert norms(tmp_path, "grad_reduced", "weight") == norms(tmp_path, "grad_unreduced", "weight") == [2, math.inf, 3]
    assert norms(tmp_path, "actv_grad", ".output") == [1, 1, 1]
    anomalies = json.loads((tmp_path / "anomaly_detected/rank0/anomaly.json").read_text())
    assert {anomaly["step"] for anomaly in anomalies.values()} == {1}


def test_moments_are_taken_before_the_update_and_parameters_on_both_sides(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    trainer_mon(tmp_path, **COLLECTORS, mg_direction=True).set_monitor(model, optimizer)

    for gradient in ([[3.0, 4.0]], [[1.0, -1.0]]):
        model.weight.grad = torch.tensor(gradient)
        optimizer.step()

    assert [(row["step"], row["norm"]) for row in rows(tmp_path, "exp_avg")] == [("1", "0.5")]
    assert norms(tmp_path, "param_origin", "weight") == [5, approx(13**0.5)]
    assert norms(tmp_path, "param_updated", "weight")[0] == approx(13**0.5)
    assert norms(tmp_path, "other", "weight") == [1, 0.5]


def test_only_the_chosen_steps_have_hooks(tmp_path):
    model, optimizer = build()
    config = {"start_step": 1, "step_interval": 2, "collect_times": 2, "step_count_per_record": 2}
    trainer_mon(tmp_path, **COLLECTORS, **config).set_monitor(model, optimizer)
    hooked, weight = [], model.first.weight

    train(
        model,
        optimizer,
        steps=6,
        factor=lambda *_: hooked.append(bool(weight._post_accumulate_grad_hooks)) or 1,
    )

    assert hooked == [False, True, False, True, False, False]
    assert sorted(path.name for path in tmp_path.glob("*/actv_[0-9]*")) == ["actv_0-1.csv", "actv_2-3.csv"]


def test_targets_choose_modules_and_parameters_of_chunks(tmp_path, caplog):
    (first, _), (second, _) = build(), build()
    both = nn.ModuleList([first, second])
    optimizer = torch.optim.SGD(both.parameters(), 0.1)
    targets = {"1:left": {}, "last": {}, "rigth": {}}
    trainer_mon(tmp_path, **COLLECTORS, targets=targets).set_monitor([first, second], optimizer)

    train(lambda x: first(x) + second(x), optimizer, steps=1)

    for kind in ("actv", "grad_reduced", "grad_unreduced"):
        owners = {(row["vpp_stage"], row["name"].split(".")[0]) for row in rows(tmp_path, kind)}
        assert owners == {("1", "left"), ("0", "last"), ("1", "last")}
    assert '"rigth" in "targets" matches no module or parameter on rank 0; did you mean "right"?' in caplog.text
    assert "SGD does not keep Adam's moments" in caplog.text


def test_squashed_names_stay_apart(tmp_path):
    layers = {side: nn.ModuleDict({"layers": nn.Sequential(nn.Linear(1, 1, bias=side == "a"))}) for side in "ab"}
    model = nn.ModuleDict(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer_mon(tmp_path, param_distribution=True, squash_name=True).set_monitor(model, optimizer)

    optimizer.step()

    names = [row["name"] for row in rows(tmp_path, "param_origin")]
    assert names == ["a.layers.0.weight", "layers.0.bias", "b.layers.0.weight"]


def test_features_equal_their_formulas(tmp_path):
    class Attention(nn.Module):
        def forward(self, query, key):
            return query

    model = nn.ModuleDict({"att": Attention(), "router": nn.Linear(3, 2, bias=False)})
    model.router.weight.data = torch.tensor([[2.0, 0, 0], [1, 1, 0]])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    targets = {"attention_hook": ["0:att"], "linear_hook": []}
    targets |= {"moe_router_weight_hook": ["0:router"], "moe_router_logit_hook": ["router"]}
    trainer_mon(tmp_path, recording_l2_features=True, l2_targets=targets).set_monitor(model, optimizer)

    model.att(torch.zeros(2, 1, 1, 4), torch.ones(2, 1, 1, 4))
    model.router(torch.zeros(5, 3))
    optimizer.step()

    (attention,), (linear,), (weight,), (logits,) = (rows(tmp_path, kind) for kind in targets)
    largest = torch.linalg.matrix_norm(model.router.weight, 2)
    assert (float(attention["entropy"]), float(attention["softmax_max"])) == (approx(math.log(2) / 2), 0.75)
    assert (float(linear["kernel_norm"]), float(linear["sr"])) == (approx(largest), approx(6**0.5 / largest))
    assert float(weight["router_weight_similarity"]) == approx(0.5**0.5)
    assert (logits["name"], float(logits["per_token_expert_entropy"])) == ("router.moe_router", approx(math.log(2)))


@pytest.fixture
def shared_tensor(monkeypatch):
    """Starts a process group of one rank, and makes tensors that outlive it."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # PyTorch 2.1 holds the GIL while it joins gloo's threads, and one that drops a tensor's last reference needs it.
    kept = []
    yield lambda *values: kept.append(torch.tensor(values)) or kept[-1]
    dist.destroy_process_group()


def test_rows_of_collectives_fit_their_header(tmp_path, shared_tensor):
    model, optimizer = build()
    config = {"cc_distribution": {"enable": True, "cc_pre_hook": True}, "ops": ["max", "norm"]}
    trainer_mon(tmp_path, **config).set_monitor(model, optimizer)

    dist.all_reduce(shared_tensor(3.0, 4.0))
    dist.all_reduce(shared_tensor(6.0, 8.0), async_op=True).wait()
    dist.all_gather([shared_tensor(math.nan)], shared_tensor(2.0))
    optimizer.step()

    assert [(row["name"], row["max"], row["norm"]) for row in rows(tmp_path, "other")] == [
        ("all_reduce.input", "8.0", "15.0"),
        ("all_reduce", "8.0", "15.0"),
        ("all_gather.input", "2.0", "2.0"),
        ("all_gather", "2.0", "2.0"),
    ]


def test_cc_log_only_logs_the_chosen_calls_and_stops(tmp_path, shared_tensor, caplog):
    def chosen():
        dist.broadcast(shared_tensor(1.0), 0)

    model, optimizer = build()
    line = f"tables.py\\[{chosen.__code__.co_firstlineno + 1}\\]"
    config = {"enable": True, "cc_log_only": True, "cc_codeline": [line]}
    trainer_mon(tmp_path, cc_distribution=config).set_monitor(model, optimizer)

    chosen()
    dist.all_reduce(shared_tensor(1.0))
    optimizer.step()
    with pytest.raises(UserError, match="cc_log_only"):
        optimizer.step()

    assert "broadcast is called at" in caplog.text and "all_reduce" not in caplog.text


def test_v2_writes_unreduced_gradients_micro_batches_and_moments_after_the_update(tmp_path):
    model, optimizer = build()
    monitors = MONITORS | {"module": {"targets": ["ac"], "ops": ["norm"]}}
    monitor = monitor_v2(tmp_path, monitors=monitors, start_step=1, stop_step=2, step_count_per_record=2)
    monitor.start(model=model, optimizer=optimizer, grad_acc_steps=2)

    train(model, optimizer, steps=3, micro_batches=2)

    header, *lines = (tmp_path / "out/rank_0/module_step1-2.csv").read_text().splitlines()
    assert header == "vpp_stage,step,module_name,scope,micro_step,norm"
    values = ("input.0,forward", "output.0,forward", "grad_output.0,backward", "grad_input.0,backward")
    assert [line.rpartition(",")[0] for line in lines] == [f"0,1,act.{v},{n}" for n in (1, 2) for v in values]
    unreduced, reduced = (row for row in rows(tmp_path, "weight_grad") if row["module_name"] == "last.bias")
    assert unreduced | {"scope": "reduced"} == reduced and reduced["micro_step"] == "2"
    assert rows(tmp_path, "optimizer")[0]["module_name"] == "first.weight.exp_avg"


def test_v2_steps_by_hand_and_keeps_an_earlier_run(tmp_path, caplog):
    call = nn.Module.__call__
    for _ in range(2):
        model, optimizer = build()
        monitor = monitor_v2(tmp_path, monitors={"module": {"targets": ["last", "nothing"]}})
        monitor.start(model)
        train(model, optimizer)
        monitor.step()
        monitor.stop()

    first, second = (tmp_path / "out" / run / "rank_0/module_step0-0.csv" for run in ("", "run2"))
    assert first.read_text() == second.read_text() and nn.Module.__call__ is call
    assert '"nothing" in "targets" matches no module' in caplog.text
