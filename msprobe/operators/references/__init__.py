"""What operators compute, in NumPy. Only worker processes and checks of samples import this."""
