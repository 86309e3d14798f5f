"""`compare_models` with the target on the accelerator, and the bench and the inputs on the CPU."""

import pytest
import torch
from torch import nn

from msprobe.pytorch import compare_models


def make_model(device, dtype):
    torch.manual_seed(0)
    with torch.device("cpu"):
        model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(14, 16))
    return model.to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_are_moved_and_a_fault_on_the_device_is_named(dtype):
    device = torch.empty(0).device
    target, bench = make_model(device, dtype), make_model("cpu", torch.float32)
    x = torch.randn(8, 4, 16, device="cpu")

    clean = compare_models(target, bench, x, msprobe_backward=True)
    target[3].register_forward_hook(lambda module, args, output: output * 1.02)
    faulty = compare_models(target, bench, x, msprobe_backward=True)

    assert clean.verdict == "pass", clean
    assert [(each.call, each.kind) for each in faulty.findings] == [("Module.3.Linear.forward.0", "constant scale")]
    assert not target[1].running_mean.cpu().any()
