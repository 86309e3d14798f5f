"""The values of all 256 codes of the 8-bit floats that ml_dtypes lacks, or has only in recent versions."""

import math

import numpy as np

# Ascend's HiFloat8: the prefix after the sign says how many bits the exponent has. The rest is the mantissa.
_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_SPECIAL = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}


def _magnitude(bits: str) -> float:
    prefix = next(filter(bits.startswith, _EXPONENT_BITS), None)
    if prefix is None:
        return 2.0 ** (int(bits, 2) - 23)
    end = len(prefix) + _EXPONENT_BITS[prefix]
    field, mantissa = bits[len(prefix) : end], bits[end:]
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return math.ldexp(int("1" + mantissa, 2), exponent - len(mantissa))


def _hifloat8(code: int) -> float:
    return _SPECIAL.get(code, (-1) ** (code >> 7) * _magnitude(f"{code & 0x7F:07b}"))


def _unsigned_e5m3(code: int) -> float:
    exponent, mantissa = divmod(code, 8)
    return math.nan if code == 0xFF else math.ldexp(mantissa + 8 * bool(exponent), max(exponent, 1) - 18)


VALUES = {
    name: np.array([value_of(code) for code in range(256)], np.float32)
    for name, value_of in (("hifloat8", _hifloat8), ("float8_e5m3fnu", _unsigned_e5m3))
}
