"""`msprobe record` on whole scripts: the run stays the same, a planted fault is named, and a clean twin passes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from command import MSPROBE, compare
from recordings import Recording, since

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")


def results(folder, command, dump=None, *options):
    """Run a command, recorded if there is a `dump`, and return the lines in which it gives its results."""
    search_path = os.pathsep.join(filter(None, (str(SCRIPTS.parents[1]), os.environ.get("PYTHONPATH"))))
    variables = {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # that store would listen on every address
    lead = [*MSPROBE, "record", *options, "-o", dump, "--"] if dump else []
    done = subprocess.run(
        [*lead, *command], cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    lines = sorted(line for line in done.stdout.splitlines() if line.startswith("RESULT"))
    assert done.returncode == 0 and lines, done.stdout + done.stderr
    return lines


def torchrun(*words):
    """The command for two ranks. They meet through a file, since a free port can be taken before torchrun binds it."""
    store = ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--local-addr", "127.0.0.1"]
    script = SCRIPTS / "data_parallel.py"
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *store, script, *words]


def places(dump):
    return sorted(path.parent.relative_to(dump).as_posix() for path in dump.glob("step*/*/dump.json"))


def calls_of(recording, prefix):
    return [name for name in recording.names if name.startswith(prefix)]


def test_a_trainer_with_accumulation(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    command = [sys.executable, SCRIPTS / "trainer.py"]
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes", "1", command[1]]

    bare = results(tmp_path, command)
    assert results(tmp_path, command, "bench") == bare
    assert results(tmp_path, accelerate, "twin") == bare
    assert results(tmp_path, [*command, "faulty"], "target") != bare

    assert sorted(os.listdir(tmp_path / "bench")) == ["before_training", "step0", "step1"]
    for step in (0, 1):  # three batches each, and none of an evaluation
        recording = Recording(tmp_path / "bench", step)
        assert len(calls_of(recording, "Module.lm_head.Linear.forward")) == 3
        assert len(calls_of(recording, "Module.lm_head.Linear.backward")) == 3
    assert compare(tmp_path, tmp_path / "twin", tmp_path / "bench").summary["verdict"] == "pass"
    faulty = compare(tmp_path, tmp_path / "target", tmp_path / "bench")
    assert (faulty.status, faulty.summary["findings"][0]["call"]) == (1, "Functional.silu.0.forward")


def test_two_ranks_under_torchrun(tmp_path):
    bare = results(tmp_path, torchrun())
    assert results(tmp_path, torchrun(), "bench") == results(tmp_path, torchrun(), "twin") == bare
    assert results(tmp_path, torchrun("faulty"), "target") != bare

    assert places(tmp_path / "bench") == ["step0/rank0", "step0/rank1", "step1/rank0", "step1/rank1"]
    assert len(calls_of(Recording(tmp_path / "bench", 1, "rank1"), "Module.0.Linear.forward")) == 2
    assert compare(tmp_path, tmp_path / "twin", tmp_path / "bench").summary["verdict"] == "pass"
    faulty = compare(tmp_path, tmp_path / "target", tmp_path / "bench")
    first = faulty.summary["findings"][0]
    assert (faulty.status, first["call"], first["rank"], first["step"]) == (1, "Functional.gelu.0.forward", 1, 0)


@since("2.6")
def test_a_sharded_model_has_the_names_of_the_bare_one(tmp_path):
    options = ["--level", "L0", "--rank", "1", "--step", "2"]
    assert results(tmp_path, torchrun("fsdp"), "dump", *options) == results(tmp_path, torchrun("fsdp"))

    assert places(tmp_path / "dump") == ["step2/rank1"]
    forward = [name for name in Recording(tmp_path / "dump", 2).names if name.endswith(".forward.1")]
    modules = ["0.Linear", "1.GELU", "2.Dropout", "3.Linear", "root.Sequential"]
    assert forward == [f"Module.{module}.forward.1" for module in modules]


def test_each_token_of_generate_is_a_step(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, SCRIPTS / "generate.py"]

    bare = results(tmp_path, command)
    assert results(tmp_path, command, "bench", "--step", "all") == bare
    assert results(tmp_path, command, "twin", "--step", "all") == bare

    steps = [Recording(tmp_path / "bench", step) for step in range(len(places(tmp_path / "bench")))]
    embeddings = [step.data["Module.model.embed_tokens.Embedding.forward.0"]["output"][0] for step in steps]
    assert [embedding["shape"][1] for embedding in embeddings] == [5, 1, 1, 1]
    assert all("Torch.multinomial.0.forward" in step.names for step in steps)
    assert compare(tmp_path, tmp_path / "twin", tmp_path / "bench").summary["verdict"] == "pass"
