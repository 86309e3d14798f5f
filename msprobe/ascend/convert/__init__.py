"""Converting Ascend dumps to files that NumPy and PyTorch open, and back."""
