"""The original's comparison functions for PyTorch dumps."""
