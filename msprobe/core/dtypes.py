"""The element types of tensors, under one name for all frameworks. Importing this does not import NumPy."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

Kind = Literal["bool", "int", "float", "complex"]


@dataclass(frozen=True, slots=True)
class Dtype:
    name: str
    kind: Kind
    size: int  # bytes per element
    epsilon: float = 0.0  # the step from 1 to the next value; 0 for exact types
    smallest: float = 0.0  # the step from 0 to the next value; 0 for exact types
    is_exact: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_exact", self.kind in ("bool", "int"))


FLOAT32 = Dtype("float32", "float", 4, 2.0**-23, 2.0**-149)
FLOAT64 = Dtype("float64", "float", 8, 2.0**-52, 2.0**-1074)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("bool", "bool", 1),
        *(Dtype(f"{sign}int{bits}", "int", bits // 8) for sign in ("", "u") for bits in (8, 16, 32, 64)),
        Dtype("float8_e4m3fn", "float", 1, 2.0**-3, 2.0**-9),
        Dtype("float8_e4m3fnuz", "float", 1, 2.0**-3, 2.0**-10),
        Dtype("float8_e5m2", "float", 1, 2.0**-2, 2.0**-16),
        Dtype("float8_e5m2fnuz", "float", 1, 2.0**-2, 2.0**-17),
        Dtype("float8_e8m0fnu", "float", 1, 1.0, 2.0**-127),
        Dtype("bfloat16", "float", 2, 2.0**-7, 2.0**-133),
        Dtype("float16", "float", 2, 2.0**-10, 2.0**-24),
        FLOAT32,
        FLOAT64,
        Dtype("bcomplex32", "complex", 4, 2.0**-7, 2.0**-133),
        Dtype("complex32", "complex", 4, 2.0**-10, 2.0**-24),
        Dtype("complex64", "complex", 8, FLOAT32.epsilon, FLOAT32.smallest),
        Dtype("complex128", "complex", 16, FLOAT64.epsilon, FLOAT64.smallest),
    )
}

# No array has these: their values are read as float32, and only their precision is their own.
HIFLOAT8 = Dtype("hifloat8", "float", 1, 2.0**-3, 2.0**-22)
UNSIGNED_E5M3 = Dtype("float8_e5m3fnu", "float", 1, 2.0**-3, 2.0**-17)
# What is left of a tensor that went through int8: 127 steps, up to a peak of some eight times its RMS.
DEQUANTIZED = Dtype("dequantized int8", "float", 4, 2.0**-6, FLOAT32.smallest)
_KNOWN = DTYPES | {dtype.name: dtype for dtype in (HIFLOAT8, UNSIGNED_E5M3, DEQUANTIZED)}

_ALIASES = {
    "bool_": "bool",
    # Several values packed into each element: these are held to equal bits.
    "float4_e2m1fn_x2": "uint8",
    "bits1x8": "uint8",
    "bits2x4": "uint8",
    "bits4x2": "uint8",
    "bits8": "uint8",
    "bits16": "uint16",
    # MindSpore's spellings
    "float8e4m3fn": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
}


@cache
def find_dtype(spelling: str) -> Dtype | None:
    """Return the dtype that a name such as `torch.bfloat16` or `BFloat16` means, or None if it is unknown."""
    name = spelling.rpartition(".")[2].lower()
    return _KNOWN.get(_ALIASES.get(name, name))


def coarser(first: Dtype, second: Dtype) -> Dtype:
    """Return the less precise of two dtypes."""
    return first if first.epsilon >= second.epsilon else second
