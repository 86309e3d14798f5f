import math

import pytest

from msprobe.report.tensorboard_events import write_scalar_events

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_tensorboard_reads_the_curves_back(tmp_path):
    write_scalar_events(tmp_path / "run", [("loss", 0, 2.5), ("norm", 0, 1.0), ("loss", 7, math.inf)])

    read = events.EventAccumulator(str(tmp_path / "run")).Reload()

    assert [(point.step, point.value) for point in read.Scalars("loss")] == [(0, 2.5), (7, math.inf)]
    assert read.Tags()["scalars"] == ["loss", "norm"]
