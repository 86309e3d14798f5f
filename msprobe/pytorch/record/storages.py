"""The memory behind a tensor: this rank's part of it, its storage, and its count of writes."""

import torch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of a `DTensor`, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, or None if it has none, as for a sparse tensor or one inside `vmap`."""
    try:
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None
    except RuntimeError:
        return None


def address_of(tensor: torch.Tensor) -> int | None:
    """Return a number that a tensor shares with its views while it lives."""
    storage = storage_of(local_part(tensor))
    return None if storage is None else storage._cdata


def version_of(tensor: torch.Tensor) -> int:
    """Return PyTorch's count of in-place changes, which it does not keep for inference tensors."""
    return 0 if tensor.is_inference() else tensor._version
