"""Four gloo processes record once, and each test looks at what one kind of parallelism left in their dumps."""

import json
import os

import numpy as np
import pytest
import torch
from recordings import Recording, run_script, since

pytestmark = [pytest.mark.slow, since("2.6")]

SCRIPT = """
import multiprocessing, os, sys, types
from datetime import timedelta
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from msprobe.pytorch import PrecisionDebugger


def record(name, model, work, level="L0", **settings):
    with PrecisionDebugger(dump_path=name, level=level, **settings).start(model):
        result = work()
    PrecisionDebugger.close()
    return result


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), nn.Linear(4, 4))


def train(model):
    loss = model(torch.arange(8.0).view(2, 4)).square().sum()
    loss.backward()
    tensors = [loss, *(getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters() if p.grad is not None)]
    return [tensor.tolist() for tensor in tensors]


def placements(mesh):
    whole, look = torch.arange(35.0).view(5, 7), nn.Identity()
    tensors = [
        distribute_tensor(whole, mesh, [Shard(0), Shard(1)]),
        distribute_tensor(whole, mesh, [Shard(0), Shard(0)]),
        distribute_tensor(whole[:1], mesh, [Replicate(), Shard(0)]),
        DTensor.from_local(whole, mesh, [Partial("avg"), Partial()]),
        DTensor.from_local(whole, mesh, [Replicate(), Partial("max")]),
        DTensor.from_local(whole[:4], mesh["tp"], [_StridedShard(0, split_factor=2)]),
    ]
    record("placements", look, lambda: list(map(look, tensors)))
    record("sliced", look, lambda: look(tensors[0]), config_path="slice.json")


def tensor_parallel(mesh):
    plan = lambda: {"0.0": ColwiseParallel(), "0.2": RowwiseParallel()}
    for level in ("L0", "mix"):
        model, bare = (parallelize_module(network(), mesh["tp"], plan()) for _ in range(2))
        assert record(f"tp_{level}", model, lambda: train(model), level) == train(bare)
    model = fully_shard(parallelize_module(network(), mesh["tp"], plan()), mesh=mesh["replicas"])
    look = nn.Identity()
    record("fsdp_tp", [model, look], lambda: (look(model[0][0].weight), train(model)))


def data_parallel(mesh):
    wrapped = nn.parallel.DistributedDataParallel(network(), process_group=mesh.get_group("replicas"))
    record("ddp", wrapped, lambda: train(wrapped))
    record("inside_ddp", wrapped.module, lambda: train(wrapped), "L1")
    model = fully_shard(network(), mesh=mesh)
    record("hsdp", model, lambda: train(model))
    model = FullyShardedDataParallel(network(), mesh.get_group("replicas"), device_id=torch.device("cpu"))
    record("fsdp", model, lambda: train(model))


def pipeline(mesh):
    own, group = mesh.get_local_rank("tp"), mesh.get_group("tp")
    chunks = [network(), network()]
    stages = [PipelineStage(chunk, own + 2 * v, 4, torch.device("cpu"), group=group) for v, chunk in enumerate(chunks)]
    schedule, x = ScheduleInterleaved1F1B(stages, 2, loss_fn=nn.functional.mse_loss), torch.ones(2, 4)
    record("pipeline", chunks, lambda: schedule.step(target=x) if own else schedule.step(x))


def libraries(mesh):
    # Neither library can be installed beside the tests. These have the functions that msprobe calls.
    def not_initialized():
        raise AssertionError("the group is not initialized")

    chunks = [network(), network()]
    chunks[0][0].vp_stage, chunks[1][0].vp_stage = 0, 1
    sys.modules["megatron.core.parallel_state"] = types.SimpleNamespace(
        get_tensor_model_parallel_group=lambda: mesh.get_group("tp"),
        get_expert_tensor_parallel_group=lambda: mesh.get_group("tp"),
        get_pipeline_model_parallel_group=lambda: mesh.get_group("replicas"),
        get_context_parallel_group=not_initialized,
    )
    record("megatron", chunks, lambda: train(chunks[0]))
    del sys.modules["megatron.core.parallel_state"]
    chunks[0].pg_collection = types.SimpleNamespace(cp=mesh.get_group("tp"), expt_dp=dist.group.WORLD, ep=None)
    record("own_groups", chunks[0], lambda: train(chunks[0]))
    sys.modules["vllm.distributed.parallel_state"] = types.SimpleNamespace(
        get_tp_group=lambda: types.SimpleNamespace(ranks=[0, 1, 2, 3]), get_pp_group=not_initialized
    )
    record("vllm", chunks[1], lambda: train(chunks[1]))


def run(rank):
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=4, timeout=timedelta(seconds=100))
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "tp"))
    for part in (placements, tensor_parallel, data_parallel, pipeline, libraries):
        part(mesh)
    dist.barrier()


processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(4)]
[process.start() for process in processes]
[process.join() for process in processes]
sys.exit(any(process.exitcode for process in processes))
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """Returns the recording of one part of the script, by its name and rank."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "slice.json").write_text(json.dumps({"statistics": {"slice": [{"dim": 0, "begin": 0, "end": 1}]}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        ran = run_script(folder, SCRIPT)
    assert ran.returncode == 0, ran.stderr
    assert "The recording has stopped" not in ran.stderr + ran.stdout
    return lambda name, rank: Recording(folder / name, rank=f"rank{rank}")


def inputs(recording):
    return [call["input_args"][0] for name, call in recording.data.items() if ".Identity." in name]


def named_groups(recording):
    return {group["name"]: group["ranks"] for group in recording.read("layout.json")["groups"] if group["name"]}


@pytest.mark.parametrize("rank", range(4))
def test_a_shard_lies_where_its_placement_says(dumps, rank):
    recording, whole = dumps("placements", rank), np.arange(35.0).reshape(5, 7)

    for leaf in inputs(recording)[:2]:
        (row, column), (rows, columns) = leaf["placement"]["start"], leaf["shape"]
        assert leaf["placement"]["whole_shape"] == [5, 7]
        expected = whole[row : row + rows, column : column + columns].sum(1)
        assert recording.row_sums(leaf)[:, 0].tolist() == expected.tolist()


def test_an_empty_shard_lies_at_the_end(dumps):
    leaf = inputs(dumps("placements", 3))[2]

    assert (leaf["shape"], leaf["placement"]) == ([0, 7], {"whole_shape": [1, 7], "start": [1, 0]})


def test_a_term_names_the_ranks_of_the_other_terms(dumps):
    leaf = inputs(dumps("placements", 1))[3]

    assert leaf["placement"] == {"whole_shape": [5, 7], "start": [0, 0], "averaged_over": [1, 3], "summed_over": [0, 1]}
    assert leaf["device_mesh"] == [[0, 1], [2, 3]]
    assert leaf["placements"] == [{"Partial": {"reduce_op": "avg"}}, {"Partial": {"reduce_op": "sum"}}]


def test_a_part_that_is_no_box_and_no_term_has_only_the_whole_shape(dumps):
    found = [leaf["placement"] for leaf in inputs(dumps("placements", 1))[4:]]

    assert found == [{"whole_shape": [5, 7]}, {"whole_shape": [8, 7]}]


def test_a_slice_has_no_placement(dumps):
    (leaf,) = inputs(dumps("sliced", 0))

    assert not {"placement", "placements", "row_sums"} & set(leaf)


@pytest.mark.parametrize("rank", range(4))
def test_fsdp_shards_a_tensor_parallel_shard_into_boxes(dumps, rank):
    recording = dumps("fsdp_tp", rank)
    torch.manual_seed(0)
    whole = torch.nn.Linear(4, 8).weight.detach()

    (leaf,) = inputs(recording)

    start = leaf["placement"]["start"][0]
    np.testing.assert_allclose(recording.row_sums(leaf)[:, 0], whole[start : start + 2].sum(1), atol=1e-6)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_the_result_of_a_functional_collective_has_its_values(dumps, level):
    """The script has checked that the loss and the gradients are those of a run without the recorder."""
    first, second = (dumps(f"tp_{level}", rank) for rank in (0, 1))

    terms = [each.row_sums(each.data["Module.0.2.Linear.forward.0"]["output"][0]) for each in (first, second)]
    reduced = first.row_sums(first.data["Module.0.Sequential.forward.0"]["output"][0])

    np.testing.assert_allclose(reduced[:, :2], sum(terms)[:, :2], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("placements", {"replicas": [1, 3], "tp": [2, 3]}),
        ("fsdp_tp", {"dp": [1, 3], "tp": [2, 3]}),
        ("ddp", {"dp": [1, 3]}),
        ("inside_ddp", {"dp": [1, 3]}),
        ("fsdp", {"dp": [1, 3]}),
        ("hsdp", {"dp": [0, 1, 2, 3], "replicas": [1, 3], "tp": [2, 3]}),
        ("pipeline", {"pp": [2, 3]}),
        ("megatron", {"tp": [2, 3], "etp": [2, 3], "pp": [1, 3]}),
        ("own_groups", {"cp": [2, 3], "edp": [0, 1, 2, 3]}),
        ("vllm", {"tp": [0, 1, 2, 3]}),
    ],
)
def test_groups_are_named_by_what_uses_them(dumps, name, expected):
    assert named_groups(dumps(name, 3)) == expected


def test_the_other_groups_of_a_rank_have_no_names(dumps):
    layout = dumps("ddp", 2).read("layout.json")

    assert (layout["rank"], layout["world_size"]) == (2, 4)
    assert sorted(group["ranks"] for group in layout["groups"] if not group["name"]) == [[0, 1, 2, 3], [2, 3]]


def test_a_wrapper_has_the_argument_names_of_its_model(dumps):
    (only,) = dumps("ddp", 0).read("layout.json")["passes"]

    assert only["record"]["argument_names"] == ["input"]


def test_parameters_have_their_local_shapes(dumps):
    assert dumps("fsdp_tp", 0).read("layout.json")["parameters"]["0.0.0.weight"] == {"shape": [2, 4]}


@pytest.mark.parametrize("name", ["pipeline", "megatron"])
def test_each_chunk_has_its_global_stage(dumps, name):
    stages = [dumps(name, rank).read("layout.json")["stages"] for rank in (0, 3)]

    assert stages == [{"0.": 0, "1.": 2}, {"0.": 1, "1.": 3}]


def test_the_optimizers_shard_of_a_gradient_has_row_sums_and_a_placement(dumps):
    (leaf,) = dumps("hsdp", 3).data["Optimizer.1.Linear.parameters_grad.0"]["weight"]

    assert (leaf["row_sums"][1], leaf["placement"]) == (1, {"whole_shape": [4, 4], "start": [2, 0]})


def test_a_pipeline_has_one_pass_for_each_chunk_and_micro_batch(dumps):
    passes = dumps("pipeline", 0).read("layout.json")["passes"]

    assert sorted(each["model"] for each in passes) == ["0.", "0.", "1.", "1."]
