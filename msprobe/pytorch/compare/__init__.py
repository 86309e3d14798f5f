"""mindstudio-probe's comparison functions for PyTorch dumps."""
