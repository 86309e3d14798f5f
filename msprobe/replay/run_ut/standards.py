"""The original's five standards of precision: which holds for an API, and the columns that each is judged by."""

from enum import Enum

from msprobe.operators.table import bare_name

NAME, BENCH_DTYPE, DEVICE_DTYPE, SHAPE, STATUS, MESSAGE = (
    "API Name",
    "Bench Dtype",
    "DEVICE Dtype",
    "Shape",
    "Status",
    "Message",
)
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
JUDGED_DTYPES = ("torch.float16", "torch.bfloat16", "torch.float32")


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
    """None for float64 and complex numbers, which no standard covers."""
    if dtype in JUDGED_DTYPES:
        return _STANDARDS.get(bare_name(operator), Standard.BENCHMARK)
    return None if "float" in dtype or "complex" in dtype else Standard.BINARY
