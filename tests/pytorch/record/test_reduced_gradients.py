"""Three gloo processes record all the runs once, and each test looks at some of them."""

import pytest
import torch
from recordings import Recording, run_script, since

import msprobe
from msprobe.diagnosis.nonfinite.search_dump import find_anomalies

pytestmark = [pytest.mark.slow, since("2.6"), pytest.mark.host_only("the ranks run on gloo")]

SCRIPT = """
import contextlib
import torch, torch.distributed as dist
from layouts.processes import run_on_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from msprobe.pytorch import PrecisionDebugger


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh()).to(dtype)


def normal(seed):
    return torch.randn(6, 12, generator=torch.Generator().manual_seed(seed))


def train(name, model, x, level="L0", task="statistics", sign=1, clip=None):
    with PrecisionDebugger(dump_path=name, level=level, task=task).start(model):
        (sign * model(x).square().mean()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
    PrecisionDebugger.close()


def replicated(send=None, dtype=torch.float32):
    def reduce(_, bucket):
        total = send(bucket.buffer()) / 3
        return dist.all_reduce(total, async_op=True).get_future().then(lambda _: total.float())

    model = nn.parallel.DistributedDataParallel(network(dtype))
    if send:
        model.register_comm_hook(None, reduce)
    return model


def scale_gradient(module, factor):
    module.register_full_backward_hook(lambda _, given, __: (given[0] * factor,))


def run_data_parallel(rank):
    x = normal(rank)
    train("ddp", replicated(), x)
    train("missing", replicated(lambda g: g * (rank != 1)), x)
    train("missing_mix", replicated(lambda g: g * (rank != 1)), x, "mix", clip=0.01)
    train("summed", replicated(lambda g: g * 3), x)
    train("narrow", replicated(torch.Tensor.bfloat16), x)
    train("narrow_noisy", replicated(torch.Tensor.bfloat16), x * (1 + 2e-7))
    train("unreduced", network_without_reduction(), x)
    for name, factor in (("clipped", 1.0), ("backward", 2.0), ("nan", torch.nan)):
        model = replicated()
        scale_gradient(model.module[1], factor if rank == 2 else 1.0)
        train(name, model, x, clip=0.01)
        model.zero_grad()
        train(f"{name}_mix", model, x, "mix", clip=0.01)
    for name, factor in (("cancelling", 1), ("cancelling_noisy", 1 + 2e-7 * (rank == 2))):
        train(name, replicated(), (normal(0) + 1e-4 * x) * factor, "mix", sign=(1, 1, -2)[rank], clip=1e-7)
    for name, drifted in (("drifted", 0), ("half", None), ("slight", 2)):
        dtype = torch.float32 if name == "drifted" else torch.bfloat16
        model = replicated(dtype=dtype)
        model.module[2].weight.data *= 1.01 if rank == drifted else 1
        train(name, model, x.to(dtype))


def network_without_reduction():
    model = replicated()
    model.require_backward_grad_sync = False
    return model


def run_sharded(rank, mesh):
    train("whole", replicated(), normal(rank), task="tensor")
    for keeps in (False, True):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=keeps)
        train(f"fsdp1_{keeps}", model, normal(rank), task="tensor")
    train("fully_shard", fully_shard(network(), mesh=mesh), normal(rank), task="tensor")


def run_tensor_parallel(rank, mesh):
    for level in ("L0", "L1"):
        for name, factor in (("dtensor", 1.0), ("kernel", 1.1)):
            model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
            model[1].forward = lambda x, factor=factor: torch.tanh(x) * torch.tensor(factor if rank == 2 else 1.0)
            train(f"{name}_{level}", model, normal(0), level)


def run_pipeline(rank):
    model = network()
    schedule = ScheduleGPipe(PipelineStage(model, rank, 3, torch.device("cpu")), 3, nn.functional.mse_loss)
    for name in ("first", "second"):
        model.zero_grad()
        with PrecisionDebugger(dump_path=name, level="mix").start(model):
            schedule.step(*[normal(0)][rank:], target=normal(1) if rank == 2 else None)
        PrecisionDebugger.close()


def run(rank):
    mesh = dist.init_device_mesh("cpu", (3,))
    run_data_parallel(rank)
    run_sharded(rank, mesh)
    run_tensor_parallel(rank, mesh)
    run_pipeline(rank)


run_on_ranks(3, run)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reduced")
    done = run_script(folder, SCRIPT)
    assert done.returncode == 0, done.stderr
    return folder


def findings(folder, target, bench):
    return msprobe.compare(folder / target, folder / bench, jobs=1).findings


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("missing", "the share of rank 1 is missing"),
        ("summed", "a sum over 3 ranks for a mean"),
        ("narrow", "narrow dtype on the wire"),
        ("unreduced", "so it was not reduced"),
        ("unreduced", "the bench's ranks 0-2 hold one and the same tensor, and the target's do not"),
    ],
)
def test_a_wrong_reduction_is_one_finding_that_says_what_went_wrong(folder, run, words):
    (finding,) = findings(folder, run, "ddp")

    assert finding.call.startswith("Optimizer.module.")
    assert words in finding.message


def test_the_calls_that_clip_a_wrong_sum_are_not_blamed_for_it(folder):
    (finding,) = findings(folder, "missing_mix", "clipped_mix")

    assert finding.call.startswith("Optimizer.module.")
    assert "the share of rank 1 is missing" in finding.message


@pytest.mark.parametrize("run", ["cancelling", "narrow"])
def test_rounding_is_no_fault_where_the_ranks_cancel_or_both_sides_have_a_narrow_wire(folder, run):
    assert not findings(folder, f"{run}_noisy", run)


@pytest.mark.parametrize("level", ["", "_mix"])
@pytest.mark.parametrize("run", ["backward", "nan"])
def test_a_fault_in_one_rank_s_backward_is_the_only_finding(folder, run, level):
    found = findings(folder, run + level, "clipped" + level)

    assert [(each.rank, "Optimizer" in each.call) for each in found] == [(2, False)]


def test_overflow_check_names_the_rank_that_sent_the_nan(folder):
    assert [anomaly.file.rank for anomaly in find_anomalies(folder / "nan").anomalies] == [2]


@pytest.mark.parametrize(("target", "bench", "rank"), [("drifted", "ddp", 0), ("slight", "half", 2)])
def test_a_drifted_replica_is_named(folder, target, bench, rank):
    (finding,) = findings(folder, target, bench)

    assert (finding.rank, finding.row) == (rank, "Module.module.2.Linear.forward.0.parameters.weight")
    assert f"a drifted replica on rank {rank}" in finding.message


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_fault_that_dtensor_s_collectives_spread_is_laid_on_its_own_rank(folder, level):
    assert {finding.rank for finding in findings(folder, f"kernel_{level}", f"dtensor_{level}")} == {2}


@pytest.mark.parametrize("run", ["fsdp1_False", "fsdp1_True", "fully_shard"])
def test_the_shards_of_all_ranks_make_up_each_gradient(folder, run):
    whole, ranks = (
        Recording(folder / "whole", rank="rank0"),
        [Recording(folder / run, rank=f"rank{n}") for n in range(3)],
    )
    for call, slot in ((f"{path}.Linear.parameters_grad.0", slot) for path in (0, 2) for slot in ("weight", "bias")):
        expected = whole.tensor(f"Optimizer.module.{call}.{slot}")
        name = f"Optimizer.{'' if run == 'fully_shard' else '_fsdp_wrapped_module.'}{call}"
        joined = torch.full_like(expected, torch.nan)
        for rank in (rank for rank in ranks if slot in rank.data.get(name, ())):
            place, part = rank.data[name][slot][0]["placement"], rank.tensor(f"{name}.{slot}")
            assert place["whole_shape"] == list(expected.shape)
            within, start = (joined, place["start"][0]) if "start" in place else (joined.view(-1), place["flat_start"])
            within[start : start + len(part)] = part
        torch.testing.assert_close(joined, expected)


def test_the_dry_run_of_a_pipeline_is_no_part_of_its_first_step(folder):
    for rank in range(3):
        first, second = (Recording(folder / name, rank=f"rank{rank}") for name in ("first", "second"))
        assert first.names == second.names
        assert len(first.read("layout.json")["passes"]) == 3
    assert not findings(folder, "first", "second")
