"""Two gloo processes record once, and each test looks at one part of what they left."""

import os

import pytest
import torch
from recordings import Recording, run_script, since

import msprobe

pytestmark = pytest.mark.slow

SCRIPT = """
import contextlib, os, sys
import torch, torch.distributed as dist
from faulty_kernels import Faulty
from networks import Transformer
from torch.distributed import all_reduce
from torch.distributed.fsdp import FullyShardedDataParallel
from msprobe.pytorch import PrecisionDebugger

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        dist.fsdp.fully_shard(module, mesh=mesh)
    return model


class WithInput(Transformer):
    def forward(self, _unused):
        return super().forward()


def train(wrap, debugger):
    torch.manual_seed(0)
    model = WithInput()
    model.tokens = model.tokens.roll(rank) // (rank + 1)
    model, left = wrap(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with debugger.start(model) if debugger else contextlib.nullcontext():
            loss = model(torch.ones(1)).loss
            loss.backward()
            optimizer.step()
        debugger and debugger.step()
        left += [loss, *(p.grad for p in model.parameters() if p.grad is not None), torch.get_rng_state()]
        left = [getattr(t, "_local_tensor", t).detach().clone() for t in left]
    return [t.numpy().tobytes() for t in left]


for name, wrap in {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
    "fully_shard": sharded,
}.items():
    if name != "ddp" and torch.__version__ < "2.6":  # FSDP needed an accelerator
        continue
    for level in ("L0", "L1", "mix"):
        same = train(wrap, PrecisionDebugger(dump_path=f"{name}_{level}", level=level)) == train(wrap, None)
        print(name, level, "identical" if same else "differs")
        PrecisionDebugger.close()

for name in ("sharded_bench", "sharded_faulty") if torch.__version__ >= "2.6" else ():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    for module in (model[0], model):
        dist.fsdp.fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer, debugger = torch.optim.AdamW(model.parameters(), 1e-2), PrecisionDebugger(dump_path=name, level="mix")
    torch.manual_seed(rank)
    for _ in range(3):
        with debugger.start(model), Faulty("gelu" if (name, rank) == ("sharded_faulty", 1) else None):
            torch.nn.functional.cross_entropy(model(torch.randn(4, 8)), torch.randint(4, (4,))).backward()
            optimizer.step()
        optimizer.zero_grad()
        debugger.step()
    PrecisionDebugger.close()

with PrecisionDebugger(task="tensor", dump_path="collectives"):
    mine = lambda: torch.full((2,), rank + 1.0)
    (all_reduce if torch.__version__ >= "2.13" else dist.all_reduce)(mine(), op=dist.ReduceOp.MAX)
    work = dist.all_reduce(mine(), async_op=True)
    mine().sin()
    assert isinstance(work, dist.Work) and work.wait()
    dist.all_gather([torch.empty(2), torch.empty(2)], mine())
    if torch.__version__ >= "2.6":
        dist.all_gather_into_tensor(torch.empty(4), mine())
    dist.send(mine(), 1) if rank == 0 else dist.recv(torch.empty(2), 0)
    dist.broadcast(mine() if rank == 0 else torch.empty(2), 0)
    exchange = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, torch.empty(2), 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
PrecisionDebugger.close()

for _ in range(2):
    with PrecisionDebugger("rank1.json"):
        torch.ones(1).sin()
    PrecisionDebugger.close()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "rank1.json").write_text('{"dump_path": "one_rank", "rank": [1, 5]}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        ranks = [run_script(folder, SCRIPT, rank, wait=False) for rank in range(2)]
    try:
        outputs = [rank.communicate(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    return folder, outputs


@pytest.mark.parametrize(
    "wrapper", ["ddp", *(pytest.param(name, marks=since("2.6")) for name in ("fsdp", "fully_shard"))]
)
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_parallel_training_is_bit_identical_and_whole(job, wrapper, level):
    folder, outputs = job
    recording = Recording(folder / f"{wrapper}_{level}", step=1, rank="rank1")

    assert all(f"{wrapper} {level} identical" in stdout for stdout, _ in outputs)
    assert {"incomplete", "omitted"}.isdisjoint(recording.header)
    assert {name.partition(".")[0] for name in recording.names if "parameters_grad" in name} == (
        {"Optimizer"} if level == "L1" else {"Module", "Optimizer"}
    )


def test_collectives_show_what_was_sent_and_what_arrived(job):
    recording = Recording(job[0] / "collectives", rank="rank1")

    expected = {
        "all_reduce.0.forward.output.0": [2, 2],
        "all_reduce.1.forward.input.0": [2, 2],
        "all_reduce.1.forward.output.0": [3, 3],
        "all_gather.0.forward.output.0.0": [1, 1],
        "recv.0.forward.output.0": [1, 1],
        "broadcast.0.forward.output.0": [1, 1],
        "batch_isend_irecv.0.forward.output.0.1": [1, 1],
    }
    if torch.__version__ >= "2.6":  # gloo lacked it
        expected["all_gather_into_tensor.0.forward.output.0"] = [1, 1, 2, 2]
    assert {row: recording.tensor(f"Distributed.{row}").tolist() for row in expected} == expected
    assert recording.data["Distributed.recv.0.forward"]["input_args"][0] is None
    assert recording.data["Distributed.broadcast.0.forward"]["input_args"][0] is None
    assert Recording(job[0] / "collectives", rank="rank0").data["Distributed.broadcast.0.forward"]["input_args"][0]
    assert recording.data["Distributed.all_reduce.0.forward"]["input_kwargs"]["op"]["value"] == "RedOpType.MAX"
    assert recording.names.index("Tensor.sin.0.forward") + 1 == recording.names.index(
        "Distributed.all_reduce.1.forward"
    )
    written = [recording.data[f"Distributed.{call}.forward"]["output"][0] for call in ("all_reduce.1", "recv.0")]
    assert all(leaf["source"] + ".pt" == leaf["data_name"] for leaf in written)
    assert recording.header["environment"]["world_size"] == 2


def test_only_chosen_ranks_record_and_a_second_run_goes_beside_the_first(job):
    folder, ((_, first), (_, second)) = job

    dumps = sorted(
        path.parent.relative_to(folder / "one_rank").as_posix() for path in folder.glob("one_rank/**/dump.json")
    )
    assert dumps == ["run2/step0/rank1", "step0/rank1"]
    assert '"rank" is [1, 5], and this job has ranks 0 to 1' in first
    assert "holds an earlier recording, which is kept" in second


@since("2.6")
def test_a_faulty_kernel_under_fully_shard_is_the_only_suspect_in_all_steps(job):
    findings = msprobe.compare(job[0] / "sharded_faulty", job[0] / "sharded_bench", jobs=1).findings

    assert {(finding.call, finding.rank) for finding in findings} == {("Functional.gelu.0.forward", 1)}
