"""Reading the traces and tables of the PyTorch and Ascend profilers."""
