"""`msprobe compare` on the folders of the two monitors."""

import pytest
import torch
from monitored import COLLECTORS, MONITORS, build, monitor_v2, train, trainer_mon
from recordings import since
from resaving import FORMS, save_again
from torch import nn

import msprobe
from msprobe.core.errors import UserError
from msprobe.pytorch import monitor


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def monitored(folder, how="v1", fault=None, steps=6, **config):
    """Return the folder of a training, in whose step 4 `fault` doubles a batch, an output or a gradient."""
    model, optimizer = build()
    now = []

    def factor(place):
        return 2 if fault == place and now[-1] == 4 else 1

    model.left.register_forward_hook(lambda *call: call[2] * factor("left"))
    model.right.weight.register_hook(lambda gradient: gradient * factor("right"))
    if how == "v2":
        (watcher := monitor_v2(folder, monitors=MONITORS, step_count_per_record=4)).start(model, optimizer)
    elif how == "sketches":
        (watcher := monitor(model, optimizer, folder)).start()
    else:
        model = Wrapper(model) if how == "wrapped" else model
        watcher = trainer_mon(folder, **COLLECTORS | {"step_count_per_record": 4} | config)
        watcher.set_monitor(model, optimizer)
    train(model, optimizer, steps, micro_batches=2, factor=lambda step, _: now.append(step) or factor("input"))
    watcher.stop()
    return folder / "out" if how == "v2" else folder


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return monitored(tmp_path_factory.mktemp("bench"))


def first_finding(result):
    return next(((finding.step, finding.call, finding.row) for finding in result.findings), None)


@pytest.mark.parametrize("how", ["v1", "v2", "wrapped", "sketches"])
def test_equal_runs_of_any_monitor_have_no_finding_and_the_check_says_that_it_is_weak(tmp_path, bench, how):
    result = msprobe.compare(monitored(tmp_path, how), bench)

    assert (result.verdict, first_finding(result)) == ("warning", None) and "weak check" in str(result)


@pytest.mark.parametrize("how", ["v1", "v2"])
@pytest.mark.parametrize("fault", ["input", "left", "right"])
def test_a_fault_is_found_at_its_step_and_place(tmp_path, how, fault):
    result = msprobe.compare(monitored(tmp_path / "target", how, fault), monitored(tmp_path / "bench", how))

    step, *place = first_finding(result)
    assert (result.verdict, step) == ("error", 4) and fault in str(place)
    assert "step before" not in result.findings[0].message


def test_other_targets_and_fewer_digits_are_no_fault(tmp_path, bench):
    result = msprobe.compare(monitored(tmp_path, targets={"last": {}, "left": {}}, ndigits=2), bench)

    assert first_finding(result) is None


def test_a_step_that_was_not_written_to_its_end_is_left_out(tmp_path, bench):
    next(monitored(tmp_path, steps=5).glob("*/param_origin_4-7.csv")).unlink()

    assert first_finding(msprobe.compare(tmp_path, bench)) is None


def test_the_latest_run_in_a_folder_counts_also_across_a_new_year(tmp_path, bench):
    next(monitored(tmp_path).glob("*-rank0-*")).rename(tmp_path / "Dec31_23-59-00-rank0-0")
    next(monitored(tmp_path / "later", fault="left").glob("*-rank0-*")).rename(tmp_path / "Jan01_00-01-00-rank0-0")

    assert first_finding(msprobe.compare(tmp_path, bench))[0] == 4
    assert first_finding(msprobe.compare(tmp_path / "Dec31_23-59-00-rank0-0", bench)) is None


def test_v2s_first_run_does_not_pass_for_its_second(tmp_path, bench):
    monitored(tmp_path, "v2")

    result = msprobe.compare(monitored(tmp_path, "v2", "left"), bench)

    assert result.verdict == "error" and "later recording" in str(result)


@pytest.mark.parametrize("form", FORMS)
def test_tables_that_a_spreadsheet_has_saved_give_the_same_finding(tmp_path, bench, form):
    for table in monitored(tmp_path, fault="left", steps=5).glob("*/*.csv"):
        save_again(table, form)

    step, *place = first_finding(msprobe.compare(tmp_path, bench))

    assert step == 4 and "left" in str(place)


@since("2.4")
def test_overflows_that_both_scalers_skip_are_no_fault(tmp_path):
    for side in ("target", "bench"):
        (model, optimizer), scaler = build(), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=1e-30)
        trainer_mon(tmp_path / side, wg_distribution=True).set_monitor(model, optimizer)
        for _ in range(3):
            scaler.scale(model(torch.ones(9, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    assert "inf" in next(tmp_path.glob("target/*/grad_reduced_0-0.csv")).read_text()
    assert msprobe.compare(tmp_path / "target", tmp_path / "bench").verdict == "warning"


def test_tables_without_norms_or_with_damage_are_refused(tmp_path, bench):
    with pytest.raises(UserError, match="holds no norms"):
        msprobe.compare(monitored(tmp_path / "max", ops=["max"], steps=1), bench)
    with next(monitored(tmp_path / "damaged", steps=1).glob("*/grad_reduced_0-3.csv")).open("a") as table:
        table.write("0,last.bias,one,1.0,[3],torch.float32\n")
    with pytest.raises(UserError, match="line 10 is damaged"):
        msprobe.compare(tmp_path / "damaged", bench)
