"""Replaying the fused operators of an NPU. The kernels are those of `fused_kernels.py`, on the CPU."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from command import run
from recordings import Recording, run_script, since

import msprobe

pytestmark = pytest.mark.slow

DIFFERENTIABLE = ("npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_fusion_attention", "npu_moe_token_unpermute")
OPERATORS = (
    *DIFFERENTIABLE,
    "npu_dynamic_quant",
    "npu_moe_gating_top_k_softmax",
    "npu_add_rms_norm",
    "npu_grouped_matmul",
)
FAULTS = [*OPERATORS, *(f"{name}_backward" for name in DIFFERENTIABLE)]
SCRIPT = f"""
    import os, torch
    import fused_kernels as npu
    from msprobe.pytorch import PrecisionDebugger

    def work(dtype):
        torch.manual_seed(0)
        q, k, v, cos, sin, arriving = torch.randn(6, 2, 2, 24, 16).to(dtype)
        gamma, mask = torch.randn(16).to(dtype), torch.ones(24, 24).triu(1).bool()
        logits = torch.randint(6, (64, 8)).to(dtype)  # with many ties
        mask[0] = True  # this query sees nothing, so its result may be anything
        q, k, v, gamma = (tensor.clone().requires_grad_() for tensor in (q, k, v, gamma))
        arriving[:, :, 0] = 0
        npu.npu_rms_norm(q, gamma)[0].backward(arriving)
        npu.npu_swiglu(q).backward(arriving[..., :8])
        npu.npu_rotary_mul(q, cos, sin).backward(arriving)
        npu.npu_fusion_attention(q, k, v, 2, "BNSD", atten_mask=mask, scale=0.25)[0].backward(arriving)
        npu.npu_moe_token_unpermute(q[0, 0], torch.randperm(24), k[0, 0, :12, :2]).backward(arriving[0, 0, :12])
        npu.npu_add_rms_norm(cos, sin, gamma.detach())
        groups = torch.tensor([5, 20])  # the last four rows belong to none
        npu.npu_grouped_matmul([cos[0, 0]], [sin[0, :, :16]], group_list=groups, split_item=2, group_type=0)
        npu.npu_dynamic_quant(cos)
        npu.npu_moe_gating_top_k_softmax(logits, k=2)

    for name in ["right", "statistics", *{FAULTS}]:
        os.environ["FAULTY_KERNEL"] = name
        task = "statistics" if name == "statistics" else "tensor"
        with PrecisionDebugger(task=task, level="L1", dump_path=name).start():
            for dtype in (torch.float32, torch.bfloat16):
                work(dtype)
        PrecisionDebugger.close()
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    ran = run_script(folder, SCRIPT)
    assert ran.returncode == 0, ran.stderr
    return folder


@pytest.fixture
def with_kernels(tmp_path, monkeypatch):
    """Gives each new process a `torch_npu` whose operators run on the CPU."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch_npu.py").write_text((Path(__file__).parents[2] / "fused_kernels.py").read_text())
    monkeypatch.syspath_prepend(tmp_path / "site")  # workers take this process's path
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def run_ut(dump, out, device="cpu"):
    """Return the exit status, and the status of each fused call's forward and backward."""
    ran = run("run_ut", "-api_info", dump, "-d", device, "-o", out)
    with next(out.glob("*_result_*.csv")).open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file) if row[0].startswith("NPU.")]
    phases = {f"{row[0]}.{phase}": row[n] for row in rows for n, phase in ((1, "forward"), (2, "backward"))}
    return ran.status, {name: status for name, status in phases.items() if status.strip()}


def check(dump):
    from msprobe.pytorch.replay.check_call import check_call
    from msprobe.replay.outcomes import ReplayOptions
    from msprobe.replay.recorded_calls import read_calls

    calls = [call for call in read_calls(Recording(dump).folder / "dump.json")[1] if call.operator.startswith("NPU.")]
    checks = {call.name: check_call(call, ReplayOptions(("cpu",))) for call in calls}
    return {f"{name}.{phase.value}": own for name, phases in checks.items() for phase, own in phases.items()}


def test_without_the_kernels_the_recorded_results_are_judged(dumps, tmp_path):
    status, phases = run_ut(dumps / "right", tmp_path)

    assert (status, set(phases.values()), len(phases)) == (0, {"pass"}, 2 * len(FAULTS))
    assert "its recorded result was checked" in next(tmp_path.glob("*_details_*.csv")).read_text()
    assert {own.status for own in check(dumps / "statistics").values()} == {"SKIP"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_recorded_result_fails_its_operator_and_no_other(dumps, fault):
    operator, phase = fault.removesuffix("_backward"), "backward" if fault.endswith("_backward") else "forward"

    wrong = {name for name, own in check(dumps / fault).items() if own.status != "pass"}

    assert wrong >= {f"NPU.{operator}.{number}.{phase}" for number in (0, 1)}
    assert all(name.startswith(f"NPU.{operator}.") for name in wrong)
    assert phase == "forward" or len(wrong) == 2


def test_with_the_kernels_they_run_again_also_on_made_up_inputs(dumps, tmp_path, with_kernels, monkeypatch):
    monkeypatch.setenv("FAULTY_KERNEL", "npu_fusion_attention_backward")

    status, phases = run_ut(dumps / "statistics", tmp_path / "out")

    with_indices = {name for name in phases if "grouped" in name or "unpermute" in name}
    assert {phases[name] for name in with_indices} == {"SKIP"}
    wrong = {name: status for name, status in phases.items() if status != "pass" and name not in with_indices}
    assert (status, wrong) == (1, {f"NPU.npu_fusion_attention.{number}.backward": "error" for number in (0, 1)})


def test_a_replay_of_one_dump_names_the_fused_operator(dumps):
    assert msprobe.compare(dumps / "npu_swiglu", replay=True).findings[0].call == "NPU.npu_swiglu.0.forward"


@pytest.mark.parametrize("fault", ["npu_fusion_attention", "npu_fusion_attention_backward", "npu_dynamic_quant"])
def test_a_script_fails_while_the_fused_kernel_is_wrong(dumps, tmp_path, with_kernels, monkeypatch, fault):
    call = f"NPU.{fault.removesuffix('_backward')}.1.{'backward' if fault.endswith('_backward') else 'forward'}"
    assert run("repro", dumps / "right", call, "-o", tmp_path / "repro").status == 0

    def run_repro():
        return subprocess.run([sys.executable, tmp_path / "repro/repro.py", "cpu"], capture_output=True, text=True)

    right = run_repro()
    monkeypatch.setenv("FAULTY_KERNEL", fault)
    wrong = run_repro()

    assert (right.returncode, wrong.returncode) == (0, 1), right.stdout + right.stderr
    assert "WRONG" in wrong.stdout


@since("2.10")  # for the stand-in device
def test_on_an_npu_a_fused_kernel_runs_again_and_must_not_raise(dumps, tmp_path, with_kernels, monkeypatch):
    site = tmp_path / "site/torch_npu.py"
    broken = 'LIBRARY.impl("npu_rotary_mul", lambda *_: 1 / 0, "AutogradPrivateUse1")'
    site.write_text(f"import stand_in_device\nstand_in_device.install()\n{site.read_text()}\n{broken}\n")
    monkeypatch.setenv("FAULTY_KERNEL", "npu_swiglu")

    _, phases = run_ut(dumps / "right", tmp_path / "out", "npu:0")

    assert {name.split(".")[1] for name, status in phases.items() if status != "pass"} == {
        "npu_swiglu",
        "npu_rotary_mul",
    }
    assert phases["NPU.npu_swiglu.0.forward"] == phases["NPU.npu_rotary_mul.0.forward"] == "error"
