"""Collectives inside `_coalescing_manager`, which only run when its block ends."""

import os

import pytest
from recordings import Recording, run_script, since

pytestmark = [pytest.mark.slow, since("2.3")]

SCRIPT = """
import os, sys
import torch, torch.distributed as dist
from torch.distributed import all_gather_into_tensor
from torch.distributed.distributed_c10d import _coalescing_manager
from msprobe.pytorch import PrecisionDebugger

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
group = dist.new_group([0, 1])
with PrecisionDebugger(dump_path="dump").start():
    buckets = [torch.full((4,), rank + size) for size in (1.0, 10.0)]
    with _coalescing_manager(group, async_ops=True) as handle:
        for bucket in buckets:
            dist.all_reduce(bucket, group=group, async_op=True)
    whole = torch.full((8,), float("nan"))
    with _coalescing_manager():
        all_gather_into_tensor(whole, torch.full((4,), rank + 5.0))
    handle.wait()
    whole.tanh()
dist.barrier()
dist.destroy_process_group()
"""


def test_their_results_are_read_once_the_data_has_arrived(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    for process in [run_script(tmp_path, SCRIPT, rank, wait=False) for rank in (0, 1)]:
        errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors

    recording = Recording(tmp_path / "dump", rank="rank0")
    extremes = {
        name.removeprefix("Distributed."): (record["output"][0]["Min"], record["output"][0]["Max"])
        for name, record in recording.data.items()
        if name.startswith("Distributed.")
    }
    assert extremes == {
        "all_gather_into_tensor.0.forward": (5, 6),
        "all_reduce.0.forward": (3, 3),
        "all_reduce.1.forward": (21, 21),
    }
    assert not {"incomplete", "omitted"} & set(recording.header) and recording.names[-1] == "Tensor.tanh.0.forward"
