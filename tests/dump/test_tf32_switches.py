import pytest

from msprobe.dump.tf32 import tf32_kinds


@pytest.mark.parametrize(
    ("environment", "kinds"),
    [
        (None, ()),
        ({"device": "cpu: x86_64", "cudnn.allow_tf32": True}, ()),
        ({"device": "cuda: A100", "cudnn.allow_tf32": True, "cuda.matmul.allow_tf32": False}, ("conv",)),
        ({"device": "cuda: A100", "cuda.matmul.fp32_precision": "tf32"}, ("matmul",)),
        ({"device": "npu: 910B", "npu.conv.allow_hf32": True, "npu.matmul.allow_hf32": True}, ("conv", "matmul")),
    ],
)
def test_the_header_says_which_operators_may_run_in_reduced_precision(environment, kinds):
    assert tf32_kinds(environment) == kinds
