"""How far each element is off. A reproducer holds a copy of this function, so it needs nothing but PyTorch."""

import torch


def element_errors(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return each element's absolute error, which is infinite for a NaN on one side only.

    Mask constants that agree, and overflow that `dtype` cannot avoid, count as 0.
    """
    if not (dtype.is_floating_point or dtype.is_complex):
        return (actual != expected).double()
    if dtype.is_complex:
        actual, expected = (torch.view_as_real(side.to(torch.complex128).resolve_conj()) for side in (actual, expected))
    limits, actual, expected = torch.finfo(dtype), actual.double(), expected.double()
    is_lost = ~actual.isfinite() & ~(expected.abs() < limits.max) & (actual.isnan() | expected.isnan())
    actual, expected = actual.clamp(limits.min, limits.max), expected.clamp(limits.min, limits.max)
    gaps = (actual - expected).abs().nan_to_num(float("inf"), float("inf"))
    is_extreme = (expected <= -9000) | (expected >= limits.max / 2)
    return gaps.masked_fill(is_lost | (is_extreme & (gaps <= min(16 * limits.eps, 0.25) * expected.abs())), 0)
