"""The files of `grad_probe`, and the comparison of two runs."""
