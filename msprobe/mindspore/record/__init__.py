"""The MindSpore recorder: wrappers for functions, cells and gradients."""
