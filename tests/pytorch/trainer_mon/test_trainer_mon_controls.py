"""Calling `TrainerMon` as scripts do, its alerts, and the tools around it."""

import json
import math
import os
import shutil

import pytest
import torch
from monitored import COLLECTORS, build, rows, train, trainer_mon

from msprobe.cli.anomaly_processor import main as find_earliest
from msprobe.config.monitors.schema import AlertRule
from msprobe.core.errors import UserError
from msprobe.pytorch.monitor.csv2tb import csv2tensorboard_by_step
from msprobe.pytorch.monitor.v1.alerts import Alerts

TURBULENCE = {"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.5}}
ALERT = {"rules": [{"rule_name": "AnomalyNan"}, TURBULENCE], "dump": True}


def steps_in(folder):
    return sorted({int(row["step"]) for row in rows(folder, "grad_reduced")})


@pytest.mark.parametrize(
    "start",
    [
        lambda monitor, model, optimizer: monitor.set_monitor(model, grad_acc_steps=2, optimizer=optimizer),
        lambda monitor, model, optimizer: monitor.set_monitor(model, 2, optimizer),
        lambda monitor, model, optimizer: (
            monitor.set_wrapped_optimizer(optimizer) or monitor.monitor_gnorm_with_ad(model, grad_acc_steps=2)
        ),
    ],
)
def test_each_documented_way_to_start_works_and_a_scheduler_may_follow(tmp_path, start):
    model, optimizer = build()
    start(trainer_mon(tmp_path, wg_distribution=True), model, optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    train(model, optimizer)

    assert steps_in(tmp_path) == [0, 1]


def test_a_script_can_read_the_statistics_and_change_them(tmp_path):
    model, optimizer = build()
    monitor = trainer_mon(tmp_path, wg_distribution=True, step_count_per_record=5)
    monitor.set_monitor(model, optimizer)
    train(model, optimizer, steps=1)

    monitor.ops = ["max"]
    monitor.reload_xy(True)
    model(torch.full((2, 4), 3.0)).sum().backward()
    (activations, gradients), (reduced, unreduced) = monitor.generate_xy_metrics(), monitor.generate_wgrad_metrics()
    optimizer.step()

    assert activations["0:first.input:0/rank0/actv"] == {"max": 3}
    assert gradients["0:last.output:0/rank0/actv_grad"] == {"max": 1}
    assert reduced["0:last.bias/rank0/post_grad"] == unreduced["0:last.bias/rank0/acc_grad"] == {"max": 2}
    assert [list(row)[3] for row in rows(tmp_path, "grad_reduced")] == ["norm"] * 8 + ["max"] * 8


def test_the_config_starts_and_stops_a_dynamic_monitor_and_is_never_written(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DYNAMIC_MONITOR", "True")
    model, optimizer = build()
    trainer_mon(tmp_path, wg_distribution=True).set_monitor(model, optimizer)
    on = {"wg_distribution": True, "dynamic_on": True, "start_step": 99}
    edits = {1: on | {"collect_times": 2}, 5: on, 6: "{", 7: on | {"dynamic_on": False}}

    def edit(step, _):
        if step == 5:
            assert json.loads((tmp_path / "config.json").read_text()) == edits[1]
        if step in edits:
            (tmp_path / "config.json").write_text(edits[step] if step == 6 else json.dumps(edits[step]))
            os.utime(tmp_path / "config.json", (step, step))
        return 1

    train(model, optimizer, steps=10, factor=edit)

    assert steps_in(tmp_path) == [2, 3, 6, 7]
    assert caplog.text.count("the monitor keeps its settings") == 1


def test_append_output_goes_on_in_the_earlier_folder(tmp_path):
    for start, stamps in ((0, []), (2, ["Jan01_00-00-00", "Dec31_23-59-59"])):
        model, optimizer = build()
        monitor = trainer_mon(tmp_path, wg_distribution=True, step_count_per_record=9, append_output=stamps)
        monitor.set_monitor(model, optimizer, start_iteration=start)
        train(model, optimizer)

    assert len(list(tmp_path.glob("*-rank0-*"))) == 1 and steps_in(tmp_path) == [0, 1, 2, 3]


def test_print_struct_writes_the_shapes_and_stops_the_training(tmp_path):
    model, optimizer = build()
    trainer_mon(tmp_path, print_struct=True).set_monitor(model, optimizer)

    with pytest.raises(UserError, match="print_struct"):
        train(model, optimizer)

    first = json.loads((tmp_path / "module_struct/rank0/module_struct.json").read_text())["0:first"]
    assert first["output"] == {"config": "tensor", "tensor": "size=(6, 5, 8), dtype=torch.float32"}
    assert first["input_grad"] == {"config": "tuple[1]", "0": "<class 'NoneType'>"}


def test_stack_info_names_the_line_that_calls_each_module(tmp_path):
    model, optimizer = build()
    trainer_mon(tmp_path, stack_info=True, targets={"first": {}}).set_monitor(model, optimizer)

    train(model, optimizer)

    text = next(tmp_path.glob("*/stack_info.csv")).read_text()
    assert text.count("0:first,") == 1 and "x = self.first(x)" in text


def test_a_monitor_that_cannot_write_lets_the_training_go_on(tmp_path, caplog):
    model, optimizer = build()
    trainer_mon(tmp_path / "out", **COLLECTORS).set_monitor(model, optimizer)
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "out").touch()

    train(model, optimizer)

    assert caplog.text.count("the monitor has failed") == 1 and not model.first.weight._post_accumulate_grad_hooks


@pytest.mark.parametrize(
    ("norms", "alerts"),
    [
        ([1, 3, 6, 10, 15, 21, 28], []),  # a moment during the warm-up
        ([8, 4, 2, 1, 0.5], []),
        ([1, 1.1, 1, 1.1, 1, 1.1, 2.5, 2.5, 2.6, 2.5, 2.5], [6]),
        ([1, 1.1, 1, 1.1, 0.01], [4]),
        ([1, 1.1, 1, 1.1, 0], [4]),
        ([1, 1.1, math.nan, 1, 1.1, 9], [5]),
    ],
)
def test_turbulence_is_a_spike_or_a_collapse_and_outlives_a_nan(norms, alerts):
    rules = Alerts([AlertRule(**TURBULENCE)])

    assert [step for step, norm in enumerate(norms) if rules.check("tag", step, {"norm": norm})] == alerts


def test_a_healthy_run_has_no_alert_and_the_earliest_is_where_the_spike_enters(tmp_path, capsys):
    model, optimizer = build()
    trainer_mon(tmp_path, **COLLECTORS, ops=["mean", "norm"], alert=ALERT).set_monitor(model, optimizer)
    train(model, optimizer, steps=21, micro_batches=2, factor=lambda *place: 30 if place == (20, 1) else 1)

    assert find_earliest(["-d", str(tmp_path), "-k", "1000"]) == 0

    found = list(json.loads((tmp_path / "anomaly_analyse.json").read_text()).values())
    assert (found[0]["tag_name"], found[0]["step"], found[0]["micro_step"]) == ("0:.input:1/rank0/actv", 20, 1)
    phases = list(dict.fromkeys(anomaly["tag_name"].rpartition("/")[2] for anomaly in found))
    assert phases[0] == "actv" and phases.index("acc_grad") < phases.index("post_grad")
    assert find_earliest(["-d", str(tmp_path), "-s", "[1, 2]"]) == 0 and "no alert" in capsys.readouterr().out

    trainer_mon(tmp_path, wg_distribution=True, alert=ALERT).set_monitor(model, optimizer)
    assert len(json.loads((tmp_path / "anomaly_detected/rank0/anomaly.json.1").read_text())) == len(found)


@pytest.mark.parametrize("text", [None, "{", '{"a": {"rank": 0}}'])
def test_absent_or_damaged_anomalies_are_refused(tmp_path, text):
    if text:
        (tmp_path / "anomaly.json").write_text(text)

    assert find_earliest(["-d", str(tmp_path)]) == 2


def test_tables_become_tensorboard_curves(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, optimizer = build()
    trainer_mon(tmp_path, **COLLECTORS, targets={"last": {}}).set_monitor(model, optimizer)
    train(model, optimizer)

    output = csv2tensorboard_by_step(tmp_path, data_type_list=["actv", "grad_reduced"])

    points = events.EventAccumulator(str(output / "rank0/actv")).Reload().Scalars("vp0:last.input:micro0/norm")
    written = [float(row["norm"]) for row in rows(tmp_path, "actv") if row["name"] == "last.input"]
    assert [point.value for point in points] == pytest.approx(written)
    assert sorted(path.name for path in (output / "rank0").iterdir()) == ["actv", "grad_reduced"]
    with pytest.raises(UserError, match="no table"):
        csv2tensorboard_by_step(tmp_path, "Feb30_00-00-00", "Feb30_00-00-01")
