"""mindstudio-probe's five standards of precision: which applies to an API, their columns and their thresholds."""

from enum import Enum
from typing import NamedTuple

from msprobe.operators.table import bare_name

NAME, STATUS, MESSAGE = "API Name", "Status", "Message"
BENCH_DTYPE, DEVICE_DTYPE, SHAPE = "Bench Dtype", "DEVICE Dtype", "Shape"
COSINE, MAX_ABS = "余弦相似度", "最大绝对误差"
SHARES = {0.01: "双百指标", 0.001: "双千指标", 0.0001: "双万指标"}  # of the elements within that relative error
UNEQUAL, BALANCE, RMSE, SMALL = "二进制一致错误率", "误差均衡性", "均方根误差", "小值域错误占比"
MAX_RELATIVE, MEAN_RELATIVE = "相对误差最大值", "相对误差平均值"
NONFINITE_RATE, RELATIVE_RATE, ABSOLUTE_RATE = "inf/nan错误率", "相对误差错误率", "绝对误差错误率"
ULP_MAX, ULP_MEAN, ULP_SHARE = "ULP误差最大值", "ULP误差平均值", "ULP误差大于阈值占比"
DETAIL_COLUMNS = (
    *(NAME, BENCH_DTYPE, DEVICE_DTYPE, SHAPE, COSINE, MAX_ABS, *SHARES.values(), UNEQUAL, BALANCE, RMSE, SMALL),
    *(MAX_RELATIVE, MEAN_RELATIVE, NONFINITE_RATE, RELATIVE_RATE, ABSOLUTE_RATE, ULP_MAX, ULP_MEAN, ULP_SHARE),
    *(STATUS, MESSAGE),
)
MEASURES = DETAIL_COLUMNS[4:-2]
RESULT_COLUMNS = ("API name", "Forward Test Success", "Backward Test Success", MESSAGE)


class Thresholds(NamedTuple):
    small: float  # values up to this are judged by their absolute error
    absolute: float
    relative: float
    max_ulp: int  # an element is off if its error exceeds this many units in the last place
    ulp_share: float  # a result passes if less than this share of its elements is off,
    ulp_mean: float  # or if its mean error is below this
    ratio_floor: float  # in a ratio of the NPU's error to the GPU's, the GPU's counts as at least this


THRESHOLDS = {
    "torch.float16": Thresholds(2**-10, 2**-16, 2**-10, 1, 0.001, 0, 2**-11),
    "torch.bfloat16": Thresholds(2**-10, 1e-16, 2**-8, 1, 0.001, 0, 2**-8),
    "torch.float32": Thresholds(2**-20, 2**-30, 2**-20, 32, 0.05, 64, 2**-14),
}
MAX_RATIOS = {SMALL: 2, RMSE: 2, MAX_RELATIVE: 10, MEAN_RELATIVE: 2, BALANCE: 2}  # of the NPU's error to the GPU's
MIN_THOUSANDTH_SHARE = 0.999


class Standard(Enum):
    BINARY = "二进制一致法"
    ABSOLUTE = "绝对阈值法"
    ULP = "ULP误差比对法"
    THOUSANDTH = "双千指标法"
    BENCHMARK = "标杆比对法"


_APIS = {
    Standard.BINARY: """abs absolute neg negative sign ceil floor round relu maximum minimum sort topk gather select pad
        tile reshape flatten transpose broadcastto tril triu fill maskedfill onehot histc maxpool3d typeas""",
    Standard.ABSOLUTE: """add iadd radd sub isub rsub mul imul rmul div idiv divide truediv itruediv reciprocal rsqrt
        square leakyrelu prelu""",
    Standard.ULP: "matmul mm bmm mv addmm addbmm baddbmm linear bilinear chainmatmul sparsemm",
    Standard.THOUSANDTH: "conv1d conv2d",
}
_STANDARDS = {name: standard for standard, names in _APIS.items() for name in names.split()}


def standard_of(operator: str, dtype: str) -> Standard | None:
    """Return the standard that judges a result, or None for float64 and complex numbers, which none covers."""
    if dtype in THRESHOLDS:
        return _STANDARDS.get(bare_name(operator), Standard.BENCHMARK)
    return None if "float" in dtype or "complex" in dtype else Standard.BINARY
