"""Ascend dumps as files that NumPy and PyTorch open, and back."""
