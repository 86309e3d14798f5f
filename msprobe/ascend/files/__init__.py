"""The dumps that an Ascend device writes for each operator, and its padded layouts."""
