"""Arithmetic, functions, comparisons and copies of single elements: each a forward and its slopes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from msprobe.core.dtypes import find_dtype
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import broadcast_axes
from msprobe.operators.references.reference import Gradients, Reference, call_with, followed_by, is_tensor, require
from msprobe.operators.references.special import erf, erfc, sigmoid

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def pointwise(forward: Callable[..., Any], **slopes: Callable[..., Any]) -> Reference:
    """Make the reference of an elementwise operator, from its slope along each input. A slope may use `result`."""

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        names = [name for name in slopes if name not in arguments or is_tensor(arguments[name])]
        return {name: _apply_slope(gradient, call_with(slopes[name], arguments)) for name in names}

    return Reference(followed_by(forward, np.asarray), backward if slopes else None, broadcast_axes)


def _apply_slope(gradient: Array, slope: Any) -> Array:
    # A boolean slope selects, as PyTorch does: an infinite gradient that is cut off gives 0, and not NaN.
    return np.where(slope, gradient, 0.0) if np.result_type(slope) == np.bool_ else np.asarray(gradient * slope)


def _unary(function: Callable[..., Any], slope: Callable[..., Any] | None = None) -> Reference:
    return pointwise(lambda input: function(input), **({"input": slope} if slope else {}))


def _binary(function: Callable[..., Any], **slopes: Callable[..., Any]) -> Reference:
    return pointwise(lambda input, other: function(input, other), **slopes)


def _scaled(values: Array, factor: float) -> Array:
    return values if factor == 1 else values * factor  # so that a sum of booleans stays boolean


def _divide(input: Array, other: Array, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return np.true_divide(input, other)
    if rounding_mode == "floor":
        return np.floor_divide(input, other)
    if np.result_type(input, other).kind == "f":
        return np.trunc(np.true_divide(input, other))
    return (input - np.fmod(input, other)) // other


def _add_quotient(input: Array, tensor1: Array, tensor2: Array, value: float = 1) -> Any:
    require(is_tensor(tensor1), "the old order of arguments, with the value first")
    return input + value * tensor1 / tensor2


def _nan_to_num(input: Array, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    # By default an infinity turns into the largest number of the dtype, which is not known here.
    high, low = (math.nan if bound is None else bound for bound in (posinf, neginf))
    return np.nan_to_num(input, nan=nan or 0.0, posinf=high, neginf=low)


def _logit(input: Array, eps: float | None = None) -> Any:
    inside = input if eps is None else np.clip(input, eps, 1 - eps)
    return np.log(inside / (1 - inside))


def _cast(values: Array, *destinations: Any) -> Any:
    """Convert to the first dtype that is named, or that a tensor has. Between floats, nothing changes."""
    for destination in destinations:
        name = destination.dtype.name if isinstance(destination, np.ndarray) else destination
        if isinstance(name, str) and (dtype := find_dtype(name)):
            if dtype.kind == "bool":
                return np.not_equal(values, 0)
            return _to_integers(values) if dtype.kind == "int" else values
    return values


def _to_integers(values: Array) -> Any:
    # Each device has its own integer for an infinity. T5 casts log(0), and never uses the result.
    return np.where(np.isinf(values), np.nan, np.trunc(values)) if np.result_type(values).kind == "f" else values


def _fill_like(model: Array | None, values: Any) -> Any:
    """Spread values over the tensor that they overwrite. Without it, the result is left to be broadcast."""
    return values if model is None else np.broadcast_arrays(_cast(values, model), model)[0]


def _maximum_or_minimum(function: Callable[..., Any], wins: Callable[..., Any]) -> Reference:
    return _binary(
        function,
        input=lambda input, other: wins(input, other) + (input == other) / 2,
        other=lambda input, other: wins(other, input) + (input == other) / 2,
    )


_ARITHMETIC = {
    "add": pointwise(
        lambda input, other, alpha=1: input + _scaled(other, alpha), input=lambda: 1, other=lambda alpha: alpha
    ),
    "sub": pointwise(lambda input, other, alpha=1: input - alpha * other, input=lambda: 1, other=lambda alpha: -alpha),
    "rsub": pointwise(lambda input, other, alpha=1: other - alpha * input, input=lambda alpha: -alpha, other=lambda: 1),
    "mul": _binary(np.multiply, input=lambda other: other * 1.0, other=lambda input: input * 1.0),
    "div": pointwise(
        _divide,
        input=lambda other, rounding_mode: 0 if rounding_mode else np.true_divide(1, other),
        other=lambda input, other, rounding_mode: 0 if rounding_mode else -np.true_divide(input, other) / other,
    ),
    "pow": pointwise(
        lambda input, exponent: np.power(input, exponent),
        input=lambda input, exponent: np.where(exponent == 0, 0.0, exponent * np.power(input, exponent - 1.0)),
        exponent=lambda input, exponent, result: np.where((input == 0) & (exponent >= 0), 0.0, result * np.log(input)),
    ),
    "lerp": pointwise(
        lambda input, end, weight: input + weight * (end - input),
        input=lambda weight: 1 - weight,
        end=lambda weight: weight,
        weight=lambda input, end: end - input,
    ),
    "addcmul": pointwise(
        lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
        input=lambda: 1,
        tensor1=lambda tensor2, value: value * tensor2,
        tensor2=lambda tensor1, value: value * tensor1,
    ),
    "addcdiv": pointwise(
        _add_quotient,
        input=lambda: 1,
        tensor1=lambda tensor2, value: value / tensor2,
        tensor2=lambda tensor1, tensor2, value: -value * tensor1 / tensor2**2,
    ),
    "neg": _unary(np.negative, lambda: -1),
    "abs": _unary(np.abs, lambda input: np.sign(input)),
    "square": _unary(np.square, lambda input: 2 * input),
    "deg2rad": _unary(np.deg2rad, lambda: math.pi / 180),
    "rad2deg": _unary(np.rad2deg, lambda: 180 / math.pi),
    "clamp": pointwise(
        lambda input, min=None, max=None: np.clip(input, min, max),
        input=lambda input, min, max: np.clip(input, min, max) == input,
        min=lambda input, min, max: (input < min) & (max is None or min < max),
        max=lambda input, min, max: (input > max) | (min is not None and max < min),
    ),
    "maximum": _maximum_or_minimum(np.maximum, np.greater),
    "minimum": _maximum_or_minimum(np.minimum, np.less),
    "fmax": _binary(np.fmax),
    "fmin": _binary(np.fmin),
    "copysign": _binary(np.copysign, input=lambda input, result: np.sign(input) * np.sign(result), other=lambda: 0),
    "nan_to_num": pointwise(_nan_to_num, input=lambda input: np.isfinite(input)),
}

_FUNCTIONS = {
    "reciprocal": _unary(lambda x: 1 / x, lambda result: -(result**2)),
    "sqrt": _unary(np.sqrt, lambda result: 0.5 / result),
    "rsqrt": _unary(lambda x: 1 / np.sqrt(x), lambda result: -0.5 * result**3),
    "exp": _unary(np.exp, lambda result: result),
    "exp2": _unary(np.exp2, lambda result: result * math.log(2)),
    "expm1": _unary(np.expm1, lambda result: result + 1),
    "log": _unary(np.log, lambda input: 1 / input),
    "log2": _unary(np.log2, lambda input: 1 / (input * math.log(2))),
    "log10": _unary(np.log10, lambda input: 1 / (input * math.log(10))),
    "log1p": _unary(np.log1p, lambda input: 1 / (1 + input)),
    "logit": pointwise(
        _logit, input=lambda input, eps: np.where(np.minimum(input, 1 - input) < (eps or 0), 0, 1 / (input - input**2))
    ),
    "xlogy": _binary(
        lambda x, y: np.where(x == 0, 0.0, x * np.log(y)),
        input=lambda input, other: np.where((input == 0) & (other <= 0), 0.0, np.log(other)),
        other=lambda input, other: input / other,
    ),
    "logaddexp": _binary(
        np.logaddexp,
        input=lambda input, other: sigmoid(input - other),
        other=lambda input, other: sigmoid(other - input),
    ),
    "sin": _unary(np.sin, lambda input: np.cos(input)),
    "cos": _unary(np.cos, lambda input: -np.sin(input)),
    "tan": _unary(np.tan, lambda result: 1 + result**2),
    "asin": _unary(np.arcsin, lambda input: 1 / np.sqrt(1 - input**2)),
    "acos": _unary(np.arccos, lambda input: -1 / np.sqrt(1 - input**2)),
    "atan": _unary(np.arctan, lambda input: 1 / (1 + input**2)),
    "sinh": _unary(np.sinh, lambda input: np.cosh(input)),
    "cosh": _unary(np.cosh, lambda input: np.sinh(input)),
    "asinh": _unary(np.arcsinh, lambda input: 1 / np.sqrt(input**2 + 1)),
    "acosh": _unary(np.arccosh, lambda input: 1 / np.sqrt(input**2 - 1)),
    "atanh": _unary(np.arctanh, lambda input: 1 / (1 - input**2)),
    "atan2": _binary(
        np.arctan2,
        input=lambda input, other: other / (input**2 + other**2),
        other=lambda input, other: -input / (input**2 + other**2),
    ),
    "hypot": _binary(np.hypot, input=lambda input, result: input / result, other=lambda other, result: other / result),
    "erf": _unary(erf, lambda input: _ERF_SLOPE * np.exp(-(input**2))),
    "erfc": _unary(erfc, lambda input: -_ERF_SLOPE * np.exp(-(input**2))),
}

_STEPS = {
    "eq": _binary(np.equal),
    "ne": _binary(np.not_equal),
    "gt": _binary(np.greater),
    "ge": _binary(np.greater_equal),
    "lt": _binary(np.less),
    "le": _binary(np.less_equal),
    "isclose": pointwise(
        lambda input, other, rtol=1e-5, atol=1e-8, equal_nan=False: np.isclose(input, other, rtol, atol, equal_nan)
    ),
    **{
        name: _unary(getattr(np, name))
        for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit", "logical_not", "bitwise_not")
    },
    **{
        name: _binary(getattr(np, name))
        for name in ("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor")
    },
    "round": pointwise(lambda input, decimals=0: np.round(input, decimals), input=lambda: 0),
    "floor": _unary(np.floor, lambda: 0),
    "ceil": _unary(np.ceil, lambda: 0),
    "trunc": _unary(np.trunc, lambda: 0),
    "sign": _unary(np.sign, lambda: 0),
    "frac": _unary(lambda x: x - np.trunc(x), lambda: 1),
    "floor_divide": _binary(np.floor_divide),
    "remainder": _binary(np.remainder, input=lambda: 1, other=lambda input, other: -np.floor_divide(input, other)),
    "fmod": _binary(np.fmod, input=lambda: 1, other=lambda input, other: -np.trunc(input / other)),
}

_COPIES = {
    "where": pointwise(
        lambda condition, input, other: np.where(condition, input, other),
        input=lambda condition: condition != 0,
        other=lambda condition: condition == 0,
    ),
    "masked_fill": pointwise(
        lambda input, mask, value: np.where(mask, _cast(value, input), input),
        input=lambda mask: mask == 0,
        value=lambda mask: mask != 0,
    ),
    "identity": _unary(lambda x: x, lambda: 1),
    "integer": _unary(_to_integers),
    "bool": _unary(lambda x: x != 0),
    # `other` lends only its dtype, so its shape must not be broadcast against the input's.
    "to": pointwise(lambda input, other=None, dtype=None: _cast(input, other, dtype), input=lambda: 1)._replace(
        axes=lambda input: broadcast_axes(input=input)
    ),
    "copy": pointwise(lambda src, input=None: _fill_like(input, src), src=lambda: 1),
    "fill": pointwise(lambda value, input=None: _fill_like(input, value), value=lambda: 1),
    "full_like": pointwise(
        lambda fill_value, input=None, dtype=None: _cast(fill_value, dtype, input) + _fill_like(input, False)
    ),
    "ones_like": pointwise(lambda input=None: _fill_like(input, 1)),
    "zeros_like": pointwise(lambda input=None: _fill_like(input, 0)),
}

REFERENCES = _ARITHMETIC | _FUNCTIONS | _STEPS | _COPIES
