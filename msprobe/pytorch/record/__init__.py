"""The PyTorch recorder: hooks for API calls, modules and gradients."""
