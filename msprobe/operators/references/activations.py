"""Activation functions, and dropout where it drops nothing."""

import math
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.elementwise import pointwise
from msprobe.operators.references.reference import require
from msprobe.operators.references.special import erfc, sigmoid

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_QUICK_GELU_SCALE = 1.702
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def silu(input: Array) -> Any:
    return input * sigmoid(input)


def silu_slope(input: Array) -> Any:
    return sigmoid(input) * (1 + input * sigmoid(-input))


def gelu(input: Array, approximate: str = "none") -> Any:
    return input * _gelu_gate(input, approximate)


def quick_gelu(input: Array) -> Any:
    return input * sigmoid(_QUICK_GELU_SCALE * input)


def _gelu_gate(x: Array, approximate: str) -> Array:
    require(approximate in ("none", "tanh"), f"approximate={approximate!r}")
    if approximate == "tanh":  # (1 + tanh(u)) / 2, in a form that does not cancel
        return sigmoid(2 * _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return erfc(-x / math.sqrt(2)) / 2


def _gelu_slope(input: Array, approximate: str) -> Any:
    gate = _gelu_gate(input, approximate)
    if approximate == "tanh":
        return gate + input * gate * (1 - gate) * 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * input * input)
    return gate + input * np.exp(-input * input / 2) / math.sqrt(2 * math.pi)


def _mish_slope(input: Array) -> Any:
    gate = np.tanh(np.logaddexp(0, input))
    return gate + input * sigmoid(input) * (1 - gate**2)


def _elu(input: Array, alpha: float = 1.0) -> Array:
    return np.where(input > 0, input, alpha * np.expm1(input))


def _elu_slope(input: Array, alpha: float) -> Array:
    return np.where(input > 0, 1, alpha * np.exp(input))


def _softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return np.where(input * beta > threshold, input, np.logaddexp(0, input * beta) / beta)


def _dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    require(p == 0 or not training, "dropout that drops")
    return input


REFERENCES = {
    "sigmoid": pointwise(lambda input: sigmoid(input), input=lambda result: result * (1 - result)),
    "tanh": pointwise(lambda input: np.tanh(input), input=lambda result: 1 - result**2),
    "logsigmoid": pointwise(lambda input: -np.logaddexp(0, -input), input=lambda input: sigmoid(-input)),
    "softsign": pointwise(lambda input: input / (1 + abs(input)), input=lambda input: (1 + abs(input)) ** -2),
    "tanhshrink": pointwise(lambda input: input - np.tanh(input), input=lambda input: np.tanh(input) ** 2),
    "gelu": pointwise(gelu, input=_gelu_slope),
    "tanh_gelu": pointwise(lambda input: gelu(input, "tanh"), input=lambda input: _gelu_slope(input, "tanh")),
    "quick_gelu": pointwise(quick_gelu, input=lambda input: silu_slope(_QUICK_GELU_SCALE * input)),
    "silu": pointwise(silu, input=silu_slope),
    "mish": pointwise(lambda input: input * np.tanh(np.logaddexp(0, input)), input=_mish_slope),
    "elu": pointwise(_elu, input=_elu_slope),
    "celu": pointwise(
        lambda input, alpha=1.0: alpha * _elu(input / alpha), input=lambda input, alpha: _elu_slope(input / alpha, 1)
    ),
    "selu": pointwise(
        lambda input: _SELU_SCALE * _elu(input, _SELU_ALPHA),
        input=lambda input: _SELU_SCALE * _elu_slope(input, _SELU_ALPHA),
    ),
    "softplus": pointwise(
        _softplus, input=lambda input, beta, threshold: np.where(input * beta > threshold, 1, sigmoid(input * beta))
    ),
    "relu": pointwise(lambda input: np.maximum(input, 0), input=lambda result: result > 0),
    "relu6": pointwise(lambda input: np.clip(input, 0, 6), input=lambda input: (input > 0) & (input < 6)),
    "leaky_relu": pointwise(
        lambda input, negative_slope=0.01: np.where(input > 0, input, input * negative_slope),
        input=lambda input, negative_slope: np.where(input > 0, 1, negative_slope),
    ),
    "hardtanh": pointwise(
        lambda input, min_val=-1.0, max_val=1.0: np.clip(input, min_val, max_val),
        input=lambda input, min_val, max_val: (input > min_val) & (input < max_val),
    ),
    "hardsigmoid": pointwise(lambda input: np.clip(input / 6 + 0.5, 0, 1), input=lambda input: (abs(input) < 3) / 6),
    # Versions of PyTorch differ on its slope at exactly -3 and 3, where narrow floats often land.
    "hardswish": pointwise(
        lambda input: input * np.clip(input / 6 + 0.5, 0, 1),
        input=lambda input: np.select([abs(input) == 3, input < -3, input > 3], [np.nan, 0, 1], input / 3 + 0.5),
    ),
    "threshold": pointwise(
        lambda input, threshold, value: np.where(input <= threshold, value, input),
        input=lambda input, threshold: input > threshold,
    ),
    "softshrink": pointwise(
        lambda input, lambd=0.5: input - np.clip(input, -lambd, lambd), input=lambda input, lambd: abs(input) > lambd
    ),
    "hardshrink": pointwise(
        lambda input, lambd=0.5: np.where(abs(input) <= lambd, 0, input), input=lambda input, lambd: abs(input) > lambd
    ),
    "dropout": pointwise(_dropout, input=lambda p, training: _dropout(1, p, training)),
}
