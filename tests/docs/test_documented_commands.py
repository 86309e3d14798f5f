"""Each command that the docs or a `--help` show is run, in a folder that holds what they name."""

import glob
import json
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import ascend_builder as ascend
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from command import run
from faulty_kernels import Faulty
from profiles import ascend_trace, gpu_trace, kernel_details, save
from safetensors.torch import save_file
from torch import nn

import msprobe.pytorch
from msprobe.cli.parsers import EXAMPLES
from msprobe.cli.shell.command_table import COMMANDS
from msprobe.pytorch import PrecisionDebugger

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "configs/README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def documented():
    blocks = (block for page in PAGES for block in re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL))
    lines = [
        line for block in blocks for line in re.findall(r"(?:^|^\$ |&& )(msprobe [^:#&>\n]*)", block, re.MULTILINE)
    ]
    for program, words in EXAMPLES.items():
        lead = "msprobe parse " if program in COMMANDS else "msprobe " if program.startswith("msaccucmp") else ""
        dump = " -d npu_dump" if program in ("list", "search", "show") else ""
        lines.append(f"{lead}{program} {words.partition('>')[0]}{dump}")
    return sorted({line.strip() for line in lines} - {"msprobe parse"})


def train(side):
    torch.manual_seed(0)
    model, turns = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(32, 32), nn.Tanh()))), iter(range(9))
    with PrecisionDebugger(task="tensor", level="mix", dump_path=f"{side}_dump").start(model, rank_id=0):
        corrupt = Faulty("addmm", lambda result: next(turns) == 3 and result[:, -1].zero_())
        with corrupt if side == "npu" else nullcontext():
            model(torch.randn(8, 32)).sum().backward()
    PrecisionDebugger.close()
    PrecisionDebugger(task="grad_probe", dump_path=f"{side}_gradients", level="L1").monitor(model[0])
    torch.optim.SGD(model.parameters(), 0.1).step()
    PrecisionDebugger.close()
    shutil.copytree(f"{side}_dump", f"{side}_ranks")
    shutil.copytree(f"{side}_dump/step0/rank0", f"{side}_ranks/step0/rank1")


def monitor_training(side):
    model = nn.Linear(4, 4)
    with msprobe.pytorch.monitor(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), f"{side}_run"):
        model(torch.ones(4)).sum().backward()
        optimizer.step()


def write_tensors():
    x = np.linspace(0, 1, 240, dtype="f4").reshape(2, 3, 4, 10)
    for name in ("x", "target", "bench", "npu_tensors/x", "gpu_tensors/x", f"ground_truth/mul.0.{ascend.TIME}"):
        Path(name).parent.mkdir(exist_ok=True)
        np.save(f"{name}.npy", x)
    save_file({"x": torch.tensor(x)}, "npu.safetensors")
    torch.save({"x": torch.tensor(x)}, "gpu.pt")
    save_file({"fc.weight": torch.tensor(x)}, "converted.safetensors")
    torch.save({"module.fc.weight": torch.tensor(x)}, "original.pt")
    ascend.write_dump(Path("device_dumps", ascend.dump_name("Mul", "mul")), [ascend.on_device(x, "NC1HWC0")])
    ascend.write_graph(Path("graph.json"), [ascend.node("mul", "Mul", outputs=[{"origin_format": "NCHW"}])])


def write_profiles():
    calls = [(["aten::mm"], {"MatMul1": 30})]
    save(Path("npu_profile/trace_view.json"), ascend_trace(calls))
    save(Path("gpu.trace.json"), gpu_trace(calls))
    save(Path("kernel_details.csv"), kernel_details([(1, "Add1", "Add", "AI_CORE", 0, 1)]))
    save(Path("JOB1/Framework.host.vm.task_desc_info.0.slice_0"), "Default/Cast-op1 32 7 2\n")
    save(Path("JOB1/Framework.host.vm.graph_desc_info.0.slice_0"), "op_name:Default/Cast-op1 op_type:Cast\n")


def write_setups():
    for side, pack, rate in (("npu", "cmp.zip", 1e-4), ("gpu", "bench.zip", 2e-4)):
        Path(f"train_{side}.sh").write_text(f"torchrun train.py --lr {rate}")
        Path(f"{side}.log").write_text(str({"actor_rollout_ref": {"lr": rate}}))
        run("config_check", "-d", f"train_{side}.sh", "-o", pack)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("stage"))
        for side in ("npu", "gpu"):
            train(side)
            monitor_training(side)
        shutil.copytree("gpu_dump", "control_dump")
        write_tensors()
        write_profiles()
        write_setups()
        shutil.copytree(CHECKOUT / "configs", "configs")
        shutil.copy("configs/policy.yaml", ".")
        shutil.copy("configs/tensor.json", "config.json")
        shutil.copy("npu_dump/step0/rank0/dump.json", ".")
        Path("input.json").write_text(json.dumps({"npu_path": "npu_dump", "bench_path": "gpu_dump"}))
        Path("merge.yaml").write_text("api: [Functional.linear]\ncompare_index: [MaxAbsErr]\n")
        run("compare", "npu_ranks", "gpu_ranks", "-o", "results")
        run("compare", "-tp", "npu_dump", "-gp", "gpu_dump", "-o", ".")
        run("run_ut", "-api_info", "npu_dump", "-d", "cpu", "-o", "npu")
        shutil.copytree("npu", "gpu")
        run("demo", "-o", "out")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", documented())
def test_a_documented_command_runs(stage, tmp_path, monkeypatch, line):
    monkeypatch.chdir(shutil.copytree(stage, tmp_path / "stage"))
    if " init " in line:
        Path("config.json").unlink()
    if "overflow " in line:
        record = np.frombuffer(bytes(256) + np.array([1, 3, 1, 0, 16, 32], "<u8").tobytes().ljust(1792, b"\0"), "u1")
        ascend.write_dump(Path("device_dumps", ascend.dump_name("Opdebug", "Node_OpDebug")), [record])
    typed = re.sub(r"-d 0( 1)?", "-d cpu", line).replace("-n 8", "-n 2").replace("--rank 3", "--rank 0")
    if line.startswith("msprobe record"):
        assert_records(typed)
        return
    words = [found for word in shlex.split(typed)[1:] for found in (glob.glob(word) if "*" in word else [word])]
    with nullcontext() if "--scheduler" not in words else cluster():
        ran = run(*words)

    judges = re.search("compare|gate|run_ut|config diff", line)
    assert ran.status in ((0, 1) if judges else (0,)) and ran.stdout, ran.stdout + ran.stderr


def assert_records(line):
    """With one process in place of the documented command, whose launchers have tests of their own."""
    options = shlex.split(line.partition(" -- ")[0])[1:]
    shutil.rmtree(dump := options[options.index("-o") + 1], ignore_errors=True)
    script = "import torch; model = torch.nn.Linear(2, 2); [model(torch.ones(2)) for _ in range(12)]"
    files, count = "step*/*/dump.json", 2
    if "monitor" in options:
        script, files, count = f"{script}; torch.optim.SGD(model.parameters(), 1).step()", "rank0/*.steps", 1
    ran = run(*options, "--", sys.executable, "-c", script)

    assert ran.status == 0 and len(list(Path(dump).glob(files))) == count, ran.stderr


def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    return distributed.LocalCluster(
        n_workers=1, scheduler_kwargs={"scheduler_file": "scheduler.json"}, protocol="tcp", **options
    )


@pytest.mark.slow
def without_figures(text):
    return re.sub(r"[0-9.]+e-[0-9]+", "", text)


@pytest.mark.slow
def test_the_tutorial_shows_what_the_commands_say(stage, tmp_path):
    ran = run("compare", stage / "npu_dump", stage / "gpu_dump", "-o", tmp_path, "--replay")

    page = (CHECKOUT / "docs/tutorial.md").read_text()
    said = [line for line in ran.stdout.splitlines() if re.match(r"Verdict|Rows|Suspect| +(bad|replay)", line)]
    assert len(said) == 5 and all(without_figures(line)[:100] in without_figures(page) for line in said)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md", "dump-format.md"])
def test_the_paths_in_pages_about_the_code_exist(name):
    paths = re.findall(r"`([a-z][\w/]*(?:/|\.py|\.c))`", (CHECKOUT / "docs" / name).read_text())

    missing = [path for path in paths if not ((CHECKOUT / path).exists() or (CHECKOUT / "msprobe" / path).exists())]
    assert paths and not missing
