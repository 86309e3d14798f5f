"""Leaving out the positions before each row's first token.

Under a causal mask they attend to nothing, and each kind of attention gives them other values that no token reads.
"""

import torch
from torch import nn

from msprobe.pytorch.two_models.casts import Arguments
from msprobe.pytorch.two_models.nests import argument_slots, is_plain


class LeftPadding:
    """The positions that the model's argument `attention_mask` marks so. Without one, there are none."""

    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        named = dict(zip(argument_slots(model, len(arguments[0])), arguments[0], strict=True))
        mask = arguments[1].get("attention_mask", named.get("input.attention_mask"))
        self._positions = torch.zeros(0, 0, dtype=torch.bool, device="cpu")
        if isinstance(mask, torch.Tensor) and is_plain(mask) and mask.dim() == 2 and bool((mask[:, -1] == 1).all()):
            self._positions = mask.cpu().ne(0).cumsum(1).eq(0)
        self.count = int(self._positions.sum())

    def filled(self, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Return `tensor` with the values of `other` at these positions. NaN stays, since it spreads to the tokens."""
        if not self.count or tensor.dim() < 3 or tensor.shape[:2] != self._positions.shape:
            return tensor
        if tensor.shape != other.shape or not tensor.is_floating_point():
            return tensor
        positions = self._positions.view(*tensor.shape[:2], *[1] * (tensor.dim() - 2)).to(tensor.device)
        return torch.where(positions & tensor.isfinite(), other.to(tensor.device, tensor.dtype), tensor)
