"""Moves values between torch and NumPy by aten overloads, which the recorder does not wrap."""

import numpy as np
import torch

aten = torch.ops.aten


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return aten._to_copy.default(aten.detach.default(tensor), dtype=dtype)


def values(tensor: torch.Tensor) -> np.ndarray:
    """A float64 copy."""
    return cast(tensor, torch.float64).numpy()


def overwrite(tensor: torch.Tensor, new: np.ndarray) -> torch.Tensor:
    """Round `new` into `tensor`, which keeps the strides that torch chose for it."""
    return aten.copy_.default(tensor, torch.from_numpy(np.array(new, order="C")))


def rounded(array: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    return values(cast(torch.from_numpy(np.array(array, order="C")), dtype))
