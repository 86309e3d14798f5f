"""Running recorded calls again. PyTorch is imported only in the workers, from `msprobe.pytorch.replay`."""
