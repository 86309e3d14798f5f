"""The numbers by which CANN, Ascend's software stack, names dtypes and memory layouts."""

from msprobe.core.errors import UserError


def _numbered(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


UNDEFINED, UINT1 = "undefined", "uint1"

# In a dump's header. Those in capitals have no published encoding.
DUMP_DTYPES = _numbered(
    """undefined float32 float16 int8 uint8 int16 uint16 int32 int64 uint32 uint64 bool float64 STRING DUAL_SUB_INT8
    DUAL_SUB_UINT8 complex64 complex128 QINT8 QINT16 QINT32 QUINT8 QUINT16 int64 STRING_REF DUAL VARIANT bfloat16
    INT4 uint1 INT2 UINT2 COMPLEX32 hifloat8 float8_e5m2 float8_e4m3fn FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3
    FLOAT4_E2M1 FLOAT4_E1M2 HIFLOAT4 HIFLOAT4_SCALE"""
)
# In nano dumps and ATB tensors.
RUNTIME_DTYPES = _numbered(
    """float32 float16 int8 int32 uint8 UNUSED int16 uint16 uint32 int64 uint64 float64 bool STRING DUAL_SUB_INT8
    DUAL_SUB_UINT8 complex64 complex128"""
) | {27: "bfloat16", 28: UNDEFINED, 30: UINT1}
LAYOUTS = _numbered(
    """NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0 FRACTAL_DECONV_TRANSPOSE
    FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT
    FILTER_HWCK LOOKUP_LOOKUPS LOOKUP_KEYS LOOKUP_VALUE LOOKUP_OUTPUT LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ
    FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G
    RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A NCL FRACTAL_Z_WINO C1HWC0
    FRACTAL_NZ_C0_16 FRACTAL_NZ_C0_32 FRACTAL_NZ_C0_2 FRACTAL_NZ_C0_4 FRACTAL_NZ_C0_8"""
) | {255: "MAX"}


def dtype_name(table: dict[int, str], code: int) -> str:
    return table.get(code, f"number {code}")


def layout_name(code: int) -> str:
    """Return the name of a layout code. Exception dumps keep the group count and the tile size in its higher bits."""
    return LAYOUTS.get(code & 0xFF, f"FORMAT_{code & 0xFF}")


def require_layout(name: object) -> None:
    if name not in LAYOUTS.values():
        raise UserError(f"there is no layout {name!r}", remedy="name one such as NCHW, NHWC, HWCN, NCDHW or ND")


def group_count(code: int) -> int:
    return code >> 8 & 0xFFFF if code > 0 else 0
