"""Reading and writing files without the programs that made them. Tensor file formats are in `tensor_files/`."""
