"""The fused kernel for summaries, without a GPU: run by Triton's interpreter, and compiled for two kinds of GPU."""

import importlib.util

import pytest
from recordings import run_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")]

INTERPRETED = """
import math, numpy, torch
from msprobe.pytorch.record.device import fused
from msprobe.pytorch.record.host_statistics import statistics_on_host

assert all(fused.works(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.float16))
fused._MAX_PROGRAMS = 2  # so that a program takes several blocks
torch.manual_seed(0)
x = torch.randn(3, 7, 50, 101)
odd = x.masked_fill(x > 2, math.inf).masked_fill(x < -2, -math.inf).masked_fill(x.abs() < 0.1, -1e9)
views = [x, x.permute(3, 1, 0, 2), x[:, ::2, 1:], x[:1].expand(2, -1, -1, -1), x.flatten()[::2], -x.abs() - 1, odd]
for tensor in (*views, x.masked_fill(x > 3, math.nan), x * 1e-30):
    result = torch.empty(fused.RESULT_SIZE, dtype=torch.float64)
    fused.launch(tensor, result)
    found, expected = fused.read(result, tensor.numel(), tensor.dtype), statistics_on_host(tensor.contiguous())
    assert (found[4:9], found.sample) == (expected[4:9], expected.sample)
    for a, b in zip(*([each[:4], *each[9:11], *(each.low or ())] for each in (found, expected)), strict=True):
        numpy.testing.assert_allclose(a, b, rtol=1e-9)
"""

COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from msprobe.pytorch.record.device.triton_kernels import join_parts, sum_blocks

pointers = dict(tensor="*bf16", signs="*i8", weights="*i16", sample_offsets="*i64", parts="*fp64", result="*fp64")
forms = [(sum_blocks, {"IS_FLAT": True}, 90), (sum_blocks, {"IS_FLAT": False}, 80), (join_parts, {}, 90)]
for kernel, constants, generation in forms:
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", generation, 32), {"num_warps": 8}).asm["cubin"]
"""


def test_it_gives_the_numbers_of_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    ran = run_script(tmp_path, INTERPRETED)

    assert ran.returncode == 0, ran.stderr


def test_it_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    ran = run_script(tmp_path, COMPILED)

    assert ran.returncode == 0, ran.stderr
