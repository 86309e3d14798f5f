"""A run with a `GradScaler` against one with another loss scale, or with none."""

import pytest

torch = pytest.importorskip("torch")

from recordings import since  # noqa: E402
from torch import nn  # noqa: E402

import msprobe  # noqa: E402


def record(configure, name, task, scale, stops_after, is_faulty=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10))
    if is_faulty:
        model[1].register_full_backward_hook(lambda _, given, __: (given[0] * 1.5,))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    debugger = configure(task, name=name)
    debugger.start(model)
    with torch.autocast("cpu", torch.float16, enabled=scale > 1):
        loss = nn.functional.cross_entropy(model(torch.randn(16, 32)), torch.randint(10, (16,)))
    scaler.scale(loss).backward()
    if stops_after != "backward":
        scaler.unscale_(optimizer)
    if stops_after == "update":
        scaler.step(optimizer)
    debugger.stop()
    debugger.step()


@pytest.mark.parametrize(
    ("task", "bench_scale", "stops_after"),
    [("statistics", 1, "backward"), ("tensor", 1, "unscaling"), ("statistics", 64, "update")],
)
@since("2.4")
def test_the_scales_are_taken_off_and_hide_no_fault(configure, tmp_path, task, bench_scale, stops_after):
    record(configure, "bench", task, bench_scale, stops_after)
    record(configure, "clean", task, 1024, stops_after)
    record(configure, "faulty", task, 1024, stops_after, is_faulty=True)

    clean, faulty = (msprobe.compare(tmp_path / name, tmp_path / "bench") for name in ("clean", "faulty"))

    assert (clean.verdict, clean.findings) == ("pass", [])
    assert "a loss scale of 1024" in clean.layouts[0]
    assert faulty.findings[0].call == "Module.1.GELU.backward.0"
