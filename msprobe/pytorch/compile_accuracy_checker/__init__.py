"""`PrecisionChecker`: compiled modules against their eager twins, in one process."""
