"""The fused layers of `torch_npu`, after the formulas in its manuals. None of this has been run against an NPU."""

from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.activations import silu, silu_slope
from msprobe.operators.references.axes import along_axes, broadcast_axes, sum_to_shape
from msprobe.operators.references.norms import rms_norm
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, require
from msprobe.operators.references.softmax import softmax, softmax_gradient

_MASKED_SCORE = -10000.0


def _rms_norm(input: Array, gamma: Array, epsilon: float = 1e-6) -> tuple[Array, Array]:
    standard, factor = rms_norm(input, None, gamma, epsilon).standardize()
    return standard * gamma, factor


def _rms_norm_backward(gradient: Array, input: Array, gamma: Array, epsilon: float) -> Gradients:
    gradients = rms_norm(input, None, gamma, epsilon).gradients(gradient)
    return {"input": gradients["input"], "gamma": gradients["weight"]}


def _rms_norm_axes(input: Array, gamma: Array) -> Axes:
    return along_axes(input, range(-gamma.ndim, 0))


def _add_rms_norm(x1: Array, x2: Array, gamma: Array, epsilon: float = 1e-6) -> tuple[Array, Array, Array]:
    return *_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def _swiglu(input: Array, dim: int = -1) -> Any:
    gate, values = np.split(input, 2, dim)
    return silu(gate) * values


def _swiglu_backward(gradient: Array, input: Array, dim: int) -> Gradients:
    gate, values = np.split(input, 2, dim)
    return {"input": np.concatenate([gradient * values * silu_slope(gate), gradient * silu(gate)], dim)}


def _rotate_pairs(x: Array, rotary_mode: str, rotate: Array | None) -> Array:
    """Turn each pair (a, b) into (-b, a). A pair is two neighbours, or has one element in each half."""
    if rotate is not None:
        return np.asarray(x @ rotate)
    require(rotary_mode in ("half", "interleave"), f"the rotary mode {rotary_mode!r}")
    if rotary_mode == "interleave":
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def _rotary_mul(input: Array, r1: Array, r2: Array, rotary_mode: str = "half", rotate: Array | None = None) -> Any:
    return input * r1 + _rotate_pairs(input, rotary_mode, rotate) * r2


def _rotary_mul_backward(
    gradient: Array, input: Array, r1: Array, r2: Array, rotary_mode: str, rotate: Array | None
) -> Gradients:
    rotated_back = -_rotate_pairs(gradient * r2, rotary_mode, None if rotate is None else -rotate.T)
    return {
        "input": sum_to_shape(gradient * r1 + rotated_back, input.shape),
        "r1": sum_to_shape(gradient * input, r1.shape),
        "r2": sum_to_shape(gradient * _rotate_pairs(input, rotary_mode, rotate), r2.shape),
    }


def _whole_rows(axes: Axes) -> Axes:
    return {name: (*labels[:-1], None) for name, labels in axes.items()}


def _scaled_masked_softmax(input: Array, mask: Array, scale: float = 1, fixed_triu_mask: bool = False) -> Any:
    require(not fixed_triu_mask, "fixed_triu_mask, on which the manual and the tests disagree")
    return softmax(np.where(mask, _MASKED_SCORE, input * scale), -1)


def _scaled_masked_softmax_backward(gradient: Array, result: Array, mask: Array, scale: float) -> Gradients:
    # It is not documented whether a row that is all masked, and so uniform, passes a gradient on.
    return {"input": np.where(mask.all(-1, keepdims=True), np.nan, scale * softmax_gradient(gradient, result, -1))}


REFERENCES = {
    "npu_rms_norm": Reference(_rms_norm, _rms_norm_backward, _rms_norm_axes, rounds_inside=True),
    # Without a backward: a gradient arrives for the sum too, and a reference is given only the first.
    "npu_add_rms_norm": Reference(
        _add_rms_norm,
        axes=lambda x1, gamma: dict.fromkeys(("x1", "x2", RESULT), _rms_norm_axes(x1, gamma)[RESULT]),
        rounds_inside=True,
    ),
    "npu_swiglu": Reference(_swiglu, _swiglu_backward, along_axes, rounds_inside=True),
    "npu_rotary_mul": Reference(
        _rotary_mul,
        _rotary_mul_backward,
        lambda input, r1, r2: _whole_rows(broadcast_axes(input=input, r1=r1, r2=r2)),
        rounds_inside=True,
    ),
    "npu_scaled_masked_softmax": Reference(
        _scaled_masked_softmax,
        _scaled_masked_softmax_backward,
        lambda input, mask: _whole_rows(broadcast_axes(input=input, mask=mask)),
        rounds_inside=True,
    ),
}
