"""Reading the dump files that an Ascend device writes for each operator, and undoing their padded layouts."""
