"""mindstudio-probe's comparison functions for MindSpore dumps."""
