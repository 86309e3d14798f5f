import json
import math
import statistics as stats

import numpy as np
import pytest
import torch
from command import compare, run
from networks import ResNet, Transformer
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.core.statistics import sketch
from msprobe.core.statistics.kernel import KERNEL
from msprobe.core.statistics.numpy_sketch import statistics_of_array
from msprobe.pytorch.record import host_statistics
from msprobe.pytorch.record.device import reduction

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.bool]


def by_operators(tensor):
    return reduction.read_sums(reduction.launch_sums(tensor), tensor.numel())


def in_c(tensor):
    return host_statistics.statistics_of_scan(host_statistics.scan_on_host(tensor), tensor)


def in_numpy(tensor):
    return statistics_of_array((tensor.float() if tensor.dtype is torch.bfloat16 else tensor).flatten().numpy(), None)


WAYS = [by_operators, in_numpy, *([in_c] if KERNEL == "C" else [])]


def weighted_by_definition(tensor):
    values, index, weights = tensor.double().numpy(), np.arange(tensor.numel()), np.reshape(sketch.weights(), (2, -1))
    block, place = np.divmod(index, sketch.PERIOD)
    outer = np.array(sketch.signs())[sketch.PERIOD + (block * 31 + index % 31) % sketch.PERIOD]
    return (weights[:, place + block % sketch.ROWS] * outer * values).sum(1)


def by_definition(tensor, is_kept=lambda values: np.isfinite(values) & (values > -9000)):
    values, index = tensor.double().numpy(), np.arange(tensor.numel())
    inner, outer = np.array(sketch.signs()).reshape(2, -1)
    signs = inner[index % sketch.PERIOD] * outer[(index // sketch.PERIOD * 31 + index % 31) % sketch.PERIOD]
    return np.bincount(index % 31, np.where(is_kept(values), values, 0) * signs)


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [(way, dtype) for way in WAYS for dtype in DTYPES if way is not by_operators or reduction.can_reduce(dtype)],
)
@pytest.mark.parametrize("count", [1, 30, 32, 249, sketch.PERIOD, 3 * sketch.PERIOD + 5])
def test_each_way_gives_the_defined_sketch_and_statistics(profile, dtype, count):
    tensor = (torch.randn(count, generator=torch.Generator().manual_seed(count)) * 20).to(dtype)
    found, wide = profile(tensor), tensor.double()

    assert (found.max, found.min) == (wide.max(), wide.min())
    assert found.buckets == pytest.approx(by_definition(tensor), abs=1e-6 * wide.norm().item())
    assert found.weighted == pytest.approx(weighted_by_definition(tensor), abs=1e-3 * wide.norm().item())
    if dtype.is_floating_point:
        assert (found.mean, found.norm) == pytest.approx((wide.mean().item(), wide.norm().item()), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("profile", WAYS[1:])
@pytest.mark.parametrize("dtype", DTYPES[:4])
def test_nan_infinities_and_masks_are_counted_and_left_out(profile, dtype):
    odd = [math.nan] * 5000 + [math.inf] * 2 + [-math.inf] * 3 + [torch.finfo(dtype).min, -1e4]
    tensor = torch.tensor([*odd, 1.0, 2.0], dtype=dtype)
    found = profile(tensor)

    assert found[4:8] == (5000, 2, 3, 2) and math.isnan(found.max) and math.isnan(found.min)
    assert found.buckets == pytest.approx(by_definition(tensor))
    assert found.lowest == 1 and found.low.places == pytest.approx(by_definition(tensor < -9000))
    assert found.low.values == pytest.approx(by_definition(tensor, lambda values: abs(values + 1e4) < 100))
    assert found.low.half_lowest == pytest.approx(by_definition(tensor, lambda values: values == -65504))


def test_the_signs_never_change():
    assert (
        sketch.encode(by_operators(torch.arange(100.0)).buckets[:6], wide=False)
        == "000078c200007842000080400000024300004ac30000f8c2"
    )


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, -1e4, 1e20])
def test_operators_give_no_statistics_that_would_be_wrong(odd):
    assert by_operators(torch.tensor([1.0, odd, 2.0])) is None
    assert by_operators(torch.tensor([1e-25, -1e-25])) is None


@pytest.mark.slow
def test_operators_follow_the_signs_and_weights_past_their_period():
    tensor = torch.ones(sketch.PERIOD * (sketch.ROWS + 90) + 1000, dtype=torch.int8)

    found, expected = by_operators(tensor), WAYS[-1](tensor)
    assert [*found.buckets, *found.weighted] == [*expected.buckets, *expected.weighted]


def test_nothing_is_read_from_the_device_while_sums_are_launched():
    assert reduction.launch_sums(torch.empty(100_000, device="meta")).is_meta  # any read of a meta tensor raises


@pytest.mark.slow
@pytest.mark.parametrize("error", ["noise", "offset", "one column", "swap"])
def test_the_distance_of_sketches_estimates_that_of_tensors(error):
    ratios = []
    for seed in range(30):
        torch.manual_seed(seed)
        bench = torch.randn(50 + 37 * seed, 128, dtype=torch.float64)
        target = {
            "noise": bench + 1e-3 * torch.randn_like(bench),
            "offset": bench + 1e-3,
            "one column": bench * (torch.arange(128) != seed),
            "swap": bench.flip(0),
        }[error]
        ratios.append(math.dist(in_numpy(target).buckets, in_numpy(bench).buckets) / (target - bench).norm().item())

    assert stats.mean(ratios) == pytest.approx(1, abs=0.2) and stats.stdev(ratios) < 0.25


class Rounding(TorchDispatchMode):
    """Another device: it sums products in another order, and may have one bad kernel call."""

    def __init__(self, fault=None, at=0):
        super().__init__()
        self.fault, self.countdown = fault, at

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*args, **kwargs or {})
        result = func(*args[:-2], args[-2].flip(1), args[-1].flip(0))
        self.countdown -= 1
        return self.fault(result) if self.fault and self.countdown == -1 else result


@pytest.fixture(params=["in C", "in NumPy"])
def sides(request, record, monkeypatch):
    def record_both(build, device, **settings):
        roots = []
        for name, mode in (("bench", torch.device("cpu")), ("target", device)):
            torch.manual_seed(0)
            model = build()
            if name == "target" and request.param == "in NumPy":  # as without a compiler
                monkeypatch.setattr(host_statistics, "_CODES", {})

            def work(model=model, mode=mode):
                with mode:
                    model().loss.backward()

            roots.append(record(work, model, name, **settings).root)
        return roots[::-1]

    return record_both


@pytest.mark.slow
@pytest.mark.parametrize("build", [Transformer, ResNet])
def test_rounding_raises_no_alarm(sides, tmp_path, build):
    ran = compare(tmp_path, *sides(build, Rounding()))

    assert ran.summary["verdict"] == "pass", ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("at", "culprit"), [(2, "Functional.linear.2.forward"), (12, "Functional.linear.7.backward")])
def test_a_fault_that_changes_no_statistic_is_named(sides, tmp_path, task, at, culprit):
    ran = compare(tmp_path, *sides(Transformer, Rounding(lambda result: result.flip(0), at), task=task))

    assert ran.summary["findings"][0]["call"] == culprit


def test_one_more_nan_is_seen_among_others(record, tmp_path):
    sides = [record(torch.tensor([math.nan, second, 1.0]).abs, name=str(second)).root for second in (math.nan, 1.0)]

    assert compare(tmp_path, *sides).summary["findings"][0]["kind"] == "overflow or NaN"


def test_settings_that_differ_open_the_report(record, tmp_path, monkeypatch):
    bench = record(torch.ones(2).sin, name="bench").root
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    target = record(torch.ones(2).sin, name="target").root
    setting = 'HCCL_DETERMINISTIC is "true" against not set'

    ran = compare(tmp_path, target, bench)

    assert (ran.stdout.splitlines()[2], ran.summary["settings"]) == (f"Settings   {setting}", [setting])
    assert run("config", "diff", target, bench)[:2] == (1, f"environment.{setting}\n")


def test_a_later_format_is_refused_by_name(record, tmp_path):
    path = record(torch.ones(2).sin).folder / "dump.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3'))

    assert "upgrade msprobe" in compare(tmp_path, path, path).stderr


def test_the_originals_gradient_of_a_last_node_is_not_held_against_ours(record, tmp_path):
    linear = torch.nn.Linear(2, 3)
    ours = record(lambda: linear(torch.ones(1, 4, 2, requires_grad=True)).sum().backward())
    call = ours.data["Functional.linear.0.backward"]
    data = ours.data | {"Functional.linear.0.backward": {"input": call["input"], "output": call["input"]}}
    (tmp_path / "theirs.json").write_text(json.dumps({"task": "statistics", "framework": "pytorch", "data": data}))

    for pair in ((ours.folder / "dump.json", tmp_path / "theirs.json"), (tmp_path / "theirs.json", ours.folder)):
        summary = compare(tmp_path, *pair).summary
        assert summary["verdict"] == "pass" and "recorded by mindstudio-probe" in " ".join(summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_adams_step_on_a_gradient_of_pure_rounding_is_no_fault(configure, tmp_path, task):
    for name, device in (("bench", torch.device("cpu")), ("target", Rounding())):
        torch.manual_seed(0)
        debugger, model = configure(task, name=name), Transformer()  # the bias of its keys cancels in the softmax
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            with debugger.start(model), device:
                model().loss.backward()
            optimizer.step(), optimizer.zero_grad(), debugger.step()

    summary = compare(tmp_path, tmp_path / "target", tmp_path / "bench").summary
    assert (summary["findings"], summary["verdict"]) == ([], "pass")
