"""`free_benchmark`: each call runs a second time on altered input, which shows whether it is numerically fragile."""
