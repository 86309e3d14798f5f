"""The original's comparison functions for MindSpore dumps."""
