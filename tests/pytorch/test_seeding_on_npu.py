"""`seed_all` beside stand-ins for `torch_npu` and MindSpeed, each in a process of its own."""

import pytest
from recordings import Recording, run_script

pytestmark = pytest.mark.slow

MINDSPEED = """
import torch

def npu_fusion_attention(query, *, scale=1.0, keep_prob=1.0):
    return torch.from_numpy(query.numpy() * keep_prob)
"""
LAYER_NORM = "def npu_dropout_add_layer_norm(x0, residual, weight, bias, dropout_p, epsilon):\n    return dropout_p\n"


def test_seed_all_loads_torch_npu_and_seeds_its_devices(tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        "import torch, types\nseeds = []\ntorch.utils.rename_privateuse1_backend('npu')\n"
        "npu = types.SimpleNamespace(manual_seed_all=seeds.append, is_available=bool, _is_in_bad_fork=bool)\n"
        "torch._register_device_module('npu', npu)\n"
    )
    script = """
        import os
        from msprobe.pytorch import seed_all
        seed_all(7)
        import torch_npu
        print(torch_npu.seeds, os.environ["HCCL_DETERMINISTIC"])
    """

    assert run_script(tmp_path, script).stdout == "[7] True\n"


def test_a_torch_npu_that_cannot_be_loaded_gives_a_warning(tmp_path):
    (tmp_path / "torch_npu.py").write_text("import libhccl_is_missing")

    ran = run_script(tmp_path, "from msprobe.pytorch import seed_all; seed_all()")

    assert ran.returncode == 0 and "torch_npu is installed, but cannot be imported" in ran.stderr


def test_rm_dropout_reaches_fused_operators_however_they_are_called(tmp_path):
    (tmp_path / "torch_npu.py").write_text("from fused_kernels import *")
    (tmp_path / "mindspeed/ops").mkdir(parents=True)
    (tmp_path / "mindspeed/ops/fusion_attention_v2.py").write_text(MINDSPEED)
    (tmp_path / "mindspeed/ops/dropout_add_layer_norm.py").write_text(LAYER_NORM)
    script = """
        import torch, torch_npu
        from mindspeed.ops.fusion_attention_v2 import npu_fusion_attention as of_mindspeed
        from torch_npu import npu_fusion_attention
        from msprobe.pytorch import PrecisionDebugger, seed_all

        x = torch.randn(1, 2, 16, 8)
        given, table = (x, x, x, 2, "BNSD"), {npu_fusion_attention: "found"}
        whole = npu_fusion_attention(*given)[0]
        seed_all(rm_dropout=True)
        from mindspeed.ops.dropout_add_layer_norm import npu_dropout_add_layer_norm

        def keep_all():
            return [
                npu_fusion_attention(*given, keep_prob=0.5)[0].equal(whole),
                torch_npu.npu_fusion_attention(*given, None, None, None, 1.0, 0.5)[0].equal(whole),
                torch.ops.npu.npu_fusion_attention.default(*given, keep_prob=0.5)[0].equal(whole),
                torch_npu.npu_dropout(x, 0.5).equal(x),
                of_mindspeed(x, keep_prob=0.5).equal(x),
                npu_dropout_add_layer_norm(x, x, x, x, 0.5, 1e-5) == 0,
            ]

        assert all(keep_all()), keep_all()
        assert torch_npu.npu_power(x, 2.0).equal(x**2) and table[npu_fusion_attention] == "found"
        with PrecisionDebugger(dump_path="dump", level="L1").start():
            assert all(keep_all())
        seed_all()
        assert not any(keep_all()), keep_all()
    """

    ran = run_script(tmp_path, script)

    assert ran.returncode == 0, ran.stderr
    recording = Recording(tmp_path / "dump")
    first, second, third = (recording.data[f"NPU.npu_fusion_attention.{n}.forward"] for n in range(3))
    rates = first["input_kwargs"]["keep_prob"], second["input_args"][9], third["input_kwargs"]["keep_prob"]
    assert [rate["value"] for rate in rates] == [1, 1, 1]
    of_mindspeed = recording.data["MindSpeed.npu_fusion_attention.0.forward"]["input_kwargs"]["keep_prob"]
    assert of_mindspeed["value"] == 1
