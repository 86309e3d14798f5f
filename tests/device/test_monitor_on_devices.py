"""The monitor on an accelerator."""

import pytest
import torch
from watched_trainings import Run, assert_close, batch_of, make_training, train

from msprobe.core.statistics.short_sketch import INTEGER_MODULUS, PERIOD
from msprobe.pytorch import monitor
from msprobe.pytorch.monitoring.summaries import Summaries


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool], ids=str)
def test_the_device_sums_as_the_host_does(dtype):
    tensor, sums = torch.randn(3 * PERIOD, device="cpu").mul(30).to(dtype), Summaries()
    sums.add("host", tensor, 77)
    sums.add("device", tensor.to(torch.empty(0).device), 77)
    rows = [row if dtype.is_floating_point else row % INTEGER_MODULUS for row in sums.take().values()]

    assert_close(*rows, 1e-6)


def test_a_step_waits_once_and_launches_about_one_kernel_for_each_tensor(tmp_path, stand_in):
    def count_third_step():
        train(model, optimizer, range(2))
        stand_in.launches.clear()
        train(model, optimizer, [2])
        return stand_in.launches.copy()

    model, optimizer = make_training(torch.optim.SGD, momentum=0.5)
    alone = count_third_step()
    with monitor(model, optimizer, tmp_path):
        added = count_third_step() - alone

    assert added["to_host"] + added["_local_scalar_dense"] + added["synchronize"] == 1 and not added["to_device"]
    assert added.total() <= len(Run(tmp_path).channels) + 12


def test_nothing_is_launched_into_a_captured_graph(tmp_path, capture):
    model, optimizer = make_training(torch.optim.SGD)
    batch = batch_of(0)
    with monitor(model, optimizer, tmp_path):
        capture(lambda: model(batch))
        train(model, optimizer, [0])
        capture(optimizer.step, warm_up=False)
    description = Run(tmp_path).description

    assert "captured graph" in description.omissions[0] and "captured graph" in description.failure
    assert Run(tmp_path).block.passes.tolist() == [2]  # the warm-up, and the step's own
