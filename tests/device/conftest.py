"""These tests run under `--device`, which makes new tensors on an accelerator."""

import pytest
import torch


@pytest.fixture
def backend():
    """`torch.cuda` or `torch.npu`."""
    return getattr(torch, torch.empty(0).device.type)


@pytest.fixture
def stand_in(request):
    """The stand-in device, with its counts at zero."""
    if request.config.getoption("--device") != "stand-in":
        pytest.skip("only the stand-in counts launches, and refuses kernels on request")
    import stand_in_device

    stand_in_device.launches.clear()
    yield stand_in_device
    stand_in_device.refusals.clear()


@pytest.fixture
def capture(backend):
    """Captures `work()` into a new graph, after a warm-up on a side stream. Returns the graph and the result."""

    def capture(work, warm_up=True):
        if warm_up:
            backend.synchronize()
            with backend.stream(backend.Stream()):
                work()
            backend.synchronize()
        graph = (getattr(backend, "NPUGraph", None) or backend.CUDAGraph)()
        with backend.graph(graph):
            return graph, work()

    return capture
