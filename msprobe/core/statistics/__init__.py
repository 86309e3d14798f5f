"""The numbers that describe one tensor, or the difference between two, and the kernels that compute them."""
