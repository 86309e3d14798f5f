"""How far each element is off. A reproducer holds copies of these functions, so they need nothing but PyTorch."""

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


def resolve_tied_indices(
    indices: torch.Tensor, expected: torch.Tensor, values: torch.Tensor, axis: int | None, pooled: int, is_ranking: bool
) -> torch.Tensor:
    """Return `indices`, with the expected index in place of each one that points at an equal element of `values`.

    A pooling's indices count through its last `pooled` axes. A ranking gives no index twice.
    """
    values, given, wanted = values.detach(), indices.long(), expected.long()
    if not given.numel():
        return indices
    if pooled or axis is None:
        values, given, wanted = (tensor.flatten(-pooled) for tensor in (values, given, wanted))
        axis = -1
    elif given.dim() < values.dim():
        given, wanted = given.unsqueeze(axis), wanted.unsqueeze(axis)
    inside = given.clamp(0, values.shape[axis] - 1)
    is_tie = (values.gather(axis, inside) == values.gather(axis, wanted)) & (inside == given)
    if is_ranking:
        uses = torch.zeros(values.shape, dtype=torch.long).scatter_add_(axis, inside, torch.ones_like(inside))
        is_tie &= uses.gather(axis, inside) == 1
    return torch.where(is_tie.view(indices.shape), expected.to(indices.dtype), indices)
